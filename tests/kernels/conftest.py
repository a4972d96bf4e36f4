import pytest
import torch

from recaption.kernels.choice import choose_backend
from tests.engines import KERNEL_SETS


@pytest.fixture(params=KERNEL_SETS)
def backend(request):
    torch.manual_seed(0)
    return choose_backend("cpu", request.param, threads=3)
