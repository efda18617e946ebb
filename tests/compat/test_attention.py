"""The attention wrappers and single-request functions give the reference's results."""

import logging

import pytest
import torch

import flashinfer
import octavo
from attention.batch import Batch, Outputs, busy_gpu, captured, dirty_bytes
from compat.wrappers import (
    CLASSES,
    INDICES,
    KINDS,
    PAGED_KINDS,
    PREFILL_KINDS,
    graph_wrapper,
    inputs,
    make_batch,
    make_wrapper,
    plan,
    verify,
)

PLACES = pytest.mark.parametrize("on_host", [False, True], ids=["device", "host"])


def _to_host(batch):
    batch.indices = {name: tensor.cpu() for name, tensor in batch.indices.items()}


@KINDS
@PLACES
@pytest.mark.parametrize(("layout", "dtype"), [("NHD", torch.bfloat16), ("HND", torch.float16)])
def test_plan_and_run(device, kind, layout, dtype, on_host):
    storage = "pair" if kind == "ragged" else "joint"
    batch = make_batch(kind, device, layout=layout, dtype=dtype, storage=storage)
    if on_host:
        _to_host(batch)
    name = str(dtype).removeprefix("torch.")
    wrapper = plan(kind, make_wrapper(kind, device, layout), batch, q_data_type=name)
    expected = batch.expected(causal=False, lse_base2=True)
    expected.check(wrapper.run(*inputs(kind, batch)))
    expected.check(*wrapper.run_return_lse(*inputs(kind, batch)))
    given = Outputs(batch.q)
    assert wrapper.run(*inputs(kind, batch), out=given.out, lse=given.lse) is given.out
    given.check(expected)


@PREFILL_KINDS
def test_causal(device, kind):
    batch = make_batch(kind, device)
    verify(kind, plan(kind, make_wrapper(kind, device), batch, causal=True), batch, causal=True)


@pytest.mark.parametrize("q_len", [3, 8])
def test_decode_of_several_queries_is_causal(device, q_len):
    batch = make_batch("decode", device, q_len=q_len)
    wrapper = plan("decode", make_wrapper("decode", device), batch, q_len_per_req=q_len)
    verify("decode", wrapper, batch, causal=True)
    with pytest.raises(ValueError, match=f"q_len_per_req must be the plan's, {q_len}, got 1"):
        wrapper.run(batch.q, batch.kv, q_len_per_req=1)


@KINDS
@pytest.mark.parametrize("sm_scale", [None, 0.3])
def test_scales(device, kind, sm_scale):
    batch = make_batch(kind, device)
    wrapper = plan(kind, make_wrapper(kind, device), batch, sm_scale=sm_scale)
    verify(kind, wrapper, batch, scale=sm_scale)
    scales = {"q_scale": 3.0, "k_scale": 0.25, "v_scale": 0.5}
    result = wrapper.run(*inputs(kind, batch), **scales, return_lse=True)
    scale = 0.75 * (sm_scale or 128**-0.5)
    expected = batch.expected(False, scale=scale, out_scale=0.5, lse_base2=True)
    expected.check(*result)
    tensors = {"k_scale": batch.q.new_full((2, 1), 0.75), "v_scale": batch.q.new_tensor(0.5)}
    expected.check(wrapper.run(*inputs(kind, batch), **tensors))


@KINDS
def test_forward_replaces_the_options_of_the_plan(device, kind):
    batch = make_batch(kind, device)
    mask = {} if kind == "decode" else {"causal": True}
    wrapper = plan(kind, make_wrapper(kind, device), batch, sm_scale=0.3, **mask)
    assert type(wrapper).begin_forward is type(wrapper).plan
    batch.expected(causal=False).check(wrapper.forward(*inputs(kind, batch)))
    plan(kind, wrapper, batch)
    options = {"sm_scale": 0.2, "logits_soft_cap": 0.0, **mask}
    expected = batch.expected(causal=True, scale=0.2, lse_base2=True)
    expected.check(wrapper.forward(*inputs(kind, batch), **options))
    expected.check(*wrapper.forward_return_lse(*inputs(kind, batch), **options))
    wrapper.end_forward()
    expected.check(wrapper.run(*inputs(kind, batch)))


@PAGED_KINDS
def test_pages_of_one_in_a_cache_without_a_token_axis(device, kind):
    batch = make_batch(kind, device, page_size=1)
    batch.kv = tuple(side[:, 0] for side in batch.kv)
    verify(kind, plan(kind, make_wrapper(kind, device), batch), batch)


def _block_tables(batch):
    ids, indptr = batch.indices["page_table"], batch.indices["kv_indptr"]
    return torch.nn.utils.rnn.pad_sequence(ids.split(indptr.diff().tolist()), True, -1)


