"""Merging attention states: the outputs and log-sum-exps of attention over disjoint keys."""

from __future__ import annotations

import torch
from torch import Tensor

from ._arguments import as_pair, as_tensor
from ._native import lib


def merge_state(
    v_a: Tensor,
    lse_a: Tensor,
    v_b: Tensor,
    lse_b: Tensor,
    *,
    out: tuple[Tensor | None, Tensor | None] | None = None,
    mask: Tensor | None = None,
    lse_base2: bool = False,
    num_rows: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Merge two states into the state over the keys of both. Returns its values and LSE.

    Values are [rows, heads, dim] and LSEs float32 [rows, heads]. An infinite LSE marks an empty
    state, whose values are ignored. Two empty states give values of 0 and an LSE of -inf.

    Args:
        out: Where to write the values and the LSE. Either state will do, to merge in place.
        mask: bool [rows]. A false row takes state a alone.
        lse_base2: Every LSE is in base 2, not e.
        num_rows: One integer on the device. Rows from there on are left untouched.
    """
    v, lse = as_pair("merge_state", out)
    if v is None or lse is None:
        v, lse = _completed(v, lse, v_a, as_tensor("merge_state", "v_a", v_a).shape)
    lib.merge_state(v_a, lse_a, v_b, lse_b, v, lse, mask, num_rows, lse_base2)
    return v, lse


def merge_states(
    v: Tensor,
    lse: Tensor,
    *,
    out: tuple[Tensor | None, Tensor | None] | None = None,
    mask: Tensor | None = None,
    lse_base2: bool = False,
    num_rows: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """As `merge_state`, for values [rows, states, heads, dim] and LSEs [rows, states, heads]."""
    out_v, out_lse = as_pair("merge_states", out)
    if out_v is None or out_lse is None:
        shape = as_tensor("merge_states", "v", v).shape
        out_v, out_lse = _completed(out_v, out_lse, v, shape[:1] + shape[2:])
    lib.merge_states(v, lse, out_v, out_lse, mask, num_rows, lse_base2)
    return out_v, out_lse


def _completed(
    v: Tensor | None, lse: Tensor | None, like: Tensor, shape: torch.Size
) -> tuple[Tensor, Tensor]:
    """Allocates what is missing of a state whose values have `shape`."""
    return (
        like.new_empty(size=shape) if v is None else v,
        like.new_empty(size=shape[:2], dtype=torch.float32) if lse is None else lse,
    )
