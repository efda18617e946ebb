"""Rotary position embedding, alone or fused with the Q/K norm and the cache append."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from ._arguments import KvCache, as_pair, is_hnd, new_like, split_cache
from ._native import lib


@dataclass(kw_only=True, eq=False, slots=True)
class Rotary:
    """Which angles turn which channels. Give `table` or `theta`; with `dim=0`, neither is needed.

    Attributes:
        table: float32 [positions, dim]: the dim / 2 cosines of each position, then its sines.
        theta: Pair i turns by position * theta ** (-2 * i / dim) / scale.
        llama3: (low_freq_factor, high_freq_factor, original_max_position_embeddings). Confines
            `scale` to the low frequencies, as Llama 3.1 does.
        dim: The leading channels of a head that turn. By default the table's width, or all.
        interleaved: Pair i is channels (2i, 2i + 1), as in GPT-J, instead of (i, i + dim / 2).
    """

    table: Tensor | None = None
    theta: float | None = None
    scale: float = 1.0
    llama3: tuple[float, float, float] | None = None
    dim: int | None = None
    interleaved: bool = False


def rope(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    rotary: Rotary,
    *,
    indptr: Tensor | None = None,
    head_dim: int | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out: tuple[Tensor | None, Tensor | None] | None = None,
    q_scale: float | Tensor | None = None,
    k_scale: float | Tensor | None = None,
    num_rows: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Turn queries and keys, each [tokens, heads, head_dim], by their positions.

    A position outside the table leaves its token unturned, and is a fault: see `check`.

    Args:
        positions: One for each token or, with `indptr`, that of each request's first token.
        indptr: Request i owns the tokens from indptr[i] to indptr[i + 1].
        head_dim: Lets tensors be [tokens, heads * head_dim].
        q_norm, k_norm: The weights, [head_dim], of an `rms_norm` of each head before the turn.
        out: In the dtype of `q` or FP8. (q, k) turns them in place.
        q_scale, k_scale: Divide the results: a number, or float32 on the device with one element
            or one for each head.
        num_rows: One integer on the device. Tokens from there on are left untouched.
    """
    q_out, k_out = as_pair("rope", out)
    if q_out is None:
        q_out = new_like("rope", "q", q)
    if k_out is None:
        k_out = new_like("rope", "k", k)
    lib.rope(
        *(q, k, q_out, k_out, head_dim, positions, indptr),
        *_flatten("rope", rotary),
        *(q_norm, k_norm, eps, weight_offset, q_scale, k_scale, num_rows),
    )
    return q_out, k_out


def rope_append_kv(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    rotary: Rotary,
    kv_cache: KvCache,
    *,
    slots: Tensor | None = None,
    batch_indices: Tensor | None = None,
    cache_positions: Tensor | None = None,
    page_table: Tensor | None = None,
    kv_indptr: Tensor | None = None,
    layout: str = "NHD",
    head_dim: int | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out: Tensor | None = None,
    q_scale: float | Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    num_rows: Tensor | None = None,
) -> Tensor:
    """`rope`, then `append_kv`, in one launch. Returns the queries; `k` and `v` are only read.

    Args:
        kv_cache: In the dtype of `q` or FP8.
        cache_positions: With a page table, each token's place in its request. By default
            `positions`.
        out: For the queries. May be `q` itself.
    """
    op = "rope_append_kv"
    if out is None:
        out = new_like(op, "q", q)
    if slots is None and cache_positions is None:
        cache_positions = positions
    lib.rope_append_kv(
        *(q, k, out, None, head_dim, positions, None),
        *_flatten(op, rotary),
        *(q_norm, k_norm, eps, weight_offset, q_scale, k_scale, num_rows, v),
        *split_cache(op, kv_cache),
        is_hnd(op, layout),
        *(slots, batch_indices, cache_positions, page_table, kv_indptr, v_scale),
    )
    return out


def _flatten(op: str, rotary: Rotary) -> tuple[object, ...]:
    if not isinstance(rotary, Rotary):
        raise TypeError(f"{op}: rotary must be an octavo.Rotary, got {type(rotary).__name__}")
    llama3 = rotary.llama3
    if llama3 is None:
        return rotary.table, rotary.theta, rotary.scale, None, rotary.dim, rotary.interleaved
    if not isinstance(llama3, tuple | list) or len(llama3) != 3 or None in llama3:
        raise TypeError(f"{op}: llama3 must be three numbers, got {llama3!r}")
    return rotary.table, rotary.theta, rotary.scale, *llama3, rotary.dim, rotary.interleaved
