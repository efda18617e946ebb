"""FlashInfer's MLA names, called as the engines call them."""

import inspect
import math

import pytest
import torch

import flashinfer
from attention.batch import captured, dirty_bytes
from flashinfer.mla import BatchMLAPagedAttentionWrapper, trtllm_batch_decode_with_kv_cache_mla
from mla.batch import MIXED, Batch, Ranks, SparseBatch
from mla.reference import LATENT, SCALE

INDICES = ("qo_indptr", "kv_indptr", "page_table", "kv_lens")


def workspace(device):
    return dirty_bytes(4 << 20, device).view(torch.int8)


def plan_arguments(batch, causal=True):
    cache = batch.kv if isinstance(batch.kv, torch.Tensor) else batch.kv[0]
    sizes = batch.heads, LATENT, batch.q.shape[-1] - LATENT, batch.page_size
    return *map(batch.indices.get, INDICES), *sizes, causal, SCALE, batch.q.dtype, cache.dtype


def halves(tensor):
    return tensor[..., :LATENT], tensor[..., LATENT:]


def run(wrapper, batch, **options):
    result = batch.outputs()
    cache = halves(batch.kv) if isinstance(batch.kv, torch.Tensor) else batch.kv[:2]
    out, lse = wrapper.run(*halves(batch.q), *cache, result.out, result.lse, True, **options)
    assert out is result.out and lse is result.lse
    return result


def graph_wrapper(device, requests, pages, **options):
    sizes = requests + 1, requests + 1, pages, requests
    buffers = [torch.full((size,), -7, dtype=torch.int32, device=device) for size in sizes]
    return BatchMLAPagedAttentionWrapper(workspace(device), True, *buffers, **options)


def replayer(wrapper, batch):
    """A captured run on a GPU, and a plain one on the CPU."""
    if batch.device.type == "cpu":
        return lambda: run(wrapper, batch)
    with captured() as graph:
        result = run(wrapper, batch)
    return lambda: graph.replay() or result


def decode(batch, kv=None, **options):
    if "query" not in options:
        options["query"] = batch.q.unflatten(0, (len(batch.q_lens), -1))
    return trtllm_batch_decode_with_kv_cache_mla(
        kv_cache=batch.kv if kv is None else kv,
        workspace_buffer=workspace(batch.device),
        qk_nope_head_dim=128,
        block_tables=batch.indices["page_table"],
        seq_lens=batch.indices["kv_lens"],
        max_seq_len=max(batch.kv_lens),
        **{"kv_lora_rank": LATENT, "qk_rope_head_dim": 64, "bmm1_scale": SCALE} | options,
    )


def test_names_that_engines_probe():
    assert flashinfer.BatchMLAPagedAttentionWrapper is BatchMLAPagedAttentionWrapper
    function = flashinfer.decode.trtllm_batch_decode_with_kv_cache_mla
    assert function is flashinfer.mla.trtllm_batch_decode_with_kv_cache_mla
    assert "enable_dcp" in inspect.signature(function).parameters
    # Were it keyword-only, vLLM would go on to patch FlashInfer's own work items.
    parameters = inspect.signature(BatchMLAPagedAttentionWrapper.run).parameters
    assert parameters["ckv_scale_arr"].kind is not inspect.Parameter.KEYWORD_ONLY


@pytest.mark.parametrize("host_lengths", [False, True])
@pytest.mark.parametrize(("causal", "base_e", "rope"), [(True, False, 64), (False, True, 0)])
def test_wrapper(device, host_lengths, causal, base_e, rope):
    batch = Batch(device, *MIXED, table="csr_lens", host_lengths=host_lengths, rope=rope)
    wrapper = BatchMLAPagedAttentionWrapper(workspace(device), backend="fa3")
    wrapper.plan(*plan_arguments(batch, causal))
    expected = batch.expected(causal, lse_base2=not base_e)
    run(wrapper, batch, return_lse_base_on_e=base_e).check(expected)
    expected.check(wrapper.run(*halves(batch.q), *halves(batch.kv)))
    assert wrapper._kv_len_arr_buf.tolist() == batch.kv_lens
    assert wrapper._kv_len_arr_buf.device.type == device.type


