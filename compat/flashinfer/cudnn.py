"""Prefill with cuDNN's conventions. See `octavo.attend`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import octavo

from ._masks import offsets
from ._options import as_bytes, factor, logit_scale, output_for


def cudnn_batch_prefill_with_kv_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    scale: float,
    workspace_buffer: Tensor,
    *,
    max_token_per_sequence: int,
    max_sequence_kv: int,
    actual_seq_lens_q: Tensor | None = None,
    actual_seq_lens_kv: Tensor | None = None,
    block_tables: Tensor | None = None,
    causal: bool,
    return_lse: bool,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    batch_offsets_q: Tensor | None = None,
    batch_offsets_o: Tensor | None = None,
    batch_offsets_k: Tensor | None = None,
    batch_offsets_v: Tensor | None = None,
    batch_offsets_stats: Tensor | None = None,
    batch_offsets_units: str = "elements",
    out: Tensor | None = None,
    lse: Tensor | None = None,
    is_cuda_graph_compatible: bool = False,
    backend: str | None = None,
    o_data_type: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Queries are packed. The output has their rows, and a value has its key's row.

    The LSE is [requests, max_token_per_sequence, heads], in base e; with `batch_offsets_stats` its
    rows are packed as the queries are.
    """
    if batch_offsets_units not in ("elements", "tokens"):
        found = batch_offsets_units
        raise ValueError(f'batch_offsets_units must be "elements" or "tokens", got {found!r}')

    def indptr(side: str, starts: Tensor | None, lengths: Tensor | None, rows: Tensor) -> Tensor:
        if starts is not None:
            starts = starts.flatten()
            return starts if batch_offsets_units == "tokens" else starts // rows.stride(0)
        if lengths is None:
            raise ValueError(f"the lengths or the offsets of {side} must be given")
        return offsets(lengths.flatten())

    qo_indptr = indptr("q", batch_offsets_q, actual_seq_lens_q, q)
    kv_lens = None if actual_seq_lens_kv is None else actual_seq_lens_kv.flatten()
    keys: dict[str, Any] = {"page_table": block_tables, "layout": "HND"}
    if block_tables is None:
        keys = {"kv_indptr": indptr("k", batch_offsets_k, kv_lens, k_cache)}
    out, packed_lse = octavo.attend(
        q,
        (k_cache, v_cache),
        qo_indptr,
        kv_lens,
        causal=causal,
        scratch=as_bytes(workspace_buffer),
        out=output_for(q, v_cache, o_data_type) if out is None else out,
        return_lse=True,
        scale=logit_scale(q, scale, q_scale),
        k_scale=factor(k_scale),
        v_scale=factor(v_scale),
        **keys,
    )
    if not return_lse:
        return out, None
    shape = len(qo_indptr) - 1, max_token_per_sequence, q.shape[1]
    if lse is None:
        lse = packed_lse.new_empty(shape)
    elif lse.shape != shape:
        raise ValueError(f"lse must have shape {list(shape)}, got {list(lse.shape)}")
    if batch_offsets_stats is not None:
        lse.view(-1, shape[2])[: len(q)] = packed_lse[: shape[0] * shape[1]]
    elif len(q) > 0:
        qo_indptr = qo_indptr.to(q.device)
        rows = qo_indptr[:-1, None] + torch.arange(max_token_per_sequence, device=q.device)
        lse.copy_(packed_lse[rows.clamp(0, len(q) - 1)])
        lse.masked_fill_((rows >= qo_indptr[1:, None])[..., None], -torch.inf)
    return out, lse
