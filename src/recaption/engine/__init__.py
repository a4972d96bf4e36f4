"""The continuous-batching engine, with QServe's API."""

from typing import TYPE_CHECKING

from recaption._lazy import lazy_exports
from recaption.engine.args import EngineArgs
from recaption.engine.params import ProfilingConfig, SamplingParams

if TYPE_CHECKING:
    from recaption.engine.llm_engine import LLMEngine

__all__ = ["EngineArgs", "LLMEngine", "ProfilingConfig", "SamplingParams", "max_seq_len"]

max_seq_len = 8192
"""QServe's constant, for scripts that import it. The engine's own limit is `max_model_len`."""

__getattr__ = lazy_exports(__name__, LLMEngine="llm_engine")
