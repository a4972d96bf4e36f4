"""Builds transformers' vision modules from a checkpoint, in floats or on the int8 kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from recaption.kernels.backend import Backend
from recaption.kernels.encoder import ACTIVATIONS, TorchEncoderKernels, encoder_kernels
from recaption.models.checkpoint import VISION, Checkpoint
from recaption.models.vision.int8_modules import Int8Layer, Int8Linear, Int8Patches
from recaption.quant.formats.reader import read_finite


@dataclass(frozen=True)
class Modules:
    checkpoint: Checkpoint
    backend: Backend
    is_int8: bool
    dtype: torch.dtype
    """Of all that is in floats."""

    def describe(self) -> str:
        if not self.is_int8:
            return f"torch's {str(self.dtype).removeprefix('torch.')} kernels"
        is_torch = isinstance(encoder_kernels(self.backend), TorchEncoderKernels)
        return "w8a8, with torch's attention" if is_torch else "w8a8"

    def tensor(self, name: str, *shape: int) -> Tensor:
        return read_finite(self.checkpoint, f"{VISION}{name}", *shape).to(self.backend.device, self.dtype)

    def load(self, name: str, build: Callable[[], nn.Module]) -> nn.Module:
        """With its linear layers and convolutions at the tower's precision."""
        module = self._filled(name, build())
        for parent in list(module.modules()) if self.is_int8 else ():
            for child_name, child in parent.named_children():
                if isinstance(child, nn.Linear):
                    setattr(parent, child_name, Int8Linear(self.backend, child))
                elif isinstance(child, nn.Conv2d):
                    setattr(parent, child_name, Int8Patches(self.backend, child))
        return module

    def load_layer(self, name: str, kind: Callable[[Any], nn.Module], config: Any) -> nn.Module:
        with torch.device("meta"):  # Spares the random initialization.
            layer = kind(config)
        layer = self._filled(name, layer)
        return Int8Layer(self.backend, layer, config) if self.is_int8 else layer

    def can_run(self, activation: str) -> bool:
        return not self.is_int8 or activation in ACTIVATIONS

    def _filled(self, name: str, module: nn.Module) -> nn.Module:
        tensors = {
            key: self.tensor(f"{name}.{key}", *each.shape) for key, each in module.state_dict().items()
        }
        module.load_state_dict(tensors, assign=True)
        return module.to(self.backend.device).requires_grad_(False).eval()
