"""The few argument checks that must come before the native call, which makes all the others.

Outputs are allocated with `size=`: torch takes a microsecond longer over a shape given by position.
"""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import TypeVar

import torch
from torch import Tensor

KvCache = Tensor | Sequence[Tensor]
_Item = TypeVar("_Item")


def as_tensor(op: str, name: str, value: object) -> Tensor:
    """For an argument after which an output is allocated."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, got {type(value).__name__}")
    return value


def new_like(op: str, name: str, value: object) -> Tensor:
    """A dense output with the shape, dtype and device of an argument."""
    return torch.empty_like(as_tensor(op, name, value), memory_format=torch.contiguous_format)


def result_width(k: object, most: int) -> int:
    """The columns of an output for the k best. A bad k gets none, and the native call's error."""
    return int(k) if isinstance(k, (int, Integral)) and 0 <= int(k) <= most else 0


def as_pair(op: str, out: tuple[_Item, _Item] | None) -> tuple[_Item | None, _Item | None]:
    """For the `out` of an op with two results."""
    if out is None:
        return None, None
    if not isinstance(out, tuple | list) or len(out) != 2:
        raise TypeError(f"{op}: out must be a pair of tensors, got {type(out).__name__}")
    return out


def is_hnd(op: str, layout: str) -> bool:
    if layout not in ("NHD", "HND"):
        raise ValueError(f'{op}: layout must be "NHD" or "HND", got {layout!r}')
    return layout == "HND"


def split_cache(op: str, kv_cache: KvCache) -> tuple[Tensor, Tensor | None]:
    """The keys and values, or the one tensor that holds both and None."""
    # Failing the second test takes several times as long as the first.
    if type(kv_cache) is not tuple and isinstance(kv_cache, Tensor):
        return kv_cache, None
    try:
        k, v = kv_cache
    except (TypeError, ValueError):
        found = type(kv_cache).__name__
        raise TypeError(f"{op}: kv_cache must be a tensor or a (k, v) pair, got {found}") from None
    return k, v
