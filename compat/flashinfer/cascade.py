"""Merging attention states, and attention over levels of shared keys. Every LSE is in base 2."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import octavo

from ._options import DType, KvCache, refuse, window
from .prefill import BatchPrefillWithPagedKVCacheWrapper


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    """See `octavo.merge_state`."""
    return octavo.merge_state(v_a, s_a.float(), v_b, s_b.float(), lse_base2=True)


def merge_state_in_place(
    v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None
) -> None:
    """Merges the other state into `v` and `s`, in the rows where `mask` is true."""
    octavo.merge_state(v, s, v_other, s_other.float(), out=(v, s), mask=mask, lse_base2=True)


def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """See `octavo.merge_states`."""
    return octavo.merge_states(v, s.float(), lse_base2=True)


class MultiLevelCascadeAttentionWrapper:
    """A paged prefill wrapper for each level, from the most widely shared keys to a query's own."""

    def __init__(
        self,
        num_levels: int,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indices_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_last_page_len_buf_arr: Sequence[Tensor] | None = None,
    ) -> None:
        if num_levels < 1:
            raise ValueError(f"num_levels must be positive, got {num_levels}")
        self._use_cuda_graph = use_cuda_graph
        self._batch_prefill_wrappers = [
            BatchPrefillWithPagedKVCacheWrapper(
                float_workspace_buffer, kv_layout, use_cuda_graph, *buffers
            )
            for buffers in _by_level(
                num_levels,
                *(qo_indptr_buf_arr, paged_kv_indptr_buf_arr),
                *(paged_kv_indices_buf_arr, paged_kv_last_page_len_buf_arr),
            )
        ]

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._use_cuda_graph

    def reset_workspace_buffer(
        self, float_workspace_buffer: Tensor, int_workspace_buffers: Sequence[Tensor]
    ) -> None:
        """Takes effect at the next plan."""
        for level, ints in zip(self._batch_prefill_wrappers, int_workspace_buffers, strict=True):
            level.reset_workspace_buffer(float_workspace_buffer, ints)

    def plan(
        self,
        qo_indptr_arr: Sequence[Tensor],
        paged_kv_indptr_arr: Sequence[Tensor],
        paged_kv_indices_arr: Sequence[Tensor],
        paged_kv_last_page_len: Sequence[Tensor],
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DType = "float16",
        kv_data_type: DType | None = None,
    ) -> None:
        """Only the last level is causal. A level does not know its keys' places in a sequence."""
        levels = self._batch_prefill_wrappers
        if len(levels) > 1 and pos_encoding_mode != "NONE":
            refuse("a cascade with pos_encoding_mode", pos_encoding_mode)
        if len(levels) > 1 and window(window_left) >= 0:
            refuse("a cascade with window_left", window_left)
        arrays = qo_indptr_arr, paged_kv_indptr_arr, paged_kv_indices_arr, paged_kv_last_page_len
        for level, indices in zip(levels, _by_level(len(levels), *arrays), strict=True):
            level.plan(
                *(*indices, num_qo_heads, num_kv_heads, head_dim, page_size),
                causal=causal and level is levels[-1],
                pos_encoding_mode=pos_encoding_mode,
                sm_scale=sm_scale,
                window_left=window_left,
                logits_soft_cap=logits_soft_cap,
                q_data_type=q_data_type,
                kv_data_type=kv_data_type,
            )

    begin_forward = plan

    def run(self, q: Tensor, paged_kv_cache: KvCache) -> Tensor:
        """Attends at every level, and merges the results."""
        levels = self._batch_prefill_wrappers
        outs = q.new_empty((len(levels), *q.shape))
        lses = q.new_empty(outs.shape[:3], dtype=torch.float32)
        for level, out, lse in zip(levels, outs, lses, strict=True):
            level.run(q, paged_kv_cache, out=out, lse=lse)
        return merge_states(outs.transpose(0, 1), lses.transpose(0, 1))[0]

    forward = run


def _by_level(count: int, *arrays: Sequence[Tensor] | None) -> list[tuple[Any, Any, Any, Any]]:
    for array in arrays:
        if array is not None and len(array) != count:
            raise ValueError(f"each list must have {count} levels, got {len(array)}")
    return list(zip(*([None] * count if array is None else array for array in arrays), strict=True))
