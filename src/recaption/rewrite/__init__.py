"""Keyed captions in, keyed rewrites out, through any model."""

from recaption.rewrite.generator import ChatRequest, Completion, Generator, Message
from recaption.rewrite.recipe import Recipe
from recaption.rewrite.recipe_file import load_recipe
from recaption.rewrite.remote_args import RemoteArgs
from recaption.rewrite.rewriter import Result, Rewriter

__all__ = [
    "ChatRequest",
    "Completion",
    "Generator",
    "Message",
    "Recipe",
    "RemoteArgs",
    "Result",
    "Rewriter",
    "load_recipe",
]
