"""Expert parallelism: completing an MoE layer whose experts are spread over the ranks."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from .._arguments import as_tensor
from .._moe import Experts, fused_moe

_OP = "expert_parallel_moe"
# Each part of a packed token starts on such a boundary.
_ALIGNMENT = 16


def expert_parallel_moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    experts: Experts,
    *,
    group: dist.ProcessGroup | None = None,
    tokens_per_rank: int | None = None,
    out: Tensor | None = None,
    scratch: Tensor | None = None,
) -> Tensor:
    """As `octavo.fused_moe` on all ranks' experts together. Every rank of the group calls it.

    No size depends on the routing, so nothing waits for the GPU.

    Args:
        x: [tokens, hidden], float16 or bfloat16.
        experts: This rank's, with their `first` and `total`.
        group: NCCL for GPU tensors, gloo for CPU tensors. By default, all ranks.
        tokens_per_rank: None if all ranks pass the same tokens: one all-reduce follows the layer.
            Otherwise each has its own, at most this many: an all-gather comes before the layer, and
            a reduce-scatter after it.
        out: Dense, as `x`.
        scratch: For the tokens of all ranks together.
    """
    _check(x, expert_ids, expert_weights, experts, out)
    ranks = dist.get_world_size(group)
    if ranks < 1:
        raise ValueError(f"{_OP}: group must include this rank, got one that does not")
    if tokens_per_rank is None:
        out = fused_moe(x, expert_ids, expert_weights, experts, out=out, scratch=scratch)
        if out.numel() > 0:
            dist.all_reduce(out, group=group)
        return out

    tokens, hidden = x.shape
    if tokens > tokens_per_rank:
        raise ValueError(f"{_OP}: x must have at most {tokens_per_rank} tokens, got {tokens}")
    top_k = expert_ids.shape[1]
    parts = [(x.dtype, hidden), (torch.int64, top_k), (torch.float32, top_k)]
    sizes = [-(-dtype.itemsize * width // _ALIGNMENT) * _ALIGNMENT for dtype, width in parts]

    def unpacked(packed: Tensor) -> list[Tensor]:
        pieces = zip(packed.split_with_sizes(sizes, 1), parts, strict=True)
        return [piece.view(dtype)[:, :width] for piece, (dtype, width) in pieces]

    # With all bits set, the ids of the padding are -1.
    sent = x.new_full((tokens_per_rank, sum(sizes)), 255, dtype=torch.uint8)
    for place, part in zip(unpacked(sent[:tokens]), (x, expert_ids, expert_weights), strict=True):
        place.copy_(part)
    received = sent.new_empty((ranks * tokens_per_rank, sum(sizes)))
    ours = x.new_empty((tokens_per_rank, hidden))
    if ours.numel() > 0:
        dist.all_gather_into_tensor(received, sent, group=group)
        all_x, all_ids, all_weights = unpacked(received)
        shares = fused_moe(all_x, all_ids, all_weights, experts, scratch=scratch)
        dist.reduce_scatter_tensor(ours, shares, group=group)
    return ours[:tokens] if out is None else out.copy_(ours[:tokens])


def _check(x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, out: Tensor | None) -> None:
    """What the packing and the collectives would hide from the native checks."""
    floats = (torch.bfloat16, torch.float16, torch.float32)
    if as_tensor(_OP, "x", x).ndim != 2:
        raise ValueError(f"{_OP}: x must have shape [*, *], got {list(x.shape)}")
    choices = (len(x), *as_tensor(_OP, "expert_ids", ids).shape[-1:])
    for name, tensor, dtypes, shape in (
        ("x", x, floats[:2], x.shape),
        ("expert_ids", ids, (torch.int32, torch.int64), choices),
        ("expert_weights", weights, floats, choices),
        ("out", x if out is None else out, (x.dtype,), x.shape),
    ):
        if as_tensor(_OP, name, tensor).dtype not in dtypes:
            wanted = " or ".join(map(str, dtypes))
            raise TypeError(f"{_OP}: {name} must have dtype {wanted}, got {tensor.dtype}")
        if tensor.shape != shape or tensor.ndim != 2:
            raise ValueError(
                f"{_OP}: {name} must have shape {list(shape)}, got {list(tensor.shape)}"
            )
        if tensor.device != x.device:
            raise ValueError(f"{_OP}: {name} must be on {x.device}, got {tensor.device}")
    if out is not None and not out.is_contiguous():
        raise ValueError(f"{_OP}: out must be contiguous, got a strided view")
    if isinstance(experts, Experts) and experts.total is None:
        raise ValueError(f"{_OP}: experts.total must be the experts of all ranks, got None")
