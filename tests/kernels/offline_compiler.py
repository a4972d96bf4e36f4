"""Compiles whatever the back end launches, for a chip that is not there, and runs nothing."""

from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction


class AbsentCard:
    def __init__(self, architecture):
        self._architecture = architecture

    def get_current_device(self):
        return self._architecture  # Triton keeps one cache of kernels a device.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self._architecture, 32)


def compile_launches(architecture):
    """From now on a launch only compiles, and adds its kernel to the list that this returns."""
    kernels, run = [], JITFunction.run

    def compile_only(function, *args, warmup, **options):
        kernel = run(function, *args, warmup=True, **options)
        if kernel not in kernels:
            kernels.append(kernel)

    driver.set_active(AbsentCard(architecture))
    JITFunction.run = compile_only
    return kernels
