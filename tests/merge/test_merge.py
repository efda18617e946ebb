"""Merging attention states, against float64."""

import math

import pytest
import torch

import flashinfer
import octavo

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
every_dtype = pytest.mark.parametrize("dtype", DTYPES)


def states(device, count, rows=9, heads=3, dim=64, dtype=torch.bfloat16):
    """A quarter of them are empty and hold NaN. All of the first head's are."""
    v = torch.randn(rows, count, heads, dim)
    lse = 4 * torch.randn(rows, count, heads) + 100 * torch.randn(rows, 1, heads)
    empty = torch.rand(lse.shape) < 0.25
    empty[:1, :, 0] = True
    lse[empty], v[empty] = -math.inf, math.nan
    return v.to(device, dtype), lse.to(device)


def two(v, lse):
    return v[:, 0], lse[:, 0], v[:, 1], lse[:, 1]


def poisoned(v):
    out = v.new_full(v.shape[:1] + v.shape[2:], math.nan)
    return out, out.new_full(out.shape[:2], math.nan, dtype=torch.float32)


def check(got, v, lse, base=math.e):
    """Allows one rounding to the output's dtype, and a few in float32 for each state."""
    assert got[0].dtype == v.dtype and got[1].dtype == torch.float32
    info, slack = torch.finfo(v.dtype), (8 + v.shape[1]) * 2.0**-23
    values, logs = v.double().nan_to_num(0), lse.double() * math.log(base)
    weights = logs.softmax(1).nan_to_num(0)[..., None]
    wanted = (weights * values).sum(1)
    allowed = info.eps / 2 * (wanted.abs() + info.tiny) + slack * (weights * values.abs()).sum(1)
    assert got[0].shape == wanted.shape
    assert ((got[0] - wanted).abs() <= allowed).all()
    wanted_lse = logs.logsumexp(1) / math.log(base)
    torch.testing.assert_close(got[1].double(), wanted_lse, rtol=2**-23, atol=slack)


@every_dtype
@pytest.mark.parametrize("dim", [1, 7, 8, 72, 128, 264, 1043])
def test_two_states(device, dtype, dim):
    v, lse = states(device, 2, dim=dim, dtype=dtype)
    check(octavo.merge_state(*two(v, lse), out=poisoned(v)), v, lse)


@every_dtype
@pytest.mark.parametrize("count", [0, 1, 2, 3, 4, 5, 67])
@pytest.mark.parametrize("dim", [5, 128])
def test_many_states(device, dtype, count, dim):
    v, lse = states(device, count, dim=dim, dtype=dtype)
    check(octavo.merge_states(v, lse, out=poisoned(v)), v, lse)


@pytest.mark.parametrize("rows", [0, 1, 301])
@pytest.mark.parametrize("base", [math.e, 2])
def test_batch_sizes_and_bases(device, rows, base):
    v, lse = states(device, 2, rows, heads=28)
    check(octavo.merge_state(*two(v, lse), lse_base2=base == 2), v, lse, base)
    check(octavo.merge_states(v, lse, lse_base2=base == 2), v, lse, base)


@pytest.mark.parametrize("into", [0, 1])
@pytest.mark.parametrize("dim", [3, 128, 1040])
@pytest.mark.parametrize("masked", [False, True])
def test_in_place(device, into, dim, masked):
    v, lse = states(device, 2, rows=70, dim=dim)
    v_before, lse_before = v.clone(), lse.clone()
    mask = (torch.rand(140, device=device) < 0.5)[::2] if masked else None
    got = octavo.merge_state(*two(v, lse), out=(v[:, into], lse[:, into]), mask=mask)
    rows = slice(None)
    if masked:
        lse_before[~mask, 1] = -math.inf
    if masked and into == 0:
        rows = mask
        assert torch.equal(got[0][~mask].view(torch.int16), v_before[~mask, 0].view(torch.int16))
        assert torch.equal(got[1][~mask], lse_before[~mask, 0])
    check([result[rows] for result in got], v_before[rows], lse_before[rows])


@pytest.mark.parametrize("margin", [1, 8])
def test_strides_and_alignment(device, margin):
    v, lse = states(device, 3, dim=64 + 2 * margin)
    v = v.transpose(0, 2).contiguous().transpose(0, 2)[..., margin:-margin]
    lse = lse.permute(2, 1, 0).contiguous().permute(2, 1, 0)
    buffer = v.new_full((3, 9, 64 + 2 * margin), math.nan)
    out = (buffer.transpose(0, 1)[..., margin:-margin], lse.new_empty(3, 9).T)
    check(octavo.merge_states(v, lse, out=out), v, lse)
    assert buffer[..., :margin].isnan().all() and buffer[..., -margin:].isnan().all()


def test_offsets_beyond_32_bits(device):
    v, lse = states(device, 2, rows=2)
    far = v.new_empty(2**31 + v[0].numel()).as_strided(v.shape, (2**31, *v.stride()[1:]))
    check(octavo.merge_states(far.copy_(v), lse), v, lse)


