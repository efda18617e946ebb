"""The compiled library. Its functions are attributes of `lib`; the first use loads it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

_PATH = Path(__file__).with_name("liboctavo_ffi.so")


@functools.cache
def _module() -> Any:
    # torch comes first so that the library binds to its OpenMP. tvm_ffi is imported this late
    # because its import probes CUDA.
    import torch  # noqa: F401
    import tvm_ffi

    if not _PATH.exists():
        raise ImportError(f"Octavo's compiled library is missing from {_PATH.parent}; reinstall it")
    return tvm_ffi.load_module(str(_PATH))


class _Library:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        function: Callable[..., Any] = _module().get_function(name)
        setattr(self, name, function)
        return function


lib = _Library()


def converted(tensor: object) -> object:
    """A tensor in the form that native calls read, which spares each of them about 0.15 us.

    Only for a tensor that nobody else can resize. It does not tell a call the current stream.
    """
    import tvm_ffi

    return tvm_ffi.from_dlpack(tensor)
