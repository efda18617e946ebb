"""A few hundred cases of every property. `python tests/fuzz` runs as many as you like."""

import inspect
import re
from collections import Counter

import pytest
import torch

import octavo
from attention.batch import cpu_threads, sized
from fuzz.runner import PROPERTIES, CaseFailed, run_case
from moe import reference as moe

# What is public but computes nothing from tensors.
NOT_OPS = {"Experts", "Rotary", "PoolCapacities", "check", "features", "register_transformers"}
NOT_OPS |= {"attention_scratch_bytes", "mla_scratch_bytes", "window_pool_capacities"}
NOT_OPS |= {"autotune", "clear_tuning", "load_tuning", "save_tuning"}


@pytest.fixture(autouse=True)
def _one_thread():
    with cpu_threads(1):
        yield


@pytest.mark.parametrize("name", PROPERTIES)
def test_property(device, name):
    count = PROPERTIES[name][1] * sized(device, gpu=40, cpu=150)
    outcomes = Counter(run_case(name, seed, device).outcome for seed in range(count))
    assert outcomes["right"] > count / 3


def test_every_op_has_a_property():
    cases = (run_case(name, seed, "cpu") for name in PROPERTIES for seed in range(12))
    called = {name for case in cases for name, _ in case.log}
    public = {name for name, value in inspect.getmembers(octavo, callable) if name[0] != "_"}
    assert public - NOT_OPS - called == set()


def write_beyond(out):
    end = out.storage_offset() + sum(
        (n - 1) * s for n, s in zip(out.shape, out.stride(), strict=True)
    )
    out.as_strided((1,), (1,), end + 1).zero_()


@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        (lambda x, out: write_beyond(out), "were written in or around"),
        (lambda x, out: write_beyond(x.new_empty(5)), "wrote after its own buffer"),
        (lambda x, out: out.fill_(2), "are off|were written"),
        (lambda x, out: torch.zeros(1).view(2), "invalid for input"),
        (lambda x, out: int("x"), "an error that names nothing"),
    ],
    ids=["stray write", "stray write in scratch", "wrong answer", "crash", "unnamed error"],
)
def test_a_flawed_op_is_caught(monkeypatch, flaw, words):
    def flawed(x, *args, out, **kwargs):
        right(x, *args, out=out, **kwargs)
        if out.numel() > 0:
            flaw(x, out)

    right = octavo.rms_norm
    monkeypatch.setattr(octavo, "rms_norm", flawed)
    with pytest.raises(CaseFailed, match=r"--first \d --cases 1 rms_norm") as failure:
        for seed in range(10):
            run_case("rms_norm", seed, "cpu")
    assert re.search(words, str(failure.value.__cause__))


@pytest.mark.parametrize("kind", ["fp16", "tensor"])
def test_the_layers_bound_allows_subnormal_steps_and_no_flush_to_zero(device, kind):
    """Of eight squared ReLUs, often only one is positive, and tiny."""
    experts = moe.random_experts(kind, 1, 16, 8, device, "relu_squared")
    batch = moe.random_batch(experts, 20_000, 1)
    out = octavo.fused_moe(*batch, experts)
    moe.assert_is_layer(out, *batch, experts)
    is_tiny = out.abs().amax(1, keepdim=True) < torch.finfo(experts.w1.dtype).smallest_normal
    with pytest.raises(AssertionError, match="are off"):
        moe.assert_is_layer(out * ~is_tiny, *batch, experts)
