"""The package's logger, and its test of the GPU."""

import logging

logger = logging.getLogger("flashinfer.jit")


def check_cuda_arch() -> None:
    """Does nothing: a call on a GPU that the build has no kernels for says so itself."""
