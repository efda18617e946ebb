"""The `flashinfer` names for sampling, top-k and bit packing map onto the right ops."""

import math

import numpy as np
import pytest
import torch

import flashinfer
from flashinfer import sampling
from sampling.reference import expect_frequencies, row_probs

SAMPLERS = [
    ("sampling_from_logits", {}),
    ("sampling_from_probs", {}),
    ("top_p_sampling_from_probs", {"top_p": 0.6}),
    ("top_k_sampling_from_probs", {"top_k": 5}),
    ("min_p_sampling_from_probs", {"min_p": 0.3}),
    ("top_k_top_p_sampling_from_logits", {"top_k": 8, "top_p": 0.4}),
    ("top_k_top_p_sampling_from_probs", {"top_k": 8, "top_p": 0.4}),
]
LOGITS = torch.linspace(0, -6, 100)


def rows_for(name, count, device):
    return (LOGITS if name.endswith("logits") else LOGITS.softmax(0)).to(device).expand(count, -1)


@pytest.mark.parametrize(("name", "filters"), SAMPLERS)
@pytest.mark.parametrize("form", ["numbers", "float columns"])
def test_samplers(device, name, filters, form):
    given = list(filters.values())
    if form == "float columns":
        given = [torch.full((4000, 1), float(value), device=device) for value in given]
    tokens = getattr(flashinfer, name)(rows_for(name, 4000, device), *given)
    assert tokens.dtype == torch.int32
    expect_frequencies(tokens, row_probs(LOGITS, **filters))


@pytest.mark.parametrize(("name", "filters"), SAMPLERS[-2:])
def test_filter_order(device, name, filters):
    draw, rows = getattr(sampling, name), rows_for(name, 4000, device)
    tokens = draw(rows, **filters, filter_apply_order="joint")
    expect_frequencies(tokens, row_probs(LOGITS, joint=True, **filters))
    with pytest.raises(ValueError, match="filter_apply_order"):
        draw(rows, **filters, filter_apply_order="top_p_first")


@pytest.mark.parametrize(("name", "filters"), SAMPLERS)
def test_element_0_seeds_every_row(device, name, filters):
    def draw(**random):
        return getattr(sampling, name)(rows_for(name, 64, device), **filters, **random).tolist()

    seed = torch.arange(5, 69, device=device)
    wanted = draw(seed=5, offset=10)
    assert len(set(wanted)) > 1
    assert draw(seed=seed, offset=seed * 2) == wanted
    assert draw(seed=seed[:1], offset=seed[5:6], generator=torch.Generator(device)) == wanted
    assert draw(seed=5, offset=14) != wanted
    first, second = (draw(generator=torch.Generator(device).manual_seed(1)) for _ in range(2))
    assert first == second


@pytest.mark.parametrize(("name", "filters"), SAMPLERS)
@pytest.mark.parametrize("alone", ["seed", "offset"])
def test_seed_and_offset_come_together(device, name, filters, alone):
    with pytest.raises(ValueError, match=r"offset.*seed|seed.*offset"):
        getattr(sampling, name)(rows_for(name, 4, device), **filters, **{alone: 1})


def test_indices_and_the_row_that_options_go_by(device):
    probs = torch.tensor([0.6, 0.4], device=device).expand(200, -1)
    indices = torch.arange(200, device=device).flip(0)
    first_half = torch.arange(200, device=device) < 100
    narrow_k, narrow_p = 2 - first_half.int(), 1 - 0.9 * first_half

    def varied_halves(tokens):
        assert tokens.dtype == torch.int64
        return tokens.view(2, 100).any(1).tolist()

    by_output = [
        sampling.top_k_sampling_from_probs(probs, narrow_k, indices),
        sampling.min_p_sampling_from_probs(probs, 1 - narrow_p, indices),
    ]
    by_source = [
        sampling.top_p_sampling_from_probs(probs, narrow_p, indices),
        sampling.top_k_top_p_sampling_from_probs(probs, narrow_k, 1.0, indices, "joint"),
    ]
    assert [varied_halves(tokens) for tokens in by_output] == [[False, True]] * 2
    assert [varied_halves(tokens) for tokens in by_source] == [[True, False]] * 2


@pytest.mark.parametrize(("name", "narrow", "wide"), [("top_k", 1, 2), ("min_p", 0.9, 0.0)])
def test_options_by_output_row_with_fewer_outputs_than_rows(device, name, narrow, wide):
    draw = getattr(sampling, f"{name}_sampling_from_probs")
    probs = torch.tensor([0.6, 0.4], device=device).expand(300, -1)
    option = torch.tensor([narrow] * 100 + [wide] * 100 + [narrow] * 100, device=device)
    tokens = draw(probs, option, torch.arange(100, 300, device=device))
    assert tokens.view(2, 100).any(1).tolist() == [False, True]
    with pytest.raises(ValueError, match=name):
        draw(probs, option, torch.zeros(301, dtype=torch.int32, device=device))


