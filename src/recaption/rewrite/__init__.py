"""Keyed captions in, keyed rewrites out, through any model."""

from recaption.rewrite.generator import ChatRequest, Completion, Generator, Message
from recaption.rewrite.rewriter import Result, Rewriter

__all__ = ["ChatRequest", "Completion", "Generator", "Message", "Result", "Rewriter"]
