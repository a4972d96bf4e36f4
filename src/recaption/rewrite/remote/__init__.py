"""OpenAI-compatible servers in place of the local engine. Nothing here imports torch or transformers."""

__all__: list[str] = []
