"""What `sample` draws."""

import math

import pytest
import torch

import octavo
from sampling.reference import (
    DTYPES,
    INF,
    KINDS,
    expect_frequencies,
    in_buffer,
    make_logits,
    pack,
    row_probs,
    surely_and_maybe_kept,
)

FILTERS = [
    {},
    {"temperature": 0.6},
    {"top_k": 1},
    {"top_k": 7},
    {"top_k": 300},
    {"top_p": 0.9},
    {"top_p": 0.13, "temperature": 2.0},
    {"top_p": 0.0},
    {"min_p": 0.05},
    {"top_k": 50, "top_p": 0.83},
    {"top_k": 50, "top_p": 0.43, "joint": True},
    {"top_k": 400, "top_p": 0.61, "temperature": 3.0},
    {"top_k": 400, "top_p": 0.31, "temperature": 3.0, "joint": True},
    {"top_k": 30, "top_p": 0.93, "min_p": 0.2, "temperature": 1.5},
    {"top_p": 0.71, "min_p": 0.01},
]
LONG_ROWS = [
    (50257, torch.float16, "normal"),
    (128256, torch.float32, "normal"),
    (151936, torch.bfloat16, "normal"),
    (70001, torch.float32, "rising"),
    (66000, torch.bfloat16, "flat"),
    (2**20 + 3, torch.float32, "tied"),
]
LONG_ROW_FILTERS = [
    {},
    {"top_p": 0.9},
    {"top_k": 50, "top_p": 0.9},
    {"top_k": 9000, "temperature": 4.0},
]


def draw_many(row, count, device, **options):
    tokens = torch.full((count,), -7, dtype=torch.int32, device=device)
    octavo.sample(row.to(device).expand(count, -1), seed=11, out=tokens, **options)
    return tokens


def expect_kept(row, device, **options):
    """For inputs of the frequency tests, with few enough draws for racecheck."""
    tokens = draw_many(row, 2, device, **options).cpu()
    assert tokens.min() >= 0 and surely_and_maybe_kept(row, **options)[1][tokens].all(), options


@pytest.mark.parametrize("kind", KINDS)
def test_draws_are_kept_tokens(device, kind):
    row = make_logits(kind, 1000)
    for options in FILTERS:
        expect_kept(row, device, **options)
        if "temperature" not in options:
            expect_kept(row.softmax(0), device, from_probs=True, **options)


@pytest.mark.parametrize(("length", "dtype", "kind"), LONG_ROWS)
def test_draws_from_long_rows_are_kept_tokens(device, length, dtype, kind):
    row = make_logits(kind, length, dtype)
    for options in LONG_ROW_FILTERS:
        expect_kept(row, device, **options)


@pytest.mark.repetitive
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_frequencies(device, kind, options):
    row = make_logits(kind, 1000)
    count = 100_000 if device.type == "cuda" else 5000
    expect_frequencies(draw_many(row, count, device, **options), row_probs(row, **options))


@pytest.mark.repetitive
@pytest.mark.parametrize(("length", "dtype", "kind"), LONG_ROWS)
@pytest.mark.parametrize("options", LONG_ROW_FILTERS, ids=str)
def test_frequencies_in_long_rows(device, length, dtype, kind, options):
    row = make_logits(kind, length, dtype)
    count = 2 * 10**9 // length if device.type == "cuda" else 4 * 10**7 // length
    tokens = draw_many(row, count, device, **options).cpu()
    surely, maybe = surely_and_maybe_kept(row, **options)
    assert maybe[tokens].all()
    probs = row_probs(row, **options) * surely
    expect_frequencies(tokens[surely[tokens]], probs / probs.sum())


@pytest.mark.repetitive
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [f for f in FILTERS if "temperature" not in f], ids=str)
def test_frequencies_from_probabilities(device, dtype, options):
    row = (make_logits("normal", 777).softmax(0) * 3).to(dtype)
    row[::5] = 0
    tokens = draw_many(row, 5000, device, from_probs=True, **options)
    expect_frequencies(tokens, row_probs(row, from_probs=True, **options))


@pytest.mark.repetitive
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"temperature": 1.15}, "frequencies are off"),
        ({"top_k": 49}, "frequencies are off"),
        ({"top_k": 51}, "forbidden token"),
    ],
)
def test_the_check_catches_a_biased_sampler(device, wrong, message):
    row = torch.linspace(0, -40, 1000)[torch.randperm(1000)]
    probs = row_probs(row, top_k=50)
    expect_frequencies(draw_many(row, 50_000, device, top_k=50), probs)
    with pytest.raises(AssertionError, match=message):
        expect_frequencies(draw_many(row, 50_000, device, **{"top_k": 50, **wrong}), probs)


