"""The calls that engines make around a CUDA graph: capture once, then refill buffers and replay.

On the CPU a replay calls the captured function again.
"""

import functools
import sys
import types

import pytest
import torch

import flashinfer
from attention import cases
from attention.batch import Batch, dirty_bytes
from compat.wrappers import INDICES, replayable
from layers import reference

DTYPE = torch.bfloat16


def _ints(size, device, fill=0):
    return torch.full((size,), fill, dtype=torch.int32, device=device)


def _step(device, q_lens, kv_lens, **form):
    return Batch(device, q_lens, kv_lens, **{"table": "csr", "page_size": 1, "pages": 3000} | form)


def _load_data(live, step):
    for mine, theirs in zip((live.q, *live.kv), (step.q, *step.kv), strict=True):
        mine[: len(theirs)] = theirs


def test_sglang_decode(device):
    """One wrapper for each batch size, all over the same buffers, which the engine fills."""
    indptr, ids, ones = _ints(5, device), _ints(3000, device), _ints(4, device, 1)
    workspace, live = dirty_bytes(4 << 20, device), _step(device, [1] * 4, [1] * 4)
    sizes, options = (8, 2, 128, 1), {"data_type": DTYPE, "q_data_type": DTYPE}

    def fill(step):
        count = len(step.q_lens)
        indptr[: count + 1] = step.indices["kv_indptr"]
        ids[: sum(step.kv_lens)] = step.indices["page_table"]
        _load_data(live, step)
        return indptr[: count + 1], ids, ones[:count]

    graphs = {}
    for count in (4, 2):
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, "NHD", True, True, indptr[: count + 1], ids, ones[:count], "fa2"
        )
        wrapper.begin_forward(*fill(_step(device, [1] * count, [1] * count)), *sizes, **options)
        wrapper.begin_forward = functools.partial(flashinfer.fast_decode_plan, wrapper)
        cache = tuple(side[:, 0] for side in live.kv)
        forward = functools.partial(wrapper.forward, sm_scale=0.1, logits_soft_cap=3.0)
        graphs[count] = wrapper, replayable(device, forward, live.q[:count], cache)
    for kv_lens in ([2000, 3], [5, 900, 1, 1], [17, 2500]):
        step = _step(device, [1] * len(kv_lens), kv_lens)
        wrapper, replay = graphs[len(kv_lens)]
        on_host = step.indices["kv_indptr"].cpu()
        wrapper.begin_forward(*fill(step), *sizes, global_override_indptr_cpu=on_host, **options)
        step.expected(scale=0.1, soft_cap=3.0).check(replay())


def test_vllm_decode(device):
    """Lengths come from the host, and `plan` is called only once."""
    live = _step(device, [1] * 3, [1, 1, 1], page_size=16, pages=200, storage="halves")
    buffers = _ints(4, device), _ints(200, device), _ints(3, device)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        dirty_bytes(4 << 20, device), "NHD", True, True, *buffers
    )
    options = {"sm_scale": 0.1, "window_left": 99, "q_data_type": DTYPE, "fixed_split_size": -1}
    wrapper.plan(*(live.indices[name] for name in INDICES["decode"]), 8, 2, 128, 16, **options)
    out, scales = torch.empty_like(live.q), {"q_scale": 1.0, "k_scale": 1.0, "v_scale": 0.5}
    replay = replayable(device, wrapper.run, live.q, live.kv, out=out, **scales)
    for kv_lens in ([2000, 3, 0], [5, 900, 33]):
        step = _step(device, [1] * 3, kv_lens, page_size=16, pages=200)
        indptr, ids, last = (step.indices[name] for name in INDICES["decode"])
        buffers[1][: len(ids)] = ids
        _load_data(live, step)
        flashinfer.decode.fast_decode_plan(
            wrapper, indptr.cpu(), buffers[1][: len(ids)], last.cpu(), 8, 2, 128, 16, **options
        )
        assert (wrapper._window_left, wrapper._logits_soft_cap, wrapper._sm_scale) == (99, 0, 0.1)
        step.expected(scale=0.1, window_left=99, v_scale=0.5).check(replay())


def test_fast_decode_plan_outside_graph_mode(device):
    step = _step(device, [1, 1], [70, 9])
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(dirty_bytes(1 << 20, device))
    indices = (step.indices[name] for name in INDICES["decode"])
    flashinfer.fast_decode_plan(wrapper, *indices, 8, 2, 128, 1, data_type=DTYPE)
    step.expected().check(wrapper.run(step.q, step.kv))


