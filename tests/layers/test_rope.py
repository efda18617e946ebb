"""RoPE on its own."""

import pytest
import torch

import octavo
from attention.batch import raises_fault
from layers import reference
from layers.reference import FLOAT8S, FLOATS, assert_rounded
from layers.tensors import Framed, far_apart, is_poison, poisoned, random, same_bits
from octavo import Rotary

BF16 = torch.bfloat16
# (head size, rotary dim): whole and partial, in whole packs or not.
DIMS = [(2, 2), (7, 4), (64, 64), (72, 72), (80, 32), (96, 24), (128, 128), (128, 0), (192, 64)]
DIMS += [(256, 256), (576, 64), (2048, 2048), (2064, 16)]
# One for each of the GPU's kernels.
every_kernel = pytest.mark.parametrize("head_dim", [128, 72, 36])
both_pairings = pytest.mark.parametrize("interleaved", [False, True])


def check(device, rotary, head_dim, *, dtype=BF16, tokens=5, heads=(5, 2), **options):
    """Runs RoPE on framed tensors, and compares all that it writes."""
    margin, out_dtype = options.pop("margin", 16), options.pop("out_dtype", dtype)
    positions = torch.randint(options.pop("positions_below", 50), (tokens,)).to(device)
    shapes = [(tokens, count, head_dim) for count in heads]
    inputs = [Framed.random(shape, dtype, device, margin).view for shape in shapes]
    outs = [Framed(shape, out_dtype, device, margin) for shape in shapes]
    octavo.rope(*inputs, positions, rotary, out=(outs[0].view, outs[1].view), **options)
    norm_options = {key: options[key] for key in ("eps", "weight_offset") if key in options}
    for name, x, out in zip("qk", inputs, outs, strict=True):
        weight, scale = options.get(f"{name}_norm"), float(options.get(f"{name}_scale", 1))
        wanted, size = reference.rope(x, positions, rotary, weight, **norm_options)
        assert_rounded(out.view, wanted / scale, size / scale)
        assert out.frame_is_intact()


def q_and_k(tokens, head_dim, device):
    return random((tokens, 3, head_dim), BF16, device), random((tokens, 2, head_dim), BF16, device)


@both_pairings
@pytest.mark.parametrize(("head_dim", "dim"), DIMS)
def test_dims(device, head_dim, dim, interleaved):
    from_table = Rotary(table=reference.table(50, dim, device), interleaved=interleaved)
    for dtype in FLOATS:
        weight = random(head_dim, dtype, device)
        check(device, from_table, head_dim, dtype=dtype)
        check(device, from_table, head_dim, dtype=dtype, q_norm=weight, k_norm=-weight)
        check(device, Rotary(theta=1e4, dim=dim, interleaved=interleaved), head_dim, dtype=dtype)


@every_kernel
@pytest.mark.parametrize("heads", [(1, 1), (7, 1), (28, 4), (3, 0), (0, 3), (0, 0)], ids=str)
@pytest.mark.parametrize("tokens", [0, 1, 700])
def test_tokens_and_heads(device, head_dim, heads, tokens):
    check(device, Rotary(theta=1e4), head_dim, tokens=tokens, heads=heads)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_large_batch_gives_the_bits_of_a_small_one(device, dtype):
    q, k = random((3000, 12, 64), dtype, device).split([9, 3], 1)
    positions, weight = torch.arange(3000, device=device), random(64, dtype, device)
    for options in ({}, {"q_norm": weight}):
        rotary = Rotary(theta=1e4, dim=32)
        whole = octavo.rope(q, k, positions, rotary, **options)
        alone = octavo.rope(q[-2:], k[-2:], positions[-2:], rotary, **options)
        assert_rounded(whole[0], *reference.rope(q, positions, rotary, options.get("q_norm")))
        assert_rounded(whole[1], *reference.rope(k, positions, rotary))
        assert all(same_bits(a[-2:], b) for a, b in zip(whole, alone, strict=True))


@every_kernel
@pytest.mark.parametrize(
    "options",
    [
        {"theta": 1e6},
        {"theta": 1e4, "scale": 4.0},
        {"theta": 5e5, "scale": 8.0, "llama3": (1, 4, 8192)},
        {"theta": 5e5, "scale": 32.0, "llama3": (2.0, 3.0, 1000)},
        {"theta": 5e5, "scale": 16.0, "llama3": (1, 1, 8192)},
    ],
    ids=str,
)
def test_computed_angles_stay_exact_far_out(device, head_dim, options):
    check(device, Rotary(**options), head_dim, dtype=torch.float32, positions_below=10_000_000)


def test_a_negative_position_turns_back(device):
    q = random((4, 2, 64), torch.float32, device)
    positions, rotary = torch.tensor([1, 77, 5000, 10**6], device=device), Rotary(theta=1e4)
    there = octavo.rope(q, q, positions, rotary)
    torch.testing.assert_close(octavo.rope(*there, -positions, rotary)[0], q, rtol=0, atol=1e-5)


@every_kernel
def test_norm_options(device, head_dim):
    rotary, weight = Rotary(theta=1e4), random(head_dim, BF16, device)
    check(device, rotary, head_dim, q_norm=weight)
    check(device, rotary, head_dim, k_norm=weight, eps=0.5, weight_offset=1.0)
    check(device, rotary, head_dim, q_norm=random(head_dim, torch.float32, device), k_norm=weight)


