"""Rotary position embedding. `enable_pdl` and `backend` are hints."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import octavo
from octavo import Rotary

from ._page_ids import page_ids

_NO_TURN = Rotary(dim=0)


def apply_rope_with_cos_sin_cache(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> tuple[Tensor, Tensor]:
    """Turns `query` and `key`, each [tokens, heads * head_size], by rows of a table."""
    rotary = Rotary(table=cos_sin_cache, interleaved=not is_neox)
    return octavo.rope(query, key, positions, rotary, head_dim=head_size)


def apply_rope_with_cos_sin_cache_inplace(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> None:
    """`apply_rope_with_cos_sin_cache`, in place."""
    rotary = Rotary(table=cos_sin_cache, interleaved=not is_neox)
    octavo.rope(query, key, positions, rotary, head_dim=head_size, out=(query, key))


def apply_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:
    """Turns `q` and `k`, each [tokens, heads, head_dim], by computed angles."""
    rotary = _computed(rotary_dim, interleave, rope_scale, rope_theta)
    return octavo.rope(q, k, pos_ids, rotary)


def apply_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    """`apply_rope_pos_ids`, in place."""
    rotary = _computed(rotary_dim, interleave, rope_scale, rope_theta)
    octavo.rope(q, k, pos_ids, rotary, out=(q, k))


def apply_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:
    """`apply_rope_pos_ids` for requests whose positions count up from `offsets`."""
    rotary = _computed(rotary_dim, interleave, rope_scale, rope_theta)
    return octavo.rope(q, k, offsets, rotary, indptr=indptr)


def apply_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    """`apply_rope`, in place."""
    rotary = _computed(rotary_dim, interleave, rope_scale, rope_theta)
    octavo.rope(q, k, offsets, rotary, indptr=indptr, out=(q, k))


def apply_llama31_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> tuple[Tensor, Tensor]:
    """`apply_rope_pos_ids` with Llama 3.1's scaling."""
    llama3 = (low_freq_factor, high_freq_factor, old_context_len)
    rotary = _computed(rotary_dim, interleave, rope_scale, rope_theta, llama3)
    return octavo.rope(q, k, pos_ids, rotary)


def apply_llama31_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    """`apply_llama31_rope_pos_ids`, in place."""
    llama3 = (low_freq_factor, high_freq_factor, old_context_len)
    rotary = _computed(rotary_dim, interleave, rope_scale, rope_theta, llama3)
    octavo.rope(q, k, pos_ids, rotary, out=(q, k))


def apply_llama31_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> tuple[Tensor, Tensor]:
    """`apply_rope` with Llama 3.1's scaling."""
    llama3 = (low_freq_factor, high_freq_factor, old_context_len)
    rotary = _computed(rotary_dim, interleave, rope_scale, rope_theta, llama3)
    return octavo.rope(q, k, offsets, rotary, indptr=indptr)


def apply_llama31_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    """`apply_llama31_rope`, in place."""
    llama3 = (low_freq_factor, high_freq_factor, old_context_len)
    rotary = _computed(rotary_dim, interleave, rope_scale, rope_theta, llama3)
    octavo.rope(q, k, offsets, rotary, indptr=indptr, out=(q, k))


