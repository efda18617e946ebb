"""The k best scores of each row."""

from __future__ import annotations

import torch
from torch import Tensor

from ._arguments import as_pair, as_tensor, result_width
from ._native import lib

_NO_WINDOW = (None, None, None, None, None, None, 1, None)
_MAX_K = 1 << 22


def top_k(
    scores: Tensor,
    k: int,
    *,
    sorted: bool = False,
    prefer_last: bool = False,
    out: tuple[Tensor | None, Tensor | None] | None = None,
    num_rows: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The k best values of each row of `scores`, [rows, width], and their int32 positions.

    NaN ranks as -inf. If k exceeds the width, the results are padded with -inf and -1.

    Args:
        sorted: Best first, and ties by position. Default: all by position.
        prefer_last: Among ties at the cut, take the last ones instead of the first.
        out: Where to write the values and the positions, which may be int64.
        num_rows: One integer on the device. Rows from there on are left untouched.
    """
    values, indices = as_pair("top_k", out)
    if values is None or indices is None:
        shape = _result_shape(scores, k)
        values = scores.new_empty(size=shape) if values is None else values
        indices = scores.new_empty(size=shape, dtype=torch.int32) if indices is None else indices
    lib.top_k(scores, k, indices, values, sorted, prefer_last, *_NO_WINDOW, num_rows)
    return values, indices


def top_k_indices(
    scores: Tensor,
    k: int,
    *,
    starts: Tensor | None = None,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    page_table: Tensor | None = None,
    table_rows: Tensor | None = None,
    table_starts: Tensor | None = None,
    page_size: int = 1,
    prefer_last: bool = False,
    out: Tensor | None = None,
    positions: Tensor | None = None,
    num_rows: Tensor | None = None,
) -> Tensor:
    """Where the k best keys of each row lie in a KV cache, for sparse attention.

    Returns int32 [rows, k], in order of position. A row shorter than k is padded with -1.

    Args:
        starts: Row i begins at ``scores[i, starts[i]]``, and its positions count from there.
        lengths: The number of scores in each row. Default: up to the width.
        offsets: For a ragged cache. Position p gives ``offsets[i] + p``.
        page_table: For a paged cache. Position p gives ``page * page_size + p % page_size``, where
            ``page = page_table[table_rows[i], table_starts[i] + p // page_size]``.
        table_rows: Default: i.
        table_starts: Default: 0.
        out: [rows, k]; int32 or int64.
        positions: A second output like `out`, for the positions themselves.
    """
    if out is None:
        shape = _result_shape(scores, k)
        out = scores.new_empty(size=shape, dtype=torch.int32)
    window = starts, lengths, offsets, page_table, table_rows, table_starts, page_size, positions
    lib.top_k(scores, k, out, None, False, prefer_last, *window, num_rows)
    return out


def _result_shape(scores: Tensor, k: object) -> tuple[int, ...]:
    return (*as_tensor("top_k", "scores", scores).shape[:1], result_width(k, _MAX_K))
