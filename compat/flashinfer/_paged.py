"""The base of the wrappers over a paged cache."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import octavo

from ._fork import signed
from ._options import DTypes, window
from ._wrapper import BLOCK_TABLE_BACKENDS, IndexBuffer, Shape, Wrapper, check_indices

_BUFFERS = (
    "_paged_kv_indptr_buf",
    "_paged_kv_indices_buf",
    "_paged_kv_last_page_len_buf",
    "_qo_indptr_buf",
)


class PagedWrapper(Wrapper):
    _paged_kv_indptr_buf = IndexBuffer()
    _paged_kv_last_page_len_buf = IndexBuffer()
    # The lengths that go with `_block_tables`.
    _kv_lens_buffer = IndexBuffer()

    def _check_same_table(self, block_tables: Tensor | None) -> None:
        """A captured run goes on reading the table that it had."""
        before, now = (
            None if table is None else (table.data_ptr(), table.stride())
            for table in (self._block_tables, block_tables)
        )
        if before != now:
            raise ValueError(
                "plan: in graph mode block_tables must be the same buffer in every plan, or None "
                "in every plan"
            )

    def _plan_pages(
        self,
        shape: Shape,
        dtypes: DTypes,
        qo_indptr: Tensor | int,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        block_tables: Tensor | None,
        seq_lens: Tensor | None,
        causal: bool,
        window_left: int,
    ) -> None:
        batch_size = last_page_len.numel()
        attention = self._attention_for(shape, batch_size)
        buffer = self._paged_kv_indices_buf if self._use_cuda_graph else None
        if buffer is not None and indices.numel() > buffer.numel():
            raise ValueError(
                f"plan: indices must fit the graph buffer, which holds {buffer.numel()}, "
                f"got {indices.numel()}"
            )
        if self._backend not in BLOCK_TABLE_BACKENDS:
            block_tables = None
        if (
            buffer is not None
            and self._attention is not None
            and block_tables is not self._block_tables
        ):
            self._check_same_table(block_tables)
        if block_tables is None:
            attention.plan(
                qo_indptr,
                None,
                indices,
                kv_indptr=indptr,
                last_page_lens=last_page_len,
                causal=causal,
                window_left=window(window_left),
            )
            indices = attention.page_table  # type: ignore[assignment]
        else:
            if block_tables.device != self.device:
                raise ValueError(
                    f"plan: block_tables must be on {self.device}, got {block_tables.device}"
                )
            check_indices("plan: indptr", indptr, batch_size + 1)
            check_indices("plan: indices", indices)
            check_indices("plan: last_page_len", last_page_len)
            block_tables = signed(block_tables)
            if seq_lens is None:
                seq_lens = octavo.kv_lengths(indptr, last_page_len.to(indptr.device), shape[4] or 0)
            seq_lens = signed(seq_lens).flatten()
            attention.plan(
                qo_indptr, seq_lens, block_tables, causal=causal, window_left=window(window_left)
            )
            self._keep_lengths(seq_lens)
            if buffer is None:
                indices = indices.to(self.device, non_blocking=True)
        tensors = [indptr, indices, last_page_len]
        if not isinstance(qo_indptr, int):
            tensors.append(qo_indptr)
        self._keep(_BUFFERS, tensors)
        if batch_size < self._fixed_batch_size:
            # Whoever reads the whole buffer, as ktransformers does, finds requests with no pages.
            end = self._paged_kv_indptr_buf[batch_size:]
            octavo.copy_indices([end[1:]], [end[:1].expand(len(end) - 1)])
        self._block_tables = block_tables
        self._adopt(attention, shape, batch_size, dtypes)

    def _keep_lengths(self, seq_lens: Tensor) -> None:
        if self._use_cuda_graph:
            if self._kv_lens_buffer is None:
                size = self._fixed_batch_size
                self._kv_lens_buffer = torch.empty(size, dtype=torch.int32, device=self.device)
            self._kv_lens_buffer.zero_()
        self._keep(("_kv_lens_buffer",), [seq_lens])

    def _buffered_keys(self, count: int) -> dict[str, Any]:
        """The keys of the first `count` requests."""
        if self._block_tables is not None:
            return {"kv_lens": self._kv_lens_buffer[: min(count, len(self._block_tables))]}
        return {
            "kv_indptr": self._paged_kv_indptr_buf[: count + 1],
            "last_page_lens": self._paged_kv_last_page_len_buf[:count],
        }

    def _buffered_batch(self, rows: int) -> dict[str, Any]:
        count = self._batch_size
        return {"qo_indptr": self._qo_indptr_buf[: count + 1], **self._buffered_keys(count)}
