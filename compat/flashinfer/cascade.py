"""Merging attention states. Every LSE here is in base 2."""

from __future__ import annotations

from torch import Tensor

import octavo


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    """See `octavo.merge_state`."""
    return octavo.merge_state(v_a, s_a.float(), v_b, s_b.float(), lse_base2=True)


def merge_state_in_place(
    v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None
) -> None:
    """Merges the other state into `v` and `s`, in the rows where `mask` is true."""
    octavo.merge_state(v, s, v_other, s_other.float(), out=(v, s), mask=mask, lse_base2=True)


def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """See `octavo.merge_states`."""
    return octavo.merge_states(v, s.float(), lse_base2=True)