def test_bad_rows(device):
    probs = torch.tensor([[math.nan, math.nan], [0, 1], [0, 0]], device=device)
    tokens, valid = sampling.top_p_sampling_from_probs(probs, 0.5, return_valid=True)
    assert tokens.tolist() == [0, 1, 0]
    assert valid.tolist() == [False, True, False]
    with pytest.raises(ValueError, match="probs must hold no NaN"):
        sampling.sampling_from_probs(probs, check_nan=True)
    with pytest.raises(ValueError, match="probs must be positive somewhere"):
        sampling.sampling_from_probs(sampling.softmax(probs), check_nan=True)
    assert sampling.sampling_from_probs(probs[1:2], check_nan=True)[0] == 1
    assert sampling.sampling_from_logits(probs[1:2] * 1000 - 2000, check_nan=True)[0] == 1


def test_an_infinite_logit_masks_the_rest_of_its_row(device):
    logits = torch.tensor([[5, math.inf, math.inf, 0]], device=device)
    masked = sampling.top_k_mask_logits(logits, 3)
    assert masked.tolist() == [[-math.inf, math.inf, -math.inf, -math.inf]]


def test_softmax_and_filters(device):
    logits = torch.randn(1, 300).bfloat16().to(device)
    probs = logits.softmax(1)

    def expect(found, dtype, row, **options):
        torch.testing.assert_close(found[0].cpu(), row_probs(row[0], **options).to(dtype))

    expect(sampling.softmax(logits), torch.float32, logits)
    half = torch.tensor([0.5], device=device)
    expect(sampling.softmax(logits, half, enable_pdl=True), torch.float32, logits, temperature=0.5)
    renormed = sampling.top_p_renorm_prob(probs, 0.5, is_deterministic=True)
    expect(renormed, torch.float32, probs, from_probs=True, top_p=0.5)
    expect(sampling.top_k_renorm_prob(probs, 9), torch.bfloat16, probs, from_probs=True, top_k=9)
    wanted = logits.masked_fill(logits < logits.topk(9).values[0, -1], -math.inf)
    assert torch.equal(sampling.top_k_mask_logits(logits, 9), wanted)


def test_chain_speculative_sampling(device):
    eye = torch.eye(5, device=device)
    tokens = torch.tensor([[1, 4, 3]], dtype=torch.int32, device=device)
    arguments = eye[tokens].half(), tokens, eye[None, 1:]
    out, accepted, emitted = flashinfer.chain_speculative_sampling(*arguments)
    assert (out.tolist(), accepted.tolist(), emitted.tolist()) == ([[1, 2, -1, -1]], [2], [1])
    flashinfer.chain_speculative_sampling(*arguments, accepted, emitted)
    assert (accepted.tolist(), emitted.tolist()) == ([4], [2])


def test_top_k(device):
    scores = torch.tensor([[1.0, 5, 1, 9, 1]], device=device)
    values, indices = flashinfer.top_k(scores, 3, sorted=True)
    assert (values.tolist(), indices.tolist()) == ([[9, 5, 1]], [[3, 1, 0]])
    assert indices.dtype == torch.int64
    last = flashinfer.TopKTieBreak.LARGE
    assert flashinfer.topk.top_k(scores, 3, tie_break=last)[1].tolist() == [[1, 3, 4]]
    with pytest.raises(ValueError, match="TopKTieBreak"):
        flashinfer.top_k(scores, 3, tie_break=3)


def test_top_k_transforms(device):
    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    scores = torch.tensor([[9.0, 1, 5, 7, 8], [9, 1, 5, 7, 8]], device=device)
    lengths, starts = ints([3, 1]), ints([1, 4])
    table = ints([[10, 11, 12, 13, 14], [20, 21, 22, 23, 24]])
    ragged = flashinfer.top_k_ragged_transform(
        scores, ints([50, 60]), lengths, 2, row_starts=starts
    )
    assert ragged.tolist() == [[51, 52], [60, -1]]

    def paged(**options):
        transform = flashinfer.top_k_page_table_transform
        return transform(scores, table, lengths, 2, ints([1, 0]), row_starts=starts, **options)

    assert paged().tolist() == [[22, 23], [14, -1]]
    out, raw = ints([[[-7] * 2] * 2] * 2)
    assert (
        paged(page_table_row_starts=ints([0, 1]), page_size=2, out=out, out_raw_indices=raw) is out
    )
    assert (out.tolist(), raw.tolist()) == ([[41, 42], [22, -1]], [[1, 2], [0, -1]])
    with pytest.raises(ValueError, match="page_table_row_starts must be given"):
        paged(page_size=2)


@pytest.mark.parametrize("order", ["big", "little"])
def test_packbits(device, order):
    bits = torch.randint(2, (30,))
    packed = flashinfer.packbits(bits.to(device), order)
    assert packed.tolist() == np.packbits(bits.numpy(), bitorder=order).tolist()
    indptr = torch.tensor([0, 3, 3, 30], device=device)
    packed, bounds = flashinfer.segment_packbits(bits.to(device), indptr, order)
    parts = [np.packbits(part.numpy(), bitorder=order) for part in (bits[:3], bits[3:])]
    assert (packed.tolist(), bounds.tolist()) == (np.concatenate(parts).tolist(), [0, 1, 1, 5])
    with pytest.raises(ValueError, match="bitorder"):
        flashinfer.packbits(bits, "middle")
