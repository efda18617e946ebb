"""Combinations that nobody thought of."""

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from attention.batch import Batch

SEEDED = settings(
    deadline=None,
    derandomize=True,
    database=None,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
REQUESTS = st.tuples(
    st.integers(0, 4) | st.integers(0, 140), st.integers(0, 40) | st.integers(0, 700)
)


@st.composite
def batch_options(draw):
    page_size = draw(st.sampled_from([None, 1, 3, 8, 16, 40, 64, 256]))
    paged = page_size is not None
    kv_heads = draw(st.integers(1, 3))
    return {
        "heads": (kv_heads * draw(st.sampled_from([1, 2, 3, 4, 7, 8, 18])), kv_heads),
        "dim": draw(st.sampled_from([64, 128, 8, 72])),
        "dtype": draw(st.sampled_from([torch.bfloat16, torch.float16])),
        "page_size": page_size,
        "table": draw(
            st.sampled_from(["dense", "csr", "csr_lens"] if paged else ["indptr", "gaps"])
        ),
        "layout": draw(st.sampled_from(["NHD", "HND"])),
        "storage": draw(st.sampled_from(["pair", "halves", "joint"][: 3 if paged else 2])),
        "host_lengths": draw(st.booleans()),
        "index_dtype": draw(st.sampled_from([torch.int32, torch.int64])),
    }


@settings(SEEDED, max_examples=60)
@given(
    requests=st.lists(REQUESTS, min_size=1, max_size=5),
    options=batch_options(),
    padding=st.integers(0, 3),
    causal=st.booleans(),
    one_call=st.booleans(),
)
def test_random_shapes(device, requests, options, padding, causal, one_call):
    torch.manual_seed(0)
    q_lens, kv_lens = zip(*requests, strict=True)
    batch = Batch(device, q_lens, kv_lens, rows=sum(q_lens) + padding, **options)
    result = batch.attend(causal) if one_call else batch.run(batch.planned(causal))
    result.check(batch.expected(causal))
