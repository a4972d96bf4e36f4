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

class Kernels:
    panel_width: int
    dot_depth: int
    weight_offset: int
    def __init__(self, name: str, threads: int, /) -> None: ...
    def quantize(
        self,
        input: _Floats,
        gain: _Floats | None,
        epsilon: float,
        codes: _Codes,
        scales: _Floats,
        sums: _Ints,
    ) -> None: ...
    def matmul(
        self,
        codes: _Codes,
        scales: _Floats,
        sums: _Ints,
        weights: _Codes,
        weight_scales: _Floats,
        bias: _Floats | None,
        epilogue: Epilogue,
        output: _Floats,
    ) -> None: ...
    def write_kv(self, qkv: _Floats, batch: Batch, rotary: _Floats, pages: NDArray[np.uint8]) -> None: ...
    def attend(
        self, qkv: _Floats, batch: Batch, rotary: _Floats, pages: NDArray[np.uint8], output: _Floats
    ) -> None: ...
