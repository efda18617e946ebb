"""Combinations that nobody thought of."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attention.batch import dirty_bytes
from attention.test_random_shapes import SEEDED
from mla.batch import FORMS, Batch, Ranks, SparseBatch

REQUESTS = st.tuples(
    st.integers(0, 3) | st.integers(0, 12), st.integers(0, 70) | st.integers(0, 900)
)
HEADS = st.sampled_from([1, 3, 8, 16, 20, 32, 65, 128])
PAGE_SIZES = st.sampled_from([1, 3, 16, 40, 64, 192])
SCRATCH_BYTES = st.sampled_from([1 << 10, 1 << 19, 3 << 20, 40 << 20])


@st.composite
def caches(draw):
    options = {"form": draw(st.sampled_from(FORMS)), "page_size": draw(PAGE_SIZES)}
    if options["form"] != "packed":
        options["dtype"] = draw(st.sampled_from([torch.bfloat16, torch.float16]))
        options["rope"] = draw(st.sampled_from([64, 0]))
    return options | {"heads": draw(HEADS)}


@settings(SEEDED, max_examples=40)
@given(
    requests=st.lists(REQUESTS, min_size=1, max_size=5),
    options=caches(),
    table=st.sampled_from(["dense", "csr", "csr_lens"]),
    padding=st.integers(0, 3),
    flags=st.tuples(*[st.booleans()] * 3),
    scratch_bytes=SCRATCH_BYTES,
)
def test_dense(backend, requests, options, table, padding, flags, scratch_bytes):
    torch.manual_seed(0)
    causal, one_call, host_lengths = flags
    q_lens, kv_lens = zip(*requests, strict=True)
    layout = {"table": table, "host_lengths": host_lengths, "rows": sum(q_lens) + padding}
    batch = Batch(backend, q_lens, kv_lens, **options | layout)
    scratch = dirty_bytes(scratch_bytes, backend)
    if one_call:
        batch.attend(causal, scratch=scratch).check(batch.expected(causal))
    else:
        batch.verify(causal, scratch=scratch)


@settings(SEEDED, max_examples=15)
@given(
    rows=st.integers(1, 5),
    top_k=st.integers(1, 600),
    holes=st.sampled_from([0, 0.1, 0.95]),
    options=caches(),
)
def test_sparse(backend, rows, top_k, holes, options):
    torch.manual_seed(0)
    batch = SparseBatch(backend, rows, top_k, holes=holes, **options)
    batch.attend().check(batch.expected())


@settings(SEEDED, max_examples=15)
@given(
    requests=st.lists(REQUESTS, min_size=1, max_size=4),
    heads=HEADS,
    page_size=PAGE_SIZES,
    world=st.integers(2, 8),
    data=st.data(),
)
def test_one_of_several_ranks(backend, requests, heads, page_size, world, data):
    torch.manual_seed(0)
    whole = Batch(backend, *zip(*requests, strict=True), heads=heads)
    ranks, rank = Ranks(whole, world, page_size=page_size), data.draw(st.integers(0, world - 1))
    ranks.run(rank).check(ranks.expected(rank))