@every_kernel
@pytest.mark.parametrize("out_dtype", FLOAT8S, ids=str)
def test_fp8_output(device, head_dim, out_dtype):
    saturating = torch.tensor([1 / torch.finfo(out_dtype).max], device=device)
    for dtype in FLOATS:
        options = {"dtype": dtype, "out_dtype": out_dtype, "q_scale": 0.3, "k_scale": saturating}
        check(device, Rotary(theta=1e4, dim=32), head_dim, **options)


@pytest.mark.parametrize("margin", [0, 1, 4])
def test_alignments(device, margin):
    table = Framed((50, 64), torch.float32, device, margin).view
    table.copy_(reference.table(50, 64, device))
    check(device, Rotary(table=table), 64)
    check(device, Rotary(theta=1e4), 64, margin=margin)


@every_kernel
@both_pairings
def test_in_place_on_slices_of_one_projection(device, head_dim, interleaved):
    qkv = random((9, 8 * head_dim), BF16, device)
    before = qkv.clone().view(9, 8, head_dim)
    q, k, _ = qkv.split([4 * head_dim, 2 * head_dim, 2 * head_dim], 1)
    positions = torch.randint(50, (18,), dtype=torch.int32).to(device)[::2]
    rotary = Rotary(table=reference.table(50, 32, device), interleaved=interleaved)
    weight = random(head_dim, BF16, device)
    octavo.rope(
        q, k, positions, rotary, head_dim=head_dim, q_norm=weight, k_norm=weight, out=(q, k)
    )
    after = qkv.view(before.shape)
    assert_rounded(after[:, :6], *reference.rope(before[:, :6], positions, rotary, weight))
    assert same_bits(after[:, 6:], before[:, 6:])


@every_kernel
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_positions_from_indptr(device, head_dim, index_dtype):
    indptr = torch.tensor([1, 1, 4, 5, 5, 5, 9, 9], dtype=index_dtype, device=device)
    offsets = torch.tensor([99, 10, 0, 99, 99, 46, 99], dtype=index_dtype, device=device)
    positions = torch.tensor([10, 11, 12, 0, 46, 47, 48, 49], device=device)
    q, k = q_and_k(11, head_dim, device)
    rotary = Rotary(table=reference.table(50, head_dim, device))
    for x, out in zip((q, k), octavo.rope(q, k, offsets, rotary, indptr=indptr), strict=True):
        assert_rounded(out[1:9], *reference.rope(x[1:9], positions, rotary))
        assert same_bits(out[[0, 9, 10]], x[[0, 9, 10]])


def test_no_requests(device):
    q, k = q_and_k(3, 64, device)
    indptr = torch.zeros(1, dtype=torch.int32, device=device)
    assert same_bits(octavo.rope(q, k, indptr[:0], Rotary(theta=1e4), indptr=indptr)[0], q)


@every_kernel
@pytest.mark.parametrize("bad", [-1, 50, 2**40])
def test_a_position_outside_the_table_is_a_fault(device, head_dim, bad):
    q, k = q_and_k(3, head_dim, device)
    out = poisoned(q.shape, BF16, device)
    positions = torch.tensor([49, bad, 0], device=device)
    rotary = Rotary(table=reference.table(50, head_dim, device))
    with raises_fault(device, f"^rope: token 1: .* from 0 to 49, got {bad}$"):
        octavo.rope(q, k, positions, rotary, out=(out, None))
    assert_rounded(out[::2], *reference.rope(q[::2], positions[::2], rotary))
    assert same_bits(out[1], q[1])


@every_kernel
@pytest.mark.parametrize("bad", [-1, 99])
def test_a_bad_indptr_is_a_fault_and_spares_other_requests(device, head_dim, bad):
    q, k = q_and_k(8, head_dim, device)
    out, rotary = poisoned(q.shape, BF16, device), Rotary(theta=1e4)
    indptr = torch.tensor([0, 2, 4, bad, 6, 8], device=device)
    offsets = torch.tensor([10, 20, 30, 40, 50], device=device)
    with raises_fault(device, f"rope: request [23]: its offset in indptr .* got {bad}"):
        octavo.rope(q, k, offsets, rotary, indptr=indptr, out=(out, None))
    good, positions = [0, 1, 2, 3, 6, 7], torch.tensor([10, 11, 20, 21, 50, 51], device=device)
    assert_rounded(out[good], *reference.rope(q[good], positions, rotary))
    assert out.isfinite().all()


@every_kernel
@pytest.mark.parametrize("count", [-1, 0, 3, 9])
def test_row_count(device, head_dim, count):
    q, k = q_and_k(5, head_dim, device)
    out = poisoned(q.shape, BF16, device), poisoned(k.shape, BF16, device)
    live, weight = max(count, 0), random(head_dim, BF16, device)
    positions = torch.arange(5, device=device)
    positions[live:] = -7
    rotary = Rotary(table=reference.table(5, head_dim, device))
    num_rows = torch.tensor([count], device=device)
    octavo.rope(q, k, positions, rotary, q_norm=weight, k_norm=weight, out=out, num_rows=num_rows)
    for x, result in zip((q, k), out, strict=True):
        assert_rounded(result[:live], *reference.rope(x[:live], positions[:live], rotary, weight))
        assert is_poison(result[live:])


@every_kernel
@pytest.mark.parametrize("axis", [0, 1])
def test_large_offsets(device, head_dim, axis):
    q, k = far_apart((2, 2, head_dim), device, axis), random((2, 1, head_dim), BF16, device)
    positions, rotary = torch.tensor([3, 9], device=device), Rotary(theta=1e4)
    wanted = reference.rope(q, positions, rotary)
    assert_rounded(octavo.rope(q, k, positions, rotary, out=(q, k))[0], *wanted)
