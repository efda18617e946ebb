"""From a torch generator, or the caller's own seed and offset, to a Philox key and counter."""

from __future__ import annotations

import threading

import torch
from torch import Tensor

_advancing = threading.Lock()


def seed_and_offset(
    op: str,
    device: torch.device,
    generator: torch.Generator | None,
    seed: int | Tensor | None,
    offset: int | Tensor | None,
) -> tuple[int | Tensor, int | Tensor]:
    if seed is not None:
        if generator is not None:
            raise ValueError(f"{op}: generator must be left out with a seed, got both")
        return _signed(seed), 0 if offset is None else _signed(offset)
    if offset is not None:
        raise ValueError(f"{op}: offset must be left out without a seed, got an offset alone")
    if generator is not None:
        if not isinstance(generator, torch.Generator):
            found = type(generator).__name__
            raise TypeError(f"{op}: generator must be a torch.Generator, got {found}")
        if generator.device.type != device.type:
            raise ValueError(f"{op}: generator must be on {device.type}, got {generator.device}")
    if torch.compiler.is_compiling():
        return torch.randint(1 << 62, (1,), generator=generator, device=device), 0
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        # torch makes this call give a fresh number at each replay of a graph.
        return torch.empty(1, dtype=torch.int64, device=device).random_(generator=generator), 0
    if generator is None:
        generator = torch.cuda.default_generators[device.index]
    with _advancing:
        position = generator.get_offset()
        generator.set_offset(position + 4)  # The smallest step that torch allows.
    return _signed(generator.initial_seed()), _signed(position)


def _signed(value: int | Tensor) -> int | Tensor:
    """Unsigned 64-bit values cross the binding as their bits."""
    return value - (1 << 64) if isinstance(value, int) and 1 << 63 <= value < 1 << 64 else value
