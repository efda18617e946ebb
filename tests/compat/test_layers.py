"""The flashinfer names of the per-layer ops, called as engines call them."""

import pytest
import torch

import flashinfer
from layers import reference
from layers.reference import FLOAT8S, assert_rounded
from layers.tensors import is_poison, poisoned, random, same_bits
from octavo import Rotary

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn


def assert_scaled(found, wanted_and_size, factor):
    assert_rounded(found, *(part * factor for part in wanted_and_size))


def unchanged(x):
    return x.double(), x.double().abs()


@pytest.mark.parametrize(("name", "offset"), [("rmsnorm", 0.0), ("gemma_rmsnorm", 1.0)])
def test_rmsnorm(device, name, offset):
    op, weight = getattr(flashinfer.norm, name), random(64, BF16, device)
    heads = random((5, 6 * 64), BF16, device)[:, :256].view(5, 4, 64)
    assert_rounded(op(heads, weight), *reference.norm(heads, weight, weight_offset=offset))
    wanted = reference.norm(heads, weight, eps=0.5, weight_offset=offset)
    assert op(heads, weight, 0.5, heads, True) is heads
    assert_rounded(heads, *wanted)


@pytest.mark.parametrize(
    ("name", "offset"), [("fused_add_rmsnorm", 0.0), ("gemma_fused_add_rmsnorm", 1.0)]
)
def test_fused_add_rmsnorm(device, name, offset):
    (x, residual), weight = random((2, 5, 64), BF16, device), random(64, BF16, device)
    total = x.double() + residual
    assert getattr(flashinfer, name)(x, residual, weight, 0.5, enable_pdl=False) is None
    assert_rounded(residual, *unchanged(total))
    assert_rounded(x, *reference.norm(total, weight, eps=0.5, weight_offset=offset))


@pytest.mark.parametrize("scale", [0.25, torch.tensor(0.25), torch.tensor([0.25], dtype=BF16)])
def test_quantised_norms(device, scale):
    (x, residual), weight = random((2, 5, 64), BF16, device), random(64, BF16, device)
    out, total = poisoned(x.shape, E4M3, device), x.double() + residual
    flashinfer.rmsnorm_quant(out, x, weight, scale, 0.5)
    assert_scaled(out, reference.norm(x, weight, eps=0.5), 4)
    flashinfer.fused_add_rmsnorm_quant(out, x, residual, weight, scale, 0.5)
    assert_scaled(out, reference.norm(total, weight, eps=0.5), 4)
    assert_rounded(residual, *unchanged(total))
    gamma, beta = random((2, 64), torch.float32, device)
    wanted = reference.norm(x, gamma, beta, centred=True, eps=0.5)
    flashinfer.layernorm_quant(out, x, gamma, beta, scale, 0.5)
    assert_scaled(out, wanted, 4)
    assert_rounded(flashinfer.layernorm(x, gamma, beta, 0.5), *wanted)


@pytest.mark.parametrize("name", ["silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"])
def test_activations(device, name):
    x, out = random((2, 3, 128), torch.float32, device), poisoned((2, 3, 64), torch.float32, device)
    assert getattr(flashinfer, name)(x, out=out) is out
    assert_rounded(out, *reference.gated(name, x))
    assert same_bits(getattr(flashinfer.activation, name)(x, enable_pdl=True), out)


def check_both_forms(name, before, q, k, after, positions, rotary):
    """The function and its in-place twin, whose arguments are `before`, q, k and `after`."""
    results = getattr(flashinfer, name)(*before, q, k, *after)
    for x, out in zip((q, k), results, strict=True):
        assert out.shape == x.shape
        heads = (len(x), -1, 64)
        assert_rounded(out.view(heads), *reference.rope(x.view(heads), positions, rotary))
    assert getattr(flashinfer, f"{name}_inplace")(*before, q, k, *after) is None
    assert same_bits(q, results[0])
    assert same_bits(k, results[1])


@pytest.mark.parametrize("is_neox", [True, False])
def test_rope_with_a_cos_sin_cache(device, is_neox):
    q, k, _ = random((5, 8 * 64), BF16, device).split([256, 128, 128], 1)
    positions, table = torch.randint(50, (5,)).to(device), reference.table(50, 32, device)
    rotary = Rotary(table=table, interleaved=not is_neox)
    name = "apply_rope_with_cos_sin_cache"
    check_both_forms(name, [positions], q, k, [64, table, is_neox], positions, rotary)


