import pytest
import torch

from recaption.errors import InputError
from recaption.kernels import choice
from recaption.kernels.choice import choose_backend, find_device, worker_device


@pytest.fixture
def cards(monkeypatch):
    def install(count, capability=(9, 0)):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")

    return install


def test_auto_takes_a_card_unless_the_kernels_are_a_cpus(cards):
    cards(2)
    assert find_device("auto") == torch.device("cuda", 0)
    assert choose_backend("auto", "portable", 1).device.type == "cpu"


@pytest.mark.parametrize(
    ("count", "capability", "device", "kernels", "cause"),
    [
        (0, None, "cuda", "auto", "device cuda is not available on this machine: .*CUDA"),
        (2, (9, 0), "cuda:2", "auto", "the last is cuda:1"),
        (1, (7, 5), "auto", "auto", "Tesla T4 has compute capability 7.5, .* need 8.0"),
        (1, (9, 0), "cuda", "avx2", "no avx2 kernels for cuda:0"),
        (1, (9, 0), "auto", "auto", "need Triton 3.6 or newer: pip install"),
    ],
)
def test_what_cannot_run_is_refused_and_never_moved_to_the_cpu(
    cards, monkeypatch, count, capability, device, kernels, cause
):
    cards(count, capability)
    monkeypatch.setattr(choice.importlib.util, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=cause):
        choose_backend(device, kernels, 1)


def test_a_card_that_torch_cannot_use_is_not_passed_over_in_silence(cards, monkeypatch, caplog):
    cards(0)
    monkeypatch.setattr(choice, "_has_nvidia_card", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert find_device("auto").type == "cpu"
    assert "running on the CPU, though this machine has an NVIDIA card" in caplog.text


@pytest.mark.parametrize(
    ("count", "name", "rank", "each", "expected"),
    [
        (8, "auto", 5, 1, "cuda:5"),
        (8, "cuda", 3, 2, "cuda:6"),
        (8, "cuda:1", 5, 1, "cuda:1"),
        (8, "cpu", 5, 1, "cpu"),
        (8, "auto", None, 1, "auto"),
        (2, "cuda", 3, 2, "cuda"),
        (1, "auto", 5, 1, "auto"),
        (0, "auto", 5, 1, "auto"),
    ],
)
def test_a_worker_takes_its_own_card_where_it_sees_several(cards, count, name, rank, each, expected):
    cards(count)
    assert worker_device(name, "auto", rank, each) == expected


def test_a_worker_past_the_last_card_is_refused(cards):
    cards(4)
    with pytest.raises(InputError, match="would take cuda:4, and it sees 4 cards"):
        worker_device("auto", "auto", 4, 1)