@pytest.mark.parametrize(
    ("kind", "length", "count", "bias"),
    [
        pytest.param("flat", 100_000, 50_000, lambda ids: 1 + 3e-6 * ids, id="later tokens"),
        pytest.param("flat", 66_000, 30_303, lambda ids: ids % 2 == 0, id="even tokens"),
        pytest.param("flat", 66_000, 30_303, lambda ids: ids % 64 < 56, id="no last vector"),
        pytest.param("tied", 2**20 + 3, 1907, lambda ids: ids % 8 < 2, id="two lanes"),
        pytest.param("tied", 2**20 + 3, 38, lambda ids: ids == 0, id="token 0"),
    ],
)
def test_the_check_catches_a_bias_by_position(kind, length, count, bias):
    probs = row_probs(make_logits(kind, length))
    expect_frequencies(torch.multinomial(probs, count, replacement=True), probs)
    tokens = torch.multinomial(probs * bias(torch.arange(length)), count, replacement=True)
    with pytest.raises(AssertionError, match="frequencies are off"):
        expect_frequencies(tokens, probs)


def test_the_check_needs_enough_draws():
    with pytest.raises(AssertionError, match="too few draws"):
        expect_frequencies(torch.arange(12), torch.full((100,), 0.01).double())


def test_rows_mix_their_options(device):
    cases = [f for f in FILTERS if "joint" not in f] + [{"temperature": 0.0}]
    rows = torch.stack([make_logits("normal", 600) for _ in cases])
    which = torch.arange(len(cases)).repeat(2000)
    defaults = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    options = {
        name: torch.tensor([case.get(name, default) for case in cases])[which].to(device)
        for name, default in defaults.items()
    }
    tokens = octavo.sample(rows.to(device), indices=which.to(device), seed=3, **options).cpu()
    for i, case in enumerate(cases):
        expect_frequencies(tokens[which == i], row_probs(rows[i], **case))


def test_options_on_the_device_are_clamped(device):
    row = make_logits("normal", 100)

    def draws(**options):
        tensors = {name: torch.tensor(value, device=device) for name, value in options.items()}
        return draw_many(row, 200, device, **tensors)

    for off in ({"top_k": -1}, {"top_k": 2**40}, {"top_p": 1.5}, {"min_p": -1.0}):
        assert torch.equal(draws(**off), draws())
    for best in ({"temperature": -1.0}, {"temperature": math.nan}, {"top_p": -1.0}, {"min_p": 2.0}):
        assert (draws(**best) == row.argmax()).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", [1, 2, 31, 33, 4097, 131072, 131073, 300_000])
def test_greedy_takes_the_first_best(device, dtype, length):
    rows = torch.stack([make_logits(kind, length, dtype) for kind in KINDS])
    tokens = octavo.sample(rows.to(device), temperature=0.0)
    assert tokens.dtype == torch.int32
    assert torch.equal(tokens.cpu().long(), rows.float().argmax(1))


@pytest.mark.parametrize("temperature", [1e-42, 1e-6, 1e30, INF])
def test_extreme_temperatures(device, temperature):
    row = torch.tensor([1e4, -INF, -3e4, 1e4, 9999.0])
    probs = [0.5, 0, 0, 0.5, 0] if temperature < 1 else [0.25, 0, 0.25, 0.25, 0.25]
    tokens = draw_many(row, 2000, device, temperature=temperature)
    expect_frequencies(tokens, torch.tensor(probs).double())


def test_top_p_stops_where_the_mass_is_reached(device):
    row = torch.tensor([0.25, 0.5, 0.125, 0.125])
    for top_p, kept in [(0.5, {1}), (0.51, {0, 1}), (0.75, {0, 1}), (0.76, {0, 1, 2, 3})]:
        assert set(draw_many(row, 500, device, from_probs=True, top_p=top_p).tolist()) == kept