@PAGED_KINDS
@pytest.mark.parametrize("lengths", [None, torch.int64, torch.uint32])
def test_block_tables_replace_the_page_ids(device, kind, lengths):
    batch = make_batch(kind, device)
    table = _block_tables(batch)
    batch.indices["page_table"].fill_(-1)
    seq_lens = lengths and torch.tensor(batch.kv_lens, dtype=lengths)
    wrapper = make_wrapper(kind, device, backend="trtllm-gen")
    plan(kind, wrapper, batch, block_tables=table, seq_lens=seq_lens)
    assert wrapper._block_tables is table
    with pytest.raises(ValueError, match="block_tables must be on"):
        plan(kind, wrapper, batch, block_tables=table.to("meta"))
    verify(kind, wrapper, batch)


@PAGED_KINDS
def test_other_back_ends_read_the_csr_table(device, kind):
    batch = make_batch(kind, device)
    stale = _block_tables(batch).fill_(-1)
    wrapper = plan(kind, make_wrapper(kind, device), batch, block_tables=stale)
    assert wrapper._block_tables is None
    verify(kind, wrapper, batch)


@PAGED_KINDS
def test_graph_mode_refuses_a_plan_that_a_replay_would_misread(device, kind):
    batch = make_batch(kind, device)
    table = _block_tables(batch)
    wrapper, _ = graph_wrapper(kind, device, requests=4, pages=40)
    wrapper._backend = "trtllm-gen"
    plan(kind, wrapper, batch, block_tables=table)
    for other in (table.clone(), None):
        with pytest.raises(ValueError, match="block_tables must be the same buffer"):
            plan(kind, wrapper, batch, block_tables=other)
    with pytest.raises(ValueError, match=r"must stay \(8, 2, 128"):
        plan(kind, wrapper, make_batch(kind, device, heads=(4, 2)), block_tables=table)
    shorter = make_batch(kind, device, [1, 1, 1, 1])
    shorter.indices["kv_indptr"] = torch.arange(9, device=device)
    with pytest.raises(ValueError, match=r"indptr must have shape \[5\], got \[9\]"):
        plan(kind, wrapper, shorter, block_tables=table, seq_lens=torch.ones(4, dtype=torch.int32))
    verify(kind, wrapper, batch)


@PAGED_KINDS
def test_graph_mode_refuses_the_heads_of_a_first_plan_that_failed(kind):
    wrapper, _ = graph_wrapper(kind, "cpu", requests=4, pages=40)
    with pytest.raises(ValueError, match="must fit the graph buffer"):
        plan(kind, wrapper, make_batch(kind, "cpu", [900], heads=(4, 2)))
    plan(kind, wrapper, make_batch(kind, "cpu"))
    with pytest.raises(ValueError, match=r"must stay \(8, 2, 128"):
        plan(kind, wrapper, make_batch(kind, "cpu", heads=(4, 2)))


def test_extra_rows_are_not_taken_for_padding_where_flashinfer_reads_more_queries(device):
    batch = make_batch("decode", device, rows=8)
    wrapper = plan("decode", make_wrapper("decode", device, backend="trtllm-gen"), batch)
    with pytest.raises(ValueError, match="the 4 rows of the plan, got 8"):
        wrapper.run(batch.q, batch.kv)
    batch.expected().check(wrapper.run(batch.q, batch.kv, q_len_per_req=1))


@pytest.mark.gpu
def test_buffers_keep_host_lengths_that_the_caller_overwrites():
    batch = make_batch("decode", "cuda", host_lengths=True)
    wrapper = plan("decode", make_wrapper("decode", "cuda"), batch)
    indptr = batch.indices["kv_indptr"].tolist()
    batch.indices["kv_indptr"].zero_()
    assert wrapper._paged_kv_indptr_buf.tolist() == indptr


@KINDS
def test_one_wrapper_serves_any_batch_size_and_any_heads(device, kind):
    wrapper = make_wrapper(kind, device)
    for count, heads in [(3, (2, 1)), (300, (2, 1)), (0, (2, 1)), (5, (6, 2)), (700, (2, 1))]:
        batch = make_batch(kind, device, [9] * count, heads=heads, dim=64)
        verify(kind, plan(kind, wrapper, batch), batch)


def test_wrappers_share_their_workspaces(device):
    floats = dirty_bytes(1 << 20, device).view(torch.float32)
    steps = [(kind, CLASSES[kind](floats), make_batch(kind, device, [3000, 9])) for kind in CLASSES]
    for kind, wrapper, batch in steps:
        wrapper._int_workspace_buffer = steps[0][1]._int_workspace_buffer
        plan(kind, wrapper, batch)
    for step in steps:
        floats.fill_(torch.nan)
        verify(*step)


