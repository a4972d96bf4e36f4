"""From EngineArgs to a loaded model and its KV cache."""

import dataclasses
import logging
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from recaption.engine.args import EngineArgs
from recaption.engine.cache_layout import CacheLayout
from recaption.engine.graphs import graph_sizes, with_graphs
from recaption.engine.identity import ModelFolders, choose_precision, locate_model
from recaption.engine.kv_plan import CacheConfig, plan_cache, spare_memory
from recaption.engine.leader import Leader, rank_devices
from recaption.engine.ranks import Ranks
from recaption.engine.replay import lead
from recaption.engine.runner import Runner, logit_rows
from recaption.engine.warm_up import check_the_rest, working_bytes
from recaption.errors import InputError
from recaption.kernels.backend import HEAD_MULTIPLE, PAGE_TOKENS, Backend, GpuBackend, KVCache
from recaption.kernels.choice import choose_backend, worker_device
from recaption.kernels.host import usable_cpus
from recaption.kernels.memory import return_freed_memory
from recaption.kernels.self_check import SelfChecking
from recaption.models.checkpoint import Checkpoint
from recaption.models.config import DecoderConfig
from recaption.models.decoder import Decoder
from recaption.models.dummy import RandomCheckpoint, has_tokenizer, numbering_tokenizer
from recaption.models.loader import DecoderLoader
from recaption.models.projections import Projections
from recaption.models.split import Split, check_size
from recaption.models.tokenizer import load_tokenizer
from recaption.quant.formats.readers import import_notes, open_reader
from recaption.quant.formats.recognise import Format, Quantization, recognise
from recaption.quant.precision import PER_CHANNEL, Precision

_log = logging.getLogger("recaption")

DEFAULT_TOKEN_BUDGET, DEFAULT_GPU_TOKEN_BUDGET = 768, 2048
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
    backend: Backend
    cheap_rows: int
    """How many rows a pass can have and cost little more than one row does. 0 rules drafts out."""
    close: Callable[[], None]
    """Ends the other ranks. That also happens once the runner is collected, and at exit."""


@dataclass(frozen=True)
class ModelPart:
    """What one rank holds. At a tensor-parallel size of 1, that is the whole model."""

    model_config: ModelConfig
    config: DecoderConfig
    weight_bits: int
    decoder: Decoder
    layout: CacheLayout
    spare_bytes: int
    """What all ranks together should have left for the cache, as estimated before the weights were read."""


