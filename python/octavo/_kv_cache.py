"""Writing to a paged KV cache, and the index arithmetic around it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ._arguments import KvCache, as_pair, as_tensor, is_hnd, split_cache
from ._native import lib

_MAX_TOKENS = 1 << 30


def append_kv(
    k: Tensor,
    v: Tensor,
    kv_cache: KvCache,
    *,
    slots: Tensor | None = None,
    batch_indices: Tensor | None = None,
    positions: Tensor | None = None,
    page_table: Tensor | None = None,
    kv_indptr: Tensor | None = None,
    layout: str = "NHD",
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    num_rows: Tensor | None = None,
) -> None:
    """Write new keys and values, each [tokens, kv_heads, head_dim], into a paged cache.

    They have the cache's dtype. An FP8 cache also takes wider floats, which it rounds to nearest
    even and saturates.

    Give `slots`, or else `batch_indices`, `positions` and a page table. A slot or batch index of -1
    skips the token. So does any other index out of range, which is a fault: see `check`.

    Args:
        kv_cache: A (k, v) pair, each [pages, page_size, kv_heads, head_dim], or one tensor with K
            and V on axis 1. The HND layout swaps the token and head axes.
        slots: Each token's page id * page_size + its place in the page.
        batch_indices: The request that owns each token.
        positions: Each token's place in its request's sequence.
        page_table: [requests, pages], or with `kv_indptr` the CSR form, [pages].
        k_scale, v_scale: Divide what is stored: a number, or float32 on the device with one
            element or one for each head. Give attention the same.
        num_rows: One integer on the device. Tokens from there on are skipped.
    """
    k_cache, v_cache = split_cache("append_kv", kv_cache)
    lib.append_kv(
        k,
        v,
        k_cache,
        v_cache,
        is_hnd("append_kv", layout),
        slots,
        batch_indices,
        positions,
        page_table,
        kv_indptr,
        k_scale,
        v_scale,
        num_rows,
    )


def token_positions(
    qo_indptr: Tensor,
    kv_lens: Tensor,
    num_tokens: int,
    *,
    out: tuple[Tensor | None, Tensor | None] | None = None,
    num_rows: Tensor | None = None,
    num_requests: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The batch index and the position of each new token, for `append_kv` and rotary embeddings.

    Request i owns the tokens from qo_indptr[i] to qo_indptr[i + 1], which are the last of its
    kv_lens[i]. A token that no request owns gets batch index -1 and position 0.

    Args:
        out: Where to write the two results, int32 or int64 [num_tokens]. By default int32.
        num_rows: One integer on the device. Tokens from there on are left untouched.
        num_requests: One integer on the device. Requests from there on are not read.
    """
    out = as_pair("token_positions", out)
    batch_indices = _token_indices("batch_indices", out[0], qo_indptr, num_tokens)
    positions = _token_indices("positions", out[1], qo_indptr, num_tokens)
    lib.token_positions(qo_indptr, kv_lens, batch_indices, positions, num_rows, num_requests)
    return batch_indices, positions


def kv_lengths(
    kv_indptr: Tensor, last_page_lens: Tensor, page_size: int, *, out: Tensor | None = None
) -> Tensor:
    """The tokens of each request in a CSR page table. A request with no pages has none."""
    if out is None:
        out = torch.empty_like(as_tensor("kv_lengths", "last_page_lens", last_page_lens))
    lib.kv_lengths(kv_indptr, last_page_lens, page_size, out)
    return out


def copy_indices(buffers: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """Copy each vector of `values` to the front of its buffer, without waiting for the GPU.

    This fills a CUDA graph's index tensors for the cost of one launch. Values on the host may be
    overwritten once it returns, and are refused under capture. Values too large for an int32 buffer
    saturate. A buffer may be its own source, but must overlap nothing else.
    """
    if len(values) != len(buffers):
        wanted = f"be as many as the {len(buffers)} buffers"
        raise ValueError(f"copy_indices: values must {wanted}, got {len(values)}")
    lib.copy_indices(len(buffers), *buffers, *values)


def _token_indices(name: str, given: Tensor | None, qo_indptr: Tensor, num_tokens: int) -> Tensor:
    op = "token_positions"
    if not 0 <= num_tokens <= _MAX_TOKENS:
        raise ValueError(f"{op}: num_tokens must be from 0 to {_MAX_TOKENS}, got {num_tokens}")
    if given is None:
        return as_tensor(op, "qo_indptr", qo_indptr).new_empty(num_tokens, dtype=torch.int32)
    if as_tensor(op, name, given).shape != (num_tokens,):
        raise ValueError(f"{op}: {name} must have shape [{num_tokens}], got {list(given.shape)}")
    return given
