"""MLA's tests run on the CPU, on a GPU's own kernels, and on its portable ones."""

import pytest
import torch

_ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda-portable")]


@pytest.fixture(params=["cpu", *_ON_GPU])
def backend(request):
    """As `device`, for the tests that a choice of kernel can change."""
    if request.param == "cuda-portable":
        request.getfixturevalue("portable")
    return torch.device(request.param.partition("-")[0])
