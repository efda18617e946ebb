"""Joining the keys of an MLA prefill."""

from __future__ import annotations

from torch import Tensor

import octavo


def concat_mla_k(k: Tensor, k_nope: Tensor, k_rope: Tensor) -> None:
    """See `octavo.concat_mla_keys`."""
    octavo.concat_mla_keys(k_nope, k_rope, out=k)
