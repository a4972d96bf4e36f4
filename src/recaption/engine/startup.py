"""From EngineArgs to a loaded model and its KV cache."""

from dataclasses import dataclass
from typing import Any

import torch

from recaption.engine.args import EngineArgs
from recaption.engine.identity import locate_model
from recaption.engine.kv_plan import CacheConfig, plan_cache, spare_memory
from recaption.engine.runner import LOGIT_ROWS, Runner
from recaption.errors import InputError
from recaption.kernels.backend import PAGE_TOKENS, Backend, KVCache
from recaption.kernels.choice import choose_backend
from recaption.kernels.host import usable_cpus
from recaption.kernels.torch_cache import TorchCache
from recaption.models.checkpoint import Checkpoint
from recaption.models.config import DecoderConfig
from recaption.models.loader import DecoderLoader
from recaption.models.tokenizer import load_tokenizer

DEFAULT_TOKEN_BUDGET = 768
# Larger passes are no faster, and QServe's scripts ask for 262,144 tokens, whose activations fill memory.
MAX_TOKEN_BUDGET = 8192


@dataclass(frozen=True)
class ModelConfig:
    model: str
    precision: str
    kernels: str
    vocab_size: int
    max_model_len: int
    max_num_batched_tokens: int


@dataclass(frozen=True)
class LoadedModel:
    model_config: ModelConfig
    cache_config: CacheConfig
    tokenizer: Any
    eos_ids: frozenset[int]
    runner: Runner


def load_model(args: EngineArgs) -> LoadedModel:
    args.check()
    backend = _start_backend(args)
    folders = locate_model(args)
    config = DecoderConfig.read(folders.config)
    max_model_len = args.max_model_len or config.context_length
    if max_model_len > config.context_length:
        raise InputError(f"max_model_len {max_model_len} is more than the model's {config.context_length}")
    tokenizer = load_tokenizer(folders.tokenizer, args.tokenizer_mode == "slow", args.trust_remote_code)
    checkpoint = Checkpoint(folders.weights)

    precision, dtype_name = args.resolved_precision(), args.resolved_dtype()
    float_dtype = getattr(torch, config.stored_dtype if dtype_name == "auto" else dtype_name)
    weight_dtype = torch.int8 if precision.weight_bits == 8 else float_dtype
    kv_dtype = torch.int8 if precision.kv_bits == 8 else float_dtype

    # Planned before the weights are read, so that a job that cannot fit says so at once.
    budget = min(args.max_num_batched_tokens or DEFAULT_TOKEN_BUDGET, MAX_TOKEN_BUDGET)
    spare = spare_memory(backend.device, args.gpu_memory_utilization)
    spare -= _weight_bytes(config, weight_dtype) + _activation_bytes(config, budget)
    pages_per_block = args.block_size // PAGE_TOKENS
    block_bytes = config.cache_shape.page_bytes(8 * kv_dtype.itemsize) * pages_per_block
    cache_config = plan_cache(args, max_model_len, block_bytes, spare)

    decoder = DecoderLoader(config, checkpoint, backend, weight_dtype).load()
    shape, pages = config.cache_shape, cache_config.num_blocks * pages_per_block
    rotary = config.rotary_table(max_model_len).to(backend.device)
    cache: KVCache = (
        backend.quantized_cache(shape, pages, rotary, 8)
        if kv_dtype == torch.int8
        else TorchCache(shape, pages, rotary, kv_dtype)
    )
    kernels = backend.describe()
    if weight_dtype != torch.int8:
        kernels = f"torch's {str(float_dtype).removeprefix('torch.')} kernels on {backend.device}" + (
            f", attention by the {kernels}" if kv_dtype == torch.int8 else ""
        )
    return LoadedModel(
        ModelConfig(str(args.model), precision.name, kernels, config.vocab_size, max_model_len, budget),
        cache_config,
        tokenizer,
        (config.eos_token_ids | {tokenizer.eos_token_id}) - {None},
        Runner(decoder, cache, args.block_size),
    )


def _start_backend(args: EngineArgs) -> Backend:
    threads = args.threads or usable_cpus()
    if args.threads or threads < torch.get_num_threads():  # torch does not see a container's CPU quota.
        torch.set_num_threads(threads)
    return choose_backend(args.device, args.kernels, threads)


def _weight_bytes(config: DecoderConfig, dtype: torch.dtype) -> int:
    heads = 2 * (config.query_heads + config.kv_heads) * config.padded_head_size
    layers = config.layers * config.hidden_size * (heads + 3 * config.intermediate_size)
    table = config.vocab_size * config.hidden_size
    return (layers + table) * dtype.itemsize + table * max(2, dtype.itemsize)


def _activation_bytes(config: DecoderConfig, budget: int) -> int:
    """A generous bound on what a forward pass holds at one time."""
    return 4 * (
        budget * 4 * (config.hidden_size + config.intermediate_size) + 2 * LOGIT_ROWS * config.vocab_size
    )
