"""Find a model's files by folder or hub name, and fingerprint them. Imports no torch."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from recaption.errors import InputError

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
)
_CONFIG_FILES = ("config.json", "generation_config.json")
_WEIGHT_INDEX = "model.safetensors.index.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FINGERPRINT_SAMPLES, _SAMPLE_BYTES = 64, 4096


def locate(name: str, revision: str | None = None, cache: str | None = None, *, weights: bool) -> Path:
    """Return the folder of a model's config and tokenizer, and with `weights` of its weights too.

    A hub model that is cached is used without asking the hub: compute nodes need no network, and a job
    does not change model halfway.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise InputError(f"model {name} is a file; give the folder that holds it")
    if not _HUB_NAME.fullmatch(name):
        raise InputError(f"model folder {name} does not exist")
    patterns = [
        *_CONFIG_FILES,
        *_TOKENIZER_FILES,
        *(("model*.safetensors", _WEIGHT_INDEX) if weights else ()),
    ]
    return _snapshot(name, revision, cache, patterns, lambda found: _is_whole(found, weights))


def _is_whole(folder: Path, weights: bool) -> bool:
    needed = [folder / "config.json", folder / "tokenizer_config.json"]
    if weights:
        needed += _listed_weights(folder) or [folder / "model.safetensors"]
    has_vocabulary = any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model"))
    return has_vocabulary and all(path.exists() for path in needed)


def _snapshot(
    name: str, revision: str | None, cache: str | None, patterns: list[str], is_whole: Callable[[Path], bool]
) -> Path:
    import huggingface_hub
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    try:
        config = huggingface_hub.try_to_load_from_cache(name, "config.json", cache, revision)
        if isinstance(config, str) and is_whole(Path(config).parent):
            return Path(config).parent
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, cache_dir=cache, allow_patterns=patterns
            )
        )
    except GatedRepoError as error:
        raise InputError(f"model {name} is gated: accept its terms on the hub and set HF_TOKEN") from error
    except RevisionNotFoundError as error:
        raise InputError(f"model {name} has no revision {revision}") from error
    except RepositoryNotFoundError as error:
        raise InputError(f"unknown model {name}: it is neither a folder nor a model on the hub") from error
    except Exception as error:  # The hub client lets its HTTP library's own errors through.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"model {name} is not a folder, and could not be downloaded: {cause}") from error


def read_json(path: Path) -> dict[str, Any]:
    """Read one of a model's JSON files, or raise InputError naming it."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return content


def stored_dtype(config: dict[str, object]) -> str:
    """The float type that `dtype="auto"` means for a model with this config.json."""
    stored = config.get("dtype") or config.get("torch_dtype")
    return "float16" if stored == "float16" else "bfloat16"


def _listed_weights(folder: Path) -> list[Path]:
    if not (folder / _WEIGHT_INDEX).exists() or (folder / "model.safetensors").exists():
        return []
    return [
        folder / name
        for name in sorted(set(read_json(folder / _WEIGHT_INDEX).get("weight_map", {}).values()))
    ]


def weight_files(folder: Path) -> list[Path]:
    files = _listed_weights(folder) or sorted(folder.glob("[!.]*.safetensors"))
    if not files:
        raise InputError(f"{folder} holds no weights (*.safetensors)")
    for path in files:
        if not path.exists():
            raise InputError(f"weight file {path} is missing")
    return files


def fingerprint(model: Path, tokenizer: Path, weights: Path) -> str:
    """A digest of the config, the tokenizer and samples of the weights: the same wherever they lie."""
    vocabulary = "tokenizer.json" if (tokenizer / "tokenizer.json").exists() else "tokenizer.model"
    small = [model / name for name in _CONFIG_FILES]
    small += [tokenizer / name for name in (vocabulary, "tokenizer_config.json", "chat_template.jinja")]
    digest = hashlib.sha256()
    try:
        for path in filter(Path.exists, small):
            digest.update(hashlib.sha256(path.read_bytes()).digest())
        for path in weight_files(weights):
            for sample in _samples(path):
                digest.update(sample)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error
    return digest.hexdigest()[:32]


def _samples(path: Path) -> Iterable[bytes]:
    size = path.stat().st_size
    yield size.to_bytes(8, "little")
    with path.open("rb") as file:
        for index in range(_FINGERPRINT_SAMPLES + 1):
            offset = max(0, size - _SAMPLE_BYTES) * index // _FINGERPRINT_SAMPLES
            yield os.pread(file.fileno(), _SAMPLE_BYTES, offset)
