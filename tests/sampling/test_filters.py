"""`sampling_probs` and `mask_logits`."""

import math

import pytest
import torch

import octavo
from sampling.reference import (
    DTYPES,
    INF,
    KINDS,
    in_buffer,
    make_logits,
    pack,
    row_probs,
    surely_and_maybe_kept,
)

FILTERS = [
    {},
    {"temperature": 0.7},
    {"temperature": 0.0},
    {"top_k": 1},
    {"top_k": 50},
    {"top_k": 6000},
    {"top_p": 0.9},
    {"top_p": 0.0},
    {"min_p": 0.02},
    {"top_k": 200, "top_p": 0.77, "min_p": 0.01, "temperature": 1.3},
    {"top_k": 200, "top_p": 0.37, "joint": True},
]


def expect_filtered(row, probs, masked, **options):
    """The kept tokens are right, and then so is each of their probabilities."""
    surely, maybe = surely_and_maybe_kept(row, **options)
    kept = (probs > 0 if masked is None else masked > -INF).cpu()
    heavy = row_probs(row, **options) > 1e-30
    assert (kept | ~(surely & heavy)).all()
    unfiltered = {k: v for k, v in options.items() if k in ("temperature", "from_probs")}
    underflows = (row_probs(row, **unfiltered) == 0) & (options.get("temperature") != 0)
    assert (maybe | underflows | ~kept).all()
    if masked is not None:
        assert torch.equal(masked.cpu()[kept], row[kept].to(masked.dtype))
    # exp2's argument is rounded to float32, and reaches 100 for the lightest tokens.
    rounding = max(torch.finfo(probs.dtype).eps, 2e-5)
    torch.testing.assert_close(
        probs.cpu().double(),
        row_probs(row, allowed=kept, **unfiltered),
        rtol=rounding,
        atol=max(torch.finfo(probs.dtype).tiny * rounding, 1e-30),
    )


@pytest.mark.parametrize(
    ("length", "dtype"),
    [
        (1, torch.float32),
        (333, torch.float16),
        (8192, torch.bfloat16),
        (20_001, torch.float32),
        (128256, torch.float32),
        (151936, torch.bfloat16),
    ],
)
@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_against_the_reference(device, length, dtype, options):
    kinds = KINDS if length < 10**5 else ["normal", "tied"]
    rows = torch.stack([make_logits(kind, length, dtype) for kind in kinds])
    probs = torch.full(rows.shape, math.nan, device=device)
    masked = torch.full_like(probs, math.nan, dtype=dtype)
    octavo.sampling_probs(rows.to(device), out=probs, **options)
    octavo.mask_logits(rows.to(device), out=masked, **options)
    for i, row in enumerate(rows):
        expect_filtered(row, probs[i], masked[i], **options)


@pytest.mark.parametrize("options", [{"top_k": 700_000}, {"top_p": 0.95}], ids=str)
def test_a_million_tokens(device, options):
    row = make_logits("normal", 2**20 + 1)
    expect_filtered(row, octavo.sampling_probs(row[None].to(device), **options)[0], None, **options)


@pytest.mark.parametrize("options", [{}, {"top_k": 9}, {"top_k": 9000, "top_p": 0.8}], ids=str)
def test_the_batch_size_changes_no_bit(device, options):
    """On a GPU these batch sizes give every cluster size."""
    sizes = [140, 100, 50, 12, 7] if device.type == "cuda" else [14, 7]
    rows = torch.stack([make_logits(kind, 70_000) for kind in KINDS]).to(device).repeat(20, 1)
    wanted = torch.cat([octavo.sampling_probs(row[None], **options) for row in rows[:7]])
    for size in sizes:
        found = octavo.sampling_probs(rows[:size], **options)
        assert torch.equal(found, wanted[torch.arange(size) % 7])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [{}, {"top_k": 40}, {"top_p": 0.8}, {"min_p": 0.1}], ids=str)
def test_renormalising_in_place(device, dtype, options):
    rows = (torch.randn(3, 30_000) * 3).softmax(1).to(dtype)
    probs = in_buffer(rows.to(device), 1, 2)
    assert octavo.sampling_probs(probs, from_probs=True, out=probs, **options) is probs
    for i, row in enumerate(rows):
        expect_filtered(row, probs[i], None, from_probs=True, **options)
    assert (probs._base[:, [0, -2, -1]] == torch.tensor(6e4).to(dtype).item()).all()


def test_rows_mix_their_options(device):
    rows = torch.randn(4, 5000) * 3
    allowed = torch.rand(4, 5000) < 0.5
    options = {
        "temperature": torch.tensor([1, 0, 0.5, 2]),
        "top_k": torch.tensor([0, 3, 10, 4999]),
        "top_p": torch.tensor([0.5, 1, 0.9, 1]),
        "min_p": torch.tensor([0, 0, 0, 0.1]),
    }
    on_device = {name: value.to(device) for name, value in options.items()}
    probs = octavo.sampling_probs(rows.to(device), allowed=pack(allowed).to(device), **on_device)
    for i, row in enumerate(rows):
        own = {name: value[i].item() for name, value in options.items()}
        expect_filtered(row, probs[i], None, allowed=allowed[i], **own)


@pytest.mark.parametrize("options", [{}, {"top_k": 2, "top_p": 0.9}], ids=str)
def test_bad_rows(device, options):
    nan = math.nan
    rows = torch.tensor([[nan] * 3, [-INF] * 3, [nan, 2, 2], [0, INF, INF]], device=device)
    probs = octavo.sampling_probs(rows, **options)
    assert probs.tolist() == [[0, 0, 0], [0, 0, 0], [0, 0.5, 0.5], [0, 1, 0]]
    masked = octavo.mask_logits(rows, **options)
    assert masked.tolist() == [[-INF] * 3, [-INF] * 3, [-INF, 2, 2], [-INF, INF, -INF]]


@pytest.mark.parametrize("op", [octavo.sampling_probs, octavo.mask_logits])
def test_row_count_and_no_rows(device, op):
    rows = torch.randn(3, 40_000, device=device)
    out = torch.full_like(rows, 7)
    op(rows, top_k=5, out=out, num_rows=torch.tensor([2], device=device))
    assert torch.equal(out[:2], op(rows[:2], top_k=5))
    assert (out[2] == 7).all()
    assert op(rows[:0]).shape == (0, 40_000)


@pytest.mark.parametrize("op", [octavo.sampling_probs, octavo.mask_logits])
def test_bad_outputs(device, op):
    rows = torch.zeros(2, 8, dtype=torch.bfloat16, device=device)
    with pytest.raises(TypeError, match=f"{op.__name__}: out must have dtype bfloat16"):
        op(rows, out=rows.half())
    with pytest.raises(ValueError, match=r"out must have shape \[2, 8\], got \[2, 7\]"):
        op(rows, out=rows[:, :7])
    with pytest.raises(ValueError, match="out must have no broadcast axis"):
        op(rows, out=rows[:1].expand(2, 8))
