"""A prefill and a batch of decodes in one call. Here they are two runs on one stream."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ._masks import one_mask
from ._options import DType, KvCache, Result, check_positions
from .decode import BatchDecodeWithPagedKVCacheWrapper
from .prefill import BatchPrefillWithPagedKVCacheWrapper, single_prefill_with_kv_cache


class PODWithPagedKVCacheWrapper:
    """One unpaged prefill beside batched decode."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        jit_args: list[Any] | None = None,
    ) -> None:
        self._decode = BatchDecodeWithPagedKVCacheWrapper(
            *(float_workspace_buffer, kv_layout, use_cuda_graph, True),
            *(paged_kv_indptr_buffer, paged_kv_indices_buffer, paged_kv_last_page_len_buffer),
            jit_args=jit_args,
        )
        self.reset_workspace_buffer = self._decode.reset_workspace_buffer

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._decode.is_cuda_graph_enabled

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        q_data_type: DType | None = "float16",
        kv_data_type: DType | None = None,
        data_type: DType | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
    ) -> None:
        """Plans the decodes."""
        self._decode.plan(
            *(indptr, indices, last_page_len, num_qo_heads, num_kv_heads, head_dim, page_size),
            *(pos_encoding_mode, window_left, None, q_data_type, kv_data_type, None, data_type),
            sm_scale,
        )

    begin_forward = plan

    def run(
        self,
        q_p: Tensor,
        k_p: Tensor,
        v_p: Tensor,
        q_d: Tensor,
        paged_kv_cache_d: KvCache,
        custom_mask_p: Tensor | None = None,
        packed_custom_mask_p: Tensor | None = None,
        causal_p: bool = False,
        kv_layout_p: str = "NHD",
        pos_encoding_mode_p: str = "NONE",
        sm_scale_p: float | None = None,
        window_left_p: int = -1,
        rope_scale_p: float | None = None,
        rope_theta_p: float | None = None,
        return_lse_p: bool = False,
        custom_mask_d: Tensor | None = None,
        packed_custom_mask_d: Tensor | None = None,
        causal_d: bool = False,
        kv_layout_d: str = "NHD",
        pos_encoding_mode_d: str = "NONE",
        sm_scale_d: float | None = None,
        window_left_d: int = -1,
        rope_scale_d: float | None = None,
        rope_theta_d: float | None = None,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        return_lse_d: bool = False,
        use_fp16_qk_reduction: bool = False,
        enable_pdl: bool | None = None,
    ) -> tuple[Result, Result]:
        """The results of the prefill and of the decodes; with its LSE, each is a pair.

        The last three scales are the decodes'. Their scale, window and mask, where given, replace
        the plan's. Their layout and position encoding are the wrapper's and the plan's.
        """
        check_positions(pos_encoding_mode_d)
        if pos_encoding_mode_d not in ("NONE", self._decode._pos_encoding_mode):
            raise ValueError(f"run: pos_encoding_mode_d must be planned, got {pos_encoding_mode_d}")
        decoded = self._decode._run(
            *(q_d, paged_kv_cache_d, q_scale, k_scale, v_scale),
            return_lse=return_lse_d,
            window_left=window_left_d if window_left_d >= 0 else None,
            sm_scale=sm_scale_d,
            mask=_flat_mask(custom_mask_d, packed_custom_mask_d),
        )
        prefilled = single_prefill_with_kv_cache(
            *(q_p, k_p, v_p),
            custom_mask=custom_mask_p,
            packed_custom_mask=packed_custom_mask_p,
            causal=causal_p,
            kv_layout=kv_layout_p,
            pos_encoding_mode=pos_encoding_mode_p,
            sm_scale=sm_scale_p,
            window_left=window_left_p,
            return_lse=return_lse_p,
        )
        return prefilled, decoded

    def end_forward(self) -> None:
        """Does nothing."""


class BatchPODWithPagedKVCacheWrapper:
    """A batch of paged prefills beside a batch of decodes."""

    def __init__(self, float_workspace_buffer: Tensor, kv_layout: str = "NHD") -> None:
        self._prefill = BatchPrefillWithPagedKVCacheWrapper(float_workspace_buffer, kv_layout)
        self._decode = BatchPrefillWithPagedKVCacheWrapper(float_workspace_buffer, kv_layout)

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return False

    def plan(
        self,
        qo_indptr_p: Tensor,
        kv_indptr_p: Tensor,
        kv_indices_p: Tensor,
        last_page_len_p: Tensor,
        qo_indptr_d: Tensor,
        kv_indptr_d: Tensor,
        kv_indices_d: Tensor,
        last_page_len_d: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        q_data_type: DType | None = "float16",
        kv_data_type: DType | None = None,
        data_type: DType | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
    ) -> None:
        """Plans both batches."""
        for wrapper, indices in (
            (self._prefill, (qo_indptr_p, kv_indptr_p, kv_indices_p, last_page_len_p)),
            (self._decode, (qo_indptr_d, kv_indptr_d, kv_indices_d, last_page_len_d)),
        ):
            wrapper.plan(
                *(*indices, num_qo_heads, num_kv_heads, head_dim, page_size),
                pos_encoding_mode=pos_encoding_mode,
                sm_scale=sm_scale,
                window_left=window_left,
                q_data_type=q_data_type or data_type or "float16",
                kv_data_type=kv_data_type or data_type,
            )

    begin_forward = plan

    def run(
        self,
        q_p: Tensor,
        paged_kv_cache_p: KvCache,
        q_d: Tensor,
        paged_kv_cache_d: KvCache,
        custom_mask_p: Tensor | None = None,
        packed_custom_mask_p: Tensor | None = None,
        causal_p: bool = False,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        return_lse: bool = False,
        use_fp16_qk_reduction: bool = False,
        enable_pdl: bool | None = None,
    ) -> tuple[Result, Result]:
        """The two outputs; with `return_lse`, those and the two LSEs. Scales are the decodes'."""
        mask = _flat_mask(custom_mask_p, packed_custom_mask_p)
        prefilled = self._prefill._run(
            q_p,
            paged_kv_cache_p,
            return_lse=return_lse,
            causal=causal_p and mask is None,
            mask=mask,
        )
        decoded = self._decode._run(
            q_d, paged_kv_cache_d, q_scale, k_scale, v_scale, return_lse=return_lse
        )
        if return_lse:
            return (prefilled[0], decoded[0]), (prefilled[1], decoded[1])
        return prefilled, decoded

    def end_forward(self) -> None:
        """Does nothing."""


def _flat_mask(custom: Tensor | None, packed: Tensor | None) -> Tensor | None:
    mask = one_mask(custom, packed)
    return None if mask is None else mask.flatten()
