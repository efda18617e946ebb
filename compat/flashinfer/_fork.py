"""ktransformers' fork of FlashInfer puts a count, held on the device, among a call's arguments.

A function finds it where upstream has something else, and the later arguments one place on.
"""

from __future__ import annotations

from typing import Any, TypeGuard

import torch
from torch import Tensor


def is_count(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and not value.is_floating_point()


def signed(indices: Tensor) -> Tensor:
    return indices.view(torch.int32) if indices.dtype is torch.uint32 else indices


def shifted(count: Tensor, *later: Any, defaults: tuple[Any, ...]) -> tuple[Any, ...]:
    """The count, then the later arguments, with a default for each that was left out."""
    pairs = zip(later, defaults, strict=True)
    return signed(count), *(default if value is None else value for value, default in pairs)