def load_model(args: EngineArgs) -> LoadedModel:
    args.check()
    size = args.tensor_parallel_size
    if size > 1:
        args = dataclasses.replace(args, threads=max(1, (args.threads or usable_cpus()) // size))
    backend = start_backend(args)
    devices = rank_devices(backend.device, size) if size > 1 else [backend.device]
    folders = locate_model(args)
    config = DecoderConfig.read(folders.config)
    check_size(config, size)
    ranks = Leader(args, folders, devices) if size > 1 else Ranks()
    with ranks.in_step():
        tokenizer = _load_tokenizer(args, folders.tokenizer, config)
        part, cache_config, cache = start_rank(args, folders, backend, ranks)
    decoder = part.decoder
    if isinstance(ranks, Leader):
        decoder, cache = lead(decoder, cache, ranks)
    return LoadedModel(
        part.model_config,
        cache_config,
        tokenizer,
        (config.eos_token_ids | {tokenizer.eos_token_id}) - {None},
        Runner(decoder, cache, args.block_size, ranks.check),
        backend,
        _cheap_rows(backend, part.weight_bits),
        ranks.close,
    )


def start_rank(
    args: EngineArgs, folders: ModelFolders, backend: Backend, ranks: Ranks
) -> tuple[ModelPart, CacheConfig, KVCache]:
    """Every rank runs this, at the same time."""
    if backend.device.type == "cuda" and isinstance(backend, GpuBackend):
        backend = SelfChecking(backend)
    try:
        part = _load_part(args, folders, backend, ranks)
        limits, spare, device = part.model_config, part.spare_bytes, backend.device
        uses_graphs = False
        if isinstance(backend, SelfChecking):
            check_the_rest(backend, part.decoder, part.config, part.layout)
            uses_graphs = part.layout.is_backends_own and not args.enforce_eager and ranks.split.size == 1
        if device.type == "cuda":
            budget = limits.max_num_batched_tokens
            sizes = [*graph_sizes(budget), budget] if isinstance(backend, GpuBackend) else [budget]
            needed = working_bytes(part.decoder, part.layout, sizes, ranks.split.rank == 0, uses_graphs)
            spare = agree_on_spare(args, device, ranks, needed)
        cache_config = _plan(args, limits.max_model_len, part.layout, spare, device)
        cache = part.layout.allocate(backend, cache_config.num_blocks * args.block_size // PAGE_TOKENS)
        if uses_graphs:
            pages = -(-limits.max_model_len // args.block_size) * args.block_size // PAGE_TOKENS
            decoder = with_graphs(
                part.decoder, cache, limits.max_num_batched_tokens, args.max_num_seqs, pages
            )
            torch.cuda.empty_cache()  # What the rehearsals left is of use to their own stream only.
            limits = dataclasses.replace(limits, kernels=f"{limits.kernels}, in CUDA graphs")
            part = dataclasses.replace(part, decoder=decoder, model_config=limits)
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"{backend.device} ran out of memory at start-up: lower --max-num-batched-tokens or "
            "--gpu-memory-utilization, or stop what else uses the card"
        ) from error
    ranks.gather(0)  # So that a follower's failure to start is an error here, not in the first pass.
    return part, cache_config, cache


def _load_part(args: EngineArgs, folders: ModelFolders, backend: Backend, ranks: Ranks) -> ModelPart:
    config, split = DecoderConfig.read(folders.config), ranks.split
    max_model_len = args.max_model_len or config.context_length
    if max_model_len > config.context_length:
        raise InputError(f"max_model_len {max_model_len} is more than the model's {config.context_length}")
    stored = None if args.load_format == "dummy" else recognise(folders.weights)
    precision, group_size = choose_precision(args, stored)
    if stored and config.head_size % HEAD_MULTIPLE:
        raise InputError(
            f"{folders.config / 'config.json'}: the head size of a quantized checkpoint must be "
            f"a multiple of {HEAD_MULTIPLE}, not {config.head_size}"
        )
    checkpoint = (
        RandomCheckpoint(backend.device) if args.load_format == "dummy" else Checkpoint(folders.weights)
    )

    dtype_name = args.resolved_dtype()
    dtype = getattr(torch, config.stored_dtype if dtype_name == "auto" else dtype_name)
    reader = open_reader(checkpoint, stored) if stored and precision.weight_bits < 16 else None
    loader = DecoderLoader(
        Projections(config, checkpoint, backend, precision.weight_bits, group_size, dtype, reader, split)
    )
    shape = dataclasses.replace(config.cache_shape, kv_heads=len(split.kv_heads(config)))
    layout = CacheLayout(shape, precision.kv_bits, dtype, config.rotary_table(max_model_len))

    # Planned before the weights are read, so that a job that cannot fit says so at once.
    default_budget = DEFAULT_GPU_TOKEN_BUDGET if backend.device.type == "cuda" else DEFAULT_TOKEN_BUDGET
    budget = min(args.max_num_batched_tokens or default_budget, MAX_TOKEN_BUDGET)
    needed = loader.weight_bytes() + _activation_bytes(config, budget, split, backend.device)
    ranks.connect(backend.device)
    spare = agree_on_spare(args, backend.device, ranks, needed)
    if spare < 0 and backend.device.type == "cuda":
        raise InputError(_too_large(backend.device, needed, args))
    _plan(args, max_model_len, layout, spare, backend.device)

    if split.rank == 0:
        _warn_of_rounding(args, precision, group_size, stored)
    decoder = loader.load(ranks.peers)
    return_freed_memory()
    if split.rank == 0 and stored and reader and stored.format != Format.OWN:
        _log.info("%s", "; ".join(import_notes(checkpoint, stored, reader)))
    ranks.gather(0)  # Unlike a pass, this waits for the slowest loader without a time limit.
    kernels = backend.describe()
    if precision.weight_bits == 16:
        kernels = f"torch's {str(dtype).removeprefix('torch.')} kernels on {backend.device}" + (
            f", attention by the {kernels}" if precision.kv_bits < 16 else ""
        )
    if split.size > 1:
        kernels += f", in the first of {split.size} ranks"
    summary = ModelConfig(str(args.model), precision.name, kernels, config.vocab_size, max_model_len, budget)
    return ModelPart(summary, config, precision.weight_bits, decoder, layout, spare)


def agree_on_spare(args: EngineArgs, device: torch.device, ranks: Ranks, needed: int) -> int:
    """The bytes that all ranks' caches may take together, once each has taken what it still needs."""
    free = spare_memory(device, args.gpu_memory_utilization)
    if device.type == "cpu":  # They share one memory.
        return min(ranks.gather(free)) - sum(ranks.gather(needed))
    return min(ranks.gather(free - needed)) * ranks.split.size


def _plan(
    args: EngineArgs, max_model_len: int, layout: CacheLayout, spare_bytes: int, device: torch.device
) -> CacheConfig:
    block_bytes = layout.page_bytes * (args.block_size // PAGE_TOKENS) * args.tensor_parallel_size
    return plan_cache(args, max_model_len, block_bytes, spare_bytes, lazy=device.type == "cpu")


def start_backend(args: EngineArgs) -> Backend:
    threads = args.threads or usable_cpus()
    if args.threads or threads < torch.get_num_threads():  # torch does not see a container's CPU quota.
        torch.set_num_threads(threads)
    device = worker_device(args.device, args.kernels, args.local_rank, args.tensor_parallel_size)
    return choose_backend(device, args.kernels, threads)


def _load_tokenizer(args: EngineArgs, folder: Path, config: DecoderConfig) -> Any:
    if args.load_format == "dummy" and not args.tokenizer and not has_tokenizer(folder):
        return numbering_tokenizer(config.vocab_size)
    return load_tokenizer(folder, args.tokenizer_mode == "slow", args.trust_remote_code)


def _cheap_rows(backend: Backend, weight_bits: int) -> int:
    if weight_bits == 16:  # Float sums depend on the batch, so drafts could change a token.
        return 0
    return 64 if backend.device.type == "cuda" else {8: 6, 4: 3}[weight_bits]


def _too_large(device: torch.device, needed: int, args: EngineArgs) -> str:
    free = max(spare_memory(device, args.gpu_memory_utilization), 0)
    return (
        f"the model needs {needed / 2**30:.1f} GiB of {device}, which has {free / 2**30:.1f} GiB to give: "
        "use 4-bit weights or a larger --tensor-parallel-size, or raise --gpu-memory-utilization"
    )


def _warn_of_rounding(
    args: EngineArgs, precision: Precision, group_size: int, stored: Quantization | None
) -> None:
    if args.load_format == "dummy":
        _log.warning("the weights are random (--load-format dummy), so the text means nothing")
    elif stored is None and 4 in (precision.weight_bits, precision.kv_bits):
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


def _activation_bytes(config: DecoderConfig, budget: int, split: Split, device: torch.device) -> int:
    """A generous bound on what a forward pass holds at one time."""
    logits = 0 if split.rank else 2 * logit_rows(device) * config.vocab_size
    return 4 * (budget * 4 * (config.hidden_size + config.intermediate_size // split.size) + logits)
