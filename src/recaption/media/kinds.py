"""What a prompt can show a model. Importing this needs neither Pillow nor PyAV."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True, eq=False)
class Video:
    """A clip's frames, in order. They are never tiled."""

    frames: Sequence["Image"]


Media: TypeAlias = "Image | Video"
