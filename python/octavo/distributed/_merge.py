"""Decode context parallelism: merging what each rank found among its share of the keys."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from .._arguments import as_tensor
from .._merge import merge_states

# Each head's values start on such a boundary, so that the merge loads whole words.
_ALIGNMENT = 16


def merge_ranks(
    v: Tensor,
    lse: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    scatter_heads: bool = False,
    out: tuple[Tensor, Tensor] | None = None,
    lse_base2: bool = False,
) -> tuple[Tensor, Tensor]:
    """Merge the attention states of all ranks in one collective. Returns the values and the LSE.

    Every rank of the group calls this with the same shapes. States are merged in the order of the
    ranks, so all ranks get the same bits.

    Args:
        v: This rank's attention output, [rows, heads, dim].
        lse: Its log-sum-exp, float32 [rows, heads]; -inf where the rank saw no key.
        group: NCCL for GPU tensors, gloo for CPU tensors. By default, all ranks.
        scatter_heads: Rank r gets only the r-th of equal shares of the heads, as tensor
            parallelism wants next. That divides the traffic by the number of ranks.
        out: Where to write the values and the LSE.
        lse_base2: Every LSE is in base 2, not e.
    """
    _check_state(as_tensor("merge_ranks", "v", v), as_tensor("merge_ranks", "lse", lse))
    ranks = dist.get_world_size(group)
    if ranks < 1:
        raise ValueError("merge_ranks: group must include this rank, got one that does not")
    shares = ranks if scatter_heads else 1
    rows, heads, dim = v.shape
    if heads % shares != 0:
        raise ValueError(f"merge_ranks: the heads must divide among {ranks} ranks, got {heads}")

    # A head's LSE travels behind its values.
    value_bytes = dim * v.element_size()
    lse_at = -(-value_bytes // _ALIGNMENT) * _ALIGNMENT
    shape = (rows, heads // shares, lse_at + _ALIGNMENT)

    def state_in(packed: Tensor) -> tuple[Tensor, Tensor]:
        values = packed[..., :value_bytes].view(v.dtype)
        lses = packed[..., lse_at:].view(torch.float32)[..., 0]
        return values.transpose(0, 1), lses.transpose(0, 1)

    sent = v.new_empty((shares, *shape), dtype=torch.uint8)
    received = v.new_empty((ranks, *shape), dtype=torch.uint8)
    for place, part in zip(state_in(sent), (v, lse), strict=True):
        place.copy_(part.unflatten(1, (shares, shape[1])))
    if sent.numel() > 0:
        exchange = dist.all_to_all_single if scatter_heads else dist.all_gather_into_tensor
        exchange(received, sent, group=group)
    return merge_states(*state_in(received), out=out, lse_base2=lse_base2)


def _check_state(v: Tensor, lse: Tensor) -> None:
    """What the packing would hide from the native checks."""
    if v.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise TypeError(
            f"merge_ranks: v must have dtype float32, float16 or bfloat16, got {v.dtype}"
        )
    if lse.dtype != torch.float32:
        raise TypeError(f"merge_ranks: lse must have dtype float32, got {lse.dtype}")
    if v.ndim != 3:
        raise ValueError(f"merge_ranks: v must have shape [*, *, *], got {list(v.shape)}")
    if lse.shape != v.shape[:2]:
        wanted = list(v.shape[:2])
        raise ValueError(f"merge_ranks: lse must have shape {wanted}, got {list(lse.shape)}")
    if lse.device != v.device:
        raise ValueError(f"merge_ranks: lse must be on {v.device}, got {lse.device}")
