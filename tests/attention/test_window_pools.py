"""Layers with different windows, each served from its own page pool."""

import math

import pytest
import torch

import octavo
from attention import reference
from attention.batch import Batch, Outputs, captured

HEADS = {"num_qo_heads": 4, "num_kv_heads": 2, "head_dim": 64}
PAGE = 16
# The first two pools are too small for the keys, so they must reuse the pages that they free.
PAGES = {127: 48, 1023: 140, None: 190}
# Tokens that each of three requests adds: prompts in chunks, then decodes among them.
STEPS = [[150, 40, 0], [300, 1, 200], [300, 1, 100], [300, 2, 1], [300, 1, 1], [250, 1, 1]]
STEPS += [[1, 1, 300], [1, 3, 200], [1, 1, 1]]
ROWS, WIDTH = 502, 102


class Pool:
    """The pages of one window and its dense table. Free pages hold NaN."""

    def __init__(self, window, pages, device):
        self.window = window
        self.cache = torch.full((pages, 2, PAGE, 2, 64), math.nan, dtype=torch.half, device=device)
        self.free = torch.randperm(pages).tolist()
        self.ids = torch.full((3, WIDTH), -1)
        self.table = self.ids.to(device, copy=True)
        self.history = [self.cache.new_empty(0, 2, 2, 64)] * 3

    def append(self, counts):
        for request, tokens in enumerate(self.history):
            behind = 0 if self.window is None else max(len(tokens) - self.window, 0) // PAGE
            freed = [page for page in self.ids[request, :behind].tolist() if page >= 0]
            self.cache[freed], self.ids[request, :behind] = math.nan, -1
            self.free += freed
        for request, count in enumerate(counts):
            before, new = len(self.history[request]), torch.randn(count, 2, 2, 64).to(self.cache)
            for page in range(-(-before // PAGE), -(-(before + count) // PAGE)):
                self.ids[request, page] = self.free.pop(0)
            place = torch.arange(before, before + count)
            self.cache[self.ids[request, place // PAGE], :, place % PAGE] = new
            self.history[request] = torch.cat([self.history[request], new])
        self.table.copy_(self.ids)

    def expected(self, q, counts):
        keys, values = torch.cat(self.history).unbind(1)
        lengths = [len(tokens) for tokens in self.history]
        options = {"causal": True, "window_left": self.window}
        return reference.attention(q, keys, values, counts, lengths, **options)


def test_three_pools_free_their_pages_and_replay_a_graph(device):
    pools = [Pool(window, pages + 12, device) for window, pages in PAGES.items()]
    attn = octavo.WindowPools([127, 1023, 127, None], **HEADS, max_requests=3, device=device)
    assert attn.windows == (127, 1023, None)
    q = torch.zeros(ROWS, 4, 64, dtype=torch.half, device=device)
    qo_indptr, kv_lens = (torch.zeros(n, dtype=torch.int32, device=device) for n in (4, 3))
    results = [Outputs(q) for _ in pools]

    def step():
        attn.plan(qo_indptr, kv_lens, {pool.window: pool.table for pool in pools}, causal=True)
        for pool, result in zip(pools, results, strict=True):
            attn[pool.window].run(q, pool.cache, out=result.out, lse=result.lse)

    if device.type == "cuda":
        with captured() as graph:
            step()
        step = graph.replay
    for counts in STEPS:
        q.normal_()
        qo_indptr.copy_(torch.from_numpy(reference.offsets(counts)))
        kv_lens += kv_lens.new_tensor(counts)
        for pool in pools:
            pool.append(counts)
        step()
        for pool, result in zip(pools, results, strict=True):
            result.check(pool.expected(q, counts))
    assert [int(pool.ids[0, 0]) < 0 for pool in pools] == [True, True, False]


def test_csr_tables_that_drop_freed_pages_fit_the_stated_capacities(device):
    pools = [Pool(window, 60, device) for window in (127, None)]
    for pool in pools:
        pool.append([300, 40, 200])
        pool.append([1, 20, 2])
    windows = [pool.window for pool in pools]
    sizes = {**HEADS, "max_requests": 3, "device": device}
    room = octavo.window_pool_capacities(windows, pages_per_window={127: 25, None: 60}, **sizes)
    tables, indptrs = {}, {}
    for pool in pools:
        live = pool.ids >= 0
        tables[pool.window] = torch.full((room.page_ids[pool.window],), -1, device=device)
        tables[pool.window][: int(live.sum())] = pool.ids[live]
        indptrs[pool.window] = torch.from_numpy(reference.offsets(live.sum(1).tolist()))
        assert len(indptrs[pool.window]) == room.indptr
    scratch = torch.empty(room.scratch_bytes, dtype=torch.uint8, device=device)
    attn = octavo.WindowPools(windows, **sizes, scratch=scratch)
    rows, last = torch.tensor([0, 1, 21, 23]), torch.tensor([301, 60, 202]) % PAGE
    attn.plan(rows, None, tables, kv_indptr=indptrs, last_page_lens=last, causal=True)
    q = torch.randn(23, 4, 64, dtype=torch.half, device=device)
    for pool in pools:
        pool.expected(q, [1, 20, 2]).check(attn[pool.window].run(q, pool.cache))


def test_windows_may_differ_in_their_heads_and_pages(device):
    kv_heads, dims, pages = {9: 2, None: 1}, {9: 64, None: 128}, {9: 8, None: 40}
    sizes = {"num_qo_heads": 4, "num_kv_heads": kv_heads, "head_dim": dims, "page_size": pages}
    attn = octavo.WindowPools([9, None], **sizes, max_requests=1, device=device)
    tables = {w: torch.arange(40 // pages[w], device=device)[None] for w in pages}
    attn.plan(3, torch.tensor([40]), tables, causal=True)
    for w in attn.windows:
        q = torch.randn(3, 4, dims[w], dtype=torch.half, device=device)
        kv = torch.randn(2, 40, kv_heads[w], dims[w], dtype=torch.half, device=device)
        out = attn[w].run(q, tuple(kv.unflatten(1, (-1, pages[w]))))
        reference.attention(q, *kv, [3], [40], causal=True, window_left=w).check(out)


def test_chunks_and_context_parallelism_reach_each_window(device):
    batch = Batch(device, [1, 30], [300, 210], heads=(4, 2), dim=64).shard(2, 1)
    attn = octavo.WindowPools([63, -1], **HEADS, max_requests=2, **batch.ranks, device=device)
    indices, chunks = dict(batch.indices), {63: 64, -1: None}
    tables = dict.fromkeys(chunks, indices.pop("page_table"))
    attn.plan(**indices, page_tables=tables, causal=True, chunk_size=chunks)
    for window, chunk_size in chunks.items():
        batch.run(attn[window]).check(batch.expected(chunk_size=chunk_size))


def capacities(**options):
    return octavo.window_pool_capacities(PAGES, **HEADS, max_requests=8, device="cpu", **options)


def test_capacities():
    assert capacities(pages_per_window=PAGES).page_ids == PAGES
    assert capacities(num_pages=70).page_ids == dict.fromkeys(PAGES, 70)
    shared = capacities(pages_per_window=PAGES, max_kv_len=305)
    assert shared.page_ids == {127: 160, 1023: 160, None: 190}
    one = octavo.attention_scratch_bytes(**HEADS, max_requests=8, device="cpu")
    assert (shared.indptr, shared.scratch_bytes) == (9, one)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({}, ValueError, "one of num_pages and pages_per_window must be given, got neither"),
        ({"num_pages": 1, "pages_per_window": PAGES}, ValueError, "got both"),
        ({"pages_per_window": {127: 4}}, ValueError, r"pages_per_window must have the keys \(127,"),
        ({"pages_per_window": PAGES | {127: None}}, TypeError, "must be an int, got NoneType"),
        ({"num_pages": -1}, ValueError, "num_pages must be at least 0"),
    ],
)
def test_bad_page_counts_are_named(options, error, words):
    with pytest.raises(error, match=words):
        capacities(**options)


def test_bad_windows_are_named():
    attn = octavo.WindowPools([7, None], **HEADS, max_requests=1, device="cpu")
    table = torch.zeros(1, 1, dtype=torch.int32)
    with pytest.raises(KeyError, match=r"window must be in \(7, None\), got 8"):
        attn[8]
    with pytest.raises(ValueError, match=r"page_tables must have the keys \(7, None\), got \(7,\)"):
        attn.plan(1, torch.tensor([1]), {7: table})
    with pytest.raises(TypeError, match="page_tables must map each window"):
        attn.plan(1, torch.tensor([1]), table)
    with pytest.raises(ValueError, match="each window must be at least -1, got -2"):
        octavo.WindowPools([-2], **HEADS, max_requests=1, device="cpu")
    with pytest.raises(TypeError, match=r"^WindowPools: windows must be a sequence, got int"):
        octavo.WindowPools(5, **HEADS, max_requests=1, device="cpu")
