"""Make a prompt fit by shortening the fields that a recipe allows, and nothing else."""

import bisect

from recaption.rewrite.generator import Generator
from recaption.rewrite.recipe import Recipe

_LONGEST_WORD = 30


def shortened(recipe: Recipe, values: dict[str, str], generator: Generator) -> dict[str, str]:
    """If even nothing of them fits, the model's context decides whether the row fails."""
    for field in recipe.fields:
        if field.shorten:
            values = _shorten(recipe, values, field.name, generator)
    return values


def _shorten(recipe: Recipe, values: dict[str, str], name: str, generator: Generator) -> dict[str, str]:
    text = values[name]

    def is_too_long(length: int) -> bool:
        request = recipe.request(values | {name: _start_of(text, length)}, attempt=1)
        return not generator.fits(request, recipe.max_prompt_tokens)

    if not is_too_long(len(text)):
        return values
    first_too_long = bisect.bisect_left(range(len(text)), True, key=is_too_long)
    return values | {name: _start_of(text, max(0, first_too_long - 1))}


def _start_of(text: str, length: int) -> str:
    """Whole words, where the script has spaces."""
    space = text.rfind(" ", max(0, length - _LONGEST_WORD), length + 1)
    return text if length >= len(text) else text[: length if space < 0 else space].rstrip()
