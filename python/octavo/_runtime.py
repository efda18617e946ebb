"""Calls that concern the library as a whole."""

from __future__ import annotations

from ._native import lib


def check() -> None:
    """Wait for the GPU, then raise the first fault that a kernel has met since the last call.

    A fault is a bad length, offset or page id in device memory. It is raised as a ValueError that
    names the op and the request.
    """
    lib.check()
