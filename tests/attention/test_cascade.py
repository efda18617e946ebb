"""Cascade attention, against plain attention over each request's keys from all levels."""

import pytest
import torch

import octavo
from attention import cases, reference
from attention.batch import Batch, Outputs, captured, raises_fault
from attention.reference import offsets

SIZES = {"num_qo_heads": 8, "num_kv_heads": 2, "head_dim": 128, "max_requests": 5}
Q_LENS = [1, 3, 1, 20, 2]
# At each level: how many requests each run has, and its keys.
LEVELS = [([5], [300]), ([2, 1, 2], [37, 0, 150]), ([1] * 5, [1, 40, 17, 20, 70])]


class Cascade:
    """One pool that holds the runs of every level."""

    def __init__(self, device, levels, table="dense"):
        lengths = [length for _, own in levels for length in own]
        q_lens = Q_LENS + [0] * (len(lengths) - len(Q_LENS))
        self.pool = Batch(device, q_lens, lengths, table=table, rows=sum(Q_LENS) + 2)
        self.levels, self.tokens = [], [[] for _ in Q_LENS]
        starts, first = offsets(lengths), 0
        for counts, _ in levels:
            end, bounds = first + len(counts), offsets(counts)
            self.levels.append(self._level(first, end, offsets(Q_LENS)[bounds]))
            for run in range(len(counts)):
                for request in range(bounds[run], bounds[run + 1]):
                    self.tokens[request] += range(starts[first + run], starts[first + run + 1])
            first = end
        self.attn = octavo.CascadeAttention(len(levels), **SIZES, device=device)

    def _level(self, first, end, rows):
        given = self.pool.indices
        level = {"qo_indptr": torch.from_numpy(rows).to(self.pool.device)}
        if "kv_indptr" not in given:
            own = {"kv_lens": given["kv_lens"], "page_tables": given["page_table"]}
            return level | {name: tensor[first:end] for name, tensor in own.items()}
        return level | {
            "kv_lens": None,
            "page_tables": given["page_table"],
            "kv_indptr": given["kv_indptr"][first : end + 1],
            "last_page_lens": given["last_page_lens"][first:end],
        }

    def run(self, causal, **options):
        arguments = {name: [level[name] for level in self.levels] for name in self.levels[0]}
        self.attn.plan(**arguments, causal=causal)
        result = Outputs(self.pool.q)
        self.attn.run(self.pool.q, self.pool.kv, out=result.out, lse=result.lse, **options)
        return result

    def expected(self, causal, **options):
        tokens = [token for own in self.tokens for token in own]
        data = self.pool.q, self.pool.keys[tokens], self.pool.values[tokens]
        lengths = [len(own) for own in self.tokens]
        return reference.attention(*data, Q_LENS, lengths, causal=causal, **options)


@cases.both_masks
@pytest.mark.parametrize("table", ["dense", "csr"])
@pytest.mark.parametrize("levels", [1, 2, 3])
def test_levels(device, levels, table, causal):
    cascade = Cascade(device, LEVELS[-levels:], table)
    cascade.run(causal).check(cascade.expected(causal))


def test_options_apply_once_over_all_levels(device):
    cascade = Cascade(device, LEVELS)
    options = {"sinks": cases.sinks(cascade.pool), "draft_mask": cases.random_trees(cascade.pool)}
    options |= {"scale": 0.05, "k_scale": 2.0, "v_scale": cases.head_scales(cascade.pool)}
    options |= {"out_scale": 0.5, "soft_cap": 3.0, "lse_base2": True}
    cascade.run(True, **options).check(cascade.expected(True, **options))


def test_the_results_are_allocated_if_not_given(device):
    cascade = Cascade(device, LEVELS)
    wanted = cascade.run(True)
    out, lse = cascade.attn.run(cascade.pool.q, cascade.pool.kv, return_lse=True)
    assert torch.equal(out, wanted.out) and torch.equal(lse, wanted.lse)


def test_a_missing_level_is_named():
    cascade = Cascade("cpu", LEVELS)
    del cascade.levels[0]
    with pytest.raises(ValueError, match="qo_indptr must have 3 levels, got 2"):
        cascade.run(True)


def cascade_of(batch):
    """Its first level is each request's first page."""
    rows, lens, table = (batch.indices[name] for name in ("qo_indptr", "kv_lens", "page_table"))
    cascade = octavo.CascadeAttention(2, **SIZES, device=batch.device)
    levels = [torch.full_like(lens, 16), lens - 16], [table[:, :1], table[:, 1:]]
    cascade.plan([rows, rows], *levels, causal=True)
    return cascade


def test_a_bad_page_in_a_cascade_spoils_only_its_request(device):
    batch = Batch(device, [1, 20, 1], [50, 70, 30])
    batch.indices["page_table"][1, 0] = -1
    cascade, result = cascade_of(batch), Outputs(batch.q)
    with raises_fault(device, "request 1: each page id"):
        cascade.run(batch.q, batch.kv, out=result.out, lse=result.lse)
    result.check(batch.expected(), unspecified=[1])


@pytest.mark.parametrize("name", ["out", "lse"])
def test_a_cascade_names_a_bad_output(name):
    batch = Batch("cpu", [1, 20, 1], [50, 70, 30])
    with pytest.raises(TypeError, match=f"^CascadeAttention.run: {name} must be a tensor"):
        cascade_of(batch).run(batch.q, batch.kv, **{name: 5})


@pytest.mark.gpu
def test_a_graph_holds_plan_and_run():
    cascade = Cascade("cuda", LEVELS)
    with captured() as graph:
        result = cascade.run(True)
    cascade.pool.q[: sum(Q_LENS)].normal_()
    graph.replay()
    result.check(cascade.expected(True))
