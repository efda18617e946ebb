"""Decode context parallelism, with the ranks run one after another."""

import pytest
import torch

import octavo
from attention.batch import captured, raises_fault, sized
from mla.batch import Batch, Ranks, check_merged


def check_parts(expected, parts):
    outs, lses = (torch.stack([getattr(part, n) for part in parts], 1) for n in ("out", "lse"))
    check_merged(expected, outs, lses, octavo.merge_states(outs, lses))


@pytest.mark.parametrize(("world", "heads"), [(1, 16), (2, 128), (3, 5), (4, 16), (8, 32)])
def test_the_ranks_merge_to_the_whole(backend, world, heads):
    """Some ranks hold no key of the short requests, and some none that a query may see."""
    longest = sized(backend, gpu=9000, cpu=600)
    whole = Batch(backend, [2, 1, 4, 1, 9], [longest, 1, 5, 0, 130], heads=heads)
    ranks = Ranks(whole, world, host_lengths=world == 4)
    parts = [ranks.run(rank) for rank in range(world)]
    for rank, part in enumerate(parts):
        part.check(ranks.expected(rank))
        part.check_same_bits(ranks.attend(rank))
    check_parts(whole.expected(), parts)


def test_without_a_mask_and_with_one_sink_for_all_ranks(backend):
    whole = Batch(backend, [2, 3], [200, 1])
    ranks = Ranks(whole, 3, page_size=1, table="csr")
    sinks = 3 + torch.randn(whole.heads, device=backend)
    parts = [ranks.run(rank, causal=False, sinks=sinks) for rank in range(3)]
    check_parts(whole.expected(False, sinks=sinks), parts)


@pytest.mark.parametrize("form", ["attend", "run"])
def test_a_negative_global_length_is_named(backend, form):
    ranks = Ranks(Batch(backend, [1, 2], [40, 50]), 2)
    ranks.whole.kv_lens = [40, -5]
    with raises_fault(backend, "request 1.*global.* got -5"):
        getattr(ranks, form)(0)


def test_global_lengths_are_needed_in_every_plan(device):
    batch = Batch(device, [1], [4])
    with pytest.raises(TypeError, match="global_kv_lens must be a tensor"):
        batch.planned(dcp_world=2)
    with pytest.raises(ValueError, match="global_kv_lens must be given in every plan or in none"):
        batch.planned().plan(**batch.indices, global_kv_lens=batch.indices["kv_lens"])


@pytest.mark.gpu
def test_a_graph_reads_the_global_lengths_at_each_replay():
    ranks = Ranks(Batch("cuda", [3, 3], [400, 34]), 2)
    options = ranks.options(1)
    with captured() as graph:
        result = ranks.batches[1].attend(**options)
    # One more token each, which falls to the other rank.
    options["global_kv_lens"] += 1
    ranks.whole.kv_lens = [401, 35]
    graph.replay()
    result.check(ranks.expected(1))
