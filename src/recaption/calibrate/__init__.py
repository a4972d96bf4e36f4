"""The quantize job: calibration text, layer-by-layer GPTQ, and scoring."""

__all__: list[str] = []
