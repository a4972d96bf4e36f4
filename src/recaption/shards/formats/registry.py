"""Which format a file's name stands for, and the code for each."""

from recaption.errors import InputError
from recaption.shards.formats.base import Format

FORMAT_NAMES = ("json", "jsonl", "csv", "tsv", "parquet")

_TEXT_ENDINGS = {".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "tsv"}
_ENDINGS = {
    **_TEXT_ENDINGS,
    **{f"{ending}.gz": name for ending, name in _TEXT_ENDINGS.items()},
    ".parquet": "parquet",
    ".pq": "parquet",
}


def format_name(file_name: str) -> str | None:
    lowered = file_name.lower()
    return next((name for ending, name in _ENDINGS.items() if lowered.endswith(ending)), None)


def get_format(name: str) -> Format:
    """Imports only what `name` needs: pyarrow is slow to load."""
    if name in ("json", "jsonl"):
        from recaption.shards.formats.json_format import JsonFormat

        return JsonFormat(lines=name == "jsonl")
    if name in ("csv", "tsv"):
        from recaption.shards.formats.csv_format import CsvFormat

        return CsvFormat("," if name == "csv" else "\t")
    if name == "parquet":
        from recaption.shards.formats.parquet_format import ParquetFormat

        return ParquetFormat()
    raise InputError(f"unknown format {name!r}: choose from {', '.join(FORMAT_NAMES)}")
