"""An option that the kernels lack is refused by name, wherever FlashInfer takes it."""

import functools
import inspect

import pytest
import torch

import flashinfer
from compat.wrappers import CLASSES, inputs, make_batch, make_wrapper, plan, verify

TENSOR = torch.ones(4)
UNSUPPORTED = {
    "pos_encoding_mode": "ROPE_LLAMA",
    "window_right": 4,
    "q_data_type": torch.float64,
    "kv_data_type": torch.uint8,
    "o_data_type": "float16",
    "lse_layout": "HN",
    "token_pos_in_items_len": 8,
    "skip_softmax_threshold_scale_factor": 0.1,
    "use_fp16_softmax": True,
    "uses_spcompress": True,
    "jit_args": ["variant"],
    "jit_kwargs": {"a": 1},
    **dict.fromkeys(["kv_cache_sf", "v_indptr", "o_indptr"], TENSOR),
    **dict.fromkeys(["prefix_len_ptr", "token_pos_in_items_ptr", "max_item_len_ptr"], TENSOR),
}
METHODS = ["__init__", "plan", "run", "forward", "forward_return_lse"]


def _unsupported(function):
    return [name for name in inspect.signature(function).parameters if name in UNSUPPORTED]


@pytest.mark.parametrize(
    ("kind", "method", "name"),
    [
        (kind, method, name)
        for kind, cls in CLASSES.items()
        for method in METHODS
        for name in _unsupported(getattr(cls, method))
    ],
)
def test_wrappers(kind, method, name):
    batch = make_batch(kind, "cpu", [9, 20])
    wrapper = plan(kind, make_wrapper(kind, "cpu"), batch)
    call = {
        "__init__": functools.partial(make_wrapper, kind, "cpu"),
        "plan": functools.partial(plan, kind, wrapper, make_batch(kind, "cpu", [5])),
    }.get(method, functools.partial(getattr(wrapper, method), *inputs(kind, batch)))
    with pytest.raises(NotImplementedError, match=name):
        call(**{name: UNSUPPORTED[name]})
    verify(kind, wrapper, batch)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (function, name)
        for function in (
            flashinfer.single_decode_with_kv_cache,
            flashinfer.single_prefill_with_kv_cache,
        )
        for name in _unsupported(function)
    ],
)
def test_single_request_functions(function, name):
    k = torch.zeros(3, 2, 64, dtype=torch.bfloat16)
    q = k[0] if function is flashinfer.single_decode_with_kv_cache else k
    with pytest.raises(NotImplementedError, match=name):
        function(q, k, k, **{name: UNSUPPORTED[name]})


@pytest.mark.parametrize("kind", CLASSES)
def test_values_that_turn_an_option_off_are_accepted(kind):
    batch = make_batch(kind, "cpu")
    off = {"window_left": -1, "logits_soft_cap": 0.0, "fixed_split_size": -1, "rope_theta": 1e4}
    types = {"kv_data_type": "bfloat16", "o_data_type": torch.bfloat16}
    verify(kind, plan(kind, make_wrapper(kind, "cpu", backend="xqa"), batch, **off, **types), batch)


@pytest.mark.parametrize("kind", CLASSES)
def test_misuse(kind):
    batch, wrapper = make_batch(kind, "cpu"), make_wrapper(kind, "cpu")
    with pytest.raises(ValueError, match="plan must be called first"):
        wrapper.run(*inputs(kind, batch))
    with pytest.raises(TypeError, match="q_data_type must be"):
        plan(kind, wrapper, batch, q_data_type="bf16")
    plan(kind, wrapper, batch, q_data_type="float16")
    with pytest.raises(ValueError, match=r"q_data_type, torch.float16, got torch.bfloat16"):
        wrapper.run(*inputs(kind, batch))
    with pytest.raises(NotImplementedError, match="args"):
        wrapper.run(*inputs(kind, batch), TENSOR)
    with pytest.raises(ValueError, match="kv_layout must be"):
        make_wrapper(kind, "cpu", "NDH")


def test_strict_mode_takes_the_values_of_the_other_switches(monkeypatch):
    monkeypatch.setenv("OCTAVO_STRICT", "false")
    with pytest.raises(ValueError, match="OCTAVO_STRICT must be 0 or 1, got false"):
        plan("decode", make_wrapper("decode", "cpu"), make_batch("decode", "cpu"))


def test_the_mla_function_refuses_a_rotary_part_as_the_wrapper_does():
    decode = flashinfer.mla.trtllm_batch_decode_with_kv_cache_mla
    with pytest.raises(NotImplementedError, match="qk_rope_head_dim=32"):
        decode(torch.ones(1, 1, 1, 544), TENSOR, TENSOR, 128, 512, 32, TENSOR, TENSOR, 1)
