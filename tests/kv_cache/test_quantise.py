"""append_kv with scales, and into FP8 caches."""

import math

import pytest
import torch

import octavo
from attention.batch import captured
from layers.reference import FLOAT8S, FLOATS, assert_rounded
from layers.tensors import Framed, bits, is_poison, poisoned, same_bits

PAGES, PAGE_SIZE = 9, 4


class Step:
    """Tokens with poison around them, and a poisoned cache with `margin` beside each head."""

    def __init__(self, device, dtype, cache_dtype, *, heads=3, dim=64, margin=16):
        self.k, self.v = (Framed.random((21, heads, dim), dtype, device, margin).view for _ in "kv")
        shape = PAGES, PAGE_SIZE, heads, dim
        self.frames = [Framed(shape, cache_dtype, device, margin) for _ in "kv"]
        self.slots = torch.randperm(PAGES * PAGE_SIZE)[:21].to(device)
        self.slots[5] = -1

    def append(self, **arguments):
        cache = [frame.view for frame in self.frames]
        tensors = {"k": self.k, "v": self.v, "kv_cache": cache, "slots": self.slots}
        octavo.append_kv(**tensors | arguments)

    def check(self, k_scale=1.0, v_scale=1.0):
        written = self.slots >= 0
        unused = torch.ones(PAGES * PAGE_SIZE, dtype=torch.bool, device=self.slots.device)
        unused[self.slots[written]] = False
        for new, frame, scale in zip(
            (self.k, self.v), self.frames, (k_scale, v_scale), strict=True
        ):
            wanted = new[written].double() / torch.as_tensor(scale).to(new.device).reshape(-1, 1)
            stored = frame.view.flatten(0, 1)
            assert_rounded(stored[self.slots[written]], wanted, wanted.abs())
            assert is_poison(stored[unused]) and frame.frame_is_intact()


@pytest.mark.parametrize("cache_dtype", FLOAT8S, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("heads", "dim", "margin"), [(1, 1, 0), (2, 7, 1), (8, 128, 16), (8, 128, 4), (40, 72, 8)]
)
def test_dtypes_sizes_and_alignments(device, dtype, cache_dtype, heads, dim, margin):
    step = Step(device, dtype, cache_dtype, heads=heads, dim=dim, margin=margin)
    step.append()
    step.check()


@pytest.mark.parametrize("cache_dtype", [*FLOAT8S, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", ["number", "tensor", "heads", "strided"])
def test_scales(device, cache_dtype, form):
    def scale(values):
        tensor = torch.tensor(values, device=device)
        strided = tensor.repeat_interleave(2)[::2]
        return {"number": values[0], "tensor": tensor[0], "heads": tensor, "strided": strided}[form]

    step = Step(device, torch.bfloat16, cache_dtype)
    scales = {"k_scale": scale([0.003, 7.0, 0.3]), "v_scale": scale([2.5, 1e-5, 100.0])}
    step.append(**scales)
    step.check(**scales)


@pytest.mark.parametrize("cache_dtype", FLOAT8S, ids=str)
def test_every_bfloat16_rounds_as_torch_does_and_saturates(device, cache_dtype):
    k = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).view(512, 1, 128)
    cache = poisoned((512, 2, 1, 128), cache_dtype, device)
    octavo.append_kv(k.to(device), k.to(device), cache, slots=torch.arange(512, device=device))
    largest = torch.finfo(cache_dtype).max
    wanted = k.clamp(-largest, largest).to(cache_dtype)
    for stored in cache.cpu().unbind(1):
        assert torch.equal(stored.float().isnan(), k.isnan())
        assert torch.equal(bits(stored)[~k.isnan()], bits(wanted)[~k.isnan()])


@pytest.mark.parametrize("cache_dtype", [FLOAT8S[0], torch.bfloat16], ids=str)
@pytest.mark.parametrize("dims", [(192, 128), (8, 64), (16, 3)], ids=str)
def test_values_of_another_width(device, cache_dtype, dims):
    step, other = (Step(device, torch.bfloat16, cache_dtype, dim=dim) for dim in dims)
    step.v, step.frames[1] = other.v, other.frames[1]
    step.append()
    step.check()


def test_the_bits_of_the_fused_form(device):
    step, fused = (Step(device, torch.bfloat16, FLOAT8S[0]) for _ in range(2))
    scales = {"k_scale": 0.01 + torch.rand(3, device=device), "v_scale": 0.3}
    step.append(**scales)
    cache = [frame.view for frame in fused.frames]
    tokens = step.k, step.k, step.v, step.slots
    octavo.rope_append_kv(*tokens, octavo.Rotary(dim=0), cache, slots=step.slots, **scales)
    assert all(same_bits(a, b.view) for a, b in zip(cache, step.frames, strict=True))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda s: {"k_scale": 0.0}, ValueError, "k_scale must be positive, got 0"),
        (lambda s: {"v_scale": math.nan}, ValueError, "v_scale must be finite"),
        (lambda s: {"v_scale": "1"}, TypeError, "v_scale must be a number"),
        (lambda s: {"k_scale": s.k[0, :, 0]}, TypeError, "k_scale must have dtype float32"),
        (
            lambda s: {"k_scale": s.k[0, :2, 0].float()},
            ValueError,
            r"k_scale must have one element or shape \[3\], got shape \[2\]",
        ),
        (lambda s: {"v": s.v.half()}, TypeError, "v must have dtype bfloat16, got float16"),
        (lambda s: {"k": s.k.to(FLOAT8S[1])}, TypeError, "k must have dtype .* got float8_e5m2"),
        (
            lambda s: {"k": s.k.to(FLOAT8S[0]), "v": s.v.to(FLOAT8S[0]), "k_scale": 2.0},
            ValueError,
            "k_scale and v_scale must be left out when k is already quantised",
        ),
    ],
)
def test_bad_arguments(device, change, error, message):
    step = Step(device, torch.bfloat16, FLOAT8S[0])
    with pytest.raises(error, match="^append_kv: " + message):
        step.append(**change(step))
    assert all(is_poison(frame.view) for frame in step.frames)


@pytest.mark.gpu
def test_a_graph_reads_the_scales_at_each_replay():
    step = Step("cuda", torch.bfloat16, FLOAT8S[0])
    scale = torch.ones(3, device="cuda")
    with captured() as graph:
        step.append(k_scale=scale, v_scale=scale[1])
    scale.copy_(torch.tensor([0.1, 0.02, 3.0]))
    graph.replay()
    step.check(scale, scale[1])