@pytest.mark.parametrize("words", [torch.int32, torch.uint8])
@pytest.mark.parametrize(("length", "dtype"), [(1003, torch.float32), (2048, torch.bfloat16)])
@pytest.mark.parametrize("options", [{}, {"top_k": 5, "top_p": 0.9}, {"top_p": 0.6}], ids=str)
def test_allowed_tokens(device, words, length, dtype, options):
    row = make_logits("normal", length, dtype)
    allowed = torch.rand(2, length) < torch.tensor([[0.02], [0.6]])
    row[~allowed.any(0)] = math.nan
    valid = torch.zeros(6000, dtype=torch.bool, device=device)
    mask = pack(allowed, words).repeat(3000, 1).to(device)
    tokens = draw_many(row, 6000, device, allowed=mask, valid=valid, **options)
    for i in range(2):
        expect_frequencies(tokens[i::2], row_probs(row, allowed=allowed[i], **options))
    assert valid.all()


@pytest.mark.parametrize("length", [50, 140_000])
@pytest.mark.parametrize("options", [{}, {"top_k": 20}, {"top_p": 0.5}, {"min_p": 0.1}], ids=str)
def test_logprobs(device, length, options):
    rows = torch.randn(6, length) * 3
    temperature = torch.tensor([1, 0.5, 2, 0, 1, 0.1])
    allowed = torch.rand(6, length) < 0.7
    logprobs = torch.full((6, 2), math.nan, device=device)[:, 0]
    common = {"temperature": temperature.to(device), "allowed": pack(allowed).to(device), "seed": 5}
    tokens = octavo.sample(rows.to(device), logprobs=logprobs, **common, **options)
    scaled = rows.double() / temperature.masked_fill(temperature == 0, 1)[:, None]
    wanted = scaled.masked_fill(~allowed, -INF).log_softmax(1)[range(6), tokens.cpu()]
    torch.testing.assert_close(logprobs.cpu().double(), wanted, rtol=1e-5, atol=1e-5)
    assert torch.equal(tokens, octavo.sample(rows.to(device), **common, **options))


def test_logprobs_from_probabilities(device):
    rows = torch.rand(5, 300)
    logprobs = torch.full((5,), math.nan, device=device)
    tokens = octavo.sample(rows.to(device), from_probs=True, top_k=9, logprobs=logprobs).cpu()
    wanted = (rows[range(5), tokens].double() / rows.double().sum(1)).log()
    torch.testing.assert_close(logprobs.cpu().double(), wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("length", [9, 140_000])
@pytest.mark.parametrize("options", [{}, {"temperature": 0.0}, *FILTERS[3:11:2]], ids=str)
def test_bad_rows(device, length, options):
    rows = torch.full((6, length), -INF)
    rows[0] = math.nan
    rows[2, 5] = 1.0
    rows[3] = math.nan
    rows[3, length - 1] = -1e30
    rows[4] = torch.randn(length)
    rows[4, 6:8] = INF
    rows[5, 3] = 0.0
    rows[5, length - 2] = math.nan
    valid = torch.tensor([1, 1, 0, 1, 0, 1], dtype=torch.bool, device=device)
    logprobs = torch.full((6,), math.nan, device=device)
    tokens = octavo.sample(rows.to(device), valid=valid, logprobs=logprobs, **options)
    assert tokens.tolist() == [0, 0, 5, length - 1, 6, 3]
    assert valid.tolist() == [False, False, True, False, True, False]
    assert logprobs.tolist() == [-INF, -INF, 0, 0, 0, 0]
    assert torch.equal(octavo.sample(rows.to(device), **options), tokens)


def test_bad_probabilities(device):
    rows = torch.tensor([[0, 0, 0], [-1, 0, 1e-30], [math.nan, 1, 0], [1, 3e38, 0], [0, 0, INF]])
    valid = torch.empty(5, dtype=torch.bool, device=device)
    tokens = octavo.sample(rows.to(device), from_probs=True, top_p=0.9, valid=valid)
    assert tokens.tolist() == [0, 2, 1, 1, 2]
    assert valid.tolist() == [False, True, False, True, True]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("length", "lead", "trail"), [(10, 0, 6), (4096, 1, 2), (140_000, 3, 0), (5001, 8, 7)]
)
def test_padding_and_alignment_change_nothing(device, dtype, length, lead, trail):
    rows = (torch.randn(24, length) * 2).to(device, dtype)
    padded = in_buffer(rows, lead, trail)
    for options in ({}, {"top_k": 4}, {"top_p": 0.7}, {"temperature": 0.0}):
        dense = octavo.sample(rows, seed=1, **options)
        assert torch.equal(octavo.sample(padded, seed=1, **options), dense)


def test_rows_far_apart(device):
    rows = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=device)
    rows = rows.as_strided((2, 64), (2**31, 1)).copy_(torch.randn(2, 64))
    assert torch.equal(octavo.sample(rows, seed=1), octavo.sample(rows.contiguous(), seed=1))


