"""An MoE layer of Qwen3-30B-A3B in bf16, from routed tokens to their sums."""

from __future__ import annotations

import importlib
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import silu

import octavo

from .row import Case, Row, cold_copies, expect_close
from .timing import Call

_EXPERTS, _TOP_K, _HIDDEN, _INNER = 128, 8, 2048, 768


def _by_torch(x: Tensor, ids: Tensor, weights: Tensor, experts: octavo.Experts) -> Tensor:
    chosen, order = ids.flatten().sort()
    every = torch.arange(_EXPERTS, dtype=ids.dtype, device=x.device)
    ends = torch.searchsorted(chosen, every, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // _TOP_K], experts.w1.mT, ends).chunk(2, 1)
    results = torch._grouped_mm(silu(gate) * up, experts.w2.mT, ends)
    results = torch.empty_like(results).index_copy_(0, order, results)
    return torch.bmm(weights[:, None].to(x.dtype), results.unflatten(0, ids.shape))[:, 0]


def layer(tokens: int, device: torch.device) -> Case:
    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    experts = octavo.Experts(
        random(_EXPERTS, 2 * _INNER, _HIDDEN).mul_(_HIDDEN**-0.5),
        random(_EXPERTS, _HIDDEN, _INNER).mul_(_INNER**-0.5),
    )
    x, out = random(2, tokens, _HIDDEN)
    ids, weights = octavo.route(random(tokens, _EXPERTS), _TOP_K)
    size = len(ids.unique()) * (experts.w1[0].nbytes + experts.w2[0].nbytes) + 2 * x.nbytes
    # The calls rotate over other experts. Few tokens then find theirs cold.
    copies = 1 if cold_copies(size) == 1 else _EXPERTS // _TOP_K
    rotated = [(ids + i * _TOP_K) % _EXPERTS for i in range(copies)]
    scratch_bytes = octavo.fused_moe_scratch_bytes(experts, max_tokens=tokens, top_k=_TOP_K)
    scratch = x.new_empty(scratch_bytes, dtype=torch.uint8)

    def run(i: int) -> Tensor:
        return octavo.fused_moe(x, rotated[i % copies], weights, experts, out=out, scratch=scratch)

    def check(call: Call) -> None:
        out.fill_(torch.nan)
        found = call(0)
        assert isinstance(found, Tensor)
        for token in range(tokens - 1, -1, -max(tokens // 7, 1)):
            gate, up = (experts.w1[ids[token]].double() @ x[token].double()).chunk(2, 1)
            results = experts.w2[ids[token]].double() @ (silu(gate) * up)[..., None]
            wanted = weights[token].double() @ results[..., 0]
            # A peer may round to bf16 seven times on the way.
            expect_close(found[token], wanted, (wanted.abs() + 3 * wanted.std()) * 2**-7)

    def vllm() -> Call:
        op = importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe").fused_experts
        return lambda i: op(x, experts.w1, experts.w2, weights, rotated[i % copies])

    return Case(
        run,
        check,
        bytes=size,
        flops=6 * tokens * _TOP_K * _HIDDEN * _INNER,
        copies=copies,
        peers={
            "torch": lambda: lambda i: _by_torch(x, rotated[i % copies], weights, experts),
            "vllm": vllm,
        },
    )


ROWS = [
    Row(
        name,
        "moe",
        f"MoE, top {_TOP_K} of {_EXPERTS}, {_HIDDEN} x {_INNER}, {tokens} tokens",
        partial(layer, tokens),
        recorded=("torch", recorded),
        target_us=target,
    )
    for name, tokens, recorded, target in [
        ("F1", 1, 70, 32),
        ("F2", 64, 507, 410),
        ("F3", 4096, 1300, 620),
    ]
]
