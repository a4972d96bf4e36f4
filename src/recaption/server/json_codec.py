"""JSON in and out. The C parser and encoder hold the GIL from start to end, so large texts go through
the standard library's Python ones, which let the event loop and the engine run meanwhile."""

import json
import json.decoder
import json.scanner
from collections.abc import Callable
from typing import Any

from recaption.server.errors import ApiError

MAX_DEPTH = 64
_BYTES_A_VALUE = 16  # Bounds the memory of the parsed body at a few times the body limit.
_FEWEST_VALUES = 1 << 20


class _Decoder(json.JSONDecoder):
    parse_array: Callable[..., Any]
    parse_object: Callable[..., Any]

    def __init__(self, max_values: int) -> None:
        super().__init__(object_pairs_hook=_without_repeats, parse_float=_number)
        self._max_values, self._values, self._depth = max_values, 0, 0
        array, mapping = self.parse_array, self.parse_object
        self.parse_array = lambda at, scan, *rest: array(at, self._counting(scan), *rest)
        self.parse_object = lambda at, strict, scan, *rest: mapping(at, strict, self._counting(scan), *rest)
        self.scan_once = json.scanner.py_make_scanner(self)  # type: ignore[attr-defined]

    def _counting(self, scan: Callable[[str, int], Any]) -> Callable[[str, int], Any]:
        def counted(text: str, at: int) -> Any:
            self._values += 1
            self._depth += 1
            if self._values > self._max_values:
                raise ApiError(413, "too_many_values", f"the body has more than {self._max_values:,} values")
            if self._depth > MAX_DEPTH:
                raise ApiError(400, "invalid_json", f"the body is nested more than {MAX_DEPTH} deep")
            value = scan(text, at)
            self._depth -= 1
            return value

        return counted


def _number(text: str) -> float:
    """To JSON Schema 8.0 is an integer, and data frames write integers that way."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:  # One of two captions would be lost without a word.
            raise ApiError(400, "invalid_json", f"the key {key!a:.80} appears twice in one object")
        mapping[key] = value
    return mapping


def decode(body: bytes | bytearray, max_body_bytes: int) -> dict[str, Any]:
    """Read a JSON object in UTF-8, 16 or 32, with or without a byte order mark. Or raise ApiError."""
    try:
        text = body.decode(json.detect_encoding(body), "surrogatepass")
        value = _Decoder(max(max_body_bytes // _BYTES_A_VALUE, _FEWEST_VALUES)).decode(text)
    except UnicodeDecodeError as error:
        problem = f"is not valid {error.encoding.upper()} at byte {error.start:,}"
    except json.JSONDecodeError as error:
        problem = f"is not valid JSON: {error}"
    except ValueError:
        problem = "holds a number with too many digits"
    else:
        if isinstance(value, dict):
            return value
        problem = "must be a JSON object"
    raise ApiError(400, "invalid_json", f"the body {problem}")


_READABLE = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
_ASCII = json.JSONEncoder(allow_nan=False, separators=(",", ":"))


def encode(value: object, large: bool = False, one_line: bool = False) -> bytes:
    """`one_line` escapes all but ASCII, since some clients also end a line at U+0085 and U+2028."""
    encoder, data = _ASCII if one_line else _READABLE, bytearray()
    for piece in encoder.iterencode(value) if large else (encoder.encode(value),):
        data += piece.encode(errors="backslashreplace")  # A lone surrogate becomes its JSON escape.
    return bytes(data)
