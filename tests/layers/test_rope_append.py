"""The fused Q/K norm, RoPE and append."""

import pytest
import torch

import octavo
from attention.batch import raises_fault
from layers import reference
from layers.reference import FLOAT8S, FLOATS, assert_rounded
from layers.tensors import far_apart, is_poison, poisoned, random, same_bits
from octavo import Rotary

BF16 = torch.bfloat16
every_kernel = pytest.mark.parametrize("head_dim", [128, 72, 36])


class Step:
    """A step's projections, as slices of one tensor, and a poisoned cache of `slots` for them."""

    def __init__(self, device, head_dim, *, tokens=6, heads=(5, 3), dtype=BF16, **cache_options):
        q_heads, kv_heads = heads
        self.qkv = random((tokens, q_heads + 2 * kv_heads, head_dim), dtype, device)
        self.q, self.k, self.v = self.qkv.split([q_heads, kv_heads, kv_heads], 1)
        self.positions = torch.randint(40, (tokens,)).to(device)
        self.rotary = Rotary(table=reference.table(40, head_dim // 16 * 8, device))
        page_size = cache_options.get("page_size", 4)
        pages = tokens // page_size + 12
        shape = (pages, 2, page_size, kv_heads, head_dim)
        self.cache = poisoned(shape, cache_options.get("cache_dtype", dtype), device)
        self.slots = torch.randperm(pages * page_size)[:tokens].to(device)

    def run(self, kv_cache=None, **options):
        if "batch_indices" not in options:
            options["slots"] = self.slots
        cache = self.cache if kv_cache is None else kv_cache
        return octavo.rope_append_kv(
            self.q, self.k, self.v, self.positions, self.rotary, cache, **options
        )

    def check_queries(self, out, rows=slice(None), weight=None):
        wanted = reference.rope(self.q[rows], self.positions[rows], self.rotary, weight)
        assert_rounded(out[rows], *wanted)

    def check_cache(self, rows=slice(None), weight=None, scales=(1, 1)):
        """The tokens `rows` are in their slots, and nothing else was written."""
        keys = reference.rope(self.k[rows], self.positions[rows], self.rotary, weight)
        values = self.v[rows].double(), self.v[rows].double().abs()
        for side, (wanted, size), scale in zip((0, 1), (keys, values), scales, strict=True):
            stored = self.cache[:, side].flatten(0, 1)
            assert_rounded(stored[self.slots[rows]], wanted / scale, size / scale)
            unused = torch.ones(len(stored), dtype=torch.bool, device=stored.device)
            unused[self.slots[rows]] = False
            assert is_poison(stored[unused])


@every_kernel
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("normed", [False, True])
def test_slots(device, head_dim, dtype, normed):
    step = Step(device, head_dim, dtype=dtype)
    q_norm, k_norm = random((2, head_dim), dtype, device) if normed else (None, None)
    before = step.qkv.clone()
    step.check_queries(step.run(q_norm=q_norm, k_norm=k_norm), weight=q_norm)
    step.check_cache(weight=k_norm)
    assert same_bits(step.qkv, before)


@pytest.mark.parametrize("heads", [(1, 1), (32, 8), (7, 1), (0, 2)], ids=str)
@pytest.mark.parametrize(("tokens", "page_size"), [(0, 16), (1, 1), (33, 3), (1500, 16)])
def test_sizes(device, heads, tokens, page_size):
    step = Step(device, 64, tokens=tokens, heads=heads, page_size=page_size)
    step.check_queries(step.run())
    step.check_cache()


@pytest.mark.gpu
@pytest.mark.parametrize("normed", [False, True])
def test_input_beyond_l2(normed):
    step = Step("cuda", 128, tokens=4000, heads=(27, 3))
    weight = random(128, BF16, "cuda") if normed else None
    step.slots[::7] = -1
    step.check_queries(step.run(q_norm=weight, k_norm=weight), weight=weight)
    step.check_cache(step.slots >= 0, weight)


@every_kernel
def test_the_bits_of_rope_then_append(device, head_dim):
    step = Step(device, head_dim)
    step.rotary = Rotary(theta=5e5, scale=8, llama3=(1, 4, 64), interleaved=True)
    norms = dict(zip(("q_norm", "k_norm"), random((2, head_dim), BF16, device), strict=True))
    q, k = octavo.rope(step.q, step.k, step.positions, step.rotary, **norms)
    cache = step.cache.clone()
    octavo.append_kv(k, step.v, cache, slots=step.slots)
    flat = [x.flatten(1) for x in (step.q, step.k, step.v)]
    options = {"slots": step.slots, "head_dim": head_dim, "out": flat[0], **norms}
    octavo.rope_append_kv(*flat, step.positions, step.rotary, step.cache, **options)
    assert same_bits(step.q, q)
    assert same_bits(step.cache, cache)


def test_no_rotation(device):
    step = Step(device, 64)
    step.rotary = Rotary(dim=0)
    assert same_bits(step.run(), step.q)
    assert same_bits(step.cache[:, 0].flatten(0, 1)[step.slots], step.k)


@every_kernel
@pytest.mark.parametrize("form", ["pair", "HND", "HND pair"])
def test_cache_forms(device, head_dim, form):
    step = Step(device, head_dim)
    hnd = "HND" in form
    cache = step.cache.transpose(2, 3).contiguous() if hnd else step.cache
    step.run(cache.unbind(1) if "pair" in form else cache, layout="HND" if hnd else "NHD")
    step.cache = cache.transpose(2, 3) if hnd else cache
    step.check_cache()


@every_kernel
@pytest.mark.parametrize("cache_dtype", FLOAT8S, ids=str)
def test_fp8_cache(device, head_dim, cache_dtype):
    step = Step(device, head_dim, cache_dtype=cache_dtype)
    step.check_queries(step.run(k_scale=0.25, v_scale=torch.tensor(0.003, device=device)))
    step.check_cache(scales=(0.25, 0.003))


@every_kernel
@pytest.mark.parametrize("tokens", [6, 1500])  # With many, a GPU thread takes several heads.
def test_a_scale_for_each_head(device, head_dim, tokens):
    q, k, v = (random((tokens, heads, head_dim), BF16, device) for heads in (7, 5, 5))
    q_scale, k_scale, v_scale = (0.01 + torch.rand(n, device=device) for n in (7, 5, 5))
    cache = poisoned((tokens, 2, 5, head_dim), FLOAT8S[0], device)
    positions, rotary = torch.arange(tokens, device=device), Rotary(theta=1e4)
    scales = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
    out = octavo.rope_append_kv(q, k, v, positions, rotary, cache, slots=positions, **scales)
    for found, scale, (wanted, size) in (
        (out, q_scale, reference.rope(q, positions, rotary, None)),
        (cache[:, 0], k_scale, reference.rope(k, positions, rotary, None)),
        (cache[:, 1], v_scale, (v.double(), v.double().abs())),
    ):
        assert_rounded(found, wanted / scale[:, None], size / scale[:, None])


@every_kernel
@pytest.mark.parametrize("csr", [False, True])
@pytest.mark.parametrize("own_places", [False, True])
def test_page_tables(device, head_dim, csr, own_places):
    step = Step(device, head_dim)
    table = torch.randperm(12, dtype=torch.int32).view(3, 4).to(device)
    requests = torch.tensor([0, 0, 2, 1, 1, 1], device=device)
    places = torch.tensor([3, 4, 15, 0, 1, 9], device=device)
    step.slots = table[requests, places // 4] * 4 + places % 4
    options = {"batch_indices": requests, "page_table": table}
    if csr:
        options.update(page_table=table.flatten(), kv_indptr=torch.arange(4, device=device) * 4)
    if own_places:
        options["cache_positions"] = places
    else:
        step.positions = places
    step.check_queries(step.run(**options))
    step.check_cache()


@every_kernel
def test_a_skipped_token_may_have_any_position(device, head_dim):
    step = Step(device, head_dim)
    step.slots[[1, 4]] = -1
    step.positions[4] = -5
    out = step.run()
    step.check_queries(out, [0, 1, 2, 3, 5])
    assert same_bits(out[4], step.q[4])
    step.check_cache([0, 2, 3, 5])


@every_kernel
def test_a_bad_slot_is_a_fault(device, head_dim):
    step = Step(device, head_dim)
    out = poisoned(step.q.shape, BF16, device)
    step.slots[2] = 52
    with raises_fault(device, r"^rope_append_kv: token 2: its slot .* 51, got 52$"):
        step.run(out=out)
    step.check_queries(out)
    step.check_cache([0, 1, 3, 4, 5])


@every_kernel
def test_a_bad_position_is_a_fault(device, head_dim):
    step = Step(device, head_dim)
    out = poisoned(step.q.shape, BF16, device)
    step.positions[5] = 40
    with raises_fault(device, r"^rope_append_kv: token 5: its position .* 39, got 40$"):
        step.run(out=out)
    step.check_queries(out, slice(5))
    assert same_bits(step.cache[:, 0].flatten(0, 1)[step.slots[5]], step.k[5])


@every_kernel
@pytest.mark.parametrize("count", [0, 4])
def test_row_count(device, head_dim, count):
    step = Step(device, head_dim)
    out = poisoned(step.q.shape, BF16, device)
    step.slots[count:] = step.positions[count:] = 10**9
    step.run(out=out, num_rows=torch.tensor([count], device=device))
    step.check_queries(out, slice(count))
    step.check_cache(slice(count))
    assert is_poison(out[count:])


@every_kernel
def test_large_offsets(device, head_dim):
    step = Step(device, head_dim, tokens=3)
    step.cache = far_apart((2, 2, 4, 3, head_dim), device)
    step.cache.copy_(poisoned(step.cache.shape, BF16, device))
    step.slots = torch.tensor([7, 0, 4], device=device)
    step.run()
    step.check_cache()