def test_reset_workspace_buffer(device):
    batch = make_batch("decode", device, [5000], heads=(4, 1))
    wrapper = plan("decode", make_wrapper("decode", device), batch)
    old = wrapper._float_workspace_buffer
    wrapper.reset_workspace_buffer(dirty_bytes(1 << 20, device), dirty_bytes(16, device))
    verify("decode", plan("decode", wrapper, batch), batch)
    assert (old == 0xFF).all()


@PLACES
def test_attributes_that_engines_use(device, on_host):
    batch = make_batch("paged", device)
    wanted = [batch.indices[name] for name in INDICES["paged"]]
    if on_host:
        _to_host(batch)
    w = plan(
        "paged", make_wrapper("paged", device, backend="fa2"), batch, causal=True, sm_scale=0.1
    )
    assert (w._window_left, w._logits_soft_cap, w._sm_scale, w._causal) == (-1, 0.0, 0.1, True)
    assert (w._backend, w.is_cuda_graph_enabled, w.device) == ("fa2", False, batch.q.device)
    names = "_qo_indptr", "_paged_kv_indptr", "_paged_kv_indices", "_paged_kv_last_page_len"
    for name, tensor in zip(names, wanted, strict=True):
        assert torch.equal(getattr(w, f"{name}_buf"), tensor)
    ids = w._paged_kv_indices_buf
    w._paged_kv_indices_buf = ids.clone()
    ids.fill_(-1)
    verify("paged", w, batch, causal=True, scale=0.1)


@KINDS
@PLACES
@pytest.mark.parametrize("count", [6, 4])
def test_graph_mode_fills_the_front_of_the_buffers(device, kind, on_host, count):
    wrapper, buffers = graph_wrapper(kind, device, requests=6, pages=50)
    batch = make_batch(kind, device, [70] * count)
    if on_host:
        _to_host(batch)
    plan(kind, wrapper, batch)
    for name, buffer in buffers.items():
        given = batch.indices[name]
        rest = int(given[-1]) if name == "kv_indptr" and kind != "ragged" else -9
        assert buffer.tolist() == given.tolist() + [rest] * (len(buffer) - len(given))
        given.fill_(-1)
    verify(kind, wrapper, batch)


@PAGED_KINDS
def test_graph_mode_reads_page_ids_from_the_buffer(device, kind):
    wrapper, buffers = graph_wrapper(kind, device, requests=4, pages=50)
    batch = make_batch(kind, device)
    ids, batch.indices["page_table"] = batch.indices["page_table"], buffers["page_table"]
    plan(kind, wrapper, batch)
    buffers["page_table"][: len(ids)] = ids
    verify(kind, wrapper, batch)


@PAGED_KINDS
@pytest.mark.parametrize(("kv_lens", "words"), [([1] * 5, "4 requests, got 5"), ([900], "got 57")])
def test_graph_mode_refuses_what_does_not_fit(device, kind, kv_lens, words):
    wrapper, _ = graph_wrapper(kind, device, requests=4, pages=50)
    batch = make_batch(kind, device)
    plan(kind, wrapper, batch)
    with pytest.raises(ValueError, match=words):
        plan(kind, wrapper, make_batch(kind, device, kv_lens))
    verify(kind, wrapper, batch)


def test_the_graph_decode_class(device):
    batch = make_batch("decode", device, layout="HND")
    buffers = [torch.empty_like(batch.indices[name]) for name in INDICES["decode"]]
    cls, workspace = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper, dirty_bytes(0, device)
    wrapper = cls(workspace, *buffers, "HND", use_tensor_cores=True)
    assert wrapper.is_cuda_graph_enabled and wrapper.use_tensor_cores
    verify("decode", plan("decode", wrapper, batch), batch)
    with pytest.raises(ValueError, match="paged_kv_indices_buffer must be a vector"):
        cls(workspace, buffers[0], None, buffers[2])
    with pytest.raises(ValueError, match="last_page_len_buffer must have 4 elements, got 3"):
        cls(workspace, *buffers[:2], buffers[2][1:])


@pytest.mark.gpu
@KINDS
@PLACES
def test_a_captured_run_follows_later_plans(kind, on_host):
    room = {"rows": 60, "pages": 4200 if kind == "ragged" else 300}
    wrapper, _ = graph_wrapper(kind, "cuda", requests=4, pages=300)
    live = make_batch(kind, "cuda", [1, 1], q_len=1, **room)
    plan(kind, wrapper, live)
    result = Outputs(live.q)
    with captured() as graph:
        wrapper.run(*inputs(kind, live), out=result.out, lse=result.lse)
    for kv_lens in ([4096, 1], [16, 4096], [5, 900, 0, 33], [7]):
        step = make_batch(kind, "cuda", kv_lens, **room)
        if on_host:
            _to_host(step)
        plan(kind, wrapper, step)
        step.indices = {}
        live.load(step)
        result.poison()
        graph.replay()
        result.check(step.expected(causal=False, lse_base2=True))


