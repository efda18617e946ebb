"""Prefixes that `plan` finds. Requests share pages, and the reference knows nothing of it."""

import numpy as np
import pytest
import torch

import octavo
from attention import cases
from attention.batch import Batch, captured, dirty_bytes, raises_fault
from attention.reference import offsets

# Requests as (queries, keys), and (request, the earlier one that it copies, how many keys).
LENGTHS = [(1, 700), (1, 40), (2, 530), (1, 650), (30, 720), (4, 900), (0, 0), (1, 641), (1, 400)]
COPIES = [(3, 0, 640), (4, 0, 640), (5, 2, 512), (7, 0, 640), (8, 2, 384)]


def share(batch, request, source, keys, first=0):
    """Gives `request` the pages of `source` for its keys from `first` to `keys`."""
    starts, table = offsets(batch.kv_lens), batch.indices["page_table"]
    for side in (batch.keys, batch.values):
        side[starts[request] :][first:keys] = side[starts[source] :][first:keys]
    pages = slice(first // batch.page_size, keys // batch.page_size)
    table_row(batch, table, request)[pages] = table_row(batch, table, source)[pages]


def table_row(batch, table, request):
    return table[request] if table.ndim == 2 else table[int(batch.indices["kv_indptr"][request]) :]


def make(device, lengths=LENGTHS, copies=COPIES, **options):
    q_lens, kv_lens = zip(*lengths, strict=True)
    batch = Batch(device, q_lens, kv_lens, **{"rows": sum(q_lens) + 2} | options)
    for copy in copies:
        share(batch, *copy)
    return batch


def unread_pages(batch, attn, request):
    """How many of a request's first pages a run never looks up."""
    wanted, row = batch.run(attn), table_row(batch, batch.indices["page_table"], request)
    for page in range(batch.kv_lens[request] // batch.page_size):
        kept = row[page].clone()
        row[page] = row[page + 1]
        is_read = not torch.equal(batch.run(attn).lse, wanted.lse)
        row[page] = kept
        if is_read:
            return page
    raise AssertionError("the request's pages make no difference")


@cases.both_masks
@pytest.mark.parametrize(
    "form",
    [
        {"page_size": 16},
        {"page_size": 1, "table": "csr", "index_dtype": torch.int64, "host_lengths": True},
        {"page_size": 64, "table": "csr_lens", "dtype": torch.float16, "dim": 64, "layout": "HND"},
        {"page_size": 128, "heads": (7, 1), "dim": 192, "dim_v": 128, "workers": 8},
        {"cache_dtype": torch.float8_e4m3fn, "heads": (4, 4), "dim": 72},
    ],
    ids=["page16", "page1", "page64", "wide", "fp8"],
)
def test_several_groups_in_a_mixed_batch(device, form, causal):
    make(device, **form).verify(causal, share_prefixes=True)


def test_each_group_reads_its_pages_through_its_first_request(device):
    batch = make(device, [(1, 700), (1, 400), (1, 720), (1, 420)], [], page_size=64, heads=(2, 1))
    share(batch, 2, 0, 576)
    share(batch, 3, 1, 320)
    attn = batch.planned(share_prefixes=True)
    assert [unread_pages(batch, attn, request) for request in (2, 3, 0)] == [9, 5, 0]


def test_a_short_prefix_of_all_does_not_hide_the_long_ones_of_some(device):
    copies = [(1, 0, 1024), (2, 0, 256), (3, 2, 1280)]
    batch = make(device, [(1, 1600)] * 4, copies, page_size=256, heads=(2, 1))
    attn = batch.planned(share_prefixes=True)
    batch.run(attn).check(batch.expected())
    assert [unread_pages(batch, attn, request) for request in (1, 3)] == [4, 5]


def test_a_page_in_common_after_one_that_differs(device):
    batch = make(device, [(1, 700)] * 3, [(1, 0, 640), (2, 0, 320), (2, 0, 640, 336)])
    batch.verify(share_prefixes=True)


def test_requests_that_are_all_prefix(device):
    copies = [(1, 0, 512), (2, 0, 512)]
    make(device, [(3, 512), (1, 512), (4, 512)], copies).verify(share_prefixes=True)


@pytest.mark.parametrize("lengths", [[(1, 700), (1, 600)], [(0, 0)]], ids=["apart", "empty"])
def test_nothing_in_common(device, lengths):
    make(device, lengths, []).verify(share_prefixes=True)


@pytest.mark.parametrize("table", ["dense", "csr"])
@pytest.mark.parametrize(("members", "keys"), [(5, 2000), (20, 4400)])
def test_tall_groups_are_cut_into_pieces(device, table, members, keys):
    lengths = [(1 + i % 2, keys + 2 + i) for i in range(2 * members)]
    copies = [(i, i % 2, keys - i % 2 * 1024) for i in range(2, 2 * members)]
    batch = make(device, lengths, copies, table=table, heads=(8, 1), dim=64, workers=64)
    batch.verify(share_prefixes=True, **{"sinks": cases.sinks(batch)} if table == "csr" else {})


def test_more_requests_than_a_tile_or_a_block_has(device):
    lengths = [(1, 257 + i % 20) for i in range(300)]
    copies = [(i, i % 3, 256) for i in range(3, 300)]
    batch = make(device, lengths, copies, heads=(4, 1), dim=64, page_size=64)
    batch.verify(share_prefixes=True, max_query_len=1)


@pytest.mark.parametrize(
    "options",
    [
        lambda batch: {"soft_cap": 2.0, "sinks": cases.sinks(batch), "lse_base2": True},
        lambda batch: {"k_scale": cases.head_scales(batch), "v_scale": 0.5, "out_scale": 3.0},
        lambda batch: {"draft_mask": cases.random_trees(batch)},
        lambda batch: {"mask": cases.random_mask(batch)},
        lambda batch: {"alibi_slopes": cases.slopes(batch)},
        lambda batch: {"window_left": 300},
        lambda batch: {"chunk_size": 512},
    ],
    ids=["cap_and_sinks", "scales", "draft", "mask", "alibi", "window", "chunks"],
)
def test_options_given_to_the_run(device, options):
    batch = make(device)
    given = options(batch)
    batch.run(batch.planned(share_prefixes=True), **given).check(batch.expected(**given))


def test_a_planned_window(device):
    make(device).verify(share_prefixes=True, window_left=300)


def test_context_parallelism(device):
    batch = Batch(device, [1, 4, 2], [1100, 1027, 1200]).shard(2, 1)
    for request in (1, 2):
        share(batch, request, 0, 512)
    batch.verify(share_prefixes=True)


def test_another_table_at_run_time_is_read_as_it_is(device):
    batch = make(device, [(1, 700)] * 2, [])
    table = batch.indices["page_table"].clone()
    batch.indices["page_table"][1] = table[0]
    batch.run(batch.planned(share_prefixes=True), page_table=table).check(batch.expected())


def test_another_view_of_the_planned_table_is_another_table(device):
    batch = make(device, [(1, 700)] * 2, [])
    own = batch.indices["page_table"]
    both = own[[0, 0, 1]]
    batch.indices["page_table"] = both[:2]
    batch.run(batch.planned(share_prefixes=True), page_table=both[::2]).check(batch.expected())


def test_no_lse_is_needed_and_rows_may_be_unaligned(device):
    batch = make(device)
    q, out = batch.q.new_zeros((2, *batch.q.shape[:2], batch.dim + 1))[..., 1:]
    batch.planned(share_prefixes=True).run(q.copy_(batch.q), batch.kv, out=out)
    batch.expected().check(out)


@pytest.mark.parametrize("fraction", [1, 0.5, 0])
def test_scratch_may_be_dirty_or_small(device, fraction):
    batch = make(device)
    sizes = {"num_qo_heads": 8, "num_kv_heads": 2, "head_dim": 128, "max_requests": len(LENGTHS)}
    size = octavo.attention_scratch_bytes(**sizes, share_prefixes=True, device=device)
    batch.verify(share_prefixes=True, scratch=dirty_bytes(int(size * fraction), device))


def test_a_later_plan_forgets_the_groups(device):
    attn = make(device).planned(share_prefixes=True)
    for batch in (make(device, copies=[]), make(device, LENGTHS[:4], COPIES[:1])):
        attn.plan(**batch.indices, causal=True)
        batch.run(attn).check(batch.expected())


def test_a_bad_shared_page_spoils_only_its_group(device):
    batch = make(device)
    batch.indices["page_table"][[0, 3, 7], 5] = 10**6
    out = torch.full_like(batch.q, np.nan)
    with raises_fault(device, "request 0: each page id"):
        batch.planned(share_prefixes=True).run(batch.q, batch.kv, out=out)
    batch.expected().check(out, unspecified=(0, 3, 7))


@pytest.mark.parametrize(
    "options", [{"batch_invariant": True}, {"page_size": None}, {"max_requests": 4097}], ids=str
)
def test_refusals(device, options):
    with pytest.raises(ValueError, match="share_prefixes"):
        make(device).attention(share_prefixes=True, **options)


@pytest.mark.gpu
def test_a_graph_finds_the_groups_of_each_replay():
    room = {"pages": 400, "width": 60}
    batch = make("cuda", copies=[], **room)
    attn = batch.attention(share_prefixes=True)
    with captured() as graph:
        attn.plan(**batch.indices, causal=True)
        result = batch.run(attn)
    for copies in (COPIES, [(5, 0, 688)], []):
        step = make("cuda", copies=copies, **room)
        batch.load(step)
        graph.replay()
        result.check(step.expected())
