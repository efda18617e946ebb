"""The types of MLA's options, and the arguments that all its native calls begin with."""

from __future__ import annotations

from typing import Any, TypedDict

import torch
from torch import Tensor

from ._arguments import as_tensor
from ._attention_options import Scale
from ._mla_cache import Parts, cache_parts
from ._plans import new_lse

_LATENT = 512
_FP8 = frozenset((torch.float8_e4m3fn, torch.float8_e5m2))


class LayerOptions(TypedDict, total=False):
    out: Tensor | None
    lse: Tensor | None
    lse_base2: bool
    kv_scale: Scale | None
    k_rope_scale: float
    out_scale: Scale
    sinks: Tensor | None


class RunOptions(LayerOptions, total=False):
    causal: bool | None
    page_table: Tensor | None


class AttendOptions(LayerOptions, total=False):
    kv_indptr: Tensor | None
    last_page_lens: Tensor | None
    causal: bool
    global_kv_lens: Tensor | None
    dcp_world: int
    dcp_rank: int
    scratch: Tensor | None


class SparseOptions(LayerOptions, total=False):
    counts: Tensor | None
    scratch: Tensor | None


def layer_arguments(
    op: str,
    q: Parts,
    kv_cache: Parts,
    kv_scale: Scale | None,
    k_rope_scale: float,
    out: Tensor | None,
    lse: Tensor | None,
    return_lse: bool,
    *options: object,
) -> tuple[Tensor | tuple[Tensor, Tensor], tuple[Any, ...]]:
    """Allocates what is missing. Returns the call's result, and its leading arguments."""
    q_rope = None
    if type(q) is tuple or not isinstance(q, Tensor):
        if not isinstance(q, (tuple, list)) or len(q) != 2:
            raise TypeError(f"{op}: q must be a tensor or a pair of them, got {type(q).__name__}")
        q, q_rope = as_tensor(op, "q", q[0]), q[1]
    latent, rope, scales = cache_parts(op, kv_cache)
    dtype = q.dtype
    wide_q = wide_out = None
    if dtype in _FP8:
        dtype = _wide_dtype(out, latent, rope)
        width = q.shape[-1] + (0 if q_rope is None else as_tensor(op, "q", q_rope).shape[-1])
        wide_q = q.new_empty((*q.shape[:-1], width), dtype=dtype)
    if out is None:
        out = q.new_empty((*q.shape[:-1], _LATENT), dtype=dtype)
    elif getattr(out, "dtype", None) in _FP8:
        wide_out = out.new_empty(out.shape, dtype=dtype)
    if return_lse and lse is None:
        lse = new_lse(op, q)
    result = (out, lse) if return_lse and lse is not None else out
    inputs = q, q_rope, latent, rope, scales, kv_scale, k_rope_scale
    return result, (*inputs, out, lse, wide_q, wide_out, *options)


def _wide_dtype(*tensors: Tensor | None) -> torch.dtype:
    wide = (x.dtype for x in tensors if isinstance(x, Tensor) and x.element_size() > 1)
    return next(wide, torch.bfloat16)