def test_wrapper_grows_with_its_batches(device):
    wrapper = BatchMLAPagedAttentionWrapper(workspace(device))
    for requests, heads in ((2, 4), (300, 4), (3, 8)):
        batch = Batch(
            device, [1] * requests, [3] * requests, heads=heads, page_size=4, table="csr_lens"
        )
        wrapper.plan(*plan_arguments(batch))
        run(wrapper, batch).check(batch.expected(lse_base2=True))


@pytest.mark.parametrize("form", ["e4m3", "blocks"])
def test_wrapper_with_an_fp8_cache(device, form):
    batch = Batch(device, *MIXED, table="csr_lens", form=form)
    wrapper = BatchMLAPagedAttentionWrapper(workspace(device))
    wrapper.plan(*plan_arguments(batch))
    scales = {"ckv_scale": 0.5} if form == "e4m3" else {"ckv_scale_arr": batch.kv[2]}
    keys = batch.pool.keys.clone()
    keys[:, :LATENT] *= scales.get("ckv_scale", 1)
    keys[:, LATENT:] *= 2
    expected = batch.expected(keys=keys, lse_base2=True)
    run(wrapper, batch, kpe_scale=2.0, **scales).check(expected)


def test_wrapper_without_a_plan(device):
    batch = Batch(device, [1, 1], [70, 9])
    wrapper = BatchMLAPagedAttentionWrapper(workspace(device), backend="cutlass")
    tables = {"kv_len": batch.indices["kv_lens"], "page_table": batch.indices["page_table"]}
    result = run(wrapper, batch, o_scale=0.25, **tables)
    result.check(batch.expected(out_scale=4.0, lse_base2=True))
    with pytest.raises(ValueError, match="plan must be called first"):
        run(wrapper, batch)


def test_wrapper_pads_and_refuses_too_few_rows(device):
    wrapper = graph_wrapper(device, 90, 200)
    batch = Batch(device, [2] * 87, [5] * 87, heads=2, rows=180, table="csr_lens")
    wrapper.plan(*plan_arguments(batch))
    run(wrapper, batch).check(batch.expected(lse_base2=True))
    full = Batch(device, [2] * 90, [5] * 90, heads=2, table="csr_lens", host_lengths=True)
    wrapper.plan(*plan_arguments(full))
    with pytest.raises(ValueError, match="at least the 180 rows of the plan, got 174"):
        wrapper.run(*halves(full.q[:174]), *halves(full.kv))
    run(wrapper, full).check(full.expected(lse_base2=True))


def test_sglang_plans_a_replay_through_the_cached_module(device):
    shape = {"page_size": 1, "table": "csr_lens", "pages": 900, "host_lengths": True}
    batch = Batch(device, [1, 1, 1], [1, 1, 1], **shape)
    wrapper = graph_wrapper(device, 3, 900)
    wrapper.plan(*plan_arguments(batch, causal=False))
    replay = replayer(wrapper, batch)
    for lengths in ([500, 3, 70], [0, 300, 64]):
        step = Batch(device, [1, 1, 1], lengths, **shape)
        batch.q.copy_(step.q)
        batch.kv.copy_(step.kv)
        wrapper._kv_indices_buf[: sum(lengths)] = step.indices["page_table"]
        wrapper._causal, wrapper._page_size, wrapper._sm_scale = False, 1, SCALE
        wrapper._cached_module.plan(
            wrapper._float_workspace_buffer,
            wrapper._int_workspace_buffer,
            wrapper._pin_memory_int_workspace_buffer,
            *(step.indices[name] for name in ("qo_indptr", "kv_indptr", "kv_lens")),
            *(step.heads, LATENT, False),
        )
        replay().check(step.expected(False, lse_base2=True))


def test_ktransformers_plans_the_front_of_its_buffers(device):
    count = torch.zeros(1, dtype=torch.uint32, device=device)
    wrapper = graph_wrapper(device, 6, 40, bsz_tensor=count, backend="fa2")
    shape = {"table": "csr_lens", "rows": 8, "pages": 20}
    batch = Batch(device, [1] * 4, [9] * 4, **shape)
    replay = None
    for step in (batch, Batch(device, [5, 1], [200, 70], **shape)):
        arguments = list(plan_arguments(step))
        for i in (0, 1, 3):  # The tails are uninitialised.
            arguments[i] = torch.cat([arguments[i], arguments[i].new_full((2,), -99)])
        wrapper.plan(*arguments, torch.tensor([len(step.q_lens)], dtype=torch.int32, device=device))
        replay = replay or replayer(wrapper, batch)
        batch.q.copy_(step.q)
        batch.kv.copy_(step.kv)
        replay().check(step.expected(lse_base2=True))
        assert count.item() == len(step.q_lens)


