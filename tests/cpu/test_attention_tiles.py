"""The edges of the CPU kernels' register tiles, and their threads."""

import multiprocessing

import pytest
import torch

from attention.batch import Batch


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("dim", range(8, 129, 8))
def test_every_head_size_with_every_count_of_rows(dim, dtype):
    q_lens = [1, 2, 3, 4, 5, 6, 7, 16, 17, 33]
    kv_lens = [15, 16, 17, 4, 33, 6, 47, 48, 49, 97]
    Batch("cpu", q_lens, kv_lens, heads=(2, 2), dim=dim, dtype=dtype, page_size=5).verify()


@pytest.mark.parametrize(("q_lens", "kv_lens"), [([1, 2], [3000, 700]), ([40], [3000])])
def test_the_bits_do_not_depend_on_which_thread_takes_a_split(set_threads, q_lens, kv_lens):
    batch = Batch("cpu", q_lens, kv_lens, heads=(2, 1), dim=64, dtype=torch.float32)
    set_threads(8)
    attn = batch.planned()
    set_threads(1)
    alone = batch.run(attn)
    alone.check(batch.expected())
    for threads in (2, 3, 8):
        set_threads(threads)
        batch.run(attn).check_same_bits(alone)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_runs_without_its_parents_threads(set_threads):
    set_threads(2)
    batch = Batch("cpu", [1, 9], [500, 40], dim=16)
    attn = batch.planned()
    wanted = batch.run(attn)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: batch.run(attn).check_same_bits(wanted), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
