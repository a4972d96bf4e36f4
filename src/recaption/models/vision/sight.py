"""What every family of vision models offers the engine."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from recaption.errors import InputError
from recaption.media.kinds import Video
from recaption.models.vision.modules import Modules
from recaption.models.vision.prepared import PreparedMedia, View

if TYPE_CHECKING:
    from PIL.Image import Image

Seen = tuple[list[int], list[View]]
"""The tokens that stand for a picture or frame, and the views that fill their placeholders."""


@dataclass(frozen=True)
class VisionSource:
    config: Any
    """transformers' config of the whole model."""
    folder: Path
    tokenizer: Any
    modules: Modules
    tiling: str


class Sight(ABC):
    """`prepare` may be called from any thread, and `embed` from one."""

    def __init__(self, source: VisionSource) -> None:
        self._source, self._device = source, source.modules.backend.device
        self.picture_id: int = source.config.image_token_id
        self.video_id: int = getattr(source.config, "video_token_id", self.picture_id)
        self.placeholders = {self.video_id: "<video>", self.picture_id: "<image>"}
        added = source.tokenizer.added_tokens_decoder
        for token, text in self.placeholders.items():
            if token not in added or added[token].content != text:
                raise InputError(
                    f"the model's config says that token {token} is {text}, but not its tokenizer"
                )

    def describe(self) -> str:
        return f"vision tower at {self._source.modules.describe()}"

    def prepare(self, media: object) -> PreparedMedia:
        if isinstance(media, PreparedMedia):
            if media.owner is not self:
                raise InputError("this picture was prepared by another engine")
            return media
        if not isinstance(media, Video):
            token, parts = self.picture_id, [self._see_picture(_as_picture(media))]
        elif media.frames:
            token, parts = self.video_id, [self._see_frame(_as_picture(each)) for each in media.frames]
        else:
            raise InputError("a video needs at least one frame")
        tokens = [each for tokens, _ in parts for each in tokens]
        views = [each for _, views in parts for each in views]
        side = self._source.config.vision_config.image_size
        if (shape := views[0].tiles.shape[2:]) != (side, side):
            raise InputError(f"the model's processor makes tiles of {shape}, and its tower takes {side}")
        return PreparedMedia(self, self.placeholders[token], token, tokens, views)

    def embed(self, view: View) -> Tensor:
        """Float32 [view.rows, the decoder's width]."""
        with torch.no_grad():
            return self._embed(view).float()

    @abstractmethod
    def _see_picture(self, picture: "Image") -> Seen: ...

    @abstractmethod
    def _see_frame(self, frame: "Image") -> Seen: ...

    @abstractmethod
    def _embed(self, view: View) -> Tensor: ...


def _as_picture(picture: object) -> "Image":
    from PIL.Image import Image

    from recaption.media.pictures import as_rgb

    if not isinstance(picture, Image):
        raise InputError(f"a picture must be a PIL image, not {type(picture).__name__}")
    return as_rgb(picture)
