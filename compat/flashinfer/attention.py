"""Three more faces of the paged prefill wrapper. Every LSE here is in base 2."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import octavo

from ._options import (
    KvCache,
    Result,
    Scale,
    check_positions,
    planned_dtypes,
    refuse_given,
    window,
)
from ._wrapper import Wrapper
from .prefill import BatchPrefillWithPagedKVCacheWrapper

_WORKSPACE_BYTES = 64 << 20


class BatchAttention(Wrapper):
    """Any mix of prefill and decode, with lengths in tokens and a workspace of its own."""

    def __init__(self, kv_layout: str = "NHD", device: str | torch.device = "cuda") -> None:
        self.float_workspace_buffer = torch.empty(
            _WORKSPACE_BYTES, dtype=torch.uint8, device=device
        )
        super().__init__(self.float_workspace_buffer, kv_layout, False, "auto")

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int,
        page_size: int,
        causal: bool = False,
        sm_scale: float | None = None,
        logits_soft_cap: float | None = None,
        q_data_type: torch.dtype = torch.bfloat16,
        kv_data_type: torch.dtype = torch.bfloat16,
        use_profiler: bool = False,
    ) -> None:
        """Takes the query offsets, the page table and the lengths of one step."""
        refuse_given(use_profiler=use_profiler)
        dtypes = planned_dtypes(q_data_type, kv_data_type, None)
        shape = num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo, page_size, None, False
        attention = self._attention_for(shape, kv_len_arr.numel())
        attention.plan(qo_indptr, kv_len_arr, kv_indices, kv_indptr=kv_indptr, causal=causal)
        self._paged_kv_indices_buf = attention.page_table
        self._adopt(attention, shape, kv_len_arr.numel(), dtypes)
        self._set_logits(causal, "NONE", -1, logits_soft_cap, sm_scale)

    def run(
        self,
        q: Tensor,
        kv_cache: KvCache,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        k_scale: Scale | None = None,
        v_scale: Scale | None = None,
        logits_soft_cap: float = 0.0,
        profiler_buffer: Tensor | None = None,
        kv_cache_sf: KvCache | None = None,
    ) -> Result:
        """Returns the output and the LSE. A positive `logits_soft_cap` replaces the plan's."""
        refuse_given(profiler_buffer=profiler_buffer, kv_cache_sf=kv_cache_sf)
        soft_cap = logits_soft_cap or self._logits_soft_cap
        return self._run(q, kv_cache, None, k_scale, v_scale, out, lse, True, soft_cap=soft_cap)

    run_return_lse = run  # type: ignore[assignment]


class BatchAttentionWithAttentionSinkWrapper(BatchPrefillWithPagedKVCacheWrapper):
    """Its `run` takes the sinks and the scale after the cache.

    The constructor's types, sizes and window choose FlashInfer's kernel. The plan's are used.
    """

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        q_data_type: torch.dtype = torch.bfloat16,
        kv_data_type: torch.dtype = torch.bfloat16,
        head_dim_qk: int = 128,
        head_dim_vo: int = 128,
        window_left: int = -1,
    ) -> None:
        check_positions(pos_encoding_mode)
        super().__init__(
            *(float_workspace_buffer, kv_layout, use_cuda_graph, qo_indptr_buf),
            *(paged_kv_indptr_buf, paged_kv_indices_buf, paged_kv_last_page_len_buf),
            *(custom_mask_buf, mask_indptr_buf, backend),
        )

    def _extra_options(self, args: tuple[Any, ...]) -> dict[str, Any]:
        if len(args) != 2:
            raise TypeError(f"run: the sinks and sm_scale must follow the cache, got {len(args)}")
        return {"sinks": args[0], "sm_scale": args[1]}


class BatchPrefillWithCausalBidirectionalRangesWrapper(BatchPrefillWithPagedKVCacheWrapper):
    """Causal attention in which each query may also see one span of keys, such as its image."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        *,
        q_data_type: torch.dtype = torch.bfloat16,
        kv_data_type: torch.dtype = torch.bfloat16,
        o_data_type: torch.dtype | None = None,
        head_dim_qk: int = 128,
        head_dim_vo: int = 128,
    ) -> None:
        super().__init__(float_workspace_buffer, kv_layout)
        self._types = planned_dtypes(q_data_type, kv_data_type, o_data_type)

    def plan(  # type: ignore[override]
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        **options: Any,
    ) -> None:
        """The parent's, with the constructor's types. It waits for lengths that are on the GPU."""
        refuse_given(
            custom_mask=options.get("custom_mask"),
            packed_custom_mask=options.get("packed_custom_mask"),
        )
        for name, dtype in zip(("q", "kv", "o"), self._types, strict=True):
            options[f"{name}_data_type"] = options.get(f"{name}_data_type") or dtype
        super().plan(
            *(qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len),
            *(num_qo_heads, num_kv_heads, head_dim_qk, page_size),
            **options,
        )
        kv_lens = octavo.kv_lengths(paged_kv_indptr.cpu(), paged_kv_last_page_len.cpu(), page_size)
        self._lens = qo_indptr.diff().tolist(), kv_lens.tolist()

    begin_forward = plan  # type: ignore[assignment]

    def run(  # type: ignore[override]
        self,
        q: Tensor,
        paged_kv_cache: KvCache,
        bidirectional_ranges: Tensor,
        causal_window_left: int = -1,
        range_window_left: int = -1,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        kv_cache_sf: KvCache | None = None,
    ) -> Result:
        """Runs under a custom mask, which takes a byte for each pair of a query and a key.

        Args:
            bidirectional_ranges: [rows, 2]. The first and last key of each query's span, or -1s.
            causal_window_left: As `window_left`, for the causal part.
            range_window_left: If positive, a span's keys this far back or further are hidden.
        """
        refuse_given(kv_cache_sf=kv_cache_sf)
        if self._attention is None:
            raise ValueError("run: plan must be called first")
        q_lens, kv_lens = self._lens
        masks = [q.new_empty(0, dtype=torch.bool)]
        spans = bidirectional_ranges[: sum(q_lens)].split(q_lens)
        for span, kv_len in zip(spans, kv_lens, strict=True):
            keys = torch.arange(kv_len, device=q.device)
            own = torch.arange(kv_len - len(span), kv_len, device=q.device)[:, None]
            first = span[:, :1]
            if range_window_left > 0:
                first = first.maximum(own - range_window_left + 1)
            earliest = own - causal_window_left if window(causal_window_left) >= 0 else 0
            mask = (keys >= earliest) & (keys <= own) | (keys >= first) & (keys <= span[:, 1:])
            masks.append(mask.flatten())
        arguments = q, paged_kv_cache, q_scale, k_scale, v_scale, out, lse, return_lse
        return self._run(*arguments, mask=torch.cat(masks), causal=False)

    def forward(self, *args: Any, **kwargs: Any) -> Result:
        """`run`."""
        return self.run(*args, **kwargs)

    forward_return_lse = Wrapper.run_return_lse
