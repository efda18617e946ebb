"""Results against the reference, over lengths, heads and options."""

import numpy as np
import pytest
import torch

from attention.batch import MIXED, Batch, Outputs, dirty_bytes, sized
from attention.cases import both_halves, both_masks, both_places, every_loader

# Either side of a page, of a 16-key tile and of a 128-key tile.
EDGES = [1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257, 385]


@pytest.mark.parametrize(
    ("q_len", "kv_len"), [(1, 1), (1, 16), (1, 100), (128, 128), (128, 256), (300, 300)]
)
@every_loader
def test_one_request_of_one_head(device, q_len, kv_len, page_size):
    Batch(device, [q_len], [kv_len], heads=(1, 1), page_size=page_size).verify(causal=False)


@both_halves
@pytest.mark.parametrize("dim", [64, 128])
def test_decode(device, dtype, dim):
    Batch(device, [1] * len(EDGES), EDGES, heads=(32, 8), dim=dim, dtype=dtype).verify()


@both_halves
@both_masks
@pytest.mark.parametrize("dim", [64, 128])
def test_prefill(device, dtype, dim, causal):
    lens = sized(device, gpu=EDGES, cpu=[1, 17, 33, 127, 129])
    Batch(device, lens, lens, dim=dim, dtype=dtype).verify(causal)


@both_masks
@every_loader
def test_chunked_prefill(device, causal, page_size):
    q_lens, kv_lens = [32, 33, 64, 31, 129, 5], [128, 129, 383, 640, 257, 513]
    Batch(device, q_lens, kv_lens, heads=(4, 1), page_size=page_size).verify(causal)


@both_masks
@pytest.mark.parametrize("heads", [(2, 2), (8, 2), (7, 1)], ids=str)
def test_speculative_verify(device, heads, causal):
    q_lens = [2, 3, 4, 5, 8, 15, 16, 17, 2, 4]
    Batch(device, q_lens, [2, 17, 18, 130, 33, 15, 700, 40, 1025, 16], heads=heads).verify(causal)


@both_masks
@every_loader
@both_places
def test_mixed_batch(device, causal, page_size, host_lengths):
    Batch(device, *MIXED, page_size=page_size, host_lengths=host_lengths).verify(causal)


@both_masks
def test_float32_on_the_cpu(causal):
    Batch("cpu", *MIXED, dtype=torch.float32).verify(causal)


@pytest.mark.parametrize(
    "heads",
    [(3, 3), (4, 2), (9, 3), (28, 4), (40, 8), (24, 4), (64, 4), (34, 2), (32, 1), (71, 1)],
    ids=str,
)
def test_head_ratios(device, heads):
    q_len = sized(device, gpu=150, cpu=20)
    Batch(device, [1, q_len, 2, 1], [200, q_len + 40, 33, 7], heads=heads).verify()


def test_a_group_wider_than_a_tile(device):
    Batch(device, [1, 3], [150, 40], heads=(260, 2), dim=64).verify()


@pytest.mark.parametrize("page_size", [1, 2, 5, 8, 16, 24, 32, 48, 64, 100, 128, 256, 1000])
def test_page_sizes(device, page_size):
    kv_lens = [page_size, page_size + 1, 2 * page_size - 1, 300, 401]
    Batch(device, [1, 1, 9, 1, 40], kv_lens, page_size=page_size).verify()


