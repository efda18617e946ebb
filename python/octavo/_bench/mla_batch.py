"""The inputs of an MLA row, and the check of its output."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch

import octavo

from .attention_batch import sample_of
from .row import WrongAnswer, cold_copies, expect_close
from .timing import Call

LATENT, WIDTH, PACKED_BYTES, PAGE_SIZE = 512, 576, 656, 64
SCALE = 192**-0.5


@dataclass(frozen=True)
class Shape:
    """Equal, causal requests in bf16. With `top_k`, each query draws that many packed tokens."""

    heads: int
    requests: int
    kv_len: int
    q_len: int = 1
    top_k: int | None = None

    @property
    def rows(self) -> int:
        return self.requests * self.q_len

    @property
    def bytes(self) -> int:
        keys = self.requests * (self.kv_len * 2 * WIDTH if self.top_k is None else 0)
        keys += self.rows * (self.top_k or 0) * PACKED_BYTES
        return keys + 2 * self.rows * self.heads * (WIDTH + LATENT)

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.heads * (self.top_k or self.kv_len) * (WIDTH + LATENT)


class Batch:
    """Random inputs on shuffled pages. `q`, `cache` and `out` are lists of `copies` tensors."""

    def __init__(self, shape: Shape, device: torch.device, copies: int | None = None) -> None:
        def normal(*sizes: int) -> list[torch.Tensor]:
            return list(torch.randn(self.copies, *sizes, dtype=torch.bfloat16, device=device))

        self.shape = shape
        self.device = device
        self.copies = copies or cold_copies(shape.bytes)
        pages = shape.requests * shape.kv_len // PAGE_SIZE
        order = torch.randperm(pages, dtype=torch.int32, device=device)
        self.page_table = order.view(shape.requests, -1)
        self.kv_lens = torch.full_like(self.page_table[:, 0], shape.kv_len)
        self.q = normal(shape.rows, shape.heads, WIDTH)
        self.out = [q.new_empty(shape.rows, shape.heads, LATENT) for q in self.q]
        self.cache = normal(pages, PAGE_SIZE, WIDTH)

        places = torch.arange(PAGE_SIZE, dtype=torch.int32, device=device)
        owned = (self.page_table[..., None] * PAGE_SIZE + places).flatten(1)
        # Of each row: every key of its request, or those that it drew.
        self.slots = owned.repeat_interleave(shape.q_len, 0)
        if shape.top_k is not None:
            drawn = torch.rand(self.slots.shape, device=device).topk(shape.top_k).indices
            self.slots = self.slots.gather(1, drawn)
            self.cache = [_packed(cache) for cache in self.cache]

    def rotate(self, function: Callable[..., object]) -> Call:
        """Calls function(q, cache, out) on each copy in turn."""
        sets = list(zip(self.q, self.cache, self.out, strict=True))
        return lambda i: function(*sets[i % self.copies])

    def check(self, call: Call) -> None:
        """All of the output must be finite, and sampled rows must match float64."""
        self.out[0].fill_(math.nan)
        out = cast(torch.Tensor, call(0)).reshape(self.out[0].shape)
        if not out.isfinite().all():
            raise WrongAnswer(f"{int((~out.isfinite()).sum())} elements are not finite")
        for row in sample_of(self.shape.rows, 8):
            keys = self._keys(row)
            weights = (self.q[0][row].double() @ keys.T * SCALE).softmax(-1)
            wanted = weights @ keys[:, :LATENT]
            # As for attention: the output and each weight are rounded to bf16.
            noise = (weights**2 @ keys[:, :LATENT] ** 2).sqrt()
            expect_close(out[row], wanted, 2**-7 * wanted.abs() + 2**-6 * noise)

    def _keys(self, row: int) -> torch.Tensor:
        tokens = self.cache[0].flatten(0, 1)[self.slots[row]]
        if self.shape.top_k is None:
            later = self.shape.q_len - 1 - row % self.shape.q_len
            return tokens[: len(tokens) - later].double()
        latent, scales, rope = tokens.split([LATENT, 16, 128], 1)
        factors = scales.view(torch.float32).repeat_interleave(128, 1)
        parts = latent.view(torch.float8_e4m3fn).double() * factors, rope.view(torch.bfloat16)
        return torch.cat(parts, 1)


def _packed(cache: torch.Tensor) -> torch.Tensor:
    packed = cache.new_empty((*cache.shape[:2], PACKED_BYTES), dtype=torch.uint8)
    tokens = cache.flatten(0, 1)
    slots = torch.arange(len(tokens), device=cache.device)
    octavo.append_mla(tokens[:, :LATENT], tokens[:, LATENT:], packed, slots=slots)
    return packed
