"""The edges of the CPU kernels' register tiles, and their threads."""

import multiprocessing

import pytest
import torch

from attention import cases
from attention.batch import Batch, cpu_threads


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("dim", range(8, 129, 8))
def test_every_head_size_with_every_count_of_rows(dim, dtype):
    q_lens = [1, 2, 3, 4, 5, 6, 7, 16, 17, 33]
    kv_lens = [15, 16, 17, 4, 33, 6, 47, 48, 49, 97]
    Batch("cpu", q_lens, kv_lens, heads=(2, 2), dim=dim, dtype=dtype, page_size=5).verify()


@pytest.mark.parametrize("cache_dtype", [None, torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize(("dim", "dim_v"), [(8, 24), (72, 64), (136, 264), (512, 512)])
def test_options_with_every_count_of_rows(dim, dim_v, cache_dtype):
    q_lens = [1, 2, 3, 4, 7, 16, 17, 33]
    kv_lens = [15, 16, 17, 33, 47, 48, 49, 97]
    form = {"dim": dim, "dim_v": dim_v, "cache_dtype": cache_dtype, "page_size": 5}
    batch = Batch("cpu", q_lens, kv_lens, heads=(2, 2), **form).free_pages_behind(20)
    logits = {"soft_cap": 2.0, "alibi_slopes": cases.slopes(batch), "sinks": cases.sinks(batch)}
    batch.verify(window_left=20, mask=cases.random_mask(batch), **logits)


@pytest.mark.parametrize(("q_lens", "kv_lens"), [([1, 2], [3000, 700]), ([40], [3000])])
def test_the_bits_do_not_depend_on_which_thread_takes_a_split(q_lens, kv_lens):
    batch = Batch("cpu", q_lens, kv_lens, heads=(2, 1), dim=64, dtype=torch.float32)
    with cpu_threads(8):
        attn = batch.planned()
    with cpu_threads(1):
        alone = batch.run(attn)
    alone.check(batch.expected())
    for threads in (2, 3, 8):
        with cpu_threads(threads):
            batch.run(attn).check_same_bits(alone)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@cpu_threads(2)
def test_a_forked_child_runs_without_its_parents_threads():
    batch = Batch("cpu", [1, 9], [500, 40], dim=16)
    attn = batch.planned()
    wanted = batch.run(attn)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: batch.run(attn).check_same_bits(wanted), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
