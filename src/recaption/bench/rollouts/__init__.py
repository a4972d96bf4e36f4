"""A load client for OpenAI-compatible servers, with the flags and files of PaddleNLP's rollout benchmark."""

__all__: list[str] = []