@pytest.mark.parametrize("is_tree", [False, True], ids=["draft_extend", "verify"])
def test_sglang_prefill(device, is_tree):
    """The engine fills the wrapper's buffers, a tree's bits too, and calls its compiled module."""
    live = _step(device, [4] * 3, [4] * 3)
    buffers = [_ints(size, device) for size in (4, 4, 3000, 3)]
    if is_tree:
        buffers += [torch.zeros(2000, dtype=torch.uint8, device=device), _ints(4, device)]
    w = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
        dirty_bytes(4 << 20, device), "NHD", True, *buffers, backend="fa2"
    )
    assert w._cached_module is None
    mask = cases.random_mask(live) if is_tree else None
    indices = (live.indices[name] for name in INDICES["paged"])
    w.begin_forward(*indices, 8, 2, 128, 1, q_data_type=DTYPE, custom_mask=mask, uniform_q_len=4)
    replay = replayable(device, w.forward, live.q, live.kv, causal=True, sm_scale=0.1)
    for kv_lens in ([2000, 5, 4], [9, 700, 33]):
        step = _step(device, [4] * 3, kv_lens)
        qo_indptr, indptr, ids, last = (step.indices[name] for name in INDICES["paged"])
        _load_data(live, step)
        w._max_total_num_rows = w._max_total_num_rows or 12
        w._qo_indptr_buf.copy_(qo_indptr)
        w._paged_kv_indptr_buf.copy_(indptr)
        w._paged_kv_last_page_len_buf.copy_(last)
        w._paged_kv_indices_buf[: len(ids)].copy_(ids)
        if is_tree:
            mask = cases.random_mask(step, "flat_bits")
            w._custom_mask_buf[: len(mask)] = mask
        w._cached_o_data_type = w._block_tables = None
        w._plan_info = w._cached_module.plan(
            *(w._float_workspace_buffer, w._int_workspace_buffer),
            *(w._pin_memory_int_workspace_buffer, qo_indptr.cpu(), indptr.cpu()),
            *(torch.tensor(kv_lens), 12, 3, 8, 2, 1, True, 128, 128, False, -1, -1, False, 0, 0),
        )
        step.expected(not is_tree, scale=0.1, mask=mask).check(replay())


def _cut_new_tokens(step):
    """Takes each request's last keys and values out of the cache, for the engine to append."""
    ends = torch.tensor(step.kv_lens).cumsum(0).tolist()
    rows = [
        row for end, new in zip(ends, step.q_lens, strict=True) for row in range(end - new, end)
    ]
    slots = torch.from_numpy(step._slots[rows])
    for side in step.kv.unbind(1) if isinstance(step.kv, torch.Tensor) else step.kv:
        tokens = side.transpose(1, 2) if step.layout == "HND" else side
        tokens[slots // step.page_size, slots % step.page_size] = torch.nan
    return step.keys[rows], step.values[rows]


@pytest.mark.parametrize("backend", ["fa2", "trtllm-gen"])
def test_tensorrt_llm_with_a_pool_for_each_window(device, backend, monkeypatch):
    """Each layer swaps its pool's page ids into one buffer. No plan comes before a replay."""
    if backend == "fa2":
        monkeypatch.setitem(sys.modules, "tensorrt_llm", types.ModuleType("tensorrt_llm"))
    windows, form = {31: 90, -1: 200}, {"page_size": 16, "layout": "HND", "storage": "joint"}
    indptr, ids, last = _ints(4, device), _ints(200, device), _ints(3, device)
    places, workspace = _ints(6, device).view(2, 3), dirty_bytes(4 << 20, device)
    layers = {
        window: types.SimpleNamespace(
            live=_step(device, [1] * 3, [1] * 3, pages=pages, **form),
            ids=_ints(200, device),
            new=torch.empty(2, 3, 2, 128, dtype=DTYPE, device=device),
            wrapper=flashinfer.BatchDecodeWithPagedKVCacheWrapper(
                workspace, "HND", True, True, indptr, ids, last, backend
            ),
        )
        for window, pages in windows.items()
    }

    def prepare(kv_lens):
        steps = {w: _step(device, [1] * 3, kv_lens, pages=windows[w], **form) for w in windows}
        for window, step in steps.items():
            layer = layers[window]
            layer.new.copy_(torch.stack(_cut_new_tokens(step)))
            step.free_pages_behind(window)
            layer.live.q.copy_(step.q)
            layer.live.kv.copy_(step.kv)
            layer.ids[: len(step.indices["page_table"])] = step.indices["page_table"]
        indptr.copy_(step.indices["kv_indptr"])
        last.copy_(step.indices["last_page_lens"])
        lens = flashinfer.get_seq_lens(indptr, last, 16)
        found = flashinfer.get_batch_indices_positions(step.indices["qo_indptr"], lens, 3)
        places.copy_(torch.stack(found))
        return steps, len(step.indices["page_table"])

    def model():
        outs = {}
        for window, layer in layers.items():
            ids.copy_(layer.ids)
            cache = layer.live.kv
            table = ids[:num_pages], indptr, last
            flashinfer.append_paged_kv_cache(*layer.new, *places, cache, *table, "HND")
            outs[window] = layer.wrapper.run(layer.live.q, cache)
        return outs

    _, num_pages = prepare([1, 1, 1])  # A graph keeps this length.
    for window, layer in layers.items():
        layer.wrapper.plan(
            indptr.clone(), ids[:3], last, 8, 2, 128, 16, window_left=window, q_data_type=DTYPE
        )
        assert layer.wrapper._backend == backend
    replay = replayable(device, model)
    for kv_lens in ([1000, 3, 40], [17, 900, 33]):
        steps, num_pages = prepare(kv_lens)
        for window, out in replay().items():
            steps[window].expected(window_left=window).check(out)


def test_tensorrt_llm_rewrites_the_block_table_and_its_lengths(device):
    form = {"page_size": 16, "pages": 200}
    live = _step(device, [1] * 3, [1, 1, 1], **form)
    indices = [live.indices[name] for name in INDICES["decode"]]
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        dirty_bytes(4 << 20, device), "NHD", True, True, *indices, "trtllm-gen"
    )
    table = indices[1][:, None].repeat(1, 70)
    wrapper.plan(*indices, 8, 2, 128, 16, q_data_type=DTYPE, block_tables=table)
    replay = replayable(device, wrapper.run, live.q, live.kv)
    step = _step(device, [1] * 3, [1000, 40, 0], table="dense", width=70, **form)
    _load_data(live, step)
    wrapper._block_tables.copy_(step.indices["page_table"])
    wrapper._kv_lens_buffer[:3].copy_(step.indices["kv_lens"])
    step.expected().check(replay())