def test_ktransformers_rebinds_the_page_ids(device):
    batch = Batch(device, [1, 2], [100, 200], table="csr_lens")
    arguments = list(plan_arguments(batch))
    arguments[2] = torch.zeros_like(arguments[2])
    wrapper = BatchMLAPagedAttentionWrapper(workspace(device))
    wrapper.plan(*arguments)
    wrapper._kv_indices_buf = batch.indices["page_table"]
    run(wrapper, batch).check(batch.expected(lse_base2=True))


def test_wrapper_refusals(device):
    batch = Batch(device, [1, 1], [70, 9], table="csr_lens")
    arguments = plan_arguments(batch)
    wrapper = graph_wrapper(device, 2, 3)
    wrapper.plan(*arguments)
    for index, value, error, match in (
        (2, arguments[2].repeat(2), ValueError, "kv_indices must fit the graph buffer"),
        (4, 8, ValueError, r"must stay \(16, 64\), got \(8, 64\)"),
        (5, 256, NotImplementedError, "head_dim_ckv=256"),
        (6, 32, NotImplementedError, "head_dim_kpe=32"),
        (12, True, NotImplementedError, "use_profiler"),
    ):
        with pytest.raises(error, match=match):
            wrapper.plan(*arguments[:index], value, *arguments[index + 1 :])
    with pytest.raises(ValueError, match="planned dtypes"):
        wrapper.run(*halves(batch.q.half()), *halves(batch.kv.half()))
    with pytest.raises(ValueError, match="kv_len_arr must be on"):
        BatchMLAPagedAttentionWrapper(workspace(device), True, *arguments[:3])
    run(wrapper, batch).check(batch.expected(lse_base2=True))


@pytest.mark.parametrize("hint", ["auto", "trtllm-gen", "cute-dsl"])
@pytest.mark.parametrize("q_len", [1, 3])
def test_function(device, q_len, hint):
    batch = Batch(device, [q_len] * 3, [300, 3, 64], page_size=32)
    out, lse = decode(batch, batch.kv[:, None], return_lse=True, backend=hint, bmm2_scale=0.5)
    assert out.shape == (3, q_len, 16, LATENT)
    batch.expected(out_scale=0.5, lse_base2=hint != "cute-dsl").check(out.flatten(0, 1), lse)


def test_function_with_fp8_device_scales_and_sinks(device):
    batch = Batch(device, [2, 2], [300, 64], form="e4m3")
    query = batch.q.to(torch.float8_e4m3fn)
    batch.q = query.to(batch.q.dtype)
    sinks = 4 + torch.randn(16, device=device)
    result = batch.outputs()
    decode(
        batch,
        query=query.unflatten(0, (2, 2)),
        bmm1_scale=torch.tensor([0.05], device=device),
        bmm2_scale=torch.tensor([2.0], device=device),
        sinks=[sinks],
        out=result.out.unflatten(0, (2, 2)),
        lse=result.lse.unflatten(0, (2, 2)),
    )
    result.check(batch.expected(scale=0.05, out_scale=2.0, sinks=sinks, lse_base2=True))


def test_function_with_ragged_or_unevenly_spaced_queries(device):
    batch = Batch(device, *MIXED)
    out = decode(batch, query=batch.q, cum_seq_lens_q=batch.indices["qo_indptr"], max_q_len=9)
    batch.expected().check(out)
    batch = Batch(device, [2, 2, 2], [70, 9, 2])
    query = batch.q.new_full((3, 3, 16, 576), math.nan)[:, :2]
    query.copy_(batch.q.unflatten(0, (3, 2)))
    batch.expected().check(decode(batch, query=query).flatten(0, 1))


