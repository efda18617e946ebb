"""Faults are logged, since an exception on one rank hangs the others. A strict mode raises them."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable

import torch

import octavo


def _log_fault(fault: ValueError) -> None:
    logging.getLogger("flashinfer").error("%s", fault)


def _is_strict() -> bool:
    value = os.environ.get("OCTAVO_STRICT", "")
    if value not in ("", "0", "1"):
        raise ValueError(f"octavo: OCTAVO_STRICT must be 0 or 1, got {value}")
    return value == "1"


def fault_handler() -> Callable[[ValueError], None] | None:
    """The `on_fault` of an object that plans."""
    return None if _is_strict() else _log_fault


def report_other_faults() -> None:
    """Engines never call `octavo.check`, so a plan speaks for the functions that keep no state."""
    try:
        octavo.check(wait=False)
    except ValueError as fault:
        if _is_strict() and not torch.cuda.is_current_stream_capturing():
            raise
        _log_fault(fault)
