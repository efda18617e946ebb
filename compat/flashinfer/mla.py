"""Multi-head latent attention."""

from __future__ import annotations

import torch
from torch import Tensor

import octavo
from octavo._native import lib

from ._mla_wrapper import LATENT, ROTARY_WIDTHS
from ._mla_wrapper import BatchMLAPagedAttentionWrapper as BatchMLAPagedAttentionWrapper
from ._options import Result, Scale, as_bytes, per_head, refuse


def trtllm_batch_decode_with_kv_cache_mla(
    query: Tensor,
    kv_cache: Tensor,
    workspace_buffer: Tensor,
    qk_nope_head_dim: int,
    kv_lora_rank: int,
    qk_rope_head_dim: int,
    block_tables: Tensor,
    seq_lens: Tensor | None,
    max_seq_len: int,
    sparse_mla_top_k: int = 0,
    out: Tensor | None = None,
    bmm1_scale: Scale = 1.0,
    bmm2_scale: Scale = 1.0,
    sinks: Tensor | list[Tensor] | None = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    is_var_seq: bool = True,
    uses_shared_paged_kv_idx: bool = True,
    lse: Tensor | None = None,
    return_lse: bool = False,
    cute_dsl_impl: str = "auto",
    kv_scale_format: str = "auto",
    cum_seq_lens_q: Tensor | None = None,
    max_q_len: int | None = None,
    multi_ctas_kv_counter_buffer: Tensor | None = None,
    sparse_mla_top_k_lens: Tensor | None = None,
    enable_dcp: bool = False,
    cp_world: int = 1,
    cp_rank: int = 0,
    causal_seqlens_kv_global: Tensor | None = None,
    use_fp16_softmax: bool | None = None,
) -> Result:
    """See `octavo.mla_attend` and, for `sparse_mla_top_k`, `octavo.mla_attend_sparse`.

    The LSE is natural-log with `enable_dcp` or the backend "cute-dsl", and else in base 2. The
    bounds on lengths, the counter buffer and the choices of kernel and precision are only hints.
    """
    shape = query.shape
    if kv_lora_rank != LATENT:
        refuse("kv_lora_rank", kv_lora_rank)
    if qk_rope_head_dim not in ROTARY_WIDTHS:
        refuse("qk_rope_head_dim", qk_rope_head_dim)
    if shape[-1] != LATENT + qk_rope_head_dim:
        raise ValueError(
            f"query must be kv_lora_rank + qk_rope_head_dim = {LATENT + qk_rope_head_dim} wide, "
            f"got shape {list(shape)}"
        )
    if skip_softmax_threshold_scale_factor:
        refuse("skip_softmax_threshold_scale_factor", skip_softmax_threshold_scale_factor)
    if not uses_shared_paged_kv_idx:
        refuse("uses_shared_paged_kv_idx", False)
    if enable_dcp:
        _check_dcp(len(shape), backend, return_lse, causal_seqlens_kv_global)
        if sinks is not None or cum_seq_lens_q is not None or max_q_len or sparse_mla_top_k:
            raise ValueError(
                "enable_dcp cannot go with sinks, cum_seq_lens_q, max_q_len or sparse_mla_top_k"
            )
    elif cp_world != 1 or cp_rank != 0 or causal_seqlens_kv_global is not None:
        raise ValueError("cp_world, cp_rank and causal_seqlens_kv_global need enable_dcp=True")
    if len(shape) == 4 and shape[1] > 1 and not query.is_contiguous():
        query = query.flatten(0, 1).view(shape)  # Copies only if the rows are not evenly spaced.
    if return_lse and lse is None:
        lse = query.new_empty(size=(shape[:-2].numel(), shape[-2]), dtype=torch.float32)
    if sinks is not None:
        sinks = per_head(sinks if isinstance(sinks, Tensor) else torch.cat(sinks))
    lse_base2 = not enable_dcp and backend != "cute-dsl"

    if sparse_mla_top_k > 0:
        if block_tables.shape[-1] != sparse_mla_top_k:
            block_tables = _first_slots(block_tables, sparse_mla_top_k)
        if sparse_mla_top_k_lens is None and seq_lens is not None:
            sparse_mla_top_k_lens = _counts(seq_lens, cum_seq_lens_q, shape[0])
        return octavo.mla_attend_sparse(
            query,
            kv_cache,
            block_tables,
            counts=sparse_mla_top_k_lens,
            scale=bmm1_scale,
            scratch=as_bytes(workspace_buffer),
            out=out,
            lse=lse,
            return_lse=return_lse,
            lse_base2=lse_base2,
            out_scale=bmm2_scale,
            sinks=sinks,
        )
    if sparse_mla_top_k_lens is not None:
        raise ValueError("sparse_mla_top_k_lens needs a positive sparse_mla_top_k")
    if (
        lse is sinks is None
        and type(bmm2_scale) is float
        and bmm2_scale == 1.0
        and query.itemsize > 1
        and (out is None or out.itemsize > 1)
    ):
        # The usual call goes straight to the library: the frames between cost as much again.
        if out is None:
            out = query.new_empty(*tuple(shape)[:-1], LATENT)
        scratch = as_bytes(workspace_buffer)
        lib.mla_attend(
            query, kv_cache, out, bmm1_scale, scratch, cum_seq_lens_q, seq_lens, block_tables, True
        )
        return out
    return octavo.mla_attend(
        query,
        kv_cache,
        cum_seq_lens_q,
        seq_lens,
        block_tables,
        scale=bmm1_scale,
        causal=True,
        global_kv_lens=causal_seqlens_kv_global,
        dcp_world=cp_world,
        dcp_rank=cp_rank,
        scratch=as_bytes(workspace_buffer),
        out=out,
        lse=lse,
        return_lse=return_lse,
        lse_base2=lse_base2,
        out_scale=bmm2_scale,
        sinks=sinks,
    )


def _check_dcp(query_axes: int, backend: str, return_lse: bool, bounds: object) -> None:
    if query_axes != 4:
        raise ValueError(f"enable_dcp needs a query of 4 axes, got {query_axes}")
    if backend not in ("auto", "cute-dsl"):
        raise ValueError(f'enable_dcp needs the backend "auto" or "cute-dsl", got {backend!r}')
    if not return_lse:
        raise ValueError("enable_dcp needs return_lse=True, to merge the ranks' results")
    if bounds is None:
        raise ValueError("enable_dcp needs causal_seqlens_kv_global")


def _first_slots(table: Tensor, top_k: int) -> Tensor:
    if table.shape[-1] < top_k:
        raise ValueError(
            f"block_tables must have sparse_mla_top_k = {top_k} slots a query, "
            f"got shape {list(table.shape)}"
        )
    return table[..., :top_k]


def _counts(seq_lens: Tensor, cum_seq_lens_q: Tensor | None, rows: int) -> Tensor:
    """A request's length bounds the slots of each of its queries."""
    if cum_seq_lens_q is None:
        return seq_lens
    lengths = cum_seq_lens_q.diff()
    return seq_lens[octavo.token_positions(cum_seq_lens_q, lengths, rows)[0]]
