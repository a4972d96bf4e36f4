"""Choose a back end, once. A choice that cannot run is an error, never a quiet fallback."""

import torch

from recaption.errors import InputError
from recaption.kernels.backend import Backend
from recaption.kernels.reference import ReferenceBackend


def choose_backend(device_name: str, kernels: str, threads: int) -> Backend:
    device = _find_device(device_name)
    if kernels == "reference":
        return ReferenceBackend(device)
    if device.type != "cpu":
        raise InputError(
            f"there are no native kernels for {device}: use --device cpu, or --kernels reference (slow)"
        )
    try:
        from recaption.kernels import _native
        from recaption.kernels.cpu import CpuBackend
    except ImportError as error:
        raise InputError(
            f"the compiled CPU kernels are missing ({error}): reinstall recaption, "
            "or use --kernels reference (slow)"
        ) from error
    supported = _native.supported()
    if kernels not in ("auto", *supported):
        raise InputError(f"this CPU cannot run the {kernels} kernels; it has {', '.join(supported)}")
    return CpuBackend(supported[0] if kernels == "auto" else kernels, threads)


def _find_device(name: str) -> torch.device:
    try:
        device = torch.device("cpu" if name == "auto" else name)
    except RuntimeError as error:
        raise InputError(f"unknown device {name!r}; try auto, cpu or cuda") from error
    if device.type != "cpu":
        present = torch.accelerator.current_accelerator(check_available=True)
        if (
            present is None
            or present.type != device.type
            or (device.index or 0) >= torch.accelerator.device_count()
        ):
            raise InputError(f"device {name} is not available on this machine")
    return device
