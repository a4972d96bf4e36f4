"""A vision transformer, run a tile at a time and only as deep as its features are taken."""

import importlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from recaption.errors import InputError
from recaption.models.vision.modules import Modules

# For each type of vision config, its package in transformers and the start of its classes' names.
_TOWERS = {
    "clip_vision_model": ("clip", "CLIP"),
    "siglip_vision_model": ("siglip", "Siglip"),
    "idefics3": ("idefics3", "Idefics3"),
    "idefics3_vision": ("idefics3", "Idefics3"),
    "smolvlm_vision": ("smolvlm", "SmolVLM"),
}


def from_transformers(package: str, name: str) -> Any:
    return getattr(importlib.import_module(f"transformers.models.{package}.modeling_{package}"), name)


class Tower:
    def __init__(self, config: Any, modules: Modules, depths: Sequence[int] | None = None) -> None:
        """`depths` index transformers' `hidden_states`. Without them, it gives the final norm's output."""
        if config.model_type not in _TOWERS:
            raise InputError(f"a vision tower of type {config.model_type!r} is not supported")
        if not modules.can_run(config.hidden_act):
            raise InputError(f"a vision tower with {config.hidden_act!r} needs --tower-precision w16a16")
        states = config.num_hidden_layers + 1
        if not all(-states <= depth < states for depth in depths or ()):
            raise InputError(f"the vision tower's {states - 1} layers have no feature layer {depths}")
        self._depths = [depth % states for depth in depths or [-1]]
        package, stem = _TOWERS[config.model_type]
        config._attn_implementation = "sdpa"
        self.side: int = config.image_size // config.patch_size
        self.rows: int = self.side**2 + (package == "clip")

        def norm(name: str) -> nn.Module:
            return modules.load(
                f"tower.{name}", partial(nn.LayerNorm, config.hidden_size, config.layer_norm_eps)
            )

        embeddings = from_transformers(package, f"{stem}VisionEmbeddings")
        self._embeddings = modules.load("tower.embeddings", partial(embeddings, config))
        mask = torch.ones((1, self.side, self.side), dtype=torch.bool, device=modules.backend.device)
        self._masks = (mask,) if package in ("idefics3", "smolvlm") else ()
        self._first_norm = norm("pre_layrnorm") if package == "clip" else nn.Identity()
        layer = from_transformers(package, f"{stem}EncoderLayer")
        self._layers = [
            modules.load_layer(f"tower.encoder.layers.{index}", layer, config)
            for index in range(max(self._depths))
        ]
        self._last_norm = nn.Identity() if depths else norm("post_layernorm")

    def __call__(self, tile: Tensor) -> Tensor:
        """From [channel, y, x] to [1, rows, features]."""
        hidden = self._first_norm(self._embeddings(tile[None], *self._masks))
        taken = {}
        for depth, layer in enumerate(self._layers):
            if depth in self._depths:
                taken[depth] = hidden.clone()
            hidden = layer(hidden, None)
        features = [taken.get(depth, hidden) for depth in self._depths]
        normed: Tensor = self._last_norm(torch.cat(features, -1) if len(features) > 1 else features[0])
        return normed
