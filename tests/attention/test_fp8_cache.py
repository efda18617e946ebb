"""FP8 keys and values. The bounds are those of 16 bits, so a query rounded to FP8 would fail."""

import pytest
import torch

import octavo
from attention.batch import Batch
from attention.cases import both_halves, both_kernels, every_batch, head_scales, make
from attention.reference import FLOAT8S

E4M3 = torch.float8_e4m3fn
both_formats = pytest.mark.parametrize("cache_dtype", FLOAT8S, ids=["e4m3", "e5m2"])


@every_batch
@both_formats
def test_fp8_cache(device, kind, keys, cache_dtype):
    make(device, kind, keys, cache_dtype=cache_dtype).verify(k_scale=0.25, v_scale=0.5)


@both_kernels
@both_formats
def test_a_scale_for_each_head(device, kind, cache_dtype):
    batch = make(device, kind, cache_dtype=cache_dtype, storage="joint").free_pages_behind(90)
    batch.verify(k_scale=head_scales(batch), v_scale=head_scales(batch), window_left=90)


def every_code(cache_dtype, device):
    codes = torch.arange(256, dtype=torch.uint8).view(cache_dtype).float()
    return codes.nan_to_num(0, 0, 0).to(cache_dtype).to(device)


@pytest.mark.parametrize("q_len", [1, 20], ids=["decode", "prefill"])
@both_formats
@both_halves
def test_every_finite_code_is_read_exactly(device, q_len, cache_dtype, dtype):
    """With one key, the output is its value. With a one-hot query, the LSE is one element of it."""
    codes = every_code(cache_dtype, device).view(1, 2, 128)
    q = torch.eye(128, dtype=dtype, device=device).repeat(2, 1).expand(q_len, -1, -1)
    out, lse = octavo.attend(q, (codes, codes), scale=1.0, return_lse=True)
    assert torch.equal(out, codes.to(dtype).repeat_interleave(128, 1).expand_as(out))
    torch.testing.assert_close(lse, codes.float().view(1, 256).expand_as(lse), rtol=1e-6, atol=1e-6)


@both_kernels
@both_formats
@both_halves
def test_a_cache_that_fills_the_range(device, kind, cache_dtype, dtype):
    """As calibrated scales leave it. Nothing may overflow before the scales are applied."""
    small = make(device, kind, dtype=dtype)
    scale = 6 / torch.finfo(cache_dtype).max
    stored = ((t.float().clamp(-6, 6) / scale).to(cache_dtype) for t in (small.keys, small.values))
    make(device, kind, data=(small.q, *stored)).verify(k_scale=scale, v_scale=scale)


@both_kernels
@both_formats
@pytest.mark.parametrize("size", [2.0**-60, 2.0**60], ids=["tiny", "huge"])
def test_bfloat16_queries_beyond_the_range_of_float16(device, kind, cache_dtype, size):
    batch = make(device, kind, cache_dtype=cache_dtype)
    batch.q *= size
    batch.verify(scale=0.1 / size)


@pytest.mark.parametrize("dim", [8, 24, 72, 80, 96, 200])
@pytest.mark.parametrize("page_size", [16, 5])
def test_rows_of_any_width(device, dim, page_size):
    make(device, "mixed", dim=dim, page_size=page_size, cache_dtype=E4M3).verify()


@both_formats
def test_float32_queries_on_the_cpu(cache_dtype):
    make("cpu", "mixed", dtype=torch.float32, cache_dtype=cache_dtype).verify()


@both_formats
def test_attention_undoes_the_scales_of_the_append(device, cache_dtype):
    batch = Batch(device, [1, 30], [64, 32])
    scales = {"k_scale": head_scales(batch) / 50, "v_scale": 0.02}
    cache = torch.empty(6, 2, 16, 2, 128, dtype=cache_dtype, device=device)
    octavo.append_kv(batch.keys, batch.values, cache, slots=torch.arange(96).to(device), **scales)
    table = torch.tensor([[0, 1, 2, 3], [4, 5, -1, -1]], device=device)
    out = octavo.attend(batch.q, cache, **batch.indices | {"page_table": table}, **scales)
    wanted = batch.expected(False).out
    # Keys and values each lose up to half a step of their format.
    assert (out - wanted).norm() < torch.finfo(cache_dtype).eps / 2 * wanted.norm()