def rope_quantize_fp8(
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor | None,
    k_nope: Tensor | None,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    is_neox: bool = True,
    quantize_dtype: torch.dtype | None = None,
    quant_scale_q: float = 1.0,
    quant_scale_kv: float = 1.0,
    q_rope_out: Tensor | None = None,
    k_rope_out: Tensor | None = None,
    q_nope_out: Tensor | None = None,
    k_nope_out: Tensor | None = None,
    enable_pdl: bool = False,
    backend: str = "cuda",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Turns the rope parts, and writes all four parts, times their scales, as FP8."""
    q_nope, k_nope = _or_empty(q_nope, q_rope), _or_empty(k_nope, k_rope)
    q_rope_out, k_rope_out, q_nope_out, k_nope_out = _fp8_outputs(
        quantize_dtype,
        (q_rope, k_rope, q_nope, k_nope),
        (q_rope_out, k_rope_out, q_nope_out, k_nope_out),
    )
    q_scale, k_scale = _divisor(quant_scale_q), _divisor(quant_scale_kv)
    for q, k, rotary, out in (
        (q_rope, k_rope, _whole_table(cos_sin_cache, q_rope, is_neox), (q_rope_out, k_rope_out)),
        (q_nope, k_nope, _NO_TURN, (q_nope_out, k_nope_out)),
    ):
        if width := max(q.shape[-1], k.shape[-1]):
            octavo.rope(
                q, k, pos_ids, rotary, head_dim=width, out=out, q_scale=q_scale, k_scale=k_scale
            )
    return q_rope_out, k_rope_out, q_nope_out, k_nope_out


def mla_rope_quantize_fp8(
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor,
    k_nope: Tensor,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    is_neox: bool = True,
    quantize_dtype: torch.dtype | None = None,
    quant_scale_q: float = 1.0,
    quant_scale_kv: float = 1.0,
    q_rope_out: Tensor | None = None,
    k_rope_out: Tensor | None = None,
    q_nope_out: Tensor | None = None,
    k_nope_out: Tensor | None = None,
    enable_pdl: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`rope_quantize_fp8` under its older name."""
    return rope_quantize_fp8(
        *(q_rope, k_rope, q_nope, k_nope, cos_sin_cache, pos_ids),
        *(is_neox, quantize_dtype, quant_scale_q, quant_scale_kv),
        *(q_rope_out, k_rope_out, q_nope_out, k_nope_out),
    )


def rope_quantize_fp8_append_paged_kv_cache(
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor | None,
    k_nope: Tensor | None,
    v: Tensor | None,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    paged_kv_cache: tuple[Tensor, Tensor],
    kv_indices: Tensor,
    kv_indptr: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    is_neox: bool = True,
    quantize_dtype: torch.dtype | None = None,
    quant_scale_q: float = 1.0,
    quant_scale_kv: float = 1.0,
    page_size: int = 16,
    kv_layout: str = "NHD",
    q_rope_out: Tensor | None = None,
    q_nope_out: Tensor | None = None,
    enable_pdl: bool = False,
) -> tuple[Tensor, Tensor]:
    """`rope_quantize_fp8`, with keys and values written to an FP8 cache. Returns the queries.

    Keys without a head axis mean MLA: the cache is (nope, rope), and there is no `v`.
    """
    op, mla = "rope_quantize_fp8_append_paged_kv_cache", k_rope.ndim == 2
    q_nope, k_nope = _or_empty(q_nope, q_rope), _or_empty(k_nope, k_rope)
    q_rope_out, q_nope_out = _fp8_outputs(
        quantize_dtype, (q_rope, q_nope), (q_rope_out, q_nope_out)
    )
    if mla != (v is None):
        raise ValueError(f"{op}: v must be given exactly when k_rope has 3 axes, got {k_rope.ndim}")
    widths = [k_rope.shape[-1], k_nope.shape[-1]]
    if v is not None and v.shape[-1] != sum(widths):
        raise ValueError(f"{op}: v must be as wide as a key, {sum(widths)}, got {v.shape[-1]}")
    for cache, width in zip(
        paged_kv_cache, widths[::-1] if mla else [sum(widths)] * 2, strict=True
    ):
        found = cache.dtype, cache.shape[1 if mla or kv_layout == "NHD" else 2], cache.shape[-1]
        if found != (wanted := (q_rope_out.dtype, page_size, width)):
            raise ValueError(
                f"{op}: each cache must have dtype, page size and width {wanted}, got {found}"
            )
    places: dict[str, Any] = {
        "batch_indices": batch_indices,
        "page_table": page_ids(kv_indices),
        "kv_indptr": kv_indptr,
    }
    if v is None:
        _, k_rope, _, k_nope = rope_quantize_fp8(
            *(q_rope, k_rope, q_nope, k_nope, cos_sin_cache, pos_ids),
            *(is_neox, quantize_dtype, quant_scale_q, quant_scale_kv),
            *(q_rope_out, None, q_nope_out, None),
        )
        for k, cache in zip((k_nope, k_rope), paged_kv_cache, strict=True):
            if k.shape[-1]:  # The two halves of a row travel as a key and a value.
                left, right = k[:, None].chunk(2, -1)
                halves = cache[:, :, None].chunk(2, -1)
                octavo.append_kv(left, right, halves, positions=positions, **places)
        return q_rope_out, q_nope_out
    kv_scale = _divisor(quant_scale_kv)
    options: dict[str, Any] = {
        "q_scale": _divisor(quant_scale_q),
        "k_scale": kv_scale,
        "v_scale": kv_scale,
    }
    options.update(places, cache_positions=positions, layout=kv_layout)
    rope_rotary = _whole_table(cos_sin_cache, q_rope, is_neox)
    for q, k, rotary, out, columns in (
        (q_rope, k_rope, rope_rotary, q_rope_out, slice(widths[0])),
        (q_nope, k_nope, _NO_TURN, q_nope_out, slice(widths[0], None)),
    ):
        if q.shape[-1] or k.shape[-1]:
            caches = [cache[..., columns] for cache in paged_kv_cache]
            octavo.rope_append_kv(
                q, k, v[..., columns], pos_ids, rotary, caches, out=out, **options
            )
    return q_rope_out, q_nope_out


def _computed(
    dim: int | None,
    interleaved: bool,
    scale: float,
    theta: float,
    llama3: tuple[float, float, float] | None = None,
) -> Rotary:
    return Rotary(theta=theta, scale=scale, llama3=llama3, dim=dim, interleaved=interleaved)


def _whole_table(table: Tensor, q_rope: Tensor, is_neox: bool) -> Rotary:
    return Rotary(table=table, dim=q_rope.shape[-1], interleaved=not is_neox)


def _divisor(multiplier: float) -> float:
    if not multiplier > 0:
        raise ValueError(f"rope_quantize_fp8: each scale must be positive, got {multiplier}")
    return 1 / multiplier


def _or_empty(nope: Tensor | None, rope: Tensor) -> Tensor:
    return rope[..., :0] if nope is None else nope


def _fp8_outputs(
    dtype: torch.dtype | None, inputs: Sequence[Tensor], given: Sequence[Tensor | None]
) -> list[Tensor]:
    named = {out.dtype for out in given if out is not None} | ({dtype} if dtype else set())
    if named not in (set(), {torch.float8_e4m3fn}, {torch.float8_e5m2}):
        raise TypeError(f"rope_quantize_fp8: outputs must share one FP8 dtype, got {named}")
    dtype = named.pop() if named else torch.float8_e4m3fn
    return [
        x.new_empty(x.shape, dtype=dtype) if out is None else out
        for x, out in zip(inputs, given, strict=True)
    ]
