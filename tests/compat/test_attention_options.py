"""Windows, logit options, masks, FP8 and head sizes, by the names that the wrappers give them."""

import math

import pytest
import torch

import flashinfer
from attention import cases
from attention.batch import Batch
from compat.wrappers import (
    KINDS,
    PAGED_KINDS,
    PREFILL_KINDS,
    graph_wrapper,
    inputs,
    make_batch,
    make_wrapper,
    plan,
    replayable,
    verify,
)

E4M3 = torch.float8_e4m3fn


@KINDS
def test_window_and_soft_cap(device, kind):
    batch = make_batch(kind, device).free_pages_behind(40)
    wrapper = plan(kind, make_wrapper(kind, device), batch, window_left=40, logits_soft_cap=2.0)
    assert (wrapper._window_left, wrapper._logits_soft_cap) == (40, 2.0)
    verify(kind, wrapper, batch, window_left=40, soft_cap=2.0)
    out = wrapper.run(*inputs(kind, batch), out=torch.empty_like(batch.q))
    batch.expected(False, window_left=40, soft_cap=2.0).check(out)


@KINDS
def test_forward_brings_and_removes_a_window_and_a_cap(device, kind):
    batch = make_batch(kind, device)
    wrapper = plan(kind, make_wrapper(kind, device), batch)
    out = wrapper.forward(*inputs(kind, batch), window_left=9, logits_soft_cap=2.0)
    batch.expected(False, window_left=9, soft_cap=2.0).check(out)
    plan(kind, wrapper, batch, window_left=9, logits_soft_cap=2.0)
    batch.expected(False).check(wrapper.forward(*inputs(kind, batch)))
    batch.expected(False).check(wrapper.run(*inputs(kind, batch)))


@PAGED_KINDS
def test_run_takes_sinks_and_a_window(device, kind):
    batch = make_batch(kind, device)
    wrapper, sinks = plan(kind, make_wrapper(kind, device), batch), cases.sinks(batch).bfloat16()
    result = wrapper.run(batch.q, batch.kv, sinks=sinks, return_lse=True)
    batch.expected(False, sinks=sinks, lse_base2=True).check(*result)
    batch.expected(False, window_left=7).check(wrapper.run(batch.q, batch.kv, window_left=7))


@KINDS
def test_alibi(device, kind):
    batch = make_batch(kind, device, heads=(6, 2))
    slopes = 2 ** -torch.tensor([2.0, 4, 6, 8, 1, 3], device=device)
    wrapper = plan(kind, make_wrapper(kind, device), batch, pos_encoding_mode="ALIBI")
    verify(kind, wrapper, batch, alibi_slopes=slopes)
    batch.expected(False, alibi_slopes=slopes).check(wrapper.run(*inputs(kind, batch)))


def _given(mask, form):
    if form == "packed":
        return {"packed_custom_mask": mask}
    return {"custom_mask": mask.cpu() if form == "host" else mask.to(getattr(torch, form))}


@PREFILL_KINDS
@pytest.mark.parametrize("form", ["bool", "uint8", "host", "packed"])
def test_a_custom_mask_replaces_the_causal_one(device, kind, form):
    batch, wrapper = make_batch(kind, device), make_wrapper(kind, device)
    mask = cases.random_mask(batch, "flat_bits" if form == "packed" else "flat")
    plan(kind, wrapper, batch, causal=True, window_left=200, **_given(mask, form))
    verify(kind, wrapper, batch, mask=mask, window_left=200)
    batch.expected(False, mask=mask).check(wrapper.forward(*inputs(kind, batch), causal=True))
    verify(kind, plan(kind, wrapper, batch, causal=True), batch, causal=True)


@PREFILL_KINDS
@pytest.mark.parametrize("form", ["bool", "packed"])
def test_graph_mode_keeps_the_mask_in_its_buffer(device, kind, form):
    bits = torch.zeros(900, dtype=torch.uint8, device=device)
    starts = torch.zeros(5, dtype=torch.int32, device=device)
    wrapper, _ = graph_wrapper(kind, device, 4, 50, custom_mask_buf=bits, mask_indptr_buf=starts)
    room = {"rows": 50, "pages": 400 if kind == "ragged" else 50}
    live, replay = make_batch(kind, device, [5], **room), None
    for kv_lens in ([33, 7, 2], [301, 17, 0, 5]):
        step = make_batch(kind, device, kv_lens, **room)
        mask = cases.random_mask(step, "flat_bits" if form == "packed" else "flat")
        plan(kind, wrapper, step, **_given(mask, form))
        expected, step.indices = step.expected(False, mask=mask), {}
        mask.zero_()
        live.load(step)
        replay = replay or replayable(device, wrapper.run, *inputs(kind, live))
        expected.check(replay())
    assert starts.tolist() == [0, 753, 756, 756, 769]
    with pytest.raises(ValueError, match="holds 900 bytes, got 901"):
        plan(kind, wrapper, live, custom_mask=torch.ones(7201))
    with pytest.raises(ValueError, match="needs custom_mask_buf"):
        plan(kind, graph_wrapper(kind, device, 4, 50)[0], live, custom_mask=torch.ones(100))


