"""What a model is asked about a picture or video. It is a recipe whose field says which of the two it is."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path

from recaption.rewrite import template
from recaption.rewrite.generator import ChatRequest
from recaption.rewrite.recipe import Recipe
from recaption.rewrite.recipe_file import parse_recipe, prompt_recipe

FIELD = "media"
NAME = "caption"


def caption_recipe(prompt: str | None = None) -> Recipe:
    if prompt is not None:  # The media is shown, so no text follows the instruction.
        return replace(prompt_recipe(prompt, FIELD), user=template.escape(prompt))
    text = Path(__file__).with_name("caption.toml").read_text("utf-8")
    return replace(parse_recipe(text, NAME), built_in=True)


@dataclass(frozen=True, eq=False)
class Showing(Recipe):
    """The recipe for one row: its requests show the media, and draw their samples by its content."""

    media: object = None
    fingerprint: str = ""

    @classmethod
    def of(cls, recipe: Recipe, media: object, fingerprint: str, identity: str) -> "Showing":
        """Rows with one `identity` share an answer."""
        parts = {each.name: getattr(recipe, each.name) for each in fields(Recipe)}
        return cls(**parts | {"digest": f"{recipe.digest} {identity}"}, media=media, fingerprint=fingerprint)

    def request(self, values: Mapping[str, str], attempt: int) -> ChatRequest:
        request = super().request(values, attempt)
        *before, question = request.messages
        seed = hashlib.sha256(f"{request.seed} {self.fingerprint}".encode()).digest()
        return replace(
            request,
            messages=(*before, replace(question, media=(self.media,))),
            seed=int.from_bytes(seed[:8]) >> 1,
        )
