"""Per-layer ops in bf16, on the shapes of Llama 3 8B, for a decode step and for a long prefill."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

import octavo

from .row import Case, Row, expect_close, import_flashinfer
from .timing import Call

_HIDDEN, _INNER = 4096, 14336
_QO_HEADS, _KV_HEADS, _HEAD_DIM, _PAGE_SIZE = 32, 8, 128, 16
_EPS = 1e-6


def _random(device: torch.device, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def _sample(tokens: int) -> slice:
    """The tokens that are compared: at most about 256, the last among them."""
    step = max(tokens // 255, 1)
    return slice((tokens - 1) % step, None, step)


def _expect_bf16(found: Tensor, wanted: Tensor) -> None:
    # Two roundings to bf16, which a peer may make, and float32 error where terms cancel.
    expect_close(found, wanted, wanted.abs() * 2**-7 + 1e-4)


def _add_rms_norm(tokens: int, device: torch.device) -> Case:
    x, residual = _random(device, 2, tokens, _HIDDEN)
    weight = _random(device, _HIDDEN)

    def check(call: Call) -> None:
        rows = _sample(tokens)
        total = x.normal_()[rows].double() + residual.normal_()[rows]
        call(0)
        _expect_bf16(residual[rows], total)
        _expect_bf16(x[rows], total * (total.square().mean(1, True) + _EPS).rsqrt() * weight)

    def flashinfer() -> Call:
        op = import_flashinfer(ours=False).fused_add_rmsnorm
        return lambda _: op(x, residual, weight, _EPS)

    return Case(
        lambda _: octavo.rms_norm(x, weight, eps=_EPS, residual=residual, out=x),
        check,
        bytes=4 * x.nbytes,
        peers={"flashinfer": flashinfer},
    )


def _silu_and_mul(tokens: int, device: torch.device) -> Case:
    x, out = _random(device, tokens, 2 * _INNER), _random(device, tokens, _INNER)

    def check(call: Call) -> None:
        out.fill_(torch.nan)
        call(0)
        gate, up = x[_sample(tokens)].double().chunk(2, 1)
        _expect_bf16(out[_sample(tokens)], gate * gate.sigmoid() * up)

    def flashinfer() -> Call:
        op = import_flashinfer(ours=False).silu_and_mul
        return lambda _: op(x, out)

    return Case(
        lambda _: octavo.silu_and_mul(x, out=out),
        check,
        bytes=x.nbytes + out.nbytes,
        peers={"flashinfer": flashinfer},
    )


def _rope_append(tokens: int, device: torch.device) -> Case:
    """Each of 64 requests appends an equal share of the tokens to the end of its shuffled pages."""
    requests, length = 64, 1024
    q = _random(device, tokens, _QO_HEADS, _HEAD_DIM)
    k, v = _random(device, 2, tokens, _KV_HEADS, _HEAD_DIM)
    pages = requests * length // _PAGE_SIZE
    cache = _random(device, pages, 2, _PAGE_SIZE, _KV_HEADS, _HEAD_DIM)
    page_ids = torch.randperm(pages, dtype=torch.int32, device=device)
    token, share = torch.arange(tokens, dtype=torch.int32, device=device), tokens // requests
    request, positions = token // share, length - share + token % share
    page, offset = page_ids[(request * length + positions) // _PAGE_SIZE], positions % _PAGE_SIZE
    slots = page * _PAGE_SIZE + offset
    rates = 5e5 ** (torch.arange(0, _HEAD_DIM, 2, device=device) / -_HEAD_DIM)
    angles = torch.arange(length, device=device)[:, None] * rates
    table = torch.cat([angles.cos(), angles.sin()], 1)
    rotary = octavo.Rotary(table=table)

    def check(call: Call) -> None:
        rows = _sample(tokens)
        cos, sin = table[positions[rows], None].double().chunk(2, 2)
        first, second = torch.cat([q.normal_()[rows], k.normal_()[rows]], 1).double().chunk(2, 2)
        turned = torch.cat([first * cos - second * sin, second * cos + first * sin], 2)
        cache.fill_(torch.nan)
        call(0)
        stored_k, stored_v = cache[page[rows], :, offset[rows]].unbind(1)
        _expect_bf16(torch.cat([q[rows], stored_k], 1), turned)
        expect_close(stored_v, v[rows], 0)

    def flashinfer() -> Call:
        peer = import_flashinfer(ours=False)
        indptr = torch.arange(0, pages + 1, pages // requests, dtype=torch.int32, device=device)
        last_page_lens = torch.full_like(indptr[1:], _PAGE_SIZE)
        flat = q.flatten(1), k.flatten(1)

        def call(_: int) -> None:
            peer.apply_rope_with_cos_sin_cache_inplace(positions, *flat, _HEAD_DIM, table)
            peer.append_paged_kv_cache(
                k, v, request, positions, cache, page_ids, indptr, last_page_lens
            )

        return call

    return Case(
        lambda _: octavo.rope_append_kv(q, k, v, positions, rotary, cache, slots=slots, out=q),
        check,
        bytes=2 * (q.nbytes + k.nbytes + v.nbytes),
        peers={"flashinfer": flashinfer},
    )


ROWS = [
    Row(
        f"{name}{size}",
        "layers",
        f"{title}, {tokens} tokens",
        partial(build, tokens),
        recorded=("FI", recorded),
        target_us=target,
    )
    for name, title, build, figures in [
        ("E1", f"add + RMSNorm, width {_HIDDEN}", _add_rms_norm, [(2.47, 2.2), (180, 177)]),
        ("E2", f"SiLU and multiply, width {_INNER}", _silu_and_mul, [(4.12, 2.8), (456, 455)]),
        ("E3", "RoPE and append", _rope_append, [(4.36, 2.4), (176, 150)]),
    ]
    for size, tokens, (recorded, target) in zip("ab", (64, 16384), figures, strict=True)
]
