"""How tensors cross into the native kernels, and back."""

import gc

import psutil
import pytest
import torch

from recaption.kernels import _native
from recaption.kernels.backend import Int8Rows, RmsNorm, RowFormat
from recaption.kernels.choice import choose_backend
from recaption.kernels.matrices import Int8Matrix


@pytest.fixture
def cpu():
    return choose_backend("cpu", "auto", 1)


def ones(cpu, channels=4, gated=False):
    return cpu.pack(Int8Matrix(torch.ones(channels, 64).char(), torch.ones(channels)), gated=gated)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.T,
        lambda x: x[5:9],
        lambda x: x[::2, 3:70],
        lambda x: x[7:8, 10:],
        lambda x: x[:1].expand(3, -1),
        lambda x: x[:0],
        torch.nn.Parameter,
    ],
)
def test_a_view_reads_like_its_copy(cpu, view):
    x = view(torch.randn(128, 128))
    norm = RmsNorm(torch.rand(2 * x.shape[1])[::2], 1e-5)
    copied = cpu.quantize(x.detach().clone().contiguous(), norm._replace(gain=norm.gain.contiguous()))
    assert all(map(torch.equal, cpu.quantize(x, norm), copied))


@pytest.mark.parametrize(
    ("x", "problem"),
    [
        (torch.ones(1, 64).numpy(), "is not a tensor"),
        (torch.ones(1, 64).half(), "has the wrong type"),
        (torch.ones(1, 64).int(), "has the wrong type"),
        (torch.ones(64), "has the wrong number of dimensions"),
    ],
)
def test_other_inputs_are_refused(cpu, x, problem):
    with pytest.raises(TypeError, match=f"the input {problem}"):
        cpu.quantize(x)


@pytest.mark.parametrize(
    ("width", "norm", "form", "problem"),
    [
        (0, None, RowFormat(), "groups do not divide"),
        (64, None, RowFormat(group_size=48), "groups do not divide"),
        (64, None, RowFormat(group_size=128), "groups do not divide"),
        (64, RmsNorm(torch.ones(63), 0.1), RowFormat(), "differ in width"),
        (64, None, RowFormat(False, order=torch.arange(1, 65).int()), "must hold columns"),
        (64, None, RowFormat(False, order=torch.arange(-1, 63).int()), "must hold columns"),
    ],
)
def test_a_format_that_does_not_fit_is_refused(cpu, width, norm, form, problem):
    with pytest.raises(ValueError, match=problem):
        cpu.quantize(torch.ones(2, width), norm, form)


def test_a_sum_that_could_not_land_in_place_is_refused(cpu):
    rows = cpu.quantize(torch.ones(2, 64))
    with pytest.raises(TypeError, match="add_to is not contiguous"):
        ones(cpu)(rows, torch.ones(4, 2).T)
    for shape, problem in [((3, 4), "row counts"), ((2, 3), "channel counts")]:
        with pytest.raises(ValueError, match=problem):
            ones(cpu)(rows, torch.ones(shape))
    with pytest.raises(ValueError, match="gated"):
        ones(cpu, gated=True)(rows, torch.ones(2, 2))
    with pytest.raises(ValueError, match="row counts"):
        ones(cpu)(Int8Rows(rows.codes, rows.scales, rows.sums[:1]))


def test_results_outlive_the_kernels_and_are_freed_with_their_last_view():
    cpu = choose_backend("cpu", "auto", 1)
    rows = Int8Rows(torch.ones(256, 64).char(), torch.ones(256, 1), torch.full((256, 1), 64).int())
    matmul = ones(cpu, 4096)  # 4 MiB a result.
    kept, before = matmul(rows)[-1], psutil.Process().memory_info().rss
    for _ in range(50):
        matmul(rows._replace(scales=rows.scales * 2))
    assert psutil.Process().memory_info().rss - before < 100 << 20
    del cpu, matmul
    gc.collect()
    assert kept.tolist() == [64] * 4096


def test_a_torch_without_the_exchange_api_is_named(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    with pytest.raises(ImportError, match="this torch lacks"):
        _native.Kernels("portable", 1)
