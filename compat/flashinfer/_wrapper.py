"""What the attention wrappers share: an `octavo.Attention` that fits the batch, and index buffers.

Wrappers are plain objects, and their attributes carry FlashInfer's names, because engines read
and assign them.
"""

from __future__ import annotations

import logging
import os

import torch
from torch import Tensor

import octavo

from ._options import KvCache, Result, check_logits, factor, logit_scale

# Query heads, KV heads, head size, page size, and the bound on one request's queries.
Shape = tuple[int, int, int, int | None, int | None]

_LEAST_CAPACITY = 256
# With these, FlashInfer reads `block_tables`, and engines rewrite it. Others read the CSR table.
BLOCK_TABLE_BACKENDS = frozenset(("trtllm-gen", "cudnn", "cute-dsl"))
_PAGED_BUFFERS = (
    "_paged_kv_indptr_buf",
    "_paged_kv_indices_buf",
    "_paged_kv_last_page_len_buf",
    "_qo_indptr_buf",
)


def _log_fault(fault: ValueError) -> None:
    logging.getLogger("flashinfer").error("%s", fault)


def _is_strict() -> bool:
    return os.environ.get("OCTAVO_STRICT", "0") not in ("", "0")


def _report_other_faults() -> None:
    """Engines never call `octavo.check`, so a plan speaks for the functions that keep no state."""
    try:
        octavo.check(wait=False)
    except ValueError as fault:
        if _is_strict() and not torch.cuda.is_current_stream_capturing():
            raise
        _log_fault(fault)


def _signed(indices: Tensor) -> Tensor:
    return indices.view(torch.int32) if indices.dtype is torch.uint32 else indices


def _check_indices(name: str, tensor: Tensor, size: int | None = None) -> None:
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must have dtype int32 or int64, got {tensor.dtype}")
    if tensor.ndim != 1 or size not in (None, len(tensor)):
        raise ValueError(f"{name} must have shape [{size or '*'}], got {list(tensor.shape)}")


