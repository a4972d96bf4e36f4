import enum

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]
_Codes = NDArray[np.int8]
_Ints = NDArray[np.int32]

def supported() -> list[str]: ...

class Epilogue(enum.Enum):
    STORE = 0
    ADD = 1
    GATE = 2

class Batch:
    def __init__(self, positions: _Ints, sequences: _Ints, page_table: _Ints, /) -> None: ...

class Format(enum.Enum):
    INT8 = 0
    INT4 = 1
    FLOAT_GROUPS = 2

class PackedMatrix: ...

class CacheLayer:
    def __init__(
        self,
        pages: NDArray[np.uint8],
        rotary: _Floats,
        bits: int,
        window: int,
        epsilon: float,
        query_gain: _Floats | None,
        key_gain: _Floats | None,
        key_centre: _Floats | None,
        key_smoothing: _Floats | None,
    ) -> None: ...

class Kernels:
    panel_width: int
    dot_depth: int
    weight_offset: int
    native_seconds: float
    def __init__(self, name: str, threads: int, /) -> None: ...
    def int8_ceiling(self) -> float: ...
    def read_bandwidth(self, buffer: NDArray[np.uint8]) -> float: ...
    def quantize(
        self,
        input: _Floats,
        gain: _Floats | None,
        epsilon: float,
        rotated: bool,
        order: _Ints | None,
        codes: _Codes,
        scales: _Floats,
        sums: _Ints,
    ) -> None: ...
    def packed(
        self,
        format: Format,
        panels: _Codes,
        depth: int,
        group_size: int,
        scales: _Floats | None,
        offsets: _Floats | None,
        bias: _Floats | None,
    ) -> PackedMatrix: ...
    def matmul(
        self,
        codes: _Codes,
        scales: _Floats,
        sums: _Ints,
        matrix: PackedMatrix,
        epilogue: Epilogue,
        output: _Floats,
    ) -> None: ...
    def write_kv(self, layer: CacheLayer, qkv: _Floats, batch: Batch) -> None: ...
    def attend(self, layer: CacheLayer, qkv: _Floats, batch: Batch, output: _Floats) -> None: ...
