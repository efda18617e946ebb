"""Block-sparse attention. Every LSE here is in base 2."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import octavo

from ._faults import fault_handler, report_other_faults
from ._options import (
    DType,
    Result,
    as_bytes,
    as_dtype,
    cap,
    factor,
    logit_scale,
    output_for,
    refuse,
    refuse_given,
)


class _SparseWrapper:
    def __init__(self, float_workspace_buffer: Tensor, backend: str = "auto") -> None:
        self.device = float_workspace_buffer.device
        self._float_workspace_buffer = float_workspace_buffer
        self._backend = backend
        self._attention: Any = None
        self._spec: dict[str, Any] | None = None
        self._o_dtype: torch.dtype | None = None

    def reset_workspace_buffer(
        self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor
    ) -> None:
        """Takes effect at the next plan."""
        self._float_workspace_buffer, self._spec = float_workspace_buffer, None

    def end_forward(self) -> None:
        """Does nothing."""

    def _plan(self, cls: type, spec: dict[str, Any], *pattern: Any, **options: Any) -> None:
        report_other_faults()
        attention = self._attention
        if spec != self._spec:
            scratch = as_bytes(self._float_workspace_buffer)
            attention = cls(**spec, scratch=scratch, device=self.device, on_fault=fault_handler())
        attention.plan(*pattern, **options)
        self._attention, self._spec = attention, spec

    def _set_logits(self, logits_soft_cap: float | None, sm_scale: float | None) -> None:
        self._logits_soft_cap, self._sm_scale = cap(logits_soft_cap), sm_scale

    def _run(
        self,
        inputs: tuple[Tensor, Tensor, Tensor],
        out: Tensor | None,
        lse: Tensor | None,
        return_lse: bool,
        scale_q: Tensor | None = None,
        **scales: Any,
    ) -> Result:
        if self._attention is None:
            raise ValueError("run: plan must be called first")
        q, _, v = inputs
        if return_lse and lse is None:
            lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        # The kernels write the type of 16-bit queries, or FP8, and any type for FP8 queries.
        dtype = (self._o_dtype or q.dtype) if out is None else out.dtype
        own = dtype if 1 in (dtype.itemsize, q.dtype.itemsize) else q.dtype
        result: Tensor = self._attention.run(
            *inputs,
            out=out if out is not None and own == dtype else output_for(q, v, own),
            lse=lse,
            scale=logit_scale(q, self._sm_scale, scale_q),
            soft_cap=self._logits_soft_cap,
            lse_base2=True,
            **scales,
        )
        if own != dtype:
            result = result.to(dtype) if out is None else out.copy_(result)
        return (result, lse) if return_lse and lse is not None else result


def _refuse_positions(pos_encoding_mode: str) -> None:
    if pos_encoding_mode != "NONE":
        refuse("pos_encoding_mode", pos_encoding_mode)


class BlockSparseAttentionWrapper(_SparseWrapper):
    """Blocks of one size, listed in the BSR form. See `octavo.BlockSparseAttention`."""

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        M: int,
        N: int,
        R: int,
        C: int,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        mask: Tensor | None = None,
        packed_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DType = "float16",
        kv_data_type: DType | None = None,
        o_data_type: DType = "float16",
        non_blocking: bool = True,
        block_mask: Tensor | None = None,
    ) -> None:
        """Takes the blocks, R x C each, of an M x N matrix. A `mask` replaces `causal`."""
        _refuse_positions(pos_encoding_mode)
        refuse_given(packed_mask=packed_mask, block_mask=block_mask)
        o_dtype = as_dtype("o_data_type", o_data_type)
        spec = {"num_qo_heads": num_qo_heads, "num_kv_heads": num_kv_heads, "head_dim": head_dim}
        self._plan(
            octavo.BlockSparseAttention,
            spec | {"block_size": (R, C), "max_rows": M},
            *(indptr, indices, M),
            mask=None if mask is None else mask.to(self.device, torch.bool),
            causal=causal and mask is None,
        )
        self._set_logits(logits_soft_cap, sm_scale)
        self._o_dtype = o_dtype

    begin_forward = plan

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale_q: Tensor | None = None,
        scale_k: Tensor | None = None,
        scale_v: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
    ) -> Result:
        """Tensors are [tokens, heads, dim]."""
        scales = {"k_scale": factor(scale_k), "v_scale": factor(scale_v)}
        return self._run((q, k, v), out, lse, return_lse, scale_q, **scales)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale_q: Tensor | None = None,
        scale_k: Tensor | None = None,
        scale_v: Tensor | None = None,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Result:
        """`run`, after these options, defaults included, have replaced the plan's."""
        _refuse_positions(pos_encoding_mode)
        self._set_logits(logits_soft_cap, sm_scale)
        return self.run(q, k, v, scale_q, scale_k, scale_v)


class VariableBlockSparseAttentionWrapper(_SparseWrapper):
    """A pattern and block sizes for each KV head. See `octavo.VariableBlockSparseAttention`."""

    def plan(
        self,
        block_mask_map: Tensor,
        block_row_sz: Tensor,
        block_col_sz: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        q_data_type: DType = "float16",
        kv_data_type: DType | None = None,
    ) -> None:
        """Takes the pattern, and waits for the GPU to size its table."""
        _refuse_positions(pos_encoding_mode)
        spec = {"num_qo_heads": num_qo_heads, "num_kv_heads": num_kv_heads, "head_dim": head_dim}
        spec["max_row_blocks"] = block_row_sz.shape[-1]
        spec["key_step"] = next(n for n in (16, 8, 1) if not (block_col_sz % n).any())
        pattern = block_mask_map.bool(), block_row_sz, block_col_sz
        self._plan(octavo.VariableBlockSparseAttention, spec, *pattern, causal=causal)
        self._set_logits(logits_soft_cap, sm_scale)

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
    ) -> Result:
        """Tensors have their heads first, `out` and `lse` too."""
        return self._run((q, k, v), out, lse, return_lse)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Result:
        """`run`, after these options, defaults included, have replaced the plan's."""
        _refuse_positions(pos_encoding_mode)
        self._set_logits(logits_soft_cap, sm_scale)
        return self.run(q, k, v)
