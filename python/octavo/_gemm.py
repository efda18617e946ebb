"""Matrix products in 16 bits and FP8, and the quantiser that feeds them."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ._arguments import as_pair, as_tensor
from ._native import lib

_BLOCK = 128


def quantize_fp8(
    x: Tensor,
    *,
    square: bool = False,
    out: tuple[Tensor | None, Tensor | None] | None = None,
    num_rows: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`x` in float8_e4m3fn, and the float32 scale of each block: max|x| / 448.

    Args:
        x: [rows, columns].
        square: Blocks are 128 x 128, as for weights, instead of 1 x 128, as for activations.
        out: The values, and the scales: [rows or ceil(rows / 128), ceil(columns / 128)], with any
            strides. By default they get the strides with which products are fastest.
        num_rows: One integer on the device. Rows from there on are left untouched.
    """
    values, scales = as_pair("quantize_fp8", out)
    if values is None:
        values = as_tensor("quantize_fp8", "x", x).new_empty(
            size=x.shape, dtype=torch.float8_e4m3fn
        )
    if scales is None:
        rows, columns = x.shape if as_tensor("quantize_fp8", "x", x).ndim == 2 else (0, 0)
        blocks = -(-columns // _BLOCK)
        if square:
            scales = x.new_empty(size=(-(-rows // _BLOCK), blocks), dtype=torch.float32)
        else:
            scales = x.new_empty(size=(blocks, -(-rows // 4) * 4), dtype=torch.float32).T[:rows]
    lib.quantize_fp8(x, values, scales, square, num_rows)
    return values, scales


def scaled_gemm(
    a: Tensor,
    b: Tensor,
    *,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    num_rows: Tensor | None = None,
) -> Tensor:
    """(a * a_scale) @ (b * b_scale).mT + bias, summed in float32.

    `a` and `b` are both FP8, or both float16, or both bfloat16. A 16-bit `a` may also meet an FP8
    `b`: it is first quantised as `quantize_fp8` does.

    Args:
        a: [m, k], or a batch: [batch, m, k].
        b: [n, k] or [batch, n, k], with any strides. A dense k is much faster.
        a_scale: For FP8; float32 with any strides. One element, or one for each matrix, or the rank
            of `a`, with 1 or m rows and 1 or ceil(k / 128) columns.
        b_scale: The same for `b`, which may also have ceil(n / 128) rows.
        bias: [n] or [batch, n]; float32, float16 or bfloat16.
        out: float16, bfloat16 or float32. By default the dtype of a 16-bit `a`, or else bfloat16.
        num_rows: One integer on the device. Rows from there on are left untouched.
    """
    if out is None:
        out = _new_product("scaled_gemm", a, b)
    with_scratch(lib.scaled_gemm, a, b, a_scale, b_scale, bias, out, num_rows)
    return out


def grouped_gemm(
    a: Tensor,
    b: Tensor,
    *,
    indptr: Tensor | None = None,
    lengths: Tensor | None = None,
    weight_indices: Tensor | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    num_rows: Tensor | None = None,
) -> Tensor:
    """As `scaled_gemm`, but each group of consecutive rows of `a` meets its own matrix.

    Groups are read on the device and may be empty. Rows outside them are left untouched.

    Args:
        a: [m, k].
        b: [matrices, n, k].
        indptr: [groups + 1]: group i is rows indptr[i] to indptr[i + 1].
        lengths: [groups], instead of `indptr`.
        weight_indices: [groups]: the matrix of each group, or -1 to leave its rows untouched. By
            default group i takes matrix i.
    """
    if out is None:
        out = _new_product("grouped_gemm", a, b)
    groups = indptr, lengths, weight_indices
    with_scratch(lib.grouped_gemm, a, b, a_scale, b_scale, bias, out, num_rows, *groups)
    return out


def with_scratch(op: Callable[..., int], first: Tensor, *rest: object) -> None:
    """Runs a native op that, given no scratch, asks for the bytes that it needs, if any."""
    if size := op(first, *rest, None):
        op(first, *rest, first.new_empty(size, dtype=torch.uint8))


def result_dtype(x: Tensor) -> torch.dtype:
    return torch.float16 if x.dtype == torch.float16 else torch.bfloat16


def _new_product(op: str, a: Tensor, b: Tensor) -> Tensor:
    shape = as_tensor(op, "a", a).shape[:-1] + as_tensor(op, "b", b).shape[-2:-1]
    return a.new_empty(size=shape, dtype=result_dtype(a))
