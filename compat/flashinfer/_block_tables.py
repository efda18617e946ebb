"""The functions that take a block table and lengths, and keep nothing. See `octavo.attend`.

Bounds such as `max_seq_len`, `batch_size`, `backend` and the counter buffer are hints.
"""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

import octavo

from ._fork import signed
from ._options import (
    DType,
    KvCache,
    Result,
    Scale,
    as_bytes,
    as_dtype,
    cap,
    factor,
    output_for,
    per_head,
    refuse,
    refuse_given,
    slopes_for,
    window,
)
from .utils import FP4Tensor


def _attend(
    query: Tensor,
    kv_cache: KvCache,
    workspace_buffer: Tensor,
    bmm1_scale: Scale,
    bmm2_scale: Scale,
    window_left: int,
    sinks: Tensor | None,
    out: Tensor | FP4Tensor | None,
    out_dtype: DType | None,
    **options: Any,
) -> Result:
    if isinstance(kv_cache, Tensor) and kv_cache.shape[1:2] == (1,):
        kv_cache = kv_cache[:, 0], kv_cache[:, 0]
    dtype = None if out_dtype is None else as_dtype("out_dtype", out_dtype)
    if out is None:
        out = output_for(query, kv_cache, dtype)
    elif isinstance(out, FP4Tensor):
        refuse("an FP4Tensor as out", out)
    elif dtype not in (None, out.dtype):
        raise ValueError(f"out must have the out_dtype, {dtype}, got {out.dtype}")
    result: Result = octavo.attend(
        query,
        kv_cache,
        scratch=as_bytes(workspace_buffer),
        scale=factor(bmm1_scale),
        out_scale=factor(bmm2_scale),
        window_left=window(window_left),
        sinks=None if sinks is None else per_head(sinks),
        out=out,
        lse_base2=True,
        **options,
    )
    return result