@pytest.mark.parametrize("form", ["joint", "packed"])
@pytest.mark.parametrize("lengths", ["none", "requests", "queries", "ragged", "top_k_lens"])
def test_sparse_function(device, form, lengths):
    batch = SparseBatch(device, 6, 96, form=form)
    query, table = batch.q.unflatten(0, (3, 2)), batch.slots.unflatten(0, (3, 2))
    counts = torch.tensor([5000, 5000, 40, 40, 0, 0], dtype=torch.int32, device=device)
    seq_lens, options = {"requests": counts[::2], "queries": counts.view(3, 2)}.get(lengths), {}
    if lengths == "ragged":
        query, table, seq_lens = batch.q, batch.slots, counts[::2]
        options["cum_seq_lens_q"] = counts.new_tensor([0, 1, 4, 6])
        counts = seq_lens[[0, 1, 1, 1, 2, 2]]
    elif lengths == "top_k_lens":
        options["sparse_mla_top_k_lens"] = counts
    out, lse = trtllm_batch_decode_with_kv_cache_mla(
        *(query, batch.kv[:, None], workspace(device), 128, LATENT, 64, table, seq_lens, 5000, 96),
        bmm1_scale=SCALE,
        return_lse=True,
        **options,
    )
    expected = batch.expected(None if lengths == "none" else counts, lse_base2=True)
    expected.check(out.flatten(0, -3), lse)


@pytest.mark.parametrize("world", [1, 4])
def test_function_with_dcp(device, world):
    whole = Batch(device, [3] * 3, [200, 3, 66])
    ranks = Ranks(whole, world)
    for rank, local in enumerate(ranks.batches):
        out, lse = decode(
            local,
            return_lse=True,
            enable_dcp=True,
            cp_world=world,
            cp_rank=rank,
            causal_seqlens_kv_global=whole.indices["kv_lens"],
        )
        ranks.expected(rank).check(out.flatten(0, 1), lse)


def test_function_refusals(device):
    batch = Batch(device, [1, 1], [70, 9])
    bounds = batch.indices["kv_lens"]
    dcp = {"enable_dcp": True, "cp_world": 2, "return_lse": True}
    dcp["causal_seqlens_kv_global"] = bounds
    for options, error, match in (
        ({"kv_lora_rank": 256}, NotImplementedError, "kv_lora_rank=256"),
        ({"qk_rope_head_dim": 0}, ValueError, "512 wide"),
        ({"skip_softmax_threshold_scale_factor": 1.0}, NotImplementedError, "skip_softmax"),
        ({"uses_shared_paged_kv_idx": False}, NotImplementedError, "uses_shared_paged_kv_idx"),
        ({"sparse_mla_top_k_lens": bounds}, ValueError, "needs a positive sparse_mla_top_k"),
        ({"sparse_mla_top_k": 64}, ValueError, "64 slots a query"),
        ({"cp_world": 2}, ValueError, "need enable_dcp"),
        (dcp | {"return_lse": False}, ValueError, "return_lse"),
        (dcp | {"sinks": torch.zeros(16, device=device)}, ValueError, "sinks"),
        (dcp | {"query": batch.q}, ValueError, "4 axes"),
        (dcp | {"backend": "xqa"}, ValueError, "backend"),
        (dcp | {"cp_rank": 2}, ValueError, "dcp_rank must be from 0 to 1"),
        (dcp | {"causal_seqlens_kv_global": None}, ValueError, "causal_seqlens_kv_global"),
        (dcp | {"causal_seqlens_kv_global": bounds[:1]}, ValueError, r"shape \[2\]"),
    ):
        with pytest.raises(error, match=match):
            decode(batch, **options)


def test_append_paged_mla_kv_cache(device):
    batch = Batch(device, [1, 1], [70, 9], page_size=16, table="csr", form="split", poison=0)
    indptr, last = batch.indices["kv_indptr"], batch.indices["last_page_lens"]
    lengths = flashinfer.get_seq_lens(indptr, last, 16)
    places = flashinfer.get_batch_indices_positions(indptr.new_tensor([0, 70, 79]), lengths, 79)
    caches = [torch.zeros_like(cache) for cache in batch.kv]
    tokens = halves(batch.pool.keys.bfloat16())
    flashinfer.append_paged_mla_kv_cache(
        *tokens, *places, *caches, batch.indices["page_table"], indptr, last
    )
    assert all(map(torch.equal, caches, batch.kv))


def test_concat_mla_k(device):
    k_nope, k_rope = torch.randn(5, 128, 128, device=device), torch.randn(5, 1, 64, device=device)
    k = torch.full((5, 128, 192), math.nan, device=device).bfloat16()
    flashinfer.concat_ops.concat_mla_k(k, k_nope.bfloat16(), k_rope.bfloat16())
    assert torch.equal(k, torch.cat([k_nope, k_rope.expand(-1, 128, -1)], -1).bfloat16())
