"""Decode context parallelism, with the ranks run one after another."""

import pytest
import torch

import octavo
from attention import cases
from attention.batch import Batch, captured, raises_fault
from attention.cases import both_kernels, both_places, every_batch, make


@every_batch
def test_one_rank(device, kind, keys):
    make(device, kind, keys).shard(2, 1).verify()


def options_of(name, batch):
    return {
        "plain": {},
        "full": {"causal": False},
        "window": {"window_left": 50},
        "chunks": {"chunk_size": 48},
        "sinks": {"sinks": cases.sinks(batch)},
        "alibi": {"alibi_slopes": cases.slopes(batch)},
        "trees": {"draft_mask": cases.random_trees(batch)},
    }[name]


@both_kernels
@pytest.mark.parametrize(
    ("world", "name"),
    [
        *[(world, "plain") for world in (1, 2, 4, 8)],
        *[(3, name) for name in ("full", "window", "chunks", "sinks", "alibi", "trees")],
    ],
)
def test_the_ranks_merge_to_the_whole(device, kind, world, name):
    """Some ranks hold no key of the short requests."""
    whole = make(device, kind, dim=64)
    options = options_of(name, whole)
    local = options.get("window_left"), options.get("chunk_size")
    ranks = [whole.shard(world, rank).free_pages_behind(*local) for rank in range(world)]
    parts = [rank.verify(**options) for rank in ranks]
    outs, lses = (torch.stack([getattr(part, n) for part in parts], 1) for n in ("out", "lse"))
    expected = whole.expected(**options)
    # Each part was rounded before the merge, which rounds again.
    weights = (lses - expected.lse[:, None]).exp().nan_to_num(0)[..., None]
    expected.out_error += 2.0**-8 * (weights * outs.abs()).sum(1)
    expected.check(*octavo.merge_states(outs, lses))


@both_places
def test_the_one_call_form(device, host_lengths):
    batch = make(device, "mixed", host_lengths=host_lengths, index_dtype=torch.int64).shard(4, 2)
    batch.attend().check(batch.expected())


def test_a_negative_global_length_is_named(device):
    batch = Batch(device, [1, 2], [40, 50]).shard(2, 0)
    batch.indices["global_kv_lens"][1] = -5
    with raises_fault(device, "request 1.*global.* got -5"):
        batch.planned()


@both_places
def test_a_rank_holds_at_most_its_share_of_the_longest_sequence(device, host_lengths):
    """The position of the last key would wrap around, and pass for one within the draft mask."""
    q = torch.randn(1, 1, 64, dtype=torch.bfloat16, device=device)
    k = q.expand(1 << 22, 1, 64)
    lengths = {"kv_indptr": [0, len(k)], "global_kv_lens": [5]}
    where = "cpu" if host_lengths else device
    given = {name: torch.tensor(values, device=where) for name, values in lengths.items()}
    given |= {"draft_mask": torch.ones(1, 1, dtype=torch.bool, device=device)}
    with raises_fault(where, "from 0 to 262144, got 4194304"):
        octavo.attend(q, (k, k), **given, dcp_world=1024, dcp_rank=1023)


@pytest.mark.gpu
def test_a_graph_reads_the_global_lengths_at_each_replay():
    batch = Batch("cuda", [3, 3], [400, 34]).shard(2, 1)
    with captured() as graph:
        result = batch.attend()
    # One more token each, which falls to the other rank.
    batch.indices["global_kv_lens"] += 1
    batch.global_kv_lens = [401, 35]
    graph.replay()
    result.check(batch.expected())
