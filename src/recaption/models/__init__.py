"""The decoder, and the files that it is loaded from."""

__all__: list[str] = []