def _normed(x, weight):
    return reference.norm(x, weight)[0].to(DTYPE)


def test_ktransformers_qwen3_moe_step(device):
    """One graph serves every batch size, over buffers whose tails were never written."""
    rows, form = 40, {"page_size": 256, "pages": 20}
    buffers = [_ints(size, device, -77) for size in (6, 6, 20, 5)]
    qo_indptr, indptr, ids, last = buffers
    requests, tokens = _ints(1, device), _ints(1, device)
    unsigned_tokens = tokens.view(torch.uint32)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
        dirty_bytes(4 << 20, device), "NHD", True, *buffers, backend="fa2"
    )
    live = _step(device, [1], [1], rows=rows, **form)
    new = torch.empty(2, rows, 2, 128, dtype=DTYPE, device=device)
    q_weight, weight = (1 + torch.rand(n, device=device).to(DTYPE) for n in (128, 1024))
    start = torch.randn(rows, 1024, dtype=DTYPE, device=device)

    def prepare(q_lens, kv_lens):
        step = _step(device, q_lens, kv_lens, rows=rows, **form)
        new[:, : sum(q_lens)] = torch.stack(_cut_new_tokens(step))
        _load_data(live, step)
        requests.fill_(len(q_lens))
        tokens.fill_(sum(q_lens))
        indices = (step.indices[name] for name in INDICES["paged"])
        wrapper.plan(*indices, 8, 2, 128, 256, causal=True, q_data_type=DTYPE)
        return step

    def layer():
        lens = flashinfer.get_seq_lens(indptr, last, 256)
        places = flashinfer.get_batch_indices_positions(qo_indptr, lens, requests, rows)
        q = flashinfer.norm.rmsnorm(live.q.view(-1, 128), q_weight, tokens * 8, 1e-6)
        flashinfer.page.append_paged_kv_cache(
            *new, *places, live.kv, ids, indptr, last, unsigned_tokens
        )
        out = wrapper.run(q.view_as(live.q), live.kv)
        hidden, residual = out.flatten(1).clone(), start.clone()
        flashinfer.norm.fused_add_rmsnorm(hidden, residual, weight, tokens, 1e-6)
        return q.view_as(live.q), out, hidden, residual

    prepare([1], [1])
    replay = replayable(device, layer)
    for q_lens, kv_lens in (([30, 1, 1], [250, 256, 600]), ([1], [257]), ([2] * 5, [9] * 5)):
        step, count = prepare(q_lens, kv_lens), sum(q_lens)
        q, out, hidden, residual = replay()
        torch.testing.assert_close(q[:count], _normed(step.q[:count], q_weight))
        step.q = q
        step.expected().check(out)
        total = start.double() + out.flatten(1)
        torch.testing.assert_close(residual, total.to(DTYPE))
        torch.testing.assert_close(hidden[:count], _normed(total[:count], weight))
        assert hidden[count:].eq(0).all()