def _decode_batch(
    query: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    q_len: int | None,
    qo_indptr: Tensor | None,
    mask: Tensor | None,
) -> dict[str, Any]:
    """`q_len` is every request's, or with `qo_indptr` their bound."""
    if q_len is None or q_len < 1:
        raise ValueError(f"q_len_per_req or max_q_len must be positive, got {q_len}")
    if qo_indptr is None and len(query) != len(seq_lens) * q_len:
        seq_lens = seq_lens[: len(query) // q_len]
    if mask is not None:
        mask = as_bytes(mask).flatten(0, -2)
    return {
        "qo_indptr": q_len if qo_indptr is None else signed(qo_indptr),
        "kv_lens": signed(seq_lens),
        "page_table": signed(block_tables),
        "max_query_len": q_len,
        "causal": mask is None,
        "draft_mask": mask,
    }


def trtllm_batch_decode_with_kv_cache(
    query: Tensor,
    kv_cache: KvCache,
    workspace_buffer: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    bmm1_scale: Scale = 1.0,
    bmm2_scale: Scale = 1.0,
    window_left: int = -1,
    out: Tensor | FP4Tensor | None = None,
    out_dtype: DType | None = None,
    o_sf_scale: float | None = None,
    o_sf_vec_size: int | None = None,
    sinks: Tensor | None = None,
    kv_layout: str = "HND",
    enable_pdl: bool | None = None,
    backend: str = "auto",
    q_len_per_req: int | None = 1,
    o_scale: float | None = 1.0,
    mask: Tensor | None = None,
    max_q_len: int | None = None,
    cum_seq_lens_q: Tensor | None = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    kv_cache_sf: KvCache | None = None,
    uses_shared_paged_kv_idx: bool = True,
    lse: Tensor | None = None,
    return_lse: bool = False,
    bmm1_scale_log2: Tensor | None = None,
    multi_ctas_kv_counter_buffer: Tensor | None = None,
    enable_block_sparse_attention: bool = False,
    bf16q_fp8kv_transform_mode: str | None = None,
    *,
    sparse_top_k: int = 0,
) -> Result:
    """Causal unless there is a draft `mask`. `bmm2_scale` holds `o_scale` already."""
    if not uses_shared_paged_kv_idx:
        refuse("uses_shared_paged_kv_idx", False)
    refuse_given(
        o_sf_scale=o_sf_scale,
        o_sf_vec_size=o_sf_vec_size,
        skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor or None,
        kv_cache_sf=kv_cache_sf,
        enable_block_sparse_attention=enable_block_sparse_attention,
        sparse_top_k=sparse_top_k or None,
    )
    q_len = q_len_per_req if cum_seq_lens_q is None else max_q_len or q_len_per_req
    return _attend(
        query,
        kv_cache,
        workspace_buffer,
        bmm1_scale if bmm1_scale_log2 is None else bmm1_scale_log2,
        bmm2_scale,
        window_left,
        sinks,
        out,
        out_dtype,
        k_scale=1.0 if bmm1_scale_log2 is None else math.log(2),
        layout=kv_layout,
        lse=lse,
        return_lse=return_lse,
        **_decode_batch(query, block_tables, seq_lens, q_len, cum_seq_lens_q, mask),
    )


def xqa_batch_decode_with_kv_cache(
    query: Tensor,
    kv_cache: KvCache,
    workspace_buffer: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    bmm1_scale: Scale = 1.0,
    bmm2_scale: Scale = 1.0,
    window_left: int = -1,
    out: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_layout: str = "NHD",
    enable_pdl: bool | None = None,
    q_len_per_req: int | None = 1,
    o_scale: float | None = 1.0,
    mask: Tensor | None = None,
    kv_cache_sf: KvCache | None = None,
    q_cu_seq_lens: Tensor | None = None,
) -> Result:
    """As `trtllm_batch_decode_with_kv_cache`. With `q_cu_seq_lens`, `q_len_per_req` is a bound."""
    if kv_cache_sf is not None:
        refuse("kv_cache_sf", kv_cache_sf)
    batch = _decode_batch(query, block_tables, seq_lens, q_len_per_req, q_cu_seq_lens, mask)
    arguments = query, kv_cache, workspace_buffer, bmm1_scale, bmm2_scale, window_left, sinks
    return _attend(*arguments, out, None, layout=kv_layout, **batch)


def trtllm_batch_context_with_kv_cache(
    query: Tensor,
    kv_cache: KvCache,
    workspace_buffer: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_q_len: int,
    max_kv_len: int,
    bmm1_scale: Scale,
    bmm2_scale: Scale,
    batch_size: int,
    cum_seq_lens_q: Tensor,
    cum_seq_lens_kv: Tensor,
    window_left: int = -1,
    out: Tensor | FP4Tensor | None = None,
    out_dtype: DType | None = None,
    o_sf_scale: float | None = None,
    o_sf_vec_size: int | None = None,
    kv_layout: str = "HND",
    enable_pdl: bool | None = None,
    sinks: Tensor | None = None,
    kv_cache_sf: KvCache | None = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    uses_shared_paged_kv_idx: bool = True,
    causal: bool = True,
    lse: Tensor | None = None,
    return_lse: bool = False,
    multi_ctas_kv_counter_buffer: Tensor | None = None,
    use_fp16_softmax: bool | None = None,
    uses_spcompress: bool | None = None,
    backend: str = "trtllm-gen",
    window_right: int = -1,
    variable_window_token_starts: Tensor | None = None,
    variable_window_token_ends: Tensor | None = None,
) -> Result:
    """Prefill over a paged cache. `cum_seq_lens_kv` repeats `seq_lens`, and is not read."""
    if not uses_shared_paged_kv_idx:
        refuse("uses_shared_paged_kv_idx", False)
    if window_right > 0:
        refuse("window_right", window_right)
    refuse_given(
        o_sf_scale=o_sf_scale,
        o_sf_vec_size=o_sf_vec_size,
        kv_cache_sf=kv_cache_sf,
        skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor or None,
        use_fp16_softmax=use_fp16_softmax,
        uses_spcompress=uses_spcompress,
        variable_window_token_starts=variable_window_token_starts,
        variable_window_token_ends=variable_window_token_ends,
    )
    return _attend(
        *(query, kv_cache, workspace_buffer, bmm1_scale, bmm2_scale, window_left, sinks),
        out,
        out_dtype,
        qo_indptr=signed(cum_seq_lens_q)[: batch_size + 1],
        kv_lens=signed(seq_lens)[:batch_size],
        page_table=signed(block_tables),
        causal=causal or window_right == 0,
        layout=kv_layout,
        lse=lse,
        return_lse=return_lse,
    )


def trtllm_fmha_v2_prefill(
    qkv: Any,
    input_layout: str,
    workspace_buffer: Tensor,
    seq_lens: Tensor,
    max_q_len: int,
    max_kv_len: int,
    bmm1_scale: float,
    bmm2_scale: float,
    batch_size: int,
    cum_seq_lens_q: Tensor,
    cum_seq_lens_kv: Tensor,
    block_tables: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    sinks: Tensor | None = None,
    pos_encoding_mode: str | None = None,
    logits_soft_cap_scale: float | None = None,
    mask_mode: str = "causal",
    window_left: int = -1,
    chunked_attention_size: int = 0,
    save_softmax_stats: bool = False,
    skip_softmax_threshold_scale_factor: float = 0,
) -> Result:
    """Prefill in any of five layouts. A window or a chunk size applies in every `mask_mode`."""
    refuse_given(
        save_softmax_stats=save_softmax_stats,
        skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor or None,
    )
    if mask_mode.lower() not in ("padding", "causal", "sliding_window", "chunked"):
        refuse("mask_mode", mask_mode)
    keys: dict[str, Any] = {"kv_indptr": signed(cum_seq_lens_kv)[: batch_size + 1]}
    if input_layout == "PACKED_QKV":
        query, kv_cache = qkv[:, 0], (qkv[:, 1], qkv[:, 2])
    elif input_layout == "CONTIGUOUS_Q_KV":
        query, kv_cache = qkv[0], qkv[1].unbind(1)
    elif input_layout == "SEPARATE_Q_K_V":
        query, kv_cache = qkv[0], (qkv[1], qkv[2])
    elif input_layout not in ("Q_PAGED_KV_NHD", "Q_PAGED_KV_HND"):
        refuse("input_layout", input_layout)
    elif block_tables is None:
        raise ValueError(f"block_tables must be given with {input_layout}")
    else:
        query, kv_cache = qkv
        table = signed(block_tables)
        if table.ndim == 3 and isinstance(kv_cache, Tensor):
            refuse("separate block_tables for K and V over one tensor that holds both", table)
        keys = {
            "kv_lens": signed(seq_lens)[:batch_size],
            "page_table": _shared_ids(table, *kv_cache) if table.ndim == 3 else table,
            "layout": input_layout[-3:],
        }
    return _attend(
        *(query, kv_cache, workspace_buffer, bmm1_scale, bmm2_scale, window_left, sinks),
        out,
        out_dtype,
        qo_indptr=signed(cum_seq_lens_q)[: batch_size + 1],
        causal=mask_mode.lower() != "padding",
        chunk_size=chunked_attention_size,
        soft_cap=cap(logits_soft_cap_scale),
        alibi_slopes=slopes_for((pos_encoding_mode or "none").upper(), query),
        **keys,
    )


def _shared_ids(tables: Tensor, k_cache: Tensor, v_cache: Tensor) -> Tensor:
    """Both of `tables` count pages from the start of `k_cache`.

    Where V's entry is not the same page of `v_cache`, the id becomes -1, which is a fault if read.
    """
    page_bytes = k_cache.stride(0) * k_cache.element_size()
    distance = (v_cache.data_ptr() - k_cache.data_ptr()) // page_bytes
    return tables[:, 0].where(tables[:, 1] - tables[:, 0] == distance, -1)
