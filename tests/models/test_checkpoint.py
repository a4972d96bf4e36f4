import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from recaption import EngineArgs
from recaption.engine.identity import identify_model
from recaption.errors import InputError
from recaption.models import checkpoint
from recaption.models.checkpoint import Checkpoint
from tests.tiny import log_probabilities, refusal, save_tiny_model


@pytest.fixture
def tensors(tiny_model, tmp_path):
    """The tiny model's weights, with its other files in `tmp_path`."""
    shutil.copytree(tiny_model, tmp_path, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    return {name: tensor.clone() for name, tensor in load_file(tiny_model / "model.safetensors").items()}


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_pickled_shards_load_as_safetensors_do(tiny_model, tmp_path, tensors, monkeypatch, zipped):
    monkeypatch.setattr(checkpoint, "_REMAP_BYTES", 200_000)
    homes = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(tensors)}
    for home in set(homes.values()):
        shard = {name: tensor for name, tensor in tensors.items() if homes[name] == home}
        torch.save(shard, tmp_path / home, _use_new_zipfile_serialization=zipped)
    (tmp_path / "training_args.bin").write_text("not weights")
    assert log_probabilities(tmp_path).equal(log_probabilities(tiny_model))

    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    (tmp_path / "pytorch_model-1.bin").unlink()
    assert refusal(tmp_path, "pytorch_model-1.bin is missing")


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
@pytest.mark.parametrize("size", [0, 300, 400_000])
def test_a_cut_pickle_is_named(tmp_path, tensors, zipped, size):
    torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    os.truncate(tmp_path / "pytorch_model.bin", size)
    assert refusal(tmp_path, "pytorch_model.bin is cut short")


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_code_in_a_pickle_is_never_run(tmp_path, tensors):
    torch.save(tensors | {"extra": MakesFolder(tmp_path / "made")}, tmp_path / "pytorch_model.bin")
    assert identify_model(EngineArgs(str(tmp_path))).precision == "w8a8kv8"
    assert refusal(tmp_path, "pytorch_model.bin .*not a pickle of tensors alone")
    assert not (tmp_path / "made").exists()


def test_a_missing_shard_and_a_second_set_of_weights_are_named(tiny_model, tmp_path):
    save_tiny_model(tmp_path, shard_size="200KB")
    first = min(tmp_path.glob("*.safetensors"))
    first.unlink()
    with pytest.raises(InputError, match=f"{first} is missing"):
        Checkpoint(tmp_path)
    shutil.copy(tiny_model / "model.safetensors", tmp_path)
    with pytest.raises(InputError, match=r"is also in model\.safetensors"):
        Checkpoint(tmp_path)
