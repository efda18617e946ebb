"""The MLA wrapper. As with the others, engines read and assign its attributes."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

import octavo

from ._faults import fault_handler, report_other_faults
from ._fork import is_count, signed
from ._options import DType, Result, as_bytes, as_dtype, refuse, refuse_given
from ._wrapper import IndexBuffer, check_indices, grown_capacity

LATENT = 512
ROTARY_WIDTHS = (64, 0)
# DeepSeek-V3's, which FlashInfer's "cutlass" back end takes for granted.
_UNPLANNED_SCALE = 192**-0.5
_BUFFERS = ("_qo_indptr_buf", "_kv_indptr_buf", "_kv_indices_buf", "_kv_len_arr_buf")


class _Module:
    """Stands in for FlashInfer's compiled module, whose `plan` SGLang calls before a replay."""

    def __init__(self, wrapper: BatchMLAPagedAttentionWrapper) -> None:
        self._wrapper = weakref.proxy(wrapper)

    def plan(
        self,
        float_workspace_buffer: Tensor,
        int_workspace_buffer: Tensor,
        pin_memory_int_workspace_buffer: Tensor,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_len_arr: Tensor,
        num_heads: int,
        head_dim_ckv: int,
        causal: bool,
    ) -> None:
        """Takes the lengths alone. The engine has written the page ids to the wrapper's buffer."""
        wrapper = self._wrapper
        if head_dim_ckv != LATENT:
            refuse("head_dim_ckv", head_dim_ckv)
        mla = wrapper._mla_for(num_heads, wrapper._page_size, kv_len_arr.numel())
        mla.plan(qo_indptr, kv_len_arr, wrapper._kv_indices_buf, kv_indptr=kv_indptr, causal=causal)
        wrapper._mla = mla


