"""What the attention wrappers share: an `octavo.Attention` that fits the batch, and index buffers.

Wrappers are plain objects, and their attributes carry FlashInfer's names, because engines read
and assign them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import octavo
from octavo._arguments import split_cache

from ._faults import fault_handler, report_other_faults
from ._options import (
    DTypes,
    KvCache,
    Result,
    Scale,
    alibi_slopes,
    as_bytes,
    cap,
    check_layout,
    check_positions,
    factor,
    logit_scale,
    output_for,
    per_head,
    slopes_for,
    window,
)

# Query heads, KV heads, the head sizes of K and V, page size, the bound on one request's queries,
# and whether the mode is batch-invariant.
Shape = tuple[int, int, int, int, int | None, int | None, bool]

# With these, FlashInfer reads `block_tables`, and engines rewrite it. Others read the CSR table.
BLOCK_TABLE_BACKENDS = frozenset(("trtllm-gen", "cudnn", "cute-dsl"))
_LEAST_CAPACITY = 256


def grown_capacity(batch_size: int) -> int:
    return max(_LEAST_CAPACITY, 1 << (batch_size - 1).bit_length())


def check_indices(name: str, tensor: Tensor, size: int | None = None) -> None:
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

    def __set__(self, wrapper: Any, tensor: Tensor | None) -> None:
        wrapper.__dict__[self._name] = tensor

    def __get__(self, wrapper: Any, owner: type) -> Any:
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
        check_layout(kv_layout)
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
        self._max_total_num_rows: int | None = None
        # Runs read page ids from the first, or from the second if the plan was given one.
        self._paged_kv_indices_buf: Tensor | None = None
        self._block_tables: Tensor | None = None
        # While there is one, it replaces the causal mask.
        self._custom_mask_buf: Tensor | None = None
        self._mask_indptr_buf: Tensor | None = None
        # Whether each run schedules itself from the buffers, in place of following the plan.
        self._follows_buffers = False
        self._attention: octavo.Attention | None = None
        self._shape: Shape | None = None
        self._cached_q_data_type: torch.dtype | None = None
        # The type of the queries for which a run may go straight to the library: as far as the plan
        # decides it, and given the options in force too.
        self._planned_plain_dtype: torch.dtype | None = None
        self._plain_dtype: torch.dtype | None = None
        self._set_logits(False, "NONE", -1, None, None)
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

    def run_return_lse(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """`run`, with the LSE."""
        return self.run(*args, **kwargs, return_lse=True)  # type: ignore[attr-defined, no-any-return]

    def end_forward(self) -> None:
        """Does nothing."""

    def _fix_batch_size(self, **buffers: Tensor | None) -> None:
        """Checks the buffers of graph mode. The first is an indptr, which sets the capacity."""
        batch_size = None
        for name, buffer in buffers.items():
            if not isinstance(buffer, Tensor) or buffer.device != self.device or buffer.ndim != 1:
                raise ValueError(f"{name} must be a vector on {self.device} in CUDA graph mode")
            check_indices(name, buffer)
            if batch_size is None:
                batch_size = self._fixed_batch_size = len(buffer) - 1
            wanted = batch_size + ("indptr" in name)
            if "indices" not in name and len(buffer) != wanted:
                raise ValueError(f"{name} must have {wanted} elements, got {len(buffer)}")

    def _attention_for(self, shape: Shape, batch_size: int) -> octavo.Attention:
        report_other_faults()
        if self._use_cuda_graph and self._shape not in (shape, None):
            raise ValueError(
                "plan: in graph mode the heads, head sizes, page size, queries a request and batch "
                f"invariance must stay {self._shape}, got {shape}"
            )
        capacity, attention = self._by_shape.get(shape, (-1, None))
        if attention is not None and batch_size <= capacity:
            return attention
        if not self._use_cuda_graph:
            capacity = grown_capacity(batch_size)
        elif batch_size <= self._fixed_batch_size:
            capacity = self._fixed_batch_size
        else:
            raise ValueError(
                f"plan: the batch must fit the graph buffers, which hold {self._fixed_batch_size} "
                f"requests, got {batch_size}"
            )
        if attention is not None:
            self._retired.append(attention)
        # Eager decodes are bound by the host, and an object's own scratch is quicker to pass.
        owns_scratch = shape[5] == 1 and not self._use_cuda_graph
        attention = octavo.Attention(
            num_qo_heads=shape[0],
            num_kv_heads=shape[1],
            head_dim=shape[2],
            head_dim_v=shape[3],
            page_size=shape[4],
            max_query_len=shape[5],
            batch_invariant=shape[6],
            max_requests=capacity,
            layout=self._kv_layout,
            scratch=None if owns_scratch else as_bytes(self._float_workspace_buffer),
            device=self.device,
            on_fault=fault_handler(),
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
        self, attention: octavo.Attention, shape: Shape, batch_size: int, dtypes: DTypes
    ) -> None:
        """Makes a plan that has succeeded the current one."""
        self._attention = attention
        self._shape = shape
        self._batch_size = batch_size
        self._num_qo_heads = shape[0]
        self._num_kv_heads = shape[1]
        self._cached_q_data_type, self._cached_kv_data_type, self._cached_o_data_type = dtypes
        is_plain = (
            dtypes[0] is dtypes[2]
            and dtypes[0].itemsize > 1
            and not self._follows_buffers
            and self._backend not in BLOCK_TABLE_BACKENDS
        )
        self._planned_plain_dtype = dtypes[0] if is_plain else None

    def _set_logits(
        self,
        causal: bool,
        pos_encoding_mode: str,
        window_left: int,
        logits_soft_cap: float | None,
        sm_scale: float | None,
    ) -> None:
        if pos_encoding_mode == "NONE":
            self._plain_dtype = self._planned_plain_dtype
        else:
            check_positions(pos_encoding_mode)
            self._plain_dtype = None
            if self._shape is not None:
                alibi_slopes(self._shape[0], self.device)  # A capture could not upload them.
        self._causal = causal
        self._pos_encoding_mode = pos_encoding_mode
        self._window_left = window(window_left)
        self._logits_soft_cap = cap(logits_soft_cap) or 0.0
        self._sm_scale = sm_scale

    def _buffered_batch(self, rows: int) -> dict[str, Any]:
        """The batch that the buffers hold, as arguments of `octavo.attend`."""
        raise ValueError(f"run: q must have the {self._num_qo_heads} heads of the plan, got fewer")

    def _run(
        self,
        q: Tensor,
        kv_cache: KvCache,
        q_scale: Scale | None = None,
        k_scale: Scale | None = None,
        v_scale: Scale | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        sm_scale: float | None = None,
        lse_base2: bool = True,
        **overrides: Any,
    ) -> Result:
        """`overrides` are arguments of `octavo.Attention.run`."""
        if self._attention is None or self._shape is None:
            raise ValueError("run: plan must be called first")
        # SGLang plans for a model's most heads, and runs layers that have fewer.
        has_fewer_heads = q.ndim == 3 and q.shape[1] < self._num_qo_heads
        # The usual call goes straight to the library: the frames between cost twice as much again.
        if (
            q.dtype is self._plain_dtype
            and (out is None or out.dtype is self._plain_dtype)
            and (q_scale is None or (type(q_scale) is float and q_scale == 1.0))
            and (lse is sinks is None and window_left is None and sm_scale is None)
            and self._custom_mask_buf is self._block_tables is None
            and (k_scale is None or type(k_scale) is float)
            and (v_scale is None or type(v_scale) is float)
            and not (return_lse or overrides or has_fewer_heads)
        ):
            k, v = split_cache("run", kv_cache)
            if out is None and self._shape[2] == self._shape[3]:
                out = torch.empty_like(q, memory_format=torch.contiguous_format)
            elif out is None:
                out = output_for(q, kv_cache, None)
            self._attention._native_run(
                q,
                k,
                v,
                self._paged_kv_indices_buf,
                out,
                self._causal,
                self._window_left,
                self._logits_soft_cap,
                self._sm_scale,
                k_scale,
                v_scale,
            )
            return out
        if q.dtype is not self._cached_q_data_type:
            raise ValueError(
                f"run: q must have the q_data_type, {self._cached_q_data_type}, got {q.dtype}"
            )
        options: dict[str, Any] = {
            "out": output_for(q, kv_cache, self._cached_o_data_type) if out is None else out,
            "lse": lse,
            "return_lse": return_lse,
            "causal": self._causal and self._custom_mask_buf is None,
            "window_left": window(self._window_left if window_left is None else window_left),
            "scale": logit_scale(q, self._sm_scale if sm_scale is None else sm_scale, q_scale),
            "k_scale": factor(k_scale),
            "v_scale": factor(v_scale),
            "soft_cap": self._logits_soft_cap,
            "sinks": None if sinks is None else per_head(sinks),
            "alibi_slopes": slopes_for(self._pos_encoding_mode, q),
            "mask": self._custom_mask_buf,
            "lse_base2": lse_base2,
            "page_table": (
                self._paged_kv_indices_buf if self._block_tables is None else self._block_tables
            ),
            **overrides,
        }
        if self._follows_buffers or has_fewer_heads:
            result: Result = octavo.attend(
                q,
                kv_cache,
                max_query_len=self._shape[5],
                batch_invariant=self._shape[6],
                layout=self._kv_layout,
                scratch=as_bytes(self._float_workspace_buffer),
                **self._buffered_batch(len(q)),
                **options,
            )
            return result
        return self._attention.run(q, kv_cache, **options)  # type: ignore[no-any-return]
