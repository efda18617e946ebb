"""Appending to an MLA cache, and joining the keys of a prefill. Results are compared by bytes."""

import pytest
import torch

import octavo
from attention.batch import dirty_bytes, raises_fault
from mla.batch import FORMS, Batch, spread
from mla.reference import LATENT, quantised

PAGES, PAGE_SIZE = 9, 5
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def pool(device, width, dtype):
    size = PAGES * PAGE_SIZE * width * dtype.itemsize
    return dirty_bytes(size, device).view(dtype).view(PAGES, PAGE_SIZE, width)


def new_tokens(device, dtype=torch.bfloat16, width=576):
    """Their sizes differ widely, and two are skipped."""
    sizes = 2.0 ** torch.randint(-8, 8, (30, width // 64), device=device).repeat_interleave(64, 1)
    slots = torch.randperm(PAGES * PAGE_SIZE, device=device)[:30]
    slots[[3, 17]] = -1
    return (torch.randn(30, width, device=device) * sizes).to(dtype), slots


def rounded(values, dtype):
    largest = torch.finfo(dtype).max
    return values.clamp(-largest, largest).to(dtype)


def check_holds(cache, slots, values):
    wanted = pool(cache.device, cache.shape[-1], cache.dtype).flatten(0, 1).view(torch.uint8)
    wanted[slots[slots >= 0]] = values.contiguous().view(torch.uint8)[slots >= 0]
    assert torch.equal(cache.flatten(0, 1).contiguous().view(torch.uint8), wanted)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, E4M3, E5M2])
@pytest.mark.parametrize("width", [576, 512])
def test_copies(device, dtype, width):
    tokens, slots = new_tokens(device, torch.float32, width)
    tokens = rounded(tokens, dtype)
    cache = pool(device, width, dtype)
    rope = tokens[:, LATENT:] if width > LATENT else None
    octavo.append_mla(tokens[:, :LATENT], rope, cache, slots=slots)
    check_holds(cache, slots, tokens)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("narrow", [E4M3, E5M2])
def test_quantises_and_saturates(device, narrow, on_device):
    tokens, slots = new_tokens(device)
    latent, rope = tokens.split(LATENT, 1)
    caches = pool(device, LATENT, narrow), pool(device, 64, narrow)
    scale = torch.tensor([2.0**-8], device=device) if on_device else 2.0**-8
    octavo.append_mla(latent, rope, caches, slots=slots, kv_scale=scale, k_rope_scale=4.0)
    check_holds(caches[0], slots, rounded(latent.float() * 256, narrow))
    check_holds(caches[1], slots, rounded(rope.float() * 64, narrow))


@pytest.mark.parametrize("offset", [0, 4])
def test_packs_656_bytes(device, offset):
    tokens, slots = new_tokens(device)
    tokens[0, :128] = 0
    tokens[1:3, :128] = 1
    tokens[1:3, 0] = torch.tensor([448, 450], device=device)  # Either side of the next scale.
    cache = spread(pool(device, 656, torch.uint8), offset, offset)
    latent, rope = spread(tokens, offset // 4, 0).split(LATENT, 1)
    octavo.append_mla(latent, rope, cache, slots=slots)
    fields = *quantised(latent), rope.contiguous()
    check_holds(cache, slots, torch.cat([field.view(torch.uint8) for field in fields], 1))


@pytest.mark.parametrize("narrow", [E4M3, E5M2])
def test_block_scales_in_a_tensor_of_their_own(device, narrow):
    tokens, slots = new_tokens(device, torch.float16)
    latent, rope = tokens.split(LATENT, 1)
    caches = [pool(device, *part) for part in ((512, narrow), (64, rope.dtype), (4, torch.float32))]
    octavo.append_mla(latent, rope, caches, slots=slots)
    codes, scales = quantised(latent, narrow)
    for cache, values in zip(caches, (codes, rope, scales), strict=True):
        check_holds(cache, slots, values)


@pytest.mark.parametrize("form", FORMS)
def test_attention_reads_what_was_appended(device, form):
    batch = Batch(device, [2, 1], [70, 9], form=form)
    # These are exact in every form.
    tokens = torch.randn(79, 576, device=device).to(E5M2).bfloat16()
    tokens[tokens.abs() < 2**-6] = 0
    indptr = torch.tensor([0, 70, 79], device=device)
    requests, positions = octavo.token_positions(indptr, indptr.diff(), 79)
    places = {"batch_indices": requests, "positions": positions}
    table = batch.indices["page_table"]
    octavo.append_mla(*tokens.split(LATENT, 1), batch.kv, page_table=table, **places)
    batch.attend().check(batch.expected(keys=tokens.double(), key_error=0))


def test_a_row_count_and_a_bad_slot(device):
    tokens, slots = new_tokens(device)
    cache = pool(device, 576, tokens.dtype)
    slots[5] = PAGES * PAGE_SIZE
    count = torch.tensor([20], device=device)
    with raises_fault(device, "append_mla: token 5: its slot must be from -1 to 44, got 45$"):
        octavo.append_mla(*tokens.split(LATENT, 1), cache, slots=slots, num_rows=count)
    slots[5] = slots[20:] = -1
    check_holds(cache, slots, tokens)


def test_bad_appends(device):
    tokens, slots = new_tokens(device)
    latent, rope = tokens.split(LATENT, 1)
    cache = pool(device, 576, tokens.dtype)
    for error, match, arguments in (
        (ValueError, "latent must have shape", (tokens, rope, cache)),
        (TypeError, "rope must be a tensor", (latent, None, cache)),
        (ValueError, r"rope must have shape \[30, 0\]", (latent, rope, cache[..., :LATENT])),
        (TypeError, "kv_cache must have dtype", (latent.half(), rope.half(), cache)),
        (ValueError, "kv_cache must have no broadcast", (latent, rope, cache[0].expand(9, -1, -1))),
    ):
        with pytest.raises(error, match=f"append_mla: {match}"):
            octavo.append_mla(*arguments, slots=slots)
    octavo.append_mla(latent[:0], rope[:0], cache, slots=slots[:0])
    assert (cache.view(torch.uint8) == 0xFF).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, E4M3])
@pytest.mark.parametrize(
    ("tokens", "heads", "a", "b"), [(37, 128, 128, 64), (5, 3, 7, 2), (2, 1, 2048, 0), (0, 4, 8, 8)]
)
def test_concat(device, dtype, tokens, heads, a, b):
    k_nope = torch.randn(tokens, heads, 2 * a, device=device).to(dtype)[..., :a]
    k_rope = torch.randn(tokens, 512 + b, device=device).to(dtype)[:, 512:]
    wanted = torch.cat([k_nope.float(), k_rope.float()[:, None].expand(-1, heads, -1)], 2)
    assert torch.equal(octavo.concat_mla_keys(k_nope, k_rope).float(), wanted)

    out = torch.ones(tokens, heads, a + b, device=device).to(dtype)
    count = torch.tensor([1], device=device)
    octavo.concat_mla_keys(k_nope, k_rope[:, None], out=out, num_rows=count)
    wanted[1:] = 1
    assert torch.equal(out.float(), wanted)


def test_bad_concats(device):
    k_nope, k_rope = torch.zeros(3, 4, 8, device=device), torch.zeros(3, 2, device=device)
    with pytest.raises(ValueError, match=r"k_rope must have shape \[3, 1, \*\]"):
        octavo.concat_mla_keys(k_nope, k_nope)
    with pytest.raises(ValueError, match=r"out must have shape \[3, 4, 10\]"):
        octavo.concat_mla_keys(k_nope, k_rope, out=k_nope)
