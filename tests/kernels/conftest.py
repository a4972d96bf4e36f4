import pytest
import torch

from recaption.kernels.choice import choose_backend
from tests.engines import KERNEL_SETS, TRITON
from tests.kernels.on_card import OnCard


@pytest.fixture(params=[*KERNEL_SETS, TRITON])
def backend(request):
    torch.manual_seed(0)
    if request.param == "triton" and torch.cuda.is_available():
        return OnCard(choose_backend("cuda", "triton", threads=1))
    return choose_backend("cpu", request.param, threads=3)