@pytest.mark.parametrize("by_ids", [False, True])
@pytest.mark.parametrize(
    ("name", "options", "rotary"),
    [
        ("apply_rope", [], Rotary(theta=1e4)),
        ("apply_rope", [32, True, 2, 1e6], Rotary(theta=1e6, scale=2, dim=32, interleaved=True)),
        ("apply_llama31_rope", [], Rotary(theta=5e5, scale=8, llama3=(1, 4, 8192))),
        (
            "apply_llama31_rope",
            [32, True, 3, 1e4, 2, 5, 700],
            Rotary(theta=1e4, scale=3, llama3=(2, 5, 700), dim=32, interleaved=True),
        ),
    ],
)
def test_computed_rope(device, name, options, rotary, by_ids):
    q, k = random((5, 6, 64), BF16, device).split([4, 2], 1)
    indptr, offsets, positions = (
        torch.tensor(values, dtype=torch.int32, device=device)
        for values in ([0, 2, 5], [9000, 70], [9000, 9001, 70, 71, 72])
    )
    places = [positions] if by_ids else [indptr, offsets]
    check_both_forms(name + "_pos_ids" * by_ids, [], q, k, places + options, positions, rotary)


class Split:
    """Queries and keys as a rope part of 32 channels and a part without rope."""

    def __init__(self, device, mla, nope_dim):
        self.q = random((5, 4, 32 + nope_dim), BF16, device)
        self.k = random((5, 1 if mla else 2, 32 + nope_dim), BF16, device)
        self.positions = torch.randint(50, (5,)).to(device)
        self.table = reference.table(50, 32, device)
        k = self.k[:, 0] if mla else self.k
        nopes = (self.q[..., 32:], k[..., 32:]) if nope_dim else (None, None)
        self.parts = (self.q[..., :32], k[..., :32], *nopes)

    def check(self, x, pieces, factor):
        found = torch.cat([piece.view(torch.uint8) for piece in pieces], -1).view(pieces[0].dtype)
        wanted = reference.rope(x, self.positions, Rotary(table=self.table, interleaved=True))
        assert_scaled(found.view(x.shape), wanted, factor)


split_forms = pytest.mark.parametrize(("mla", "nope_dim"), [(True, 512), (False, 96), (False, 0)])


@split_forms
@pytest.mark.parametrize("dtype", FLOAT8S, ids=str)
@pytest.mark.parametrize("name", ["rope_quantize_fp8", "mla_rope_quantize_fp8"])
def test_rope_quantize_fp8(device, name, dtype, mla, nope_dim):
    split = Split(device, mla, nope_dim)
    given = poisoned(split.parts[1].shape, dtype, device)
    q_rope, k_rope, q_nope, k_nope = getattr(flashinfer.rope, name)(
        *split.parts, split.table, split.positions, False, None, 3.0, 0.5, k_rope_out=given
    )
    assert k_rope is given
    assert q_nope.dtype == dtype
    split.check(split.q, (q_rope, q_nope), 3.0)
    split.check(split.k, (k_rope, k_nope), 0.5)


@split_forms
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_rope_quantize_fp8_append(device, mla, nope_dim, layout):
    split = Split(device, mla, nope_dim)
    v = None if mla else random(split.k.shape, BF16, device)
    shapes = [(3, 4, 512), (3, 4, 32)] if mla else [(3, 4, *v.shape[1:])] * 2
    caches = [poisoned(shape, E4M3, device) for shape in shapes]
    given = [cache if mla or layout == "NHD" else cache.transpose(1, 2) for cache in caches]
    places = ([2, 0, 1], [0, 2, 3], [0, 0, 0, 1, 1], [3, 4, 5, 0, 1])
    arguments = [*split.parts, v, split.table, split.positions, tuple(given)]
    arguments += [torch.tensor(values, dtype=torch.int32, device=device) for values in places]
    op = flashinfer.rope.rope_quantize_fp8_append_paged_kv_cache
    with pytest.raises(ValueError, match="page size"):
        op(*arguments, kv_layout=layout)
    if not mla:
        with pytest.raises(ValueError, match="v must be as wide as a key"):
            op(*arguments[:4], v.repeat(1, 1, 2), *arguments[5:], page_size=4, kv_layout=layout)
    assert all(is_poison(cache) for cache in caches)

    split.check(split.q, op(*arguments, False, None, 3.0, 0.5, 4, layout), 3.0)
    first, second = (cache.flatten(0, 1)[[11, 0, 1, 4, 5]] for cache in caches)
    split.check(split.k, (second, first) if mla else (first,), 0.5)
    if not mla:
        assert_scaled(second, unchanged(v), 0.5)
    assert all(is_poison(cache.flatten(0, 1)[[2, 3, 6, 7, 8, 9, 10]]) for cache in caches)


def test_rope_quantize_fp8_refuses_what_it_cannot_honour():
    split = Split("cpu", False, 32)
    arguments = (*split.parts, split.table, split.positions)
    with pytest.raises(TypeError, match="one FP8 dtype"):
        flashinfer.rope.rope_quantize_fp8(*arguments, quantize_dtype=BF16)
    with pytest.raises(ValueError, match="each scale must be positive, got 0"):
        flashinfer.rope.rope_quantize_fp8(*arguments, quant_scale_q=0.0)
