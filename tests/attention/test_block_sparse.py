"""Block-sparse attention, against dense attention under the same pattern as a mask."""

import math

import pytest
import torch

import octavo
from attention import reference
from attention.batch import Outputs, captured, raises_fault

DIM = 64


def random(device, *shape):
    return torch.randn(*shape, DIM, dtype=torch.bfloat16, device=device)


def masked(q, k, v, mask, **options):
    lengths = [len(q)], [len(k)]
    return reference.attention(q, k, v, *lengths, causal=False, mask=mask.to(q.device), **options)


class Fixed:
    def __init__(self, device, block_size, rows, key_blocks=9, visible=None):
        self.block_size, self.rows = block_size, rows
        if visible is None:
            visible = torch.rand(-(-rows // block_size[0]), key_blocks) < 0.5
            visible[1], visible[:, 2] = False, False
        self.visible = visible
        self.indptr = torch.from_numpy(reference.offsets(visible.sum(1).tolist()))
        self.indices = visible.nonzero()[:, 1].to(device)
        self.q = random(device, rows, 4)
        self.k, self.v = random(device, 2, visible.shape[1] * block_size[1], 2)
        sizes = {"num_qo_heads": 4, "num_kv_heads": 2, "head_dim": DIM, "max_rows": rows}
        self.attn = octavo.BlockSparseAttention(**sizes, block_size=block_size, device=device)

    def mask(self, within=True):
        blocks = torch.zeros(*self.visible.shape, *self.block_size, dtype=torch.bool)
        blocks[self.visible] = within
        return blocks.transpose(1, 2).flatten(2).flatten(0, 1)[: self.rows]

    def run(self, **options):
        unseen = ~self.visible.any(0).repeat_interleave(self.block_size[1]).to(self.q.device)
        k, v = (side.masked_fill(unseen[:, None, None], math.nan) for side in (self.k, self.v))
        result = Outputs(self.q)
        self.attn.run(self.q, k, v, out=result.out, lse=result.lse, **options)
        return result

    def expected(self, mask, **options):
        return masked(self.q, self.k, self.v, mask, **options)


@pytest.mark.parametrize("with_mask", [False, True], ids=["whole", "masked"])
@pytest.mark.parametrize("host", [False, True], ids=["device_indptr", "host_indptr"])
@pytest.mark.parametrize(
    ("block_size", "rows"), [((1, 1), 9), ((4, 16), 30), ((7, 5), 21), ((128, 64), 300)], ids=str
)
def test_fixed_blocks(device, block_size, rows, host, with_mask):
    case = Fixed(device, block_size, rows)
    within = torch.rand(len(case.indices), *block_size) < 0.7
    indptr = case.indptr if host else case.indptr.to(device, torch.int32)
    case.attn.plan(indptr, case.indices, rows, mask=within.to(device) if with_mask else None)
    case.run().check(case.expected(case.mask(within if with_mask else True)))


def test_causal_with_the_diagonal_listed_last(device):
    visible = (torch.rand(5, 5) < 0.5).tril().fill_diagonal_(True)
    case = Fixed(device, (32, 32), 160, visible=visible)
    case.attn.plan(case.indptr, case.indices, 160, causal=True)
    options = {"scale": 0.2, "k_scale": 0.5, "v_scale": 2.0, "out_scale": 1.5, "soft_cap": 4.0}
    options |= {"sinks": torch.randn(4, device=device), "lse_base2": True}
    case.run(**options).check(case.expected(case.mask().tril(), **options))


def test_a_block_beyond_the_keys_is_a_fault(device):
    case = Fixed(device, (4, 16), 12, visible=torch.ones(3, 9, dtype=torch.bool))
    case.indices[10] = 9
    case.attn.plan(case.indptr, case.indices, 12)
    with raises_fault(device, "request 1: each page id must be from 0 to 8, got 9"):
        case.run()


def test_bad_fixed_patterns_are_named():
    case = Fixed("cpu", (4, 16), 30)
    with pytest.raises(ValueError, match=r"indptr must have shape \[6\], got \[9\]"):
        case.attn.plan(case.indptr, case.indices, 20)
    with pytest.raises(ValueError, match=r"mask must have shape \[\d+, 4, 16\]"):
        case.attn.plan(case.indptr, case.indices, 30, mask=torch.ones(1, 16, 4, dtype=torch.bool))
    case.attn.plan(case.indptr, case.indices, 30)
    with pytest.raises(ValueError, match="k must have a multiple of 16 keys, got 143"):
        case.attn.run(case.q, case.k[1:], case.v[1:])


def test_a_block_size_must_be_a_pair():
    sizes = {"num_qo_heads": 4, "num_kv_heads": 2, "head_dim": DIM, "max_rows": 64}
    with pytest.raises(TypeError, match=r"^BlockSparseAttention: block_size must be a pair"):
        octavo.BlockSparseAttention(**sizes, block_size=16, device="cpu")


def random_sizes(heads, blocks, total):
    """Some are 0."""
    cuts = torch.randint(total + 1, (heads, blocks - 1)).sort().values
    cuts[:, 1] = cuts[:, 0]
    return cuts.diff(prepend=cuts.new_zeros(heads, 1), append=cuts.new_full((heads, 1), total))


def variable(device, heads, key_step=1):
    sizes = {"num_qo_heads": heads[0], "num_kv_heads": heads[1], "head_dim": DIM}
    return octavo.VariableBlockSparseAttention(
        **sizes, max_row_blocks=6, key_step=key_step, device=device
    )


@pytest.mark.parametrize("tokens_first", [False, True], ids=["dense", "strided"])
@pytest.mark.parametrize(("heads", "key_step"), [((3, 3), 1), ((6, 2), 8), ((4, 1), 1)], ids=str)
def test_variable_blocks(device, heads, key_step, tokens_first):
    def tensor(count, tokens):
        values = random(device, tokens, count).transpose(0, 1)
        return values if tokens_first else values.contiguous()

    rows, keys, group = 250, 400, heads[0] // heads[1]
    row_sizes = random_sizes(heads[1], 6, rows)
    key_sizes = random_sizes(heads[1], 8, keys // key_step) * key_step
    visible = torch.rand(heads[1], 6, 8) < 0.4
    q, k, v = tensor(heads[0], rows), tensor(heads[1], keys), tensor(heads[1], keys)
    out = tensor(heads[0], rows).fill_(math.nan)
    lse = torch.full((heads[0], rows), math.nan, device=device)
    attn = variable(device, heads, key_step)
    attn.plan(visible.to(device), row_sizes, key_sizes.to(device, torch.int32))
    options = {"scale": 0.2, "k_scale": 0.5, "v_scale": 2.0, "out_scale": 1.5, "lse_base2": True}
    attn.run(q, k, v, out=out, lse=lse, **options)
    assert all(map(torch.equal, attn.run(q, k, v, return_lse=True, **options), (out, lse)))
    for h in range(heads[1]):
        mask = visible[h].repeat_interleave(row_sizes[h], 0).repeat_interleave(key_sizes[h], 1)
        own = slice(h * group, (h + 1) * group)
        expected = masked(q[own].transpose(0, 1), k[h, :, None], v[h, :, None], mask, **options)
        expected.check(out[own].transpose(0, 1), lse[own].T)


@pytest.mark.parametrize(
    ("row_sizes", "key_sizes", "words"),
    [
        ([[1, 2], [2, 2]], [[8], [8]], r"row_sizes must have the same sum .*\[3, 4\]"),
        ([[-1, 2], [1, 0]], [[8], [8]], "row_sizes must be multiples of 1 from 0, got -1"),
        ([[1, 2], [2, 1]], [[12], [12]], "key_sizes must be multiples of 8 from 0, got 12"),
        ([[3], [3]], [[8], [8]], r"row_sizes must have shape \[2, 2\]"),
    ],
)
def test_bad_variable_sizes_are_named(row_sizes, key_sizes, words):
    visible = torch.ones(2, 2, 1, dtype=torch.bool)
    with pytest.raises(ValueError, match=words):
        variable("cpu", (2, 2), 8).plan(visible, torch.tensor(row_sizes), torch.tensor(key_sizes))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_plans_that_make_a_tensor_refuse_a_captured_run():
    """The next plan would free that tensor under the graph."""
    case = Fixed("cuda", (16, 16), 32)
    mask = torch.ones(len(case.indices), 16, 16, dtype=torch.bool, device="cuda")
    case.attn.plan(case.indptr, case.indices, 32, mask=mask)
    attn, sizes, q = variable("cuda", (2, 2)), torch.full((2, 2), 16), random("cuda", 2, 32)
    attn.plan(torch.ones(2, 2, 2, dtype=torch.bool), sizes, sizes)
    with captured():
        with pytest.raises(ValueError, match="a plan with a mask must run outside graph capture"):
            case.attn.run(case.q, case.k, case.v)
        with pytest.raises(ValueError, match="variable blocks must run outside graph capture"):
            attn.run(q, q, q)
