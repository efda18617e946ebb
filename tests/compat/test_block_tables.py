"""The trtllm, XQA and cuDNN functions, which take their lengths at every call."""

import math

import pytest
import torch

import flashinfer
from attention import cases
from attention.batch import Batch, captured, dirty_bytes, raises_fault
from flashinfer.decode import trtllm_batch_decode_with_kv_cache, xqa_batch_decode_with_kv_cache
from flashinfer.prefill import (
    cudnn_batch_prefill_with_kv_cache,
    trtllm_batch_context_with_kv_cache,
    trtllm_fmha_v2_prefill,
)

DECODES = pytest.mark.parametrize(
    ("function", "layout"),
    [(trtllm_batch_decode_with_kv_cache, "HND"), (xqa_batch_decode_with_kv_cache, "NHD")],
    ids=["trtllm", "xqa"],
)
Q_LENS, KV_LENS = [40, 1, 7], [300, 17, 7]


def _leading(batch):
    table, lens = batch.indices["page_table"], batch.indices["kv_lens"].view(torch.uint32)
    return batch.q, batch.kv, dirty_bytes(4 << 20, batch.device), table, lens


@DECODES
@pytest.mark.parametrize("q_len", [1, 3])
def test_decode(device, function, layout, q_len):
    form = {"layout": layout, "storage": "halves", "cache_dtype": torch.float8_e4m3fn}
    batch = Batch(device, [q_len] * 4, [700, 17, 0, 64], **form).free_pages_behind(99)
    sinks, half = cases.sinks(batch), torch.tensor(0.5, device=device)
    out = function(*_leading(batch), 700, 0.1, half, 99, sinks=sinks, q_len_per_req=q_len)
    batch.expected(scale=0.1, out_scale=0.5, window_left=99, sinks=sinks).check(out)


@DECODES
@pytest.mark.parametrize("q_lens", [[5, 5, 5], [35, 0, 2]], ids=["uniform", "ragged"])
def test_draft_masks(device, function, layout, q_lens):
    batch = Batch(device, q_lens, [90, 17, 5], layout=layout, storage="joint")
    mask = torch.rand(len(batch.q), 64, device=device) < 0.6
    options = {"mask": cases.packed(mask).view(torch.uint16), "q_len_per_req": max(q_lens)}
    if len(set(q_lens)) == 1:
        options["mask"] = options["mask"][:, :2].contiguous().view(3, 5, 2)
    elif function is xqa_batch_decode_with_kv_cache:
        options["q_cu_seq_lens"] = batch.indices["qo_indptr"]
    else:
        options |= {"cum_seq_lens_q": batch.indices["qo_indptr"], "max_q_len": 35}
        options["q_len_per_req"] = None
    out = function(*_leading(batch), 90, 0.1, **options)
    batch.expected(causal=False, scale=0.1, draft_mask=mask).check(out)


def test_trtllm_decode_outputs(device):
    batch = Batch(device, [1] * 2, [70, 9], layout="HND")
    scale = torch.tensor([0.1 * math.log2(math.e)], device=device)
    out, lse = trtllm_batch_decode_with_kv_cache(
        *_leading(batch), 70, bmm1_scale_log2=scale, out_dtype="float8_e4m3fn", return_lse=True
    )
    assert out.dtype == torch.float8_e4m3fn
    batch.expected(scale=0.1, lse_base2=True).check(out, lse)
    batch.kv, batch.values = batch.kv[0][:, None], batch.keys
    batch.expected(scale=1.0).check(trtllm_batch_decode_with_kv_cache(*_leading(batch), 70))


@pytest.mark.gpu
@DECODES
def test_a_replay_reads_new_lengths(function, layout):
    form = {"layout": layout, "pages": 300, "width": 260}
    live = Batch("cuda", [1, 1], [4096, 1], **form)
    arguments = _leading(live)
    with captured() as graph:
        out = function(*arguments, 4096, 0.1)
    step = Batch("cuda", [1, 1], [16, 4096], **form)
    live.load(step)
    graph.replay()
    step.expected(scale=0.1).check(out)


@pytest.mark.parametrize("causal", [True, False])
def test_context(device, causal):
    batch = Batch(device, Q_LENS, KV_LENS, layout="HND", storage="joint")
    sinks, indptr = cases.sinks(batch), batch.indices["qo_indptr"]
    result = trtllm_batch_context_with_kv_cache(
        *(*_leading(batch), 40, 300, 0.1, 0.5, 3, indptr, indptr, 30),
        sinks=sinks,
        causal=causal,
        return_lse=True,
    )
    options = {"scale": 0.1, "out_scale": 0.5, "window_left": 30, "sinks": sinks}
    batch.expected(causal, lse_base2=True, **options).check(*result)


def _fmha(batch, qkv, layout, **options):
    lens = torch.tensor(batch.kv_lens, device=batch.device)
    kv_indptr = torch.nn.functional.pad(lens.cumsum(0), (1, 0))
    workspace, qo_indptr = dirty_bytes(4 << 20, batch.device), batch.indices["qo_indptr"]
    sizes = 40, 300, 0.1, 0.5, 3
    return trtllm_fmha_v2_prefill(
        qkv, layout, workspace, lens, *sizes, qo_indptr, kv_indptr, **options
    )