@pytest.mark.parametrize("given", [0, 1])
def test_one_result_may_be_left_to_allocate(device, given):
    v, lse = states(device, 2)
    for merge, inputs in ((octavo.merge_state, two(v, lse)), (octavo.merge_states, (v, lse))):
        out = [None, None]
        out[given] = poisoned(v)[given]
        got = merge(*inputs, out=out)
        assert got[given] is out[given]
        check(got, v, lse)


def test_row_count(device):
    v, lse = states(device, 2)
    count = torch.tensor([4], device=device)
    got = octavo.merge_state(*two(v, lse), out=poisoned(v), num_rows=count)
    check([result[:4] for result in got], v[:4], lse[:4])
    assert all(result[4:].isnan().all() for result in got)


def test_an_lse_of_plus_infinity_is_empty_too(device):
    v, lse = states(device, 3)
    check(octavo.merge_states(v, lse.nan_to_num(neginf=math.inf)), v, lse)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_value_converts_and_rounds_to_even(device, dtype):
    """Equal LSEs give the mean, which for two neighbours is a tie."""
    a = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).to(device)
    lse = torch.zeros(1, 1, device=device)
    for shift in (0, 1, 3, 1001):
        b = a.roll(shift)
        got, _ = octavo.merge_state(a[None, None], lse, b[None, None], lse)
        wanted = ((a.float() + b.float()) / 2).to(dtype)
        torch.testing.assert_close(got[0, 0], wanted, rtol=0, atol=0, equal_nan=True)


def test_attention_over_two_halves_merges_to_the_whole(device):
    q, k, v = (torch.randn(n, 4, 64, dtype=torch.float16, device=device) for n in (5, 90, 90))
    first = octavo.attend(q, (k[:31], v[:31]), return_lse=True)
    second = octavo.attend(q, (k[31:], v[31:]), return_lse=True)
    out, lse = octavo.merge_state(*first, *second)
    logits = torch.einsum("qhd,khd->qhk", q.double(), k.double()) / 8
    wanted = torch.einsum("qhk,khd->qhd", logits.softmax(-1), v.double())
    # The weights, each half and the result are rounded to float16, and values lie below 4.
    torch.testing.assert_close(out.double(), wanted, rtol=0, atol=3 * 4 * 2**-11)
    torch.testing.assert_close(lse.double(), logits.logsumexp(-1), rtol=0, atol=2**-11)


def test_flashinfer_names_use_base_2(device):
    v, lse = states(device, 2)
    check(flashinfer.merge_state(*two(v, lse)), v, lse, 2)
    check(flashinfer.cascade.merge_states(v=v, s=lse.double()), v, lse, 2)
    mask = torch.arange(9, device=device) != 4
    merged = v[:, 0].clone(), lse[:, 0].clone()
    assert flashinfer.merge_state_in_place(*merged, v[:, 1], lse[:, 1], mask=mask) is None
    check([result[mask] for result in merged], v[mask], lse[mask], 2)
    assert torch.equal(merged[1][4], lse[4, 0])


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("v_a", lambda t: t.double(), TypeError, "v_a must have dtype bfloat16, float16 or"),
        ("v_a", lambda t: t[0], ValueError, r"v_a must have shape \[\*, \*, \*\]"),
        ("v_b", lambda t: t.half(), TypeError, "v_b must have dtype bfloat16, got float16"),
        ("v_b", lambda t: t[1:], ValueError, r"v_b must have shape \[9, 3, 64\], got \[8, 3, 64\]"),
        ("v_b", lambda t: t.mT.contiguous().mT, ValueError, "v_b must have a last stride of 1"),
        ("lse_a", lambda t: t.half(), TypeError, "lse_a must have dtype float32"),
        ("lse_b", lambda t: t.T, ValueError, r"lse_b must have shape \[9, 3\]"),
        ("lse_b", lambda t: None, TypeError, "lse_b must be a tensor"),
        ("mask", lambda t: t[1:], ValueError, r"mask must have shape \[9\]"),
        ("mask", lambda t: t.int(), TypeError, "mask must have dtype bool or uint8"),
        ("out", lambda t: t[0], TypeError, "out must be a pair of tensors"),
        ("out", lambda t: (t[0][1:], t[1]), ValueError, r"out\[0\] must have shape"),
        ("out", lambda t: (t[0], t[1][0].expand(9, 3)), ValueError, r"out\[1\] .* broadcast"),
    ],
)
def test_bad_arguments(device, name, change, error, message):
    v, lse = states(device, 2)
    out = poisoned(v)
    arguments = dict(zip(("v_a", "lse_a", "v_b", "lse_b"), two(v, lse), strict=True))
    arguments |= {"out": out, "mask": torch.ones(9, dtype=torch.bool, device=device)}
    with pytest.raises(error, match="merge_state: " + message):
        octavo.merge_state(**(arguments | {name: change(arguments[name])}))
    assert all(result.isnan().all() for result in out)


@pytest.mark.gpu
def test_graph_replay():
    v, lse = states("cuda", 3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = octavo.merge_states(v, lse)
    for tensor, fresh in zip((v, lse), states("cuda", 3), strict=True):
        tensor.copy_(fresh)
    graph.replay()
    check(got, v, lse)
