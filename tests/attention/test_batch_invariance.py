"""Batch-invariant mode: a request's bits follow from the request alone."""

from itertools import pairwise

import pytest
import torch

from attention import cases
from attention.batch import MIXED, Batch, captured, dirty_bytes, sized
from attention.reference import offsets

OPTIONS = {
    "plain": lambda batch: {},
    "window": lambda batch: {"window_left": 150, "sinks": cases.sinks(batch)},
    "chunks": lambda batch: {"chunk_size": 200, "out_scale": 0.7},
    "general": lambda batch: {"soft_cap": 20.0, "alibi_slopes": cases.slopes(batch)},
}
FORMS = {
    "page16": {},
    "page1": {"page_size": 1, "heads": (7, 1), "dim": 64, "dtype": torch.float16},
    "ragged": {"page_size": None, "heads": (2, 2), "dim": 192, "dim_v": 128},
    "fp8": {"cache_dtype": torch.float8_e4m3fn, "heads": (4, 1), "dim": 256},
    "widest": {"heads": (2, 1), "dim": 512},
}


def spiky(batch):
    """Some rows' maxima jump far enough to force a rescaling, and their neighbours' do not."""
    batch.q[::3] *= 6
    return batch


def parts(whole, pieces, **form):
    """A batch of (request of `whole`, first query, last query + 1), with the keys up to there."""
    q_starts, kv_starts = offsets(whole.q_lens), offsets(whole.kv_lens)
    rows = [torch.arange(first, end) + q_starts[i] for i, first, end in pieces]
    kv_lens = [whole.kv_lens[i] - whole.q_lens[i] + end for i, _, end in pieces]
    keys = torch.cat(
        [torch.arange(n) + kv_starts[p[0]] for p, n in zip(pieces, kv_lens, strict=True)]
    )
    sides = (side.float()[keys].to(side.dtype) for side in (whole.keys, whole.values))
    data = whole.q[torch.cat(rows)], *sides
    return Batch(whole.device, map(len, rows), kv_lens, data=data, **form), torch.cat(rows)


def check_rows(result, wanted, rows):
    for mine, theirs in ((result.out, wanted.out), (result.lse, wanted.lse)):
        differ = (mine.view(torch.int16) != theirs[rows].view(torch.int16)).flatten(1).any(1)
        assert not differ.any(), f"rows {rows[differ.cpu()][:12].tolist()} differ"


def run(batch, **options):
    return batch.run(batch.planned(batch_invariant=True), **options)


@cases.both_masks
@cases.every_keys
def test_results_are_right(device, keys, causal):
    Batch(device, *MIXED, **cases.KEYS[keys]).verify(causal, batch_invariant=True)


def test_a_prefill_alone_and_beside_31_decodes(device):
    length = sized(device, gpu=1024, cpu=400)
    whole = spiky(Batch(device, [1] * 9 + [length] + [1] * 22, [length] * 32, heads=(4, 1)))
    wanted = run(whole)
    for piece in ((9, 0, length), (20, 0, 1)):
        alone, rows = parts(whole, [piece], heads=(4, 1))
        check_rows(run(alone), wanted, rows)


@pytest.mark.parametrize(
    ("form", "options"),
    [("page16", name) for name in OPTIONS] + [(name, "window") for name in list(FORMS)[1:]],
)
def test_chunks_of_any_size_down_to_a_decode(device, form, options):
    whole = spiky(Batch(device, [300], [570], **FORMS[form]))
    given = OPTIONS[options](whole)
    cuts = [0, 1, 4, 37, 113, 114, 115, 242, 299, 300]
    chunks, rows = parts(whole, [(0, *cut) for cut in pairwise(cuts)], **FORMS[form])
    check_rows(run(chunks, **given), run(whole, **given), rows)


def test_neither_scratch_nor_workers_nor_the_form_of_the_call_matter(device):
    batch = spiky(Batch(device, [1, 20], [3000, 2500], heads=(4, 1), workers=16))
    wanted = run(batch)
    small = batch.planned(batch_invariant=True, scratch=dirty_bytes(0, device), max_requests=500)
    batch.run(small).check_same_bits(wanted)
    batch.attend(batch_invariant=True).check_same_bits(wanted)
    decode, rows = parts(batch, [(0, 0, 1)], heads=(4, 1))
    check_rows(decode.run(decode.planned(batch_invariant=True, max_query_len=1)), wanted, rows)


@pytest.mark.gpu
def test_a_replay_gives_the_bits_of_an_eager_run():
    batch = spiky(Batch("cuda", *MIXED, rows=200))
    attn = batch.attention(batch_invariant=True)
    with captured() as graph:
        attn.plan(**batch.indices, causal=True)
        result = batch.run(attn)
    graph.replay()
    result.check_same_bits(run(batch))