@KINDS
@pytest.mark.parametrize("per_head", [False, True])
def test_an_fp8_cache(device, kind, per_head):
    batch = make_batch(kind, device, cache_dtype=E4M3)
    wrapper = plan(kind, make_wrapper(kind, device), batch, kv_data_type=E4M3)
    scales = {"k_scale": 0.25, "v_scale": 0.5}
    if per_head:
        scales = {name: cases.head_scales(batch) for name in scales}
    batch.expected(False, **scales).check(wrapper.run(*inputs(kind, batch), **scales))


@KINDS
@pytest.mark.parametrize("out", [None, torch.bfloat16])
def test_fp8_queries(device, kind, out):
    batch = make_batch(kind, device, cache_dtype=E4M3)
    batch.q = batch.q.to(E4M3)
    wrapper = plan(kind, make_wrapper(kind, device), batch, o_data_type=out)
    result = wrapper.run(*inputs(kind, batch), q_scale=torch.tensor(0.5, device=device))
    assert result.dtype == (out or E4M3)
    batch.expected(False, scale=0.5 * 128**-0.5).check(result)


@PREFILL_KINDS
def test_values_narrower_than_keys(device, kind):
    batch = make_batch(kind, device, heads=(4, 4), dim=192, dim_v=128)
    wrapper = plan(kind, make_wrapper(kind, device), batch, head_dim_vo=128, causal=True)
    verify(kind, wrapper, batch, causal=True)


@PREFILL_KINDS
def test_the_lse_in_base_e(device, kind):
    batch = make_batch(kind, device)
    wrapper = plan(kind, make_wrapper(kind, device), batch)
    batch.expected(False).check(*wrapper.run_return_lse(*inputs(kind, batch), lse_base="ln"))


@KINDS
@pytest.mark.parametrize("option", [{"fixed_split_size": 2048}, {"disable_split_kv": True}])
def test_split_options_make_a_request_independent_of_its_batch(device, kind, option):
    both = make_batch(kind, device, [3000, 900, 40], workers=8)
    data = both.q[: both.q_lens[0]], both.keys[:3000], both.values[:3000]
    alone, wrapper = make_batch(kind, device, [3000], data=data), make_wrapper(kind, device)
    first, second = (plan(kind, wrapper, b, **option).run(*inputs(kind, b)) for b in (alone, both))
    both.expected(False).check(second)
    assert first.equal(second[: len(first)]) and wrapper._shape[-1] is True


@KINDS
@pytest.mark.parametrize("graph_mode", [False, True])
def test_a_layer_may_have_fewer_heads_than_the_plan(device, kind, graph_mode):
    batch = make_batch(kind, device, heads=(6, 2))
    batch.heads = 8, 2
    wrapper = graph_wrapper(kind, device, 6, 50)[0] if graph_mode else make_wrapper(kind, device)
    plan(kind, wrapper, batch)
    batch.expected(False).check(wrapper.forward(*inputs(kind, batch)))


def test_ragged_output_scale(device):
    batch = make_batch("ragged", device)
    wrapper = plan("ragged", make_wrapper("ragged", device), batch)
    batch.expected(False, out_scale=3.0).check(wrapper.run(batch.q, *batch.kv, o_scale=3.0))


def test_the_cudnn_back_end_takes_offsets_in_elements(device):
    batch = make_batch("ragged", device)
    q_indptr, kv_indptr = (batch.indices[name] for name in ("qo_indptr", "kv_indptr"))
    wrapper = make_wrapper("ragged", device, "HND", backend="cudnn")
    wrapper.plan(
        *(q_indptr.cpu() * 1024, kv_indptr.cpu() * 256, 8, 2, 128),
        q_data_type=torch.bfloat16,
        seq_lens=kv_indptr.diff(),
        seq_lens_q=q_indptr.diff(),
        v_indptr=kv_indptr.cpu() * 256,
        o_indptr=q_indptr.cpu() * 1024,
    )
    verify("ragged", wrapper, batch)


def test_single_request_functions(device):
    batch = Batch(device, [10], [20], heads=(2, 2), cache_dtype=E4M3)
    arguments = batch.q, batch.keys, batch.values
    mask, scales = torch.rand(10, 20, device=device) < 0.5, cases.head_scales(batch)
    options = {"window_left": 12, "logits_soft_cap": 3.0, "pos_encoding_mode": "ALIBI"}
    wanted = {"window_left": 12, "soft_cap": 3.0}
    wanted["alibi_slopes"] = torch.tensor([2**-4, 2**-8], device=device)
    expected = batch.expected(
        False, mask=mask, scale=scales / math.sqrt(128), k_scale=scales, v_scale=scales, **wanted
    )
    for given in ({"custom_mask": mask}, {"packed_custom_mask": cases.packed(mask.flatten())}):
        expected.check(
            flashinfer.single_prefill_with_kv_cache(
                *arguments, scales, scales, scales, causal=True, **given, **options
            )
        )
    with pytest.raises(ValueError, match="10 x 20"):
        flashinfer.single_prefill_with_kv_cache(*arguments, custom_mask=mask.T)
    batch = Batch(device, [1], [20], heads=(2, 2))
    out = flashinfer.single_decode_with_kv_cache(batch.q[0], batch.keys, batch.values, **options)
    batch.expected(**wanted).check(out[None])
