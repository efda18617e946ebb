"""FlashInfer's attention options: mapped where Octavo has them, and refused by name where not."""

from __future__ import annotations

import functools
from typing import NoReturn

import torch
from torch import Tensor

DType = str | torch.dtype
KvCache = Tensor | tuple[Tensor, Tensor]
Result = Tensor | tuple[Tensor, Tensor]


def refuse(name: str, value: object) -> NoReturn:
    shown = name if isinstance(value, Tensor | tuple | list | dict) else f"{name}={value!r}"
    raise NotImplementedError(f"Octavo's attention does not support {shown}")


def refuse_given(**options: object) -> None:
    """Refuses each option that is not None or False."""
    for name, value in options.items():
        if value is not None and value is not False:
            refuse(name, value)


def check_logits(pos_encoding_mode: str, window_left: int | None, soft_cap: float | None) -> None:
    """Without in-kernel RoPE, `rope_scale` and `rope_theta` have no effect, as in FlashInfer."""
    if pos_encoding_mode != "NONE":
        refuse("pos_encoding_mode", pos_encoding_mode)
    if window_left is not None and window_left >= 0:
        refuse("window_left", window_left)
    if soft_cap is not None and soft_cap > 0:
        refuse("logits_soft_cap", soft_cap)


def check_splits(fixed_split_size: int | None, disable_split_kv: bool) -> None:
    if fixed_split_size is not None and fixed_split_size > 0:
        refuse("fixed_split_size", fixed_split_size)
    if disable_split_kv:
        refuse("disable_split_kv", disable_split_kv)


@functools.cache
def common_dtype(q: DType | None, kv: DType | None, out: DType | None) -> torch.dtype:
    """The one element type of a plan."""
    dtype = _as_dtype("q_data_type", q)
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        refuse("q_data_type", q)
    for name, other in (("kv_data_type", kv), ("o_data_type", out)):
        if other is not None and _as_dtype(name, other) != dtype:
            refuse(f"q_data_type={dtype} with {name}", other)
    return dtype


def _as_dtype(name: str, value: DType | None) -> torch.dtype:
    dtype = getattr(torch, value, None) if isinstance(value, str) else value
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name} must be a torch.dtype or the name of one, got {value!r}")
    return dtype


def factor(name: str, scale: float | Tensor | None) -> float:
    if isinstance(scale, Tensor):
        refuse(f"a tensor as {name}", scale)
    return 1.0 if scale is None else scale


def logit_scale(
    q: Tensor,
    sm_scale: float | None,
    q_scale: float | Tensor | None,
    k_scale: float | Tensor | None,
) -> float:
    base = q.shape[-1] ** -0.5 if sm_scale is None else sm_scale
    return float(base * factor("q_scale", q_scale) * factor("k_scale", k_scale))
