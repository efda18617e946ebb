"""Attention for one new token a request, or a few. Every LSE here is in base 2."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from ._block_tables import trtllm_batch_decode_with_kv_cache as trtllm_batch_decode_with_kv_cache
from ._block_tables import xqa_batch_decode_with_kv_cache as xqa_batch_decode_with_kv_cache
from ._internals import fast_decode_plan as fast_decode_plan
from ._options import (
    DType,
    KvCache,
    Result,
    Scale,
    check_positions,
    is_invariant,
    planned_dtypes,
    refuse,
    refuse_given,
)
from ._paged import PagedWrapper
from ._wrapper import BLOCK_TABLE_BACKENDS
from .mla import trtllm_batch_decode_with_kv_cache_mla as trtllm_batch_decode_with_kv_cache_mla
from .prefill import single_prefill_with_kv_cache


def single_decode_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_tensor_cores: bool = False,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    return_lse: bool = False,
) -> Result:
    """One query, [heads, dim], over unpaged keys. See `octavo.attend`."""
    out, lse = single_prefill_with_kv_cache(
        q[None],
        k,
        v,
        scale_q=q_scale,
        kv_layout=kv_layout,
        pos_encoding_mode=pos_encoding_mode,
        sm_scale=sm_scale,
        window_left=window_left,
        logits_soft_cap=logits_soft_cap,
        return_lse=True,
        k_scale=k_scale,
        v_scale=v_scale,
    )
    return (out[0], lse[0]) if return_lse else out[0]


def _sides(kv_cache: Any) -> Any:
    return (kv_cache, None) if isinstance(kv_cache, Tensor) else kv_cache


class BatchDecodeWithPagedKVCacheWrapper(PagedWrapper):
    """Batched decode over a paged cache. See `octavo.Attention`."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
    ) -> None:
        refuse_given(jit_args=jit_args)
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph, backend)
        if use_cuda_graph:
            self._fix_batch_size(
                paged_kv_indptr_buffer=paged_kv_indptr_buffer,
                paged_kv_indices_buffer=paged_kv_indices_buffer,
                paged_kv_last_page_len_buffer=paged_kv_last_page_len_buffer,
            )
        self._paged_kv_indptr_buf = paged_kv_indptr_buffer
        self._paged_kv_indices_buf = paged_kv_indices_buffer
        self._paged_kv_last_page_len_buf = paged_kv_last_page_len_buffer
        self._use_tensor_cores = use_tensor_cores
        self._q_len_per_req = 1
        # FlashInfer's kernels read the lengths at each run. trtllm-gen needs no other plan, and
        # TensorRT-LLM replays a model that has several windows without making one.
        self._follows_buffers = use_cuda_graph and (
            backend == "trtllm-gen" or "tensorrt_llm" in sys.modules
        )

    @property
    def use_tensor_cores(self) -> bool:
        return self._use_tensor_cores

    def plan(
        self,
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
        q_data_type: DType | None = "float16",
        kv_data_type: DType | None = None,
        o_data_type: DType | None = None,
        data_type: DType | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        q_len_per_req: int = 1,
        *,
        window_right: int = 0,
    ) -> None:
        """Takes the page table of one step. Several queries a request are causal."""
        check_positions(pos_encoding_mode)
        if window_right != 0:
            refuse("window_right", window_right)
        if q_len_per_req < 1:
            raise ValueError(f"plan: q_len_per_req must be positive, got {q_len_per_req}")
        invariant = is_invariant(fixed_split_size, disable_split_kv)
        causal = q_len_per_req > 1
        self._plan_pages(
            (num_qo_heads, num_kv_heads, head_dim, head_dim, page_size, q_len_per_req, invariant),
            planned_dtypes(q_data_type or data_type, kv_data_type or data_type, o_data_type),
            q_len_per_req,
            indptr,
            indices,
            last_page_len,
            block_tables,
            seq_lens,
            causal,
            window_left,
        )
        self._set_logits(causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale)
        self._q_len_per_req = q_len_per_req

    begin_forward = plan

    def _buffered_batch(self, rows: int) -> dict[str, Any]:
        count = max(self._batch_size, min(self._fixed_batch_size, rows // self._q_len_per_req))
        return {"qo_indptr": self._q_len_per_req, **self._buffered_keys(count)}

    def run(
        self,
        q: Tensor,
        paged_kv_cache: KvCache,
        *args: Any,
        q_scale: Scale | None = None,
        k_scale: Scale | None = None,
        v_scale: Scale | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        q_len_per_req: int | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        kv_cache_sf: KvCache | None = None,
    ) -> Result:
        """Attends for one layer."""
        # The short path of `_run` once more, since eager decodes are bound by the host.
        if (
            q.dtype is self._plain_dtype
            and (out is None or out.dtype is self._plain_dtype)
            and (q_scale is None or (type(q_scale) is float and q_scale == 1.0))
            and (k_scale is None or type(k_scale) is float)
            and (v_scale is None or type(v_scale) is float)
            and (lse is None and sinks is None and kv_cache_sf is None)
            and (window_left is None and q_len_per_req is None)
            and not (return_lse or args or skip_softmax_threshold_scale_factor)
        ):
            k, v = paged_kv_cache if type(paged_kv_cache) is tuple else _sides(paged_kv_cache)
            if out is None:
                out = torch.empty_like(q, memory_format=torch.contiguous_format)
            self._attention._native_run(  # type: ignore[union-attr]
                q,
                k,
                v,
                self._paged_kv_indices_buf,
                out,
                self._causal,
                self._window_left,
                self._logits_soft_cap,
                self._sm_scale,
                k_scale,
                v_scale,
            )
            return out
        if args or kv_cache_sf is not None or skip_softmax_threshold_scale_factor:
            refuse_given(
                args=args or None,
                kv_cache_sf=kv_cache_sf,
                skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
            )
        if q_len_per_req is not None and q_len_per_req != self._q_len_per_req:
            raise ValueError(
                f"run: q_len_per_req must be the plan's, {self._q_len_per_req}, got {q_len_per_req}"
            )
        if self._backend in BLOCK_TABLE_BACKENDS and self._attention is not None:
            # FlashInfer would read more rows as more queries a request, not as padding.
            planned = self._batch_size * self._q_len_per_req
            if len(q) > planned and q_len_per_req is None:
                raise ValueError(
                    f"run: q must have the {planned} rows of the plan, got {len(q)}; give "
                    "q_len_per_req to plan, or to run as well if the other rows are padding"
                )
        return self._run(
            q, paged_kv_cache, q_scale, k_scale, v_scale, out, lse, return_lse, window_left, sinks
        )

    def forward(
        self,
        q: Tensor,
        paged_kv_cache: KvCache,
        pos_encoding_mode: str = "NONE",
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Result:
        """`run`, after these options, defaults included, have replaced the plan's."""
        self._set_logits(self._causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale)
        return self._run(q, paged_kv_cache, q_scale, k_scale, v_scale)

    def forward_return_lse(
        self,
        q: Tensor,
        paged_kv_cache: KvCache,
        pos_encoding_mode: str = "NONE",
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Result:
        """As `forward`, and returns the LSE too."""
        self._set_logits(self._causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale)
        return self._run(q, paged_kv_cache, q_scale, k_scale, v_scale, return_lse=True)


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    """The decode wrapper with `use_cuda_graph=True`."""

    def __init__(
        self,
        workspace_buffer: Tensor,
        indptr_buffer: Tensor,
        indices_buffer: Tensor,
        last_page_len_buffer: Tensor,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
    ) -> None:
        buffers = indptr_buffer, indices_buffer, last_page_len_buffer
        super().__init__(workspace_buffer, kv_layout, True, use_tensor_cores, *buffers)
