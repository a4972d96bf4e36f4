"""Measuring instruments: arms side by side, throughput sweeps and single kernels, and their reports."""

__all__: list[str] = []
