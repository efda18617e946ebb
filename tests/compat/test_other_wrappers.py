"""`BatchAttention`, the sink and span wrappers, and the two POD wrappers."""

import pytest
import torch

import flashinfer
from attention import cases
from attention.batch import MIXED, Batch, dirty_bytes
from compat.wrappers import INDICES, make_batch, plan


def test_batch_attention(device):
    batch = Batch(device, *MIXED, table="csr_lens", layout="HND")
    wrapper = flashinfer.BatchAttention("HND", device)
    indices = (batch.indices[name] for name in ("qo_indptr", "kv_indptr", "page_table", "kv_lens"))
    wrapper.plan(*indices, 8, 2, 128, 128, 16, causal=True, sm_scale=0.1, logits_soft_cap=2.0)
    options = {"scale": 0.1, "lse_base2": True}
    batch.expected(soft_cap=2.0, **options).check(*wrapper.run(batch.q, batch.kv))
    result = wrapper.run_return_lse(
        batch.q, batch.kv, k_scale=0.5, v_scale=3.0, logits_soft_cap=1.0
    )
    batch.expected(soft_cap=1.0, k_scale=0.5, v_scale=3.0, **options).check(*result)


def test_the_sink_wrapper(device):
    batch = make_batch("paged", device, dim=64)
    wrapper = flashinfer.BatchAttentionWithAttentionSinkWrapper(
        dirty_bytes(1 << 20, device), head_dim_qk=64, head_dim_vo=64, window_left=30
    )
    assert isinstance(wrapper, flashinfer.BatchPrefillWithPagedKVCacheWrapper)
    plan("paged", wrapper, batch, causal=True, window_left=30)
    sinks = cases.sinks(batch)
    out = wrapper.run(batch.q, batch.kv, sinks, 0.2, v_scale=0.5)
    batch.expected(sinks=sinks, scale=0.2, v_scale=0.5, window_left=30).check(out)
    with pytest.raises(TypeError, match="sinks and sm_scale"):
        wrapper.run(batch.q, batch.kv, sinks)
    with pytest.raises(ValueError, match="scale must"):
        wrapper.run(batch.q, batch.kv, sinks, 0.0)


@pytest.mark.parametrize(("window", "reach"), [(-1, -1), (3, 0), (0, 6)])
def test_causal_with_bidirectional_spans(device, window, reach):
    batch = make_batch("paged", device, [30, 9, 4])
    cls = flashinfer.BatchPrefillWithCausalBidirectionalRangesWrapper
    wrapper = cls(dirty_bytes(1 << 20, device))
    wrapper.plan(*(batch.indices[name] for name in INDICES["paged"]), 8, 2, 128, 16)
    spans, mask = [], []
    for q_len, kv_len in zip(batch.q_lens, batch.kv_lens, strict=True):
        for own in range(kv_len - q_len, kv_len):
            first, last = (5, 24) if 5 <= own <= 24 and kv_len == 30 else (-1, -1)
            spans.append((first, last))
            for key in range(kv_len):
                is_behind = key <= own and (window < 0 or own - key <= window)
                mask.append(is_behind or (first <= key <= last and not 0 < reach <= own - key))
    spans = torch.tensor(spans, dtype=torch.int32, device=device)
    out = wrapper.run(batch.q, batch.kv, spans, window, reach)
    batch.expected(False, mask=torch.tensor(mask, device=device)).check(out)


def test_pod(device):
    prefill, decode = Batch(device, [33], [70]), make_batch("decode", device)
    wrapper = flashinfer.PODWithPagedKVCacheWrapper(dirty_bytes(1 << 20, device))
    plan("decode", wrapper, decode, window_left=20)
    arguments = prefill.q, prefill.keys, prefill.values, decode.q, decode.kv
    first, second = wrapper.run(*arguments, causal_p=True, sm_scale_p=0.1, v_scale=0.5)
    prefill.expected(scale=0.1).check(first)
    decode.expected(window_left=20, v_scale=0.5).check(second)
    mask = torch.rand(33, 70, device=device) < 0.5
    first, second = wrapper.run(
        *arguments, mask, return_lse_p=True, return_lse_d=True, sm_scale_d=0.2, window_left_d=5
    )
    prefill.expected(False, mask=mask, lse_base2=True).check(*first)
    decode.expected(window_left=5, scale=0.2, lse_base2=True).check(*second)


def test_batch_pod(device):
    batches = make_batch("paged", device), make_batch("decode", device, [50, 900])
    wrapper = flashinfer.BatchPODWithPagedKVCacheWrapper(dirty_bytes(1 << 20, device))
    indices = (batch.indices[name] for batch in batches for name in INDICES["paged"])
    wrapper.plan(*indices, 8, 2, 128, 16, q_data_type="bfloat16")
    arguments = [tensor for batch in batches for tensor in (batch.q, batch.kv)]
    outs, lses = wrapper.run(*arguments, causal_p=True, return_lse=True)
    for batch, out, lse in zip(batches, outs, lses, strict=True):
        batch.expected(lse_base2=True).check(out, lse)
    mask = cases.random_mask(batches[0])
    batches[0].expected(False, mask=mask).check(wrapper.run(*arguments, mask)[0])
