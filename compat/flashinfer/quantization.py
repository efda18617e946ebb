"""Packing booleans into bits."""

from __future__ import annotations

import torch
from torch import Tensor

import octavo


def _is_big(bitorder: str) -> bool:
    if bitorder not in ("big", "little"):
        raise ValueError(f'bitorder must be "big" or "little", got {bitorder!r}')
    return bitorder == "big"


def packbits(x: Tensor, bitorder: str = "big") -> Tensor:
    """See `octavo.pack_bits`."""
    return octavo.pack_bits(x.bool().contiguous(), high_bit_first=_is_big(bitorder))


def segment_packbits(x: Tensor, indptr: Tensor, bitorder: str = "big") -> tuple[Tensor, Tensor]:
    """The bytes, and the int32 bounds of the segments in them. Waits for the GPU to size them."""
    big = _is_big(bitorder)
    out_indptr = torch.zeros_like(indptr, dtype=torch.int32)
    out_indptr[1:] = ((indptr.diff() + 7) // 8).cumsum(0)
    out = x.new_empty(max(int(out_indptr[-1]), 0), dtype=torch.uint8)
    bits = x.bool().contiguous()
    octavo.pack_bits(bits, high_bit_first=big, indptr=indptr, out_indptr=out_indptr, out=out)
    return out, out_indptr
