"""Read a Hugging Face checkpoint's tensors, one at a time."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from recaption.errors import InputError
from recaption.models.files import weight_files


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Path] = {}
        for path in weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    self._files.update(dict.fromkeys(file.keys(), path))
            except (SafetensorError, OSError) as error:
                raise InputError(f"{path} is cut short, corrupt or unreadable: {error}") from error

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, *shape: int) -> Tensor:
        """A view of the file, mapped until it is dropped: copy what is to be kept."""
        if name not in self._files:
            raise InputError(f"the weights in {self._folder} lack the tensor {name}")
        path = self._files[name]
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise InputError(
                f"{path}: {name} is {tensor.dtype}; give the plain model, which is quantized on load"
            )
        if tensor.shape != shape:
            raise InputError(
                f"{path}: {name} has shape {list(tensor.shape)}, but the config implies {list(shape)}"
            )
        return tensor
