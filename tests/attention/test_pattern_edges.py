"""Cascades, window pools and block-sparse attention keep the rules of `Attention`."""

import pytest
import torch

import octavo
from attention.batch import Batch, Outputs, captured, raises_fault

HEADS = {"num_qo_heads": 8, "num_kv_heads": 2, "head_dim": 128}


def cascade_of(batch):
    """Its first level is each request's first page."""
    rows, lens, table = (batch.indices[name] for name in ("qo_indptr", "kv_lens", "page_table"))
    cascade = octavo.CascadeAttention(2, **HEADS, max_requests=3, device=batch.device)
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


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda spec: octavo.WindowPools(5, **spec, max_requests=1), "WindowPools: windows must"),
        (
            lambda spec: octavo.BlockSparseAttention(**spec, block_size=16, max_rows=64),
            "BlockSparseAttention: block_size must",
        ),
    ],
    ids=["windows", "block_size"],
)
def test_an_int_in_place_of_several_is_named(make, words):
    with pytest.raises(TypeError, match=f"^{words}"):
        make(HEADS | {"device": "cpu"})


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["masked", "variable"])
def test_a_block_sparse_graph_is_refused_or_follows_the_next_plan(form):
    """These plans make a tensor of their own, which the next one must not free under a graph."""
    q, k, v = (torch.randn(32, n, 128, dtype=torch.bfloat16, device="cuda") for n in (8, 2, 2))
    if form == "masked":
        sparse = octavo.BlockSparseAttention(**HEADS, block_size=(16, 16), max_rows=32)
        pattern = torch.tensor([0, 1, 2], device="cuda"), torch.tensor([1, 0], device="cuda"), 32

        def plan(step):
            sparse.plan(*pattern, mask=torch.rand(2, 16, 16, device="cuda") < 0.5)
    else:
        sparse = octavo.VariableBlockSparseAttention(**HEADS, max_row_blocks=2)
        q, k, v = (t.transpose(0, 1).contiguous() for t in (q, k, v))
        sizes = torch.full((2, 2), 16)

        def plan(step):
            sparse.plan(torch.eye(2, dtype=torch.bool).roll(step, 0).expand(2, 2, 2), sizes, sizes)

    plan(0)
    try:
        with captured() as graph:
            out = sparse.run(q, k, v)
    except ValueError as error:
        assert "capture" in str(error)
        return
    plan(1)
    graph.replay()
    assert torch.equal(out, sparse.run(q, k, v))
