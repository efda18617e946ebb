"""The inputs of an attention row, and the check of its output."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import torch

from .row import WrongAnswer, cold_copies, expect_close
from .timing import Call


@dataclass(frozen=True)
class Shape:
    """A causal bf16 batch in the layout NHD."""

    q_lens: Sequence[int]
    kv_lens: Sequence[int]
    num_qo_heads: int = 32
    num_kv_heads: int = 8
    head_dim: int = 128
    page_size: int | None = 16  # None: ragged.

    @property
    def bytes(self) -> int:
        vectors = sum(self.q_lens) * self.num_qo_heads + sum(self.kv_lens) * self.num_kv_heads
        return 2 * vectors * self.head_dim * torch.bfloat16.itemsize

    @property
    def flops(self) -> int:
        lens = zip(self.q_lens, self.kv_lens, strict=True)
        scores = sum(q * kv - q * (q - 1) // 2 for q, kv in lens)
        return 4 * scores * self.num_qo_heads * self.head_dim


def _offsets(lengths: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(lengths)]


class Batch:
    """Random inputs on shuffled pages. `q`, `k`, `v` and `out` are lists of `copies` tensors."""

    def __init__(self, shape: Shape, device: torch.device, copies: int | None = None) -> None:
        def index(values: Sequence[int]) -> torch.Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        def normal(*sizes: int) -> list[torch.Tensor]:
            return list(torch.randn(self.copies, *sizes, dtype=torch.bfloat16, device=device))

        self.shape = shape
        self.device = device
        self.copies = copies or cold_copies(shape.bytes)
        page_size = shape.page_size or 1
        pages = [math.ceil(length / page_size) for length in shape.kv_lens]
        self.qo_indptr = index(_offsets(shape.q_lens))
        self.kv_lens = index(shape.kv_lens)
        self.token_indptr = index(_offsets(shape.kv_lens))
        self.page_indptr = index(_offsets(pages))
        self.last_page_lens = (self.kv_lens - 1) % page_size + 1
        order = torch.randperm if shape.page_size else torch.arange
        self.page_ids = order(sum(pages), dtype=torch.int32, device=device)
        self._pages_of = self.page_ids.split(pages)
        self.page_table = torch.nn.utils.rnn.pad_sequence(list(self._pages_of), batch_first=True)

        pool = (sum(pages), page_size) if shape.page_size else (sum(pages),)
        self.k = normal(*pool, shape.num_kv_heads, shape.head_dim)
        self.v = normal(*pool, shape.num_kv_heads, shape.head_dim)
        self.q = normal(sum(shape.q_lens), shape.num_qo_heads, shape.head_dim)
        self.out = [torch.empty_like(q) for q in self.q]

    def rotate(self, function: Callable[..., object], *inputs: Sequence[torch.Tensor]) -> Call:
        """Calls `function` on each copy of `inputs` in turn. Default: of q, k, v and out."""
        sets = list(zip(*(inputs or (self.q, self.k, self.v, self.out)), strict=True))
        return lambda i: function(*sets[i % self.copies])

    def tokens(self, cache: torch.Tensor, request: int) -> torch.Tensor:
        """A request's part of K or V, as [tokens, heads, dim]."""
        owned = cache[self._pages_of[request]].flatten(0, -3)
        return owned[: self.shape.kv_lens[request]]

    def check(self, call: Call) -> None:
        """All of the output must be finite, and sampled rows must match float64."""
        self.out[0].fill_(math.nan)
        out = cast(torch.Tensor, call(0)).reshape(self.q[0].shape)
        if not out.isfinite().all():
            raise WrongAnswer(f"{int((~out.isfinite()).sum())} elements are not finite")
        starts = _offsets(self.shape.q_lens)
        for request in sample_of(len(self.shape.q_lens), 8):
            rows = torch.tensor(sample_of(self.shape.q_lens[request], 24), device=self.device)
            at = starts[request] + rows
            expect_close(out[at], *self._reference(request, rows, self.q[0][at]))

    def _reference(
        self, request: int, rows: torch.Tensor, q: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        shape = self.shape
        k, v = (self.tokens(cache[0], request).double() for cache in (self.k, self.v))
        groups = q.double().reshape(len(rows), shape.num_kv_heads, -1, shape.head_dim)
        scores = torch.einsum("rhgd,thd->rhgt", groups, k) / math.sqrt(shape.head_dim)
        last_seen = rows + len(k) - shape.q_lens[request]
        hidden = torch.arange(len(k), device=self.device) > last_seen[:, None, None, None]
        weights = scores.masked_fill(hidden, -math.inf).softmax(-1)
        wanted = torch.einsum("rhgt,thd->rhgd", weights, v)
        # Rounding to bf16 moves the output and each weight by up to 2^-8 of itself. The weights'
        # errors are independent, so they add in squares.
        noise = torch.einsum("rhgt,thd->rhgd", weights**2, v**2).sqrt()
        return wanted.flatten(1, 2), (2**-7 * wanted.abs() + 2**-6 * noise).flatten(1, 2)


def sample_of(count: int, most: int) -> list[int]:
    """The first, the last and some others."""
    return sorted({0, count - 1, *random.Random(count).sample(range(count), min(count, most))})