@pytest.mark.gpu
def test_state_that_a_graph_reads_outlives_growth():
    small, large = (make_batch("decode", "cuda", [40] * count) for count in (2, 600))
    wrapper, result = plan("decode", make_wrapper("decode", "cuda"), small), Outputs(small.q)
    with captured() as graph:
        wrapper.run(small.q, small.kv, out=result.out, lse=result.lse)
    verify("decode", plan("decode", wrapper, large), large)
    _would_take_freed_memory = [dirty_bytes(1 << (9 + i % 12), "cuda") for i in range(240)]
    graph.replay()
    result.check(small.expected(lse_base2=True))


@pytest.mark.gpu
@KINDS
@PLACES
@pytest.mark.parametrize("graph_mode", [False, True])
def test_plan_does_not_wait_for_the_gpu(kind, on_host, graph_mode):
    batch = make_batch(kind, "cuda", [1024] * 1024, heads=(1, 1), dim=8)
    if on_host:
        _to_host(batch)
    wrapper = make_wrapper(kind, "cuda")
    if graph_mode:
        wrapper = graph_wrapper(kind, "cuda", requests=1024, pages=1 << 17)[0]
    plan(kind, wrapper, batch)
    with busy_gpu():
        plan(kind, wrapper, batch)


def _after_a_fault():
    wrapper, bad = make_wrapper("decode", "cuda"), make_batch("decode", "cuda")
    bad.indices["page_table"][0] = -5
    plan("decode", wrapper, bad).run(bad.q, bad.kv)
    torch.cuda.synchronize()
    return wrapper, make_batch("decode", "cuda", [40, 7])


@pytest.mark.gpu
def test_a_fault_is_logged_and_the_plan_takes_effect(caplog):
    wrapper, batch = _after_a_fault()
    verify("decode", plan("decode", wrapper, batch), batch)
    [(logger, level, text)] = caplog.record_tuples
    assert (logger, level) == ("flashinfer", logging.ERROR) and "request 0" in text and "-5" in text
    octavo.check()


@pytest.mark.gpu
def test_strict_mode_raises_a_fault(monkeypatch):
    monkeypatch.setenv("OCTAVO_STRICT", "1")
    wrapper, batch = _after_a_fault()
    with pytest.raises(ValueError, match=r"request 0.*got -5"):
        plan("decode", wrapper, batch)
    verify("decode", plan("decode", wrapper, batch), batch)


@pytest.mark.gpu
def test_a_plan_logs_the_faults_of_other_functions(caplog):
    batch = make_batch("decode", "cuda")
    token = batch.keys[:1]
    octavo.append_kv(token, token, batch.kv, slots=torch.tensor([-7], device="cuda"))
    torch.cuda.synchronize()
    verify("decode", plan("decode", make_wrapper("decode", "cuda"), batch), batch)
    [(_, level, text)] = caplog.record_tuples
    assert level == logging.ERROR and "slot" in text and "-7" in text


def _unpaged(batch, layout):
    return (t.transpose(0, 1) if layout == "HND" else t for t in (batch.keys, batch.values))


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_single_decode(device, layout):
    batch = Batch(device, [1], [1500])
    arguments = (batch.q[0], *_unpaged(batch, layout), layout)
    batch.expected().check(flashinfer.single_decode_with_kv_cache(*arguments)[None])
    out, lse = flashinfer.single_decode_with_kv_cache(
        *arguments, q_scale=3.0, k_scale=0.25, v_scale=0.5, sm_scale=0.2, return_lse=True
    )
    batch.expected(scale=0.15, out_scale=0.5, lse_base2=True).check(out[None], lse[None])


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_single_prefill(device, layout):
    batch = Batch(device, [70], [200])
    arguments = (batch.q, *_unpaged(batch, layout))
    out = flashinfer.single_prefill_with_kv_cache(*arguments, kv_layout=layout)
    batch.expected(causal=False).check(out)
    options = {"causal": True, "k_scale": 0.25, "v_scale": 0.5, "sm_scale": 0.2}
    result = flashinfer.single_prefill_with_kv_cache_return_lse(
        *arguments, o_dtype=batch.q.dtype, kv_layout=layout, **options
    )
    batch.expected(scale=0.05, out_scale=0.5, lse_base2=True).check(*result)
