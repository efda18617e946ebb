"""A `device` fixture that runs a GPU twice: as it is, and on the kernel that other GPUs take."""

import pytest
import torch


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("cuda-portable", marks=pytest.mark.gpu),
    ]
)
def device(request):
    name, _, portable = request.param.partition("-")
    if portable:
        request.getfixturevalue("portable")
    return torch.device(name)
