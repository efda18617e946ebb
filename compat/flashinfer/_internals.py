"""The short cuts that engines take around `plan` before they replay a graph.

In FlashInfer they spare a wait for the GPU, which no plan has here. They also leave the page table
where the engine wrote it. The lengths on the device count, as they do for FlashInfer's kernels:
the copies on the host only shape its schedule, and engines let them differ for padding.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from ._options import DType, check_positions, is_invariant, planned_dtypes, window
from ._paged import PagedWrapper
from ._wrapper import Shape

if TYPE_CHECKING:
    from .decode import BatchDecodeWithPagedKVCacheWrapper


def _plan_in_place(
    wrapper: PagedWrapper,
    shape: Shape,
    qo_indptr: Tensor | int,
    indptr: Tensor,
    last_page_len: Tensor,
    causal: bool,
    window_left: int,
) -> None:
    batch_size = last_page_len.numel()
    attention = wrapper._attention_for(shape, batch_size)
    attention.plan(
        qo_indptr,
        None,
        wrapper._paged_kv_indices_buf,
        kv_indptr=indptr,
        last_page_lens=last_page_len,
        causal=causal,
        window_left=window(window_left),
    )
    wrapper._attention, wrapper._shape, wrapper._batch_size = attention, shape, batch_size


def fast_decode_plan(
    self: BatchDecodeWithPagedKVCacheWrapper,
    indptr: Tensor,
    indices: Tensor,
    last_page_len: Tensor,
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int,
    pos_encoding_mode: str = "NONE",
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    q_data_type: DType | None = None,
    kv_data_type: DType | None = None,
    data_type: DType | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    non_blocking: bool = True,
    fixed_split_size: int | None = None,
    disable_split_kv: bool = False,
    q_len_per_req: int = 1,
    global_override_indptr_cpu: Tensor | None = None,
) -> None:
    """`plan` that keeps the data types of the last one and, in graph mode, fills no buffer."""
    check_positions(pos_encoding_mode)
    invariant = is_invariant(fixed_split_size, disable_split_kv)
    shape = num_qo_heads, num_kv_heads, head_dim, head_dim, page_size, q_len_per_req, invariant
    causal = q_len_per_req > 1
    if self._use_cuda_graph and self._attention is not None and self._block_tables is None:
        _plan_in_place(self, shape, q_len_per_req, indptr, last_page_len, causal, window_left)
    else:
        if self._cached_q_data_type is None:
            q_data_type = q_data_type or data_type or "float16"
            dtypes = planned_dtypes(q_data_type, kv_data_type or data_type, None)
        else:
            dtypes = self._cached_q_data_type, self._cached_kv_data_type, self._cached_o_data_type
        table = indptr, indices, last_page_len, self._block_tables
        self._plan_pages(shape, dtypes, q_len_per_req, *table, None, causal, window_left)
    self._set_logits(causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale)
    self._q_len_per_req = q_len_per_req


class PrefillModule:
    """A paged prefill wrapper's `_cached_module`, which in FlashInfer is the compiled library."""

    def __init__(self, wrapper: PagedWrapper) -> None:
        self._wrapper = wrapper

    def plan(
        self,
        float_workspace_buffer: Tensor,
        int_workspace_buffer: Tensor,
        pinned_workspace_buffer: Tensor,
        qo_indptr_host: Tensor,
        kv_indptr_host: Tensor,
        kv_lens_host: Tensor,
        total_num_rows: int,
        batch_size: int,
        num_qo_heads: int,
        num_kv_heads: int,
        page_size: int,
        enable_cuda_graph: bool,
        head_dim_qk: int,
        head_dim_vo: int,
        causal: bool,
        window_left: int,
        fixed_split_size: int = -1,
        disable_split_kv: bool = False,
        num_colocated_ctas: int = 0,
        uniform_q_len: int = 0,
        fixed_uniform_q_len: bool = False,
    ) -> list[int]:
        """Plans from the wrapper's buffers, which the engine has filled. The result is empty."""
        wrapper = self._wrapper
        invariant = is_invariant(fixed_split_size, disable_split_kv)
        _plan_in_place(
            wrapper,
            (num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo, page_size, None, invariant),
            wrapper._qo_indptr_buf[: batch_size + 1],
            wrapper._paged_kv_indptr_buf[: batch_size + 1],
            wrapper._paged_kv_last_page_len_buf[:batch_size],
            causal and wrapper._custom_mask_buf is None,
            window_left,
        )
        return []
