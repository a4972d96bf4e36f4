"""Precisions and weight quantizers."""

__all__: list[str] = []
