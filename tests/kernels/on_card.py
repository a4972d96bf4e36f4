"""Lets the kernel suite, whose tensors are on the CPU, drive a back end on a GPU."""

import dataclasses

import torch


def moved(value, device):
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(moved(each, device) for each in value))
    if dataclasses.is_dataclass(value):
        return dataclasses.replace(value, **{name: moved(each, device) for name, each in vars(value).items()})
    return value


class OnCard:
    """Stands for a back end, or for a product or cache that one made."""

    def __init__(self, inner):
        self._inner = inner

    def __getattr__(self, name):
        value = getattr(self._inner, name)
        return OnCard(value) if callable(value) else value

    def __call__(self, *args, add_to=None, **options):
        if add_to is not None:
            options["add_to"] = add_to.cuda()
        result = self._inner(*(moved(each, "cuda") for each in args), **options)
        if add_to is not None:
            assert result is options["add_to"]
            return add_to.copy_(result)
        return OnCard(result) if callable(result) or hasattr(result, "attend") else moved(result, "cpu")
