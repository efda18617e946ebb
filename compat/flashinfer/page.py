"""Writing to a paged KV cache."""

from __future__ import annotations

from torch import Tensor

import octavo

from ._fork import is_count, shifted, signed
from ._page_ids import page_ids


def append_paged_kv_cache(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: Tensor | tuple[Tensor, Tensor],
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    kv_layout: str = "NHD",
    fork_layout: str | None = None,
    *,
    num_tokens_tensor: Tensor | None = None,
) -> None:
    """See `octavo.append_kv`. No destination depends on `kv_last_page_len`.

    ktransformers puts `num_tokens_tensor` before the layout, which then arrives as `fork_layout`.
    """
    if type(kv_layout) is not str and is_count(kv_layout):
        num_tokens_tensor, kv_layout = shifted(kv_layout, fork_layout, defaults=("NHD",))
    elif fork_layout is not None:
        raise TypeError("append_paged_kv_cache: a tenth argument needs a token count as the ninth")
    octavo.append_kv(
        append_key,
        append_value,
        paged_kv_cache,
        batch_indices=batch_indices,
        positions=positions,
        page_table=page_ids(kv_indices),
        kv_indptr=kv_indptr,
        layout=kv_layout,
        num_rows=None if num_tokens_tensor is None else signed(num_tokens_tensor),
    )


def append_paged_mla_kv_cache(
    append_ckv: Tensor,
    append_kpe: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
) -> None:
    """See `octavo.append_mla`. No destination depends on `kv_last_page_len`."""
    octavo.append_mla(
        append_ckv,
        append_kpe,
        (ckv_cache, kpe_cache),
        batch_indices=batch_indices,
        positions=positions,
        page_table=page_ids(kv_indices),
        kv_indptr=kv_indptr,
    )


def get_batch_indices_positions(
    append_indptr: Tensor,
    seq_lens: Tensor,
    nnz: int,
    batch_indices: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    batch_size_tensor: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """See `octavo.token_positions`.

    ktransformers puts `batch_size_tensor`, the number of requests, before `nnz`.
    """
    if is_count(nnz) and isinstance(batch_indices, int):
        batch_size_tensor, nnz, batch_indices = signed(nnz), batch_indices, None
    return octavo.token_positions(
        append_indptr,
        seq_lens,
        int(nnz),
        out=(batch_indices, positions),
        num_requests=batch_size_tensor,
    )


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    """See `octavo.kv_lengths`."""
    return octavo.kv_lengths(kv_indptr, kv_last_page_len, page_size)
