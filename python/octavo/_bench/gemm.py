"""FP8 products with block scales, on a square layer of DeepSeek-V3's width."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

import octavo

from .row import Case, Row, cold_copies, expect_close, import_flashinfer
from .timing import Call

_BLOCK = 128


def _widened(values: Tensor, scales: Tensor) -> Tensor:
    scales = scales.repeat_interleave(len(values) // len(scales), 0)
    return values.double() * scales.repeat_interleave(_BLOCK, 1)


def block_scaled(m: int, n: int, k: int, device: torch.device) -> Case:
    size = m * k + n * k + 2 * m * n
    copies = cold_copies(size)
    a = [octavo.quantize_fp8(torch.randn(m, k, device=device)) for _ in range(copies)]
    b = [octavo.quantize_fp8(torch.randn(n, k, device=device), square=True) for _ in range(copies)]
    out = torch.empty(copies, m, n, dtype=torch.bfloat16, device=device)

    def run(i: int) -> Tensor:
        (x, x_scale), (w, w_scale) = a[i % copies], b[i % copies]
        return octavo.scaled_gemm(x, w, a_scale=x_scale, b_scale=w_scale, out=out[i % copies])

    def check(call: Call) -> None:
        out.fill_(torch.nan)
        call(0)
        rows = slice((m - 1) % 17, None, 17)
        wanted = _widened(*a[0])[rows] @ _widened(*b[0]).T
        # One rounding to bf16, and the tensor cores' 14 bits within each block of k.
        expect_close(out[0, rows], wanted, (wanted.abs() + k**0.5) * 2**-8)

    def cublas() -> Call:
        def call(i: int) -> Tensor:
            (x, x_scale), (w, w_scale) = a[i % copies], b[i % copies]
            return torch._scaled_mm(
                x, w.T, x_scale, w_scale.T, out_dtype=out.dtype, out=out[i % copies]
            )

        return call

    def flashinfer() -> Call:
        op = import_flashinfer(ours=False).gemm.fp8_blockscale_gemm_sm90

        def call(i: int) -> object:
            (x, x_scale), (w, w_scale) = a[i % copies], b[i % copies]
            return op(x, w, x_scale.T, w_scale, out[i % copies])

        return call

    return Case(
        run,
        check,
        bytes=size,
        flops=2 * m * n * k,
        flops_speedup=2,
        copies=copies,
        peers={"torch": cublas, "flashinfer": flashinfer},
    )


ROWS = [
    Row(
        name,
        "gemm",
        f"FP8 with block scales, {m} x 7168 x 7168",
        partial(block_scaled, m, 7168, 7168),
        recorded=("cuBLAS", recorded),
        target_us=target,
    )
    for name, m, recorded, target in [("G1", 64, 25.3, 20), ("G2", 4096, 366, 320)]
]