def test_the_largest_vocabulary(device):
    row = torch.zeros(1, 2**22, dtype=torch.bfloat16, device=device)
    row[0, -1] = 40
    for options in ({}, {"top_k": 3}, {"top_p": 0.5}):
        assert octavo.sample(row, seed=1, **options).item() == 2**22 - 1


def test_strided_int64_arguments(device):
    rows = torch.randn(5, 200, device=device)
    indices = torch.tensor([4, 0, 0, 2], device=device)
    top_k = torch.tensor([3, 1, 50, 9], device=device)
    wanted = octavo.sample(rows[indices], top_k=top_k.int(), seed=2)
    out = torch.full((4, 2), -7, device=device)
    indices, top_k = (x.repeat_interleave(2)[::2] for x in (indices, top_k))
    octavo.sample(rows, indices=indices, top_k=top_k, seed=2, out=out[:, 0])
    assert out.tolist() == [[token, -7] for token in wanted.tolist()]


def test_row_count(device):
    rows = torch.randn(4, 70_000, device=device)
    out = torch.full((4,), -7, dtype=torch.int32, device=device)
    octavo.sample(rows, seed=1, out=out, num_rows=torch.tensor([3], device=device))
    assert out.tolist() == [*octavo.sample(rows[:3], seed=1).tolist(), -7]


def test_no_rows(device):
    assert octavo.sample(torch.empty(0, 10, device=device)).shape == (0,)
    none = torch.empty(0, dtype=torch.int32, device=device)
    assert octavo.sample(torch.empty(3, 10, device=device), indices=none).shape == (0,)


@pytest.mark.parametrize("bad", [-1, 3])
def test_a_bad_index_is_a_fault(device, bad):
    rows = torch.eye(3, 70_000, device=device)
    out = torch.full((3,), -7, dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match=f"sample: row 1: .* from 0 to 2, got {bad}$"):
        octavo.sample(rows, from_probs=True, indices=torch.tensor([2, bad, 1]).to(device), out=out)
        octavo.check()
    assert out.tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"logits": [1.0]}, TypeError, "logits must be a tensor"),
        ({"logits": torch.zeros(8)}, ValueError, r"logits must have shape \[\*, \*\], got \[8\]"),
        ({"logits": torch.zeros(2, 8).double()}, TypeError, "logits must have dtype"),
        ({"logits": torch.zeros(8, 2).T}, ValueError, "last stride of 1"),
        ({"logits": torch.zeros(2, 0)}, ValueError, "vocabulary must be from 1"),
        ({"logits": torch.empty(2, 2**22 + 1).half()}, ValueError, "4194304, got 4194305"),
        ({"temperature": -1.0}, ValueError, "temperature must be from 0 to inf, got -1"),
        ({"top_p": 1.5}, ValueError, "top_p must be from 0 to 1, got 1.5"),
        ({"min_p": math.nan}, ValueError, "min_p must be from 0 to 1, got nan"),
        ({"top_k": 2.5}, TypeError, "top_k must be an int"),
        ({"top_k": torch.ones(2)}, TypeError, "top_k must have dtype"),
        ({"top_p": torch.ones(3)}, ValueError, r"top_p must have shape \[2\], got \[3\]"),
        ({"from_probs": True, "temperature": 0.5}, ValueError, "temperature must be 1 with"),
        ({"allowed": torch.ones(2, 0).int()}, ValueError, "allowed must have at least 1 words"),
        ({"allowed": torch.ones(2, 8).bool()}, TypeError, "allowed must have dtype"),
        ({"indices": torch.zeros(3).int()}, ValueError, r"out must have shape \[3\]"),
        ({"seed": torch.zeros(3).long()}, ValueError, "seed must have shape"),
        ({"offset": 1}, ValueError, "offset must be left out without a seed"),
        ({"seed": 1, "generator": torch.Generator()}, ValueError, "generator must be left out"),
        ({"logprobs": torch.zeros(2).half()}, TypeError, "logprobs must have dtype float32"),
        ({"valid": torch.zeros(3).bool()}, ValueError, "valid must have shape"),
    ],
)
def test_bad_arguments(device, options, error, message):
    options = {"logits": torch.zeros(2, 8), **options}
    options = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
    out = torch.full((2,), -7, dtype=torch.int32, device=device)
    with pytest.raises(error, match=f"^sample: .*{message}"):
        octavo.sample(**options, out=out)
    assert out.tolist() == [-7, -7]
