"""Heads up to 512, and values narrower or wider than the keys."""

import pytest
import torch

from attention.batch import Batch, dirty_bytes, sized
from attention.cases import (
    TUNED,
    both_kernels,
    every_keys,
    make,
    random_mask,
    reach,
    sinks,
    sizes,
    slopes,
)

wide_sizes = pytest.mark.parametrize("size", ["d192", "d256", "d512"])


@wide_sizes
@both_kernels
@every_keys
def test_wide_heads(device, size, kind, keys):
    make(device, kind, keys, **sizes(size)).verify()


@wide_sizes
@pytest.mark.parametrize("kind", ["decode_split", "prefill_split", "mixed"])
def test_wide_heads_over_long_keys(device, size, kind):
    make(device, kind, heads=sized(device, gpu=(8, 2), cpu=(4, 1)), **sizes(size)).verify()


@pytest.mark.parametrize("size", TUNED)
@both_kernels
@pytest.mark.parametrize(
    ("dtype", "cache_dtype"),
    [
        pytest.param(torch.bfloat16, None, id="bf16"),
        pytest.param(torch.float16, None, id="fp16"),
        pytest.param(torch.bfloat16, torch.float8_e4m3fn, id="bf16-fp8_e4m3"),
        pytest.param(torch.float16, torch.float8_e5m2, id="fp16-fp8_e5m2"),
    ],
)
@pytest.mark.parametrize("general", [False, True], ids=["plain", "general"])
def test_each_tuned_size_with_options(device, size, kind, dtype, cache_dtype, general):
    heads = sized(device, gpu=(8, 2), cpu=(4, 1))
    batch = make(device, kind, heads=heads, dtype=dtype, cache_dtype=cache_dtype, **sizes(size))
    options = {"window_left": 2 * reach(device, kind), "sinks": sinks(batch)}
    if general:
        options |= {"soft_cap": 5.0, "alibi_slopes": slopes(batch), "mask": random_mask(batch)}
    batch.free_pages_behind(options["window_left"]).verify(**options)


@pytest.mark.parametrize("dim", range(8, 513, 8))
def test_every_multiple_of_eight(device, dim):
    page_size = (16, 1, None)[dim // 8 % 3]
    q_len = 70 if dim <= 128 else 20
    Batch(device, [1, q_len, 2], [200, 150, 33], dim=dim, page_size=page_size).verify()


@pytest.mark.parametrize(
    ("dim", "dim_v"), [(128, 64), (64, 128), (72, 8), (160, 96), (256, 128), (8, 512), (512, 264)]
)
@pytest.mark.parametrize("storage", ["pair", "halves"])
def test_values_of_another_width(device, dim, dim_v, storage):
    batch = make(device, "mixed", heads=(4, 1), dim=dim, dim_v=dim_v, storage=storage)
    batch.verify()
    out = batch.planned().run(batch.q, batch.kv)
    assert out.shape == (len(batch.q), 4, dim_v)


@pytest.mark.parametrize(
    ("size", "heads"), [("d192", (3, 3)), ("d256", (16, 8)), ("d512", (16, 2)), ("d512", (17, 1))]
)
def test_head_ratios(device, size, heads):
    q_len = sized(device, gpu=300, cpu=24)
    batch = Batch(
        device, [1, q_len, 2], [200, q_len, 33], heads=heads, page_size=None, **sizes(size)
    )
    batch.attend().check(batch.expected())


@wide_sizes
def test_small_scratch(device, size):
    memory = dirty_bytes(2 << 20, device)
    batch = Batch(device, [1, 20], [3000, 2000], heads=(4, 1), workers=8, **sizes(size))
    batch.verify(scratch=memory[: 1 << 20])
    assert (memory[1 << 20 :] == 0xFF).all()
