"""What the model is asked, and how its answer is drawn."""

import hashlib
import json
import math
from dataclasses import dataclass

from recaption.errors import InputError
from recaption.rewrite.checks import has_lone_surrogate
from recaption.rewrite.generator import ChatRequest, Message

DEFAULT_RECIPE = "distill"
DEFAULT_PROMPT = (
    "Summarize this image description in one short sentence of at most 30 words. "
    "Keep the main subject and its setting. Answer with that sentence only."
)
DEFAULT_MAX_NEW_TOKENS = 256
RETRY_TEMPERATURE = 0.7


@dataclass(frozen=True)
class Recipe:
    prompt: str
    max_new_tokens: int
    temperature: float
    seed: int

    def __post_init__(self) -> None:
        if not self.prompt.strip() or has_lone_surrogate(self.prompt):
            raise InputError("the prompt must be valid text, and not blank")
        if self.max_new_tokens < 1:
            raise InputError(f"max_new_tokens must be at least 1, not {self.max_new_tokens}")
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature must be 0 or more, not {self.temperature}")

    def messages(self, caption: str) -> tuple[Message, ...]:
        # All fixed text comes first, so that the engine computes it once.
        return (Message("user", f"{self.prompt}\n\n{caption}"),)

    def request(self, caption: str, attempt: int) -> ChatRequest:
        messages = self.messages(caption)
        # A greedy retry would only repeat the failure.
        temperature = self.temperature if attempt == 1 else max(self.temperature, RETRY_TEMPERATURE)
        identity = json.dumps([self.seed, [(m.role, m.content) for m in messages], attempt])
        seed = int.from_bytes(hashlib.sha256(identity.encode()).digest()[:8]) >> 1
        return ChatRequest(messages, self.max_new_tokens, temperature, seed)