class IndexBuffer:
    """An attribute that reads as a tensor on the wrapper's device.

    No kernel needs these tensors once the plan is made, so one that came from the host is copied
    only if an engine asks for it.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, wrapper: Wrapper, tensor: Tensor | None) -> None:
        wrapper.__dict__[self._name] = tensor

    def __get__(self, wrapper: Wrapper | None, owner: type) -> Tensor | None:
        if wrapper is None:
            return None
        tensor: Tensor | None = wrapper.__dict__.get(self._name)
        if tensor is not None and tensor.is_cpu:
            tensor = wrapper.__dict__[self._name] = tensor.to(wrapper.device)
        return tensor


class Wrapper:
    """The base of the batch wrappers."""

    _qo_indptr_buf = IndexBuffer()

    def __init__(
        self, float_workspace_buffer: Tensor, kv_layout: str, use_cuda_graph: bool, backend: str
    ) -> None:
        if kv_layout not in ("NHD", "HND"):
            raise ValueError(f'kv_layout must be "NHD" or "HND", got {kv_layout!r}')
        self.device = float_workspace_buffer.device
        self._on_gpu = float_workspace_buffer.is_cuda
        self._kv_layout = kv_layout
        self._use_cuda_graph = use_cuda_graph
        self._backend = backend
        self._float_workspace_buffer = float_workspace_buffer
        # Engines share these between wrappers, so nothing can be kept in them.
        self._int_workspace_buffer = torch.empty(0, dtype=torch.uint8, device=self.device)
        self._pin_memory_int_workspace_buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._fixed_batch_size = 0
        # Runs read page ids from the first, or from the second if the plan was given one.
        self._paged_kv_indices_buf: Tensor | None = None
        self._block_tables: Tensor | None = None
        self._causal = False
        self._set_logits("NONE", -1, None, None)
        self._attention: octavo.Attention | None = None
        self._shape: Shape | None = None
        self._cached_q_data_type: torch.dtype | None = None
        # With the capacity of each. Those that were outgrown stay too: a graph may read them.
        self._by_shape: dict[Shape, tuple[int, octavo.Attention]] = {}
        self._retired: list[octavo.Attention] = []

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._use_cuda_graph

    def reset_workspace_buffer(
        self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor
    ) -> None:
        """Takes effect at the next plan. Graphs captured before it must be captured again."""
        self._float_workspace_buffer = float_workspace_buffer
        self._int_workspace_buffer = int_workspace_buffer
        if self._use_cuda_graph:
            self._retired += [attention for _, attention in self._by_shape.values()]
        self._by_shape = {}

    def end_forward(self) -> None:
        """Does nothing."""

    def _fix_batch_size(self, **buffers: Tensor | None) -> None:
        """Checks the buffers of graph mode. The first is an indptr, which sets the capacity."""
        batch_size = None
        for name, buffer in buffers.items():
            if not isinstance(buffer, Tensor) or buffer.device != self.device or buffer.ndim != 1:
                raise ValueError(f"{name} must be a vector on {self.device} in CUDA graph mode")
            _check_indices(name, buffer)
            if batch_size is None:
                batch_size = self._fixed_batch_size = len(buffer) - 1
            wanted = batch_size + ("indptr" in name)
            if "indices" not in name and len(buffer) != wanted:
                raise ValueError(f"{name} must have {wanted} elements, got {len(buffer)}")

    def _attention_for(self, shape: Shape, batch_size: int) -> octavo.Attention:
        _report_other_faults()
        capacity, attention = self._by_shape.get(shape, (-1, None))
        if attention is not None and batch_size <= capacity:
            return attention
        if not self._use_cuda_graph:
            capacity = max(_LEAST_CAPACITY, 1 << (batch_size - 1).bit_length())
        elif self._attention is not None and shape != self._shape:
            raise ValueError(
                "plan: in graph mode the heads, head size, page size and queries a request must "
                f"stay {self._shape}, got {shape}"
            )
        elif batch_size <= self._fixed_batch_size:
            capacity = self._fixed_batch_size
        else:
            raise ValueError(
                f"plan: the batch must fit the graph buffers, which hold {self._fixed_batch_size} "
                f"requests, got {batch_size}"
            )
        if attention is not None:
            self._retired.append(attention)
        attention = octavo.Attention(
            num_qo_heads=shape[0],
            num_kv_heads=shape[1],
            head_dim=shape[2],
            page_size=shape[3],
            max_query_len=shape[4],
            max_requests=capacity,
            layout=self._kv_layout,
            scratch=self._float_workspace_buffer.view(torch.uint8),
            device=self.device,
            on_fault=None if _is_strict() else _log_fault,
        )
        self._by_shape[shape] = capacity, attention
        return attention

    def _keep(self, names: tuple[str, ...], tensors: list[Tensor]) -> None:
        """Makes the index tensors of a plan readable as the first of the attributes `names`."""
        attributes = self.__dict__
        if self._use_cuda_graph:
            octavo.copy_indices([attributes[name] for name in names[: len(tensors)]], tensors)
        else:
            for index, tensor in enumerate(tensors):
                # The caller may overwrite a host tensor before an engine reads the attribute.
                is_foreign = tensor.is_cpu and self._on_gpu
                attributes[names[index]] = tensor.clone() if is_foreign else tensor

    def _adopt(
        self, attention: octavo.Attention, shape: Shape, batch_size: int, dtype: torch.dtype
    ) -> None:
        """Makes a plan that has succeeded the current one."""
        self._attention = attention
        self._shape = shape
        self._batch_size = batch_size
        self._num_qo_heads = shape[0]
        self._num_kv_heads = shape[1]
        self._cached_q_data_type = self._cached_kv_data_type = self._cached_o_data_type = dtype

    def _set_logits(
        self,
        pos_encoding_mode: str,
        window_left: int,
        logits_soft_cap: float | None,
        sm_scale: float | None,
    ) -> None:
        check_logits(pos_encoding_mode, window_left, logits_soft_cap)
        self._pos_encoding_mode = pos_encoding_mode
        self._window_left = window_left
        self._logits_soft_cap = logits_soft_cap or 0.0
        self._sm_scale = sm_scale

    def _run(
        self,
        q: Tensor,
        kv_cache: KvCache,
        q_scale: float | Tensor | None,
        k_scale: float | Tensor | None,
        v_scale: float | Tensor | None,
        out: Tensor | None,
        lse: Tensor | None,
        return_lse: bool,
    ) -> Result:
        if self._attention is None:
            raise ValueError("run: plan must be called first")
        if q.dtype is not self._cached_q_data_type:
            raise ValueError(
                f"run: q must have the q_data_type, {self._cached_q_data_type}, got {q.dtype}"
            )
        scale = self._sm_scale
        if q_scale is not None or k_scale is not None:
            scale = logit_scale(q, scale, q_scale, k_scale)
        table = self._paged_kv_indices_buf if self._block_tables is None else self._block_tables
        return self._attention.run(
            q,
            kv_cache,
            out=out,
            lse=lse,
            return_lse=return_lse,
            causal=self._causal,
            scale=scale,
            out_scale=1.0 if v_scale is None else factor("v_scale", v_scale),
            lse_base2=True,
            page_table=table,
        )


class PagedWrapper(Wrapper):
    """The base of the wrappers over a paged cache."""

    _paged_kv_indptr_buf = IndexBuffer()
    _paged_kv_last_page_len_buf = IndexBuffer()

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
        dtype: torch.dtype,
        qo_indptr: Tensor | int,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        block_tables: Tensor | None,
        seq_lens: Tensor | None,
        causal: bool,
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
        if buffer is not None and self._attention is not None:
            self._check_same_table(block_tables)
        if block_tables is None:
            attention.plan(
                qo_indptr,
                None,
                indices,
                kv_indptr=indptr,
                last_page_lens=last_page_len,
                causal=causal,
            )
            indices = attention.page_table  # type: ignore[assignment]
        else:
            if block_tables.device != self.device:
                raise ValueError(
                    f"plan: block_tables must be on {self.device}, got {block_tables.device}"
                )
            _check_indices("plan: indptr", indptr, batch_size + 1)
            _check_indices("plan: indices", indices)
            _check_indices("plan: last_page_len", last_page_len)
            block_tables = _signed(block_tables)
            if seq_lens is None:
                seq_lens = octavo.kv_lengths(indptr, last_page_len.to(indptr.device), shape[3] or 0)
            attention.plan(qo_indptr, _signed(seq_lens).flatten(), block_tables, causal=causal)
            if buffer is None:
                indices = indices.to(self.device, non_blocking=True)
        tensors = [indptr, indices, last_page_len]
        if not isinstance(qo_indptr, int):
            tensors.append(qo_indptr)
        self._keep(_PAGED_BUFFERS, tensors)
        self._block_tables = block_tables
        self._causal = causal
        self._adopt(attention, shape, batch_size, dtype)
