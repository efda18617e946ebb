"""Attention for any number of queries a request. Every LSE here is in base 2."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

import octavo

from ._options import (
    DType,
    KvCache,
    Result,
    check_logits,
    check_splits,
    common_dtype,
    factor,
    logit_scale,
    refuse,
    refuse_given,
)
from ._wrapper import IndexBuffer, PagedWrapper, Wrapper


def single_prefill_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale_q: Tensor | None = None,
    scale_k: Tensor | None = None,
    scale_v: Tensor | None = None,
    o_dtype: torch.dtype | None = None,
    custom_mask: Tensor | None = None,
    packed_custom_mask: Tensor | None = None,
    causal: bool = False,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False,
    sm_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    backend: str = "auto",
    return_lse: bool = False,
    kv_cache_sf: tuple[Tensor, Tensor] | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
) -> Result:
    """One request over unpaged keys. See `octavo.attend`."""
    check_logits(pos_encoding_mode, window_left, logits_soft_cap)
    refuse_given(
        scale_q=scale_q,
        scale_k=scale_k,
        scale_v=scale_v,
        o_dtype=None if o_dtype == q.dtype else o_dtype,
        custom_mask=custom_mask,
        packed_custom_mask=packed_custom_mask,
        kv_cache_sf=kv_cache_sf,
    )
    out, lse = octavo.attend(
        q,
        (k, v),
        causal=causal,
        layout=kv_layout,
        return_lse=True,
        scale=logit_scale(q, sm_scale, None, k_scale),
        out_scale=factor("v_scale", v_scale),
        lse_base2=True,
    )
    return (out, lse) if return_lse else out


single_prefill_with_kv_cache_return_lse = functools.partial(
    single_prefill_with_kv_cache, return_lse=True
)


def _check_head_dims(head_dim_qk: int, head_dim_vo: int | None) -> None:
    if head_dim_vo is not None and head_dim_vo != head_dim_qk:
        refuse(f"head_dim_qk={head_dim_qk} with head_dim_vo", head_dim_vo)


class BatchPrefillWithPagedKVCacheWrapper(PagedWrapper):
    """Batched prefill, and any mix with decode, over a paged cache. See `octavo.Attention`."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
    ) -> None:
        refuse_given(
            custom_mask_buf=custom_mask_buf,
            mask_indptr_buf=mask_indptr_buf,
            jit_args=jit_args,
            jit_kwargs=jit_kwargs,
        )
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph, backend)
        if use_cuda_graph:
            self._fix_batch_size(
                qo_indptr_buf=qo_indptr_buf,
                paged_kv_indptr_buf=paged_kv_indptr_buf,
                paged_kv_indices_buf=paged_kv_indices_buf,
                paged_kv_last_page_len_buf=paged_kv_last_page_len_buf,
            )
        self._qo_indptr_buf = qo_indptr_buf
        self._paged_kv_indptr_buf = paged_kv_indptr_buf
        self._paged_kv_indices_buf = paged_kv_indices_buf
        self._paged_kv_last_page_len_buf = paged_kv_last_page_len_buf

    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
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
        o_data_type: DType | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
    ) -> None:
        """Takes the query offsets and the page table of one step."""
        check_logits(pos_encoding_mode, window_left, logits_soft_cap)
        check_splits(fixed_split_size, disable_split_kv)
        _check_head_dims(head_dim_qk, head_dim_vo)
        refuse_given(
            custom_mask=custom_mask,
            packed_custom_mask=packed_custom_mask,
            prefix_len_ptr=prefix_len_ptr,
            token_pos_in_items_ptr=token_pos_in_items_ptr,
            token_pos_in_items_len=token_pos_in_items_len or None,
            max_item_len_ptr=max_item_len_ptr,
        )
        self._plan_pages(
            (num_qo_heads, num_kv_heads, head_dim_qk, page_size, None),
            common_dtype(q_data_type, kv_data_type, o_data_type),
            qo_indptr,
            paged_kv_indptr,
            paged_kv_indices,
            paged_kv_last_page_len,
            block_tables,
            seq_lens,
            causal,
        )
        self._set_logits(pos_encoding_mode, window_left, logits_soft_cap, sm_scale)

    begin_forward = plan

    def run(
        self,
        q: Tensor,
        paged_kv_cache: KvCache,
        *args: Any,
        q_scale: float | Tensor | None = None,
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        kv_cache_sf: KvCache | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        use_fp16_softmax: bool | None = None,
        uses_spcompress: bool | None = None,
    ) -> Result:
        """Attends for one layer."""
        check_logits("NONE", window_left, None)
        refuse_given(
            args=args or None,
            sinks=sinks,
            kv_cache_sf=kv_cache_sf,
            skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
            use_fp16_softmax=use_fp16_softmax,
            uses_spcompress=uses_spcompress,
        )
        return self._run(q, paged_kv_cache, q_scale, k_scale, v_scale, out, lse, return_lse)

    run_return_lse = functools.partialmethod(run, return_lse=True)

    def forward(
        self,
        q: Tensor,
        paged_kv_cache: KvCache,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        k_scale: float | None = None,
        v_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Result:
        """`run`, after these options, defaults included, have replaced the plan's."""
        self._set_logits(pos_encoding_mode, window_left, logits_soft_cap, sm_scale)
        self._causal = causal
        return self._run(q, paged_kv_cache, None, k_scale, v_scale, None, None, False)

    def forward_return_lse(
        self,
        q: Tensor,
        paged_kv_cache: KvCache,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        k_scale: float | None = None,
        v_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Result:
        """As `forward`, and returns the LSE too."""
        self._set_logits(pos_encoding_mode, window_left, logits_soft_cap, sm_scale)
        self._causal = causal
        return self._run(q, paged_kv_cache, None, k_scale, v_scale, None, None, True)


class BatchPrefillWithRaggedKVCacheWrapper(Wrapper):
    """Batched prefill over unpaged keys. See `octavo.Attention`."""

    _kv_indptr_buf = IndexBuffer()

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        kv_indptr_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
    ) -> None:
        refuse_given(
            custom_mask_buf=custom_mask_buf,
            mask_indptr_buf=mask_indptr_buf,
            jit_args=jit_args,
            jit_kwargs=jit_kwargs,
        )
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph, backend)
        if use_cuda_graph:
            self._fix_batch_size(qo_indptr_buf=qo_indptr_buf, kv_indptr_buf=kv_indptr_buf)
        self._qo_indptr_buf = qo_indptr_buf
        self._kv_indptr_buf = kv_indptr_buf

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DType = "float16",
        kv_data_type: DType | None = None,
        o_data_type: DType | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        v_indptr: Tensor | None = None,
        o_indptr: Tensor | None = None,
    ) -> None:
        """Takes the query and key offsets of one step."""
        check_logits(pos_encoding_mode, window_left, logits_soft_cap)
        check_splits(fixed_split_size, disable_split_kv)
        _check_head_dims(head_dim_qk, head_dim_vo)
        refuse_given(
            custom_mask=custom_mask,
            packed_custom_mask=packed_custom_mask,
            prefix_len_ptr=prefix_len_ptr,
            token_pos_in_items_ptr=token_pos_in_items_ptr,
            token_pos_in_items_len=token_pos_in_items_len or None,
            max_item_len_ptr=max_item_len_ptr,
            v_indptr=v_indptr,
            o_indptr=o_indptr,
        )
        dtype = common_dtype(q_data_type, kv_data_type, o_data_type)
        shape = num_qo_heads, num_kv_heads, head_dim_qk, None, None
        batch_size = qo_indptr.numel() - 1
        attention = self._attention_for(shape, batch_size)
        attention.plan(qo_indptr, kv_indptr=kv_indptr, causal=causal)
        self._keep(("_qo_indptr_buf", "_kv_indptr_buf"), [qo_indptr, kv_indptr])
        self._adopt(attention, shape, batch_size, dtype)
        self._set_logits(pos_encoding_mode, window_left, logits_soft_cap, sm_scale)
        self._causal = causal

    begin_forward = plan

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *args: Any,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        o_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        kv_cache_sf: KvCache | None = None,
    ) -> Result:
        """Attends for one layer."""
        if factor("o_scale", o_scale) != 1:
            refuse("o_scale", o_scale)
        refuse_given(args=args or None, kv_cache_sf=kv_cache_sf)
        return self._run(q, (k, v), q_scale, k_scale, v_scale, out, lse, return_lse)

    run_return_lse = functools.partialmethod(run, return_lse=True)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Result:
        """`run`, after these options, defaults included, have replaced the plan's."""
        self._set_logits(pos_encoding_mode, window_left, logits_soft_cap, sm_scale)
        self._causal = causal
        return self._run(q, (k, v), None, None, None, None, None, False)

    def forward_return_lse(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Result:
        """As `forward`, and returns the LSE too."""
        self._set_logits(pos_encoding_mode, window_left, logits_soft_cap, sm_scale)
        self._causal = causal
        return self._run(q, (k, v), None, None, None, None, None, True)
