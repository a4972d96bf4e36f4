"""The names of precisions, such as `w8a8kv8`: bits of weights, activations and KV cache."""

from dataclasses import dataclass

from recaption.errors import InputError

DEFAULT_PRECISION = "w8a8kv8"


@dataclass(frozen=True)
class Precision:
    name: str
    weight_bits: int
    kv_bits: int

    @staticmethod
    def parse(text: str) -> "Precision":
        name = _ALIASES.get(text.lower(), text.lower())
        if name not in _PRECISIONS:
            raise InputError(f"precision {text!r} is not supported; choose from {', '.join(_PRECISIONS)}")
        return _PRECISIONS[name]


_ALIASES = {"w8a8": "w8a8kv8"}
_PRECISIONS = {
    precision.name: precision
    for precision in (Precision("w8a8kv8", 8, 8), Precision("w16a16kv8", 16, 8), Precision("w16a16", 16, 16))
}
