"""Booleans to bit masks."""

from __future__ import annotations

import torch
from torch import Tensor

from ._arguments import as_tensor
from ._native import lib


def pack_bits(
    bits: Tensor,
    *,
    high_bit_first: bool = False,
    indptr: Tensor | None = None,
    out_indptr: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Pack the last axis of `bits`, [n] or [rows, n] of bool or uint8, eight to a uint8.

    The default order is the one that the `allowed` mask of `sample` has.

    Args:
        indptr: Cuts one-dimensional `bits` into segments, each of which starts on a byte. Needs
            `out_indptr`, the segments' bounds in `out`, and `out`.
    """
    if out is None and indptr is None:
        shape = as_tensor("pack_bits", "bits", bits).shape
        out = bits.new_empty((*shape[:-1], *((n + 7) // 8 for n in shape[-1:])), dtype=torch.uint8)
    lib.pack_bits(bits, out, high_bit_first, indptr, out_indptr)
    assert out is not None  # The native call refuses None.
    return out