def test_fmha_v2_on_unpaged_keys(device):
    batch = Batch(device, Q_LENS, Q_LENS, heads=(2, 2))
    q, k, v = batch.q, batch.keys, batch.values
    scales = {"scale": 0.1, "out_scale": 0.5}
    out = _fmha(batch, torch.stack([q, k, v], 1), "PACKED_QKV", mask_mode="padding")
    batch.expected(False, **scales).check(out)
    options = {"mask_mode": "chunked", "chunked_attention_size": 16}
    out = _fmha(batch, (q, torch.stack([k, v], 1)), "CONTIGUOUS_Q_KV", **options)
    batch.expected(chunk_size=16, **scales).check(out)
    options = {"pos_encoding_mode": "alibi", "logits_soft_cap_scale": 2.0}
    slopes = torch.tensor([2**-4, 2**-8], device=device)
    out = _fmha(batch, (q, k, v), "SEPARATE_Q_K_V", **options)
    batch.expected(alibi_slopes=slopes, soft_cap=2.0, **scales).check(out)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_fmha_v2_on_pages(device, layout):
    batch = Batch(device, Q_LENS, KV_LENS, layout=layout)
    table, name = batch.indices["page_table"], f"Q_PAGED_KV_{layout}"
    expected = batch.expected(scale=0.1, out_scale=0.5, window_left=30)
    options = {"block_tables": table, "window_left": 30}
    expected.check(_fmha(batch, (batch.q, torch.stack(batch.kv, 1)), name, **options))
    halves = tuple(torch.stack(batch.kv))
    options["block_tables"] = torch.stack([table, table + len(halves[0])], 1)
    expected.check(_fmha(batch, (batch.q, halves), name, **options))
    with pytest.raises(NotImplementedError, match="separate block_tables"):
        _fmha(batch, (batch.q, torch.stack(batch.kv, 1)), name, **options)
    options["block_tables"][1, 1, 0] += 1
    with raises_fault(device, "request 1"):
        _fmha(batch, (batch.q, halves), name, **options)


@pytest.mark.parametrize("form", ["elements", "tokens", "paged"])
def test_cudnn(device, form):
    keys = {"layout": "HND"} if form == "paged" else {"page_size": None, "table": "gaps"}
    batch = Batch(device, Q_LENS, KV_LENS, dim=72, storage="halves", **keys)
    indices = batch.indices
    options = {
        "actual_seq_lens_q": indices["qo_indptr"].diff().view(3, 1, 1, 1),
        "actual_seq_lens_kv": indices["kv_lens"].view(3, 1, 1, 1),
        "k_scale": torch.full((1, 1, 1, 1), 0.5, device=device),
    }
    if form == "paged":
        options["block_tables"] = indices["page_table"]
    else:
        steps = (batch.q.stride(0), batch.kv[0].stride(0)) if form == "elements" else (1, 1)
        options["batch_offsets_q"] = options["batch_offsets_o"] = indices["qo_indptr"] * steps[0]
        options["batch_offsets_k"] = options["batch_offsets_v"] = indices["kv_indptr"] * steps[1]
        options["batch_offsets_units"] = form
    arguments = batch.q, *batch.kv, 0.2, dirty_bytes(4 << 20, device)
    options |= {"max_token_per_sequence": 41, "max_sequence_kv": 300, "causal": True}
    out, lse = cudnn_batch_prefill_with_kv_cache(*arguments, return_lse=True, **options)
    is_row = torch.arange(41, device=device) < indices["qo_indptr"].diff()[:, None]
    batch.expected(scale=0.1).check(out, lse[is_row])
    assert lse[~is_row].eq(-math.inf).all()
    options["batch_offsets_stats"] = indices["qo_indptr"]
    out, lse = cudnn_batch_prefill_with_kv_cache(*arguments, return_lse=True, **options)
    batch.expected(scale=0.1).check(out, lse.view(-1, 8)[:48])
    assert cudnn_batch_prefill_with_kv_cache(*arguments, return_lse=False, **options)[1] is None


@pytest.mark.parametrize(
    "option",
    [
        {"uses_shared_paged_kv_idx": False},
        {"enable_block_sparse_attention": True},
        {"skip_softmax_threshold_scale_factor": 0.1},
        {"kv_cache_sf": (torch.ones(1), torch.ones(1))},
        {"sparse_top_k": 64},
        {"o_sf_scale": 2.0},
        {"out_dtype": "nvfp4"},
        {"out": flashinfer.utils.FP4Tensor(torch.ones(1), torch.ones(1))},
    ],
    ids=lambda option: next(iter(option)),
)
def test_refusals(option):
    batch = Batch("cpu", [1], [9], layout="HND")
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        trtllm_batch_decode_with_kv_cache(*_leading(batch), 9, **option)