class BatchMLAPagedAttentionWrapper:
    """See `octavo.MLA`. `bsz_tensor` is ktransformers': how many of a plan's requests count."""

    _qo_indptr_buf = IndexBuffer()
    _kv_indptr_buf = IndexBuffer()
    _kv_len_arr_buf = IndexBuffer()

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        use_cuda_graph: bool = False,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        backend: str = "auto",
        *,
        bsz_tensor: Tensor | None = None,
    ) -> None:
        self.device = float_workspace_buffer.device
        buffers = qo_indptr, kv_indptr, kv_indices, kv_len_arr
        for name, buffer in zip(_BUFFERS, buffers, strict=True) if use_cuda_graph else ():
            if not isinstance(buffer, Tensor) or buffer.device != self.device:
                raise ValueError(f"{name[1:-4]} must be on {self.device} in CUDA graph mode")
            check_indices(name[1:-4], buffer)
        self._float_workspace_buffer = float_workspace_buffer
        self._int_workspace_buffer = torch.empty(0, dtype=torch.uint8, device=self.device)
        self._pin_memory_int_workspace_buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._use_cuda_graph = use_cuda_graph
        self._qo_indptr_buf, self._kv_indptr_buf, self._kv_indices_buf, self._kv_len_arr_buf = (
            buffers
        )
        self._bsz_tensor = bsz_tensor
        self._backend = backend
        self._cached_module = _Module(self)
        self._causal = False
        self._sm_scale = _UNPLANNED_SCALE
        self._mla: octavo.MLA | None = None
        # That of the planned queries and cache, unless one of them is FP8.
        self._plain_dtype: torch.dtype | None = None
        # With the capacity of each. Those that were outgrown stay too: a graph may read them.
        self._by_shape: dict[tuple[int, int], tuple[int, octavo.MLA]] = {}
        self._retired: list[octavo.MLA] = []

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        num_heads: int,
        head_dim_ckv: int,
        head_dim_kpe: int,
        page_size: int,
        causal: bool,
        sm_scale: float,
        q_data_type: DType,
        kv_data_type: DType,
        use_profiler: bool | Tensor = False,
        *,
        bsz_tensor: Tensor | None = None,
    ) -> None:
        """ktransformers puts `bsz_tensor` in the place of `use_profiler`. Reading it waits."""
        if type(use_profiler) is not bool and is_count(use_profiler):
            bsz_tensor, use_profiler = use_profiler, False
        refuse_given(use_profiler=use_profiler)
        if head_dim_ckv != LATENT:
            refuse("head_dim_ckv", head_dim_ckv)
        if head_dim_kpe not in ROTARY_WIDTHS:
            refuse("head_dim_kpe", head_dim_kpe)
        dtypes = as_dtype("q_data_type", q_data_type), as_dtype("kv_data_type", kv_data_type)
        if bsz_tensor is not None:
            count = int(bsz_tensor)
            if not 0 <= count <= len(kv_len_arr):
                raise ValueError(
                    f"plan: bsz_tensor must be from 0 to {len(kv_len_arr)}, got {count}"
                )
            qo_indptr, kv_indptr = qo_indptr[: count + 1], kv_indptr[: count + 1]
            kv_len_arr = kv_len_arr[:count]

        given = [qo_indptr, kv_indptr, kv_indices, kv_len_arr]
        buffers = [self.__dict__[name] for name in _BUFFERS] if self._use_cuda_graph else []
        for name, buffer, tensor in zip(_BUFFERS, buffers, given, strict=False):
            if tensor.numel() > buffer.numel():
                raise ValueError(
                    f"plan: {name[1:-4]} must fit the graph buffer, which holds {buffer.numel()}, "
                    f"got {tensor.numel()}"
                )
        mla = self._mla_for(num_heads, page_size, kv_len_arr.numel())
        mla.plan(qo_indptr, kv_len_arr, kv_indices, kv_indptr=kv_indptr, causal=causal)
        given[2] = mla.page_table  # type: ignore[assignment]
        if buffers:
            octavo.copy_indices(buffers, given)
        else:
            for name, tensor in zip(_BUFFERS, given, strict=True):
                # The caller may overwrite a host tensor before an engine reads the attribute.
                self.__dict__[name] = tensor if tensor.device == self.device else tensor.clone()
        if bsz_tensor is not None and self._bsz_tensor is not None:
            signed(self._bsz_tensor).fill_(len(kv_len_arr))
        self._mla = mla
        self._causal, self._page_size, self._sm_scale = causal, page_size, sm_scale
        self._head_dim_ckv = head_dim_ckv
        self._q_data_type, self._kv_data_type = dtypes
        self._plain_dtype = dtypes[0] if dtypes[0] == dtypes[1] and dtypes[0].itemsize > 1 else None

    def run(
        self,
        q_nope: Tensor,
        q_pe: Tensor,
        ckv_cache: Tensor,
        kpe_cache: Tensor,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        profiler_buffer: Tensor | None = None,
        kv_len: Tensor | None = None,
        page_table: Tensor | None = None,
        return_lse_base_on_e: bool = False,
        o_scale: float | None = None,
        # Not keyword-only, as FlashInfer's is: vLLM takes that for leave to rewrite the work items
        # inside FlashInfer's workspace.
        ckv_scale_arr: Tensor | None = None,
        *,
        ckv_scale: float | None = None,
        kpe_scale: float | None = None,
    ) -> Result:
        """With `kv_len` and a dense `page_table` no plan is needed: each request has one query."""
        # The usual call goes straight to the library: the frames between cost as much again.
        if (
            q_nope.dtype is self._plain_dtype is ckv_cache.dtype
            and (out is None or out.dtype is self._plain_dtype)
            and not return_lse
            and lse is profiler_buffer is kv_len is page_table is ckv_scale_arr is None
            and o_scale is ckv_scale is kpe_scale is None
        ):
            if out is None:
                out = torch.empty_like(q_nope, memory_format=torch.contiguous_format)
            run = self._mla._native_run  # type: ignore[union-attr]
            table = self._kv_indices_buf
            run(q_nope, ckv_cache, out, self._sm_scale, table, self._causal, q_pe, kpe_cache)
            return out
        if profiler_buffer is not None:
            refuse("profiler_buffer", profiler_buffer)
        q = q_nope, q_pe
        cache: tuple[Tensor, ...] = ckv_cache, kpe_cache
        if ckv_scale_arr is not None:
            cache += (ckv_scale_arr,)
        k_rope_scale = 1.0
        if ckv_scale is not None or kpe_scale is not None:
            k_rope_scale = _positive("kpe_scale", kpe_scale) / _positive("ckv_scale", ckv_scale)
        out_scale = 1.0 if o_scale is None else 1 / _positive("o_scale", o_scale)
        if kv_len is not None or page_table is not None:
            return octavo.mla_attend(
                *(q, cache, 1, kv_len),
                page_table,
                scale=self._sm_scale,
                scratch=as_bytes(self._float_workspace_buffer),
                out=out,
                lse=lse,
                return_lse=return_lse,
                lse_base2=not return_lse_base_on_e,
                kv_scale=ckv_scale,
                k_rope_scale=k_rope_scale,
                out_scale=out_scale,
            )
        if self._mla is None:
            raise ValueError("run: plan must be called first")
        if q_nope.dtype is not self._q_data_type or ckv_cache.dtype is not self._kv_data_type:
            raise ValueError(
                f"run: q and the cache must have the planned dtypes, {self._q_data_type} and "
                f"{self._kv_data_type}, got {q_nope.dtype} and {ckv_cache.dtype}"
            )
        return self._mla.run(
            q,
            cache,
            scale=self._sm_scale,
            out=out,
            lse=lse,
            return_lse=return_lse,
            lse_base2=not return_lse_base_on_e,
            kv_scale=ckv_scale,
            k_rope_scale=k_rope_scale,
            out_scale=out_scale,
            causal=self._causal,
            page_table=self._kv_indices_buf,
        )

    def _mla_for(self, num_heads: int, page_size: int, batch_size: int) -> octavo.MLA:
        report_other_faults()
        shape = num_heads, page_size
        capacity, mla = self._by_shape.get(shape, (-1, None))
        if self._use_cuda_graph and self._mla not in (mla, None):
            planned = next(key for key, (_, kept) in self._by_shape.items() if kept is self._mla)
            raise ValueError(
                f"plan: in graph mode the heads and page size must stay {planned}, got {shape}"
            )
        if mla is not None and (batch_size <= capacity or self._use_cuda_graph):
            return mla
        if mla is not None:
            self._retired.append(mla)
        capacity = len(self._kv_len_arr_buf) if self._use_cuda_graph else grown_capacity(batch_size)
        mla = octavo.MLA(
            num_heads=num_heads,
            page_size=page_size,
            max_requests=capacity,
            scratch=as_bytes(self._float_workspace_buffer),
            device=self.device,
            on_fault=fault_handler(),
        )
        self._by_shape[shape] = capacity, mla
        return mla


def _positive(name: str, scale: float | None) -> float:
    if scale is not None and not scale > 0:
        raise ValueError(f"run: {name} must be positive, got {scale}")
    return 1.0 if scale is None else scale
