"""append_kv copies bytes, so the whole buffer around the cache is compared exactly."""

import pytest
import torch

import octavo
from attention.batch import raises_fault
from kv_cache.pool import FORMS, Pool

every_form = pytest.mark.parametrize("form", FORMS)


@every_form
@pytest.mark.parametrize("page_size", [1, 3, 16])
@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("joint", [False, True])
def test_layouts(device, form, page_size, layout, joint):
    pool = Pool(device, page_size=page_size, layout=layout, joint=joint)
    pool.append(**pool.places(form))
    pool.check()


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2, torch.uint8]
)
@pytest.mark.parametrize(
    ("heads", "dim", "margin"), [(1, 1, 0), (2, 7, 1), (8, 128, 0), (8, 128, 2), (40, 576, 16)]
)
def test_dtypes_sizes_and_alignments(device, dtype, heads, dim, margin):
    pool = Pool(device, dtype=dtype, heads=heads, dim=dim, margin=margin)
    pool.append(**pool.places("csr"))
    pool.check()


@pytest.mark.parametrize("joint", [False, True])
def test_pages_of_one_need_no_token_axis(device, joint):
    pool = Pool(device, page_size=1, joint=joint)
    cache = pool.cache.squeeze(2) if joint else [side.squeeze(1) for side in pool.cache]
    pool.append(kv_cache=cache, **pool.places("slots"))
    pool.check()


@every_form
def test_wide_and_strided_indices(device, form):
    pool = Pool(device)
    places = pool.places(form, torch.int64)
    pool.append(**{name: t.repeat_interleave(2, -1)[..., ::2] for name, t in places.items()})
    pool.check()


def test_many_tokens(device):
    pool = Pool(device, (700, 1, 1301), (900, 1, 1301), page_size=16, heads=8, dim=128)
    pool.append(**pool.places("dense"))
    pool.check()


@every_form
def test_no_tokens(device, form):
    pool = Pool(device, (0, 0), (3, 0))
    pool.append(**pool.places(form))
    pool.check_untouched()


@every_form
def test_minus_one_skips_a_token(device, form):
    pool = Pool(device)
    places = pool.places(form)
    places["slots" if form == "slots" else "batch_indices"][[0, 7]] = -1
    if form != "slots":
        places["positions"][7] = -99
    pool.append(**places)
    pool.check(skipped={0, 7})


@pytest.mark.parametrize("count", [-1, 0, 9, 1000])
def test_row_count(device, count):
    pool = Pool(device)
    slots = pool.places("slots")["slots"]
    slots[max(count, 0) :] = 1 << 30
    pool.append(slots=slots, num_rows=torch.tensor([count], device=device))
    pool.check(skipped=range(count, len(slots)))


def test_offsets_and_slots_beyond_32_bits(device):
    page_size = 3
    slot = 2**31 + 2
    k_cache = torch.empty(slot // page_size + 1, page_size, 1, 1, dtype=torch.uint8, device=device)
    flat = k_cache.view(-1)
    flat[slot - 1 : slot + 2] = 0
    k = torch.full((1, 1, 1), 7, dtype=torch.uint8, device=device)
    octavo.append_kv(k, k, (k_cache, k_cache), slots=torch.tensor([slot], device=device))
    assert flat[slot - 1 : slot + 2].tolist() == [0, 7, 0]


# The default pool has 22 pages of 4. Token 0 is request 0's, 1-19 request 2's, 20-24 request 3's.
@pytest.mark.parametrize(
    ("form", "name", "index", "value", "skipped", "message"),
    [
        ("slots", "slots", 3, 88, [3], "token 3: its slot must be from -1 to 87, got 88$"),
        ("slots", "slots", 3, -2, [3], "token 3: its slot .* got -2$"),
        ("slots", "slots", 3, 2**32, [3], "token 3: its slot .* got 4294967296$"),
        ("csr", "batch_indices", 5, 4, [5], "token 5: its batch index must be from -1 to 3"),
        ("dense", "batch_indices", 5, -2, [5], "token 5: its batch index"),
        ("csr", "positions", 24, 16, [24], "token 24: its position must be from 0 to 15, got 16"),
        ("dense", "positions", 24, 36, [24], "token 24: its position must be from 0 to 35"),
        ("dense", "positions", 24, 16, [24], "request 3: each page id .* got -1"),
        ("csr", "positions", 0, -1, [0], "token 0: its position"),
        ("csr", "page_table", 8, 22, [0], "request 0: each page id must be from 0 to 21, got 22"),
        ("dense", "page_table", (2, 0), -1, range(1, 5), "request 2: each page id .* 4 faults"),
        ("csr", "kv_indptr", 0, -1, [0], "request 0: its offset in kv_indptr"),
        ("csr", "kv_indptr", 4, 15, range(20, 25), "request 3: its offset .* 16 to 20, got 15"),
        ("csr", "kv_indptr", 4, 21, range(20, 25), "request 3: its offset .* got 21"),
    ],
)
def test_a_bad_index_loses_only_its_tokens(device, form, name, index, value, skipped, message):
    pool = Pool(device)
    places = pool.places(form, torch.int64)
    places[name][index] = value
    with raises_fault(device, "append_kv: " + message):
        pool.append(**places)
    pool.check(skipped)
    pool.append(**pool.places(form))
    pool.check()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda p: {"k": p.k.half()}, TypeError, "k must have dtype bfloat16, got float16"),
        (lambda p: {"k": None}, TypeError, "k must be a tensor"),
        (lambda p: {"v": p.v[1:]}, ValueError, r"v must have shape \[25, 3, 64\]"),
        (lambda p: {"k": p.k[:, :2]}, ValueError, r"k must have shape \[\*, 3, 64\]"),
        (lambda p: {"v": p.v.mT.contiguous().mT}, ValueError, "v must have a last stride of 1"),
        (lambda p: {"kv_cache": 3}, TypeError, "kv_cache must be a tensor or a"),
        (lambda p: {"kv_cache": p.buffer[:1].expand_as(p.buffer)}, ValueError, ".* broadcast"),
        (lambda p: {"layout": "DHN"}, ValueError, "layout must be"),
        (lambda p: p.places("slots"), ValueError, "batch_indices must be left out"),
        (lambda p: {"batch_indices": None}, TypeError, "slots or batch_indices must be a tensor"),
        (lambda p: {"positions": p.k[:, 0, 0]}, TypeError, "positions must have dtype int32"),
        (lambda p: {"kv_indptr": None}, ValueError, r"page_table must have shape \[requests,"),
        (lambda p: p.places("dense"), ValueError, r"page_table must have shape \[\*\]"),
        (lambda p: {"num_rows": p.places("slots")["slots"]}, ValueError, "num_rows must have one"),
    ],
)
def test_bad_arguments(device, change, error, message):
    pool = Pool(device)
    with pytest.raises(error, match="append_kv: " + message):
        pool.append(**(pool.places("csr") | change(pool)))
    pool.check_untouched()


@pytest.mark.gpu
def test_host_indices_are_refused():
    pool = Pool("cuda")
    with pytest.raises(ValueError, match="slots must be on cuda:0, got cpu"):
        pool.append(slots=pool.places("slots")["slots"].cpu())


@pytest.mark.gpu
def test_one_graph_serves_many_batch_sizes():
    pool = Pool("cuda")
    places = pool.places("csr")
    count = torch.zeros(1, dtype=torch.int32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        pool.append(num_rows=count, **places)
    for rows in (4, 21):
        count.fill_(rows)
        graph.replay()
        pool.check(skipped=range(rows, len(pool.tokens)))