@pytest.mark.parametrize(
    ("q_lens", "kv_lens"),
    [
        ([1], [32768]),
        ([4], [9001]),
        ([1] * 6, [20000, 3, 500, 0, 16, 7001]),
        ([40], [16000]),
        ([130, 1, 17], [5000, 9000, 4097]),
    ],
    ids=["decode", "verify", "skewed", "chunk", "mixed"],
)
@every_loader
def test_long_keys_are_split(device, q_lens, kv_lens, page_size):
    kv_lens = sized(device, gpu=kv_lens, cpu=[n // 4 for n in kv_lens])
    heads = sized(device, gpu=(8, 2), cpu=(4, 1))
    Batch(device, q_lens, kv_lens, heads=heads, page_size=page_size).verify()


@pytest.mark.parametrize("kind", ["decode", "prefill", "mixed"])
@every_loader
def test_more_work_items_than_workers(device, kind, page_size):
    choices = {"decode": [1], "prefill": [70, 200], "mixed": [0, 1, 1, 1, 3, 40, 200]}[kind]
    count = sized(device, gpu=40 if kind == "prefill" else 200, cpu=12)
    random = np.random.default_rng(0)
    q_lens, kv_lens = random.choice(choices, count), random.choice([20, 200, 257, 700], count)
    heads = sized(device, gpu=(32, 8), cpu=(2, 2))
    Batch(device, q_lens, kv_lens, heads=heads, page_size=page_size).verify()


@pytest.mark.gpu
@both_masks
def test_long_prefill(causal):
    Batch("cuda", [4099], [4099]).verify(causal)


# Lengths on the host reach a GPU in different ways as the batch grows.
@pytest.mark.parametrize("count", [250, 400, 1100, 2400, 2800, 8200])
@both_places
def test_many_requests(device, count, host_lengths):
    random = np.random.default_rng(count)
    q_lens = random.choice([0, 1, 20], count, p=[0.05, 0.93, 0.02])
    kv_lens = random.choice([0, 1, 4, 9, 21], count)
    options = {"heads": (2, 1), "dim": 64, "page_size": 8, "table": "csr"}
    Batch(device, q_lens, kv_lens, host_lengths=host_lengths, **options).verify()


@pytest.mark.parametrize("q_len", [1, 3, 20])
@pytest.mark.parametrize("bounded", [False, True])
def test_equal_query_lengths_need_no_indptr(device, q_len, bounded):
    batch = Batch(device, [q_len] * 4, [40, 300, 25, 129])
    attn = batch.attention(max_query_len=q_len if bounded else None)
    attn.plan(**batch.indices | {"qo_indptr": q_len}, causal=True)
    batch.run(attn).check(batch.expected())


@pytest.mark.parametrize(
    "options",
    [{"scale": 0.5}, {"scale": 1e-6}, {"out_scale": -2.5}, {"lse_base2": True}],
    ids=str,
)
def test_run_options(device, options):
    batch = Batch(device, [1, 40, 1, 20], [50, 140, 3000, sized(device, gpu=6000, cpu=600)])
    batch.run(batch.planned(), **options).check(batch.expected(**options))


@both_masks
def test_run_overrides_the_planned_mask(device, causal):
    long = sized(device, gpu=1500, cpu=200)
    batch = Batch(device, [3, long, 40], [900, long, 2000], heads=(4, 1))
    attn = batch.planned(causal=not causal)
    batch.run(attn, causal=causal).check(batch.expected(causal))
    batch.run(attn).check(batch.expected(not causal))


def test_outputs_are_allocated_or_passed_through(device):
    batch = Batch(device, *MIXED)
    attn, expected = batch.planned(), batch.expected()
    out = attn.run(batch.q, batch.kv)
    assert out.dtype == batch.q.dtype
    expected.check(out)
    expected.check(*attn.run(batch.q, batch.kv, return_lse=True))
    given = Outputs(batch.q)
    out, lse = attn.run(batch.q, batch.kv, out=given.out, lse=given.lse, return_lse=True)
    assert out is given.out and lse is given.lse


def test_one_object_serves_many_steps(device):
    scratch = dirty_bytes(8 << 20, device)
    steps = [MIXED, ([1], [5000]), ([], []), ([30], [2000]), ([1] * 9, [77] * 9), MIXED]
    batches = [Batch(device, *step, heads=(4, 1)) for step in steps]
    attn = batches[0].attention(max_requests=9, scratch=scratch)
    for batch in batches:
        attn.plan(**batch.indices, causal=True)
        expected = batch.expected()
        for _layer in range(2):
            batch.run(attn).check(expected)
            scratch.fill_(0xFF)
