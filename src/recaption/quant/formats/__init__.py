"""Quantized checkpoints: recognising them, reading them, and writing our own."""

__all__: list[str] = []
