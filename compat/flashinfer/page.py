"""Writing to a paged KV cache."""

from __future__ import annotations

from torch import Tensor

import octavo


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
) -> None:
    """See `octavo.append_kv`. No destination depends on `kv_last_page_len`."""
    octavo.append_kv(
        append_key,
        append_value,
        paged_kv_cache,
        batch_indices=batch_indices,
        positions=positions,
        page_table=kv_indices,
        kv_indptr=kv_indptr,
        layout=kv_layout,
    )


def get_batch_indices_positions(
    append_indptr: Tensor,
    seq_lens: Tensor,
    nnz: int,
    batch_indices: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """See `octavo.token_positions`."""
    return octavo.token_positions(append_indptr, seq_lens, nnz, out=(batch_indices, positions))


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    """See `octavo.kv_lengths`."""
    return octavo.kv_lengths(kv_indptr, kv_last_page_len, page_size)
