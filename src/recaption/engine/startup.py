"""From EngineArgs to a loaded model and its KV cache."""

import logging
import shlex
from dataclasses import dataclass
from typing import Any

import torch

from recaption.engine.args import EngineArgs
from recaption.engine.identity import choose_precision, locate_model
from recaption.engine.kv_plan import CacheConfig, plan_cache, spare_memory
from recaption.engine.runner import LOGIT_ROWS, Runner
from recaption.errors import InputError
from recaption.kernels.backend import HEAD_MULTIPLE, PAGE_TOKENS, Backend, KVCache
from recaption.kernels.choice import choose_backend
from recaption.kernels.host import usable_cpus
from recaption.kernels.memory import return_freed_memory
from recaption.kernels.torch_cache import TorchCache
from recaption.models.checkpoint import Checkpoint
from recaption.models.config import DecoderConfig
from recaption.models.loader import DecoderLoader
from recaption.models.projections import Projections
from recaption.models.tokenizer import load_tokenizer
from recaption.quant.formats.readers import import_notes, open_reader
from recaption.quant.formats.recognise import Format, Quantization, recognise
from recaption.quant.precision import PER_CHANNEL, Precision

_log = logging.getLogger("recaption")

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
    backend = start_backend(args)
    folders = locate_model(args)
    config = DecoderConfig.read(folders.config)
    max_model_len = args.max_model_len or config.context_length
    if max_model_len > config.context_length:
        raise InputError(f"max_model_len {max_model_len} is more than the model's {config.context_length}")
    stored = recognise(folders.weights)
    precision, group_size = choose_precision(args, stored)
    if stored and config.head_size % HEAD_MULTIPLE:
        raise InputError(
            f"{folders.config / 'config.json'}: the head size of a quantized checkpoint must be "
            f"a multiple of {HEAD_MULTIPLE}, not {config.head_size}"
        )
    tokenizer = load_tokenizer(folders.tokenizer, args.tokenizer_mode == "slow", args.trust_remote_code)
    checkpoint = Checkpoint(folders.weights)

    dtype_name = args.resolved_dtype()
    float_dtype = getattr(torch, config.stored_dtype if dtype_name == "auto" else dtype_name)
    reader = open_reader(checkpoint, stored) if stored and precision.weight_bits < 16 else None
    loader = DecoderLoader(
        Projections(config, checkpoint, backend, precision.weight_bits, group_size, float_dtype, reader)
    )
    kv_bits = precision.kv_bits if precision.kv_bits < 16 else 8 * float_dtype.itemsize

    # Planned before the weights are read, so that a job that cannot fit says so at once.
    budget = min(args.max_num_batched_tokens or DEFAULT_TOKEN_BUDGET, MAX_TOKEN_BUDGET)
    spare = spare_memory(backend.device, args.gpu_memory_utilization)
    spare -= loader.weight_bytes() + _activation_bytes(config, budget)
    pages_per_block = args.block_size // PAGE_TOKENS
    block_bytes = config.cache_shape.page_bytes(kv_bits) * pages_per_block
    cache_config = plan_cache(args, max_model_len, block_bytes, spare)

    _warn_of_rounding(args, precision, group_size, stored)
    decoder = loader.load()
    return_freed_memory()
    if stored and reader and stored.format != Format.OWN:
        _log.info("%s", "; ".join(import_notes(checkpoint, stored, reader)))
    shape, pages = config.cache_shape, cache_config.num_blocks * pages_per_block
    rotary = config.rotary_table(max_model_len).to(backend.device)
    cache: KVCache = (
        backend.quantized_cache(shape, pages, rotary, kv_bits)
        if kv_bits < 16
        else TorchCache(shape, pages, rotary, float_dtype)
    )
    kernels = backend.describe()
    if precision.weight_bits == 16:
        kernels = f"torch's {str(float_dtype).removeprefix('torch.')} kernels on {backend.device}" + (
            f", attention by the {kernels}" if kv_bits < 16 else ""
        )
    return LoadedModel(
        ModelConfig(str(args.model), precision.name, kernels, config.vocab_size, max_model_len, budget),
        cache_config,
        tokenizer,
        (config.eos_token_ids | {tokenizer.eos_token_id}) - {None},
        Runner(decoder, cache, args.block_size),
    )


def start_backend(args: EngineArgs) -> Backend:
    threads = args.threads or usable_cpus()
    if args.threads or threads < torch.get_num_threads():  # torch does not see a container's CPU quota.
        torch.set_num_threads(threads)
    return choose_backend(args.device, args.kernels, threads)


def _warn_of_rounding(
    args: EngineArgs, precision: Precision, group_size: int, stored: Quantization | None
) -> None:
    if stored is None and 4 in (precision.weight_bits, precision.kv_bits):
        groups = " --group-size -1" if precision.weight_bits == 4 and group_size == PER_CHANNEL else ""
        _log.warning(
            "%s on plain weights rounds to 4 bits without calibration, which costs accuracy; for a better "
            "model, run: recaption quantize --model %s --precision %s%s --output DIR",
            *(precision.name, shlex.quote(str(args.quant_path or args.model)), precision.name, groups),
        )
    elif (
        stored
        and precision.kv_bits == 4
        and stored.format in (Format.AWQ, Format.GPTQ, Format.COMPRESSED_TENSORS)
    ):
        _log.warning(
            "%s checkpoints are not calibrated for a 4-bit cache, which costs accuracy; for a better model, "
            "run recaption quantize on the plain weights",
            stored.format,
        )


def _activation_bytes(config: DecoderConfig, budget: int) -> int:
    """A generous bound on what a forward pass holds at one time."""
    return 4 * (
        budget * 4 * (config.hidden_size + config.intermediate_size) + 2 * LOGIT_ROWS * config.vocab_size
    )
