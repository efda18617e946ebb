"""The `skip_ops` of `autotune`, by FlashInfer's names for its tunable ops."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from contextvars import ContextVar

import torch

from octavo import _tuning

GEMM = frozenset({"fp8_gemm"})
MOE = frozenset({"trtllm::fused_moe::gemm1", "trtllm::fused_moe::gemm2"})

_skipped: ContextVar[frozenset[str]] = ContextVar("skip_ops", default=frozenset())


@contextlib.contextmanager
def skipping(names: str | Collection[str] | None) -> Iterator[None]:
    token = _skipped.set(_skipped.get().union([names] if isinstance(names, str) else names or ()))
    try:
        yield
    finally:
        _skipped.reset(token)


def untuned_if_skipped(names: frozenset[str]) -> contextlib.AbstractContextManager[None]:
    """A compiled call is never skipped: the compiler cannot read a context variable."""
    if torch.compiler.is_compiling() or names.isdisjoint(_skipped.get()):
        return contextlib.nullcontext()
    return _tuning.switched(on=False)
