"""Which files an engine would load and what it would compute with, found without loading it."""

from dataclasses import dataclass
from pathlib import Path

from recaption.engine.args import EngineArgs
from recaption.models import files


@dataclass(frozen=True)
class ModelFolders:
    config: Path
    tokenizer: Path
    weights: Path


@dataclass(frozen=True)
class ModelIdentity:
    """All of an engine's settings that decide its output."""

    fingerprint: str
    precision: str


def locate_model(args: EngineArgs) -> ModelFolders:
    """Find the model's folders, downloading what is not cached."""
    cache, model = args.download_dir, str(args.model)
    apart = args.quant_path is not None and str(args.quant_path) != model
    config = files.locate(model, args.revision, cache, weights=not apart)
    weights = files.locate(str(args.quant_path), None, cache, weights=True) if apart else config
    tokenizer = config
    if args.tokenizer or args.tokenizer_revision:
        tokenizer = files.locate(str(args.tokenizer or model), args.tokenizer_revision, cache, weights=False)
    return ModelFolders(config, tokenizer, weights)


def identify_model(args: EngineArgs) -> ModelIdentity:
    """Raise InputError for bad arguments or an unknown model; otherwise say what would run."""
    args.check()
    folders = locate_model(args)
    config = files.read_json(folders.config / "config.json")
    precision, dtype = args.resolved_precision(), args.resolved_dtype()
    if dtype == "auto":
        dtype = files.stored_dtype(config)
    name = f"{precision.name}/{dtype}" if precision.weight_bits == 16 else precision.name
    return ModelIdentity(files.fingerprint(folders.config, folders.tokenizer, folders.weights), name)
