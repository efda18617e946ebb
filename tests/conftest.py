"""One suite for every back end: a test that takes `device` runs on the CPU and on a GPU."""

import zlib

import pytest
import torch

import octavo
from octavo._runtime import portable_kernels


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def portable():
    """Runs the GPU as the least capable of the supported ones."""
    with portable_kernels():
        yield


@pytest.fixture(autouse=True)
def _seeded_and_free_of_faults(request):
    on_gpu = request.node.get_closest_marker("gpu") is not None
    if on_gpu and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    torch.manual_seed(zlib.crc32(request.node.name.encode()))
    yield
    if on_gpu:
        octavo.check()
        # A few references take gigabytes, which other workers of a parallel run would miss.
        if torch.cuda.memory_reserved() > 1 << 30:
            torch.cuda.empty_cache()
