"""Calls that concern the library as a whole."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ._native import lib


def check(*, wait: bool = True) -> None:
    """Wait for the GPU, then raise the first fault that a kernel has met since the last call.

    A fault is a bad length, offset or page id in device memory. It is raised as a ValueError that
    names the op and the request.

    With `wait=False` it costs next to nothing, and sees only faults that have arrived from ops that
    keep no state: those of an `Attention` or `MLA` object come from its own next plan.
    """
    lib.check(wait)


@contextlib.contextmanager
def portable_kernels() -> Iterator[None]:
    """OCTAVO_PORTABLE=1 for a while, in every thread. Plan and run on the same side of it."""
    before = bool(lib.force_portable(True))
    try:
        yield
    finally:
        lib.force_portable(before)
