"""One way to drive each of the three batch wrappers on a `Batch`."""

import functools

import pytest
import torch

import flashinfer
from attention.batch import Batch, captured, dirty_bytes

CLASSES = {
    "decode": flashinfer.BatchDecodeWithPagedKVCacheWrapper,
    "paged": flashinfer.BatchPrefillWithPagedKVCacheWrapper,
    "ragged": flashinfer.BatchPrefillWithRaggedKVCacheWrapper,
}
# A batch's index tensors, in the order of both `plan` and the graph buffers.
INDICES = {
    "decode": ["kv_indptr", "page_table", "last_page_lens"],
    "paged": ["qo_indptr", "kv_indptr", "page_table", "last_page_lens"],
    "ragged": ["qo_indptr", "kv_indptr"],
}
KINDS = pytest.mark.parametrize("kind", CLASSES)
PAGED_KINDS = pytest.mark.parametrize("kind", ["decode", "paged"])
PREFILL_KINDS = pytest.mark.parametrize("kind", ["paged", "ragged"])


def make_batch(kind, device, kv_lens=(300, 17, 0, 64), q_len=None, **options):
    q_lens = [q_len or (1 if kind == "decode" else (20, 1, 3)[i % 3]) for i in range(len(kv_lens))]
    keys = {"page_size": None} if kind == "ragged" else {"table": "csr"}
    return Batch(device, q_lens, kv_lens, **keys | options)


def make_wrapper(kind, device, *arguments, **options):
    return CLASSES[kind](dirty_bytes(4 << 20, device), *arguments, **options)


def graph_wrapper(kind, device, requests, pages, **options):
    """A wrapper in graph mode, and its buffers by the names of a batch's tensors."""
    sizes = {"page_table": pages, "last_page_lens": requests}
    buffers = {
        name: torch.full((sizes.get(name, requests + 1),), -9, dtype=torch.int32, device=device)
        for name in INDICES[kind]
    }
    flags = (True, False) if kind == "decode" else (True,)
    return make_wrapper(kind, device, "NHD", *flags, *buffers.values(), **options), buffers


def plan(kind, wrapper, batch, **options):
    sizes = (*batch.heads, batch.dim, *([batch.page_size] if batch.page_size else []))
    indices = (batch.indices[name] for name in INDICES[kind])
    wrapper.plan(*indices, *sizes, **{"q_data_type": batch.q.dtype} | options)
    return wrapper


def inputs(kind, batch):
    return (batch.q, *batch.kv) if kind == "ragged" else (batch.q, batch.kv)


def verify(kind, wrapper, batch, causal=False, **options):
    result = wrapper.run(*inputs(kind, batch), return_lse=True)
    batch.expected(causal, lse_base2=True, **options).check(*result)


def replayable(device, function, *arguments, **options):
    """Captures a call. Returns what replays it and gives its result; on the CPU, the call."""
    call = functools.partial(function, *arguments, **options)
    if device.type == "cpu":
        return call
    with captured() as graph:
        result = call()

    def replay():
        graph.replay()
        return result

    return replay
