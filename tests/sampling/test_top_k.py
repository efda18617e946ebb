"""`top_k` and `top_k_indices`."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import octavo
from sampling.reference import INF, KINDS, in_buffer, make_logits


def best_positions(row, k, prefer_last=False, by_value=False):
    row = row.cpu().double().nan_to_num(-INF, INF, -INF)
    order = (row.flip(0) if prefer_last else row).argsort(descending=True, stable=True)[:k]
    positions = (len(row) - 1 - order if prefer_last else order).sort().values
    if by_value:
        positions = positions[row[positions].argsort(descending=True, stable=True)]
    return torch.nn.functional.pad(positions, (0, k - len(positions)), value=-1)


def expect_top_k(rows, k, device, **options):
    values = torch.full((len(rows), k), 7, dtype=rows.dtype, device=device)
    indices = torch.full((len(rows), k), -7, device=device)
    octavo.top_k(rows.to(device), k, out=(values, indices), **options)
    for i, row in enumerate(rows.cpu()):
        wanted = best_positions(row, k, options.get("prefer_last"), options.get("sorted"))
        assert torch.equal(indices[i].cpu(), wanted), f"row {i}"
        padded = torch.cat([row, row.new_tensor([-INF])])
        torch.testing.assert_close(values[i].cpu(), padded[wanted], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("width", "k", "dtype"),
    [
        (1, 1, torch.float32),
        (5, 9, torch.bfloat16),
        (100, 99, torch.float16),
        (1000, 1, torch.float32),
        (4099, 64, torch.float16),
        (8192, 2048, torch.float32),
        (30_000, 5000, torch.bfloat16),
        (131072, 2048, torch.float32),
        (140_001, 50, torch.bfloat16),
    ],
)
@pytest.mark.parametrize("options", [{}, {"sorted": True, "prefer_last": True}], ids=str)
def test_against_a_stable_sort(device, width, k, dtype, options):
    rows = torch.stack([make_logits(kind, width, dtype) for kind in KINDS])
    expect_top_k(rows, k, device, **options)


@pytest.mark.parametrize("copies", [2, 8, 20])
def test_larger_batches(device, copies):
    rows = torch.stack([make_logits(kind, 70_001) for kind in KINDS])
    wanted = torch.stack([best_positions(row, 1500) for row in rows]).repeat(copies, 1)
    assert torch.equal(octavo.top_k(rows.to(device).repeat(copies, 1), 1500)[1].cpu(), wanted.int())


@pytest.mark.parametrize("k", [np.int32(2), np.int64(2)], ids=repr)
def test_k_may_be_a_numpy_integer(device, k):
    scores = torch.tensor([[1.0, 5, 2, 9]], device=device)
    assert octavo.top_k(scores, k)[1].tolist() == [[1, 3]]
    assert octavo.top_k_indices(scores, k).tolist() == [[1, 3]]


@pytest.mark.parametrize("given", [0, 1])
def test_one_output_may_be_left_out(device, given):
    scores = torch.tensor([[1.0, 5, 2, 9]], device=device)
    out = [None, None]
    out[given] = scores.new_zeros((1, 2), dtype=[torch.float32, torch.int64][given])
    found = octavo.top_k(scores, 2, out=out)
    assert found[given] is out[given]
    assert [part.tolist() for part in found] == [[[5, 9]], [[1, 3]]]


def test_a_million_scores(device):
    expect_top_k(torch.randn(1, 2**20 + 5), 3000, device, sorted=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("k", [1, 3, 5, 8, 10])
def test_special_values(device, dtype, k):
    info = torch.finfo(dtype)
    special = [math.nan, -0.0, INF, 0.0, -INF, info.max, info.min, INF, info.tiny / 4, math.nan, -1]
    rows = [special, [math.nan] * 11, [-INF] * 11, [-INF] * 9 + [info.min] * 2]
    for options in ({}, {"sorted": True}, {"prefer_last": True}):
        expect_top_k(torch.tensor(rows).to(dtype), k, device, **options)


def test_padded_and_unaligned_rows(device):
    expect_top_k(in_buffer(torch.randn(3, 40_000, device=device).half(), 3, 2), 100, device)


def test_empty_and_row_count(device):
    scores = torch.randn(3, 50, device=device)
    assert octavo.top_k(scores, 0)[1].shape == (3, 0)
    assert octavo.top_k(scores[:0], 4)[1].shape == (0, 4)
    assert octavo.top_k(scores[:, :0], 1)[1].tolist() == [[-1]] * 3
    out = torch.full((3, 4), -7, dtype=torch.int32, device=device)
    octavo.top_k_indices(scores, 4, out=out, num_rows=torch.tensor([1], device=device))
    assert out.tolist() == [best_positions(scores[0], 4).tolist(), [-7] * 4, [-7] * 4]


def test_two_streams_or_threads(device):
    inputs = [torch.randn(4, 262144, device=device) for _ in range(2)]
    wanted = [octavo.top_k(scores, 2048)[1].cpu() for scores in inputs]

    def work(scores):
        with torch.cuda.stream(torch.cuda.Stream() if scores.is_cuda else None):
            results = [octavo.top_k(scores, 2048)[1] for _ in range(10)]
            return [result.cpu() for result in results]

    with ThreadPoolExecutor(2) as pool:
        for results, indices in zip(pool.map(work, inputs), wanted, strict=True):
            assert all(torch.equal(result, indices) for result in results)


def windows(device):
    starts = torch.tensor([0, 5, 64, 1, 70_000, 13])
    lengths = torch.tensor([70_000, 3000, 512, 7, 0, 513])
    scores = torch.full((6, 70_000), math.inf)
    positions = []
    for row, start, length in zip(scores, starts, lengths, strict=True):
        positions.append(best_positions(row[start : start + length].normal_(), 512))
    options = {"starts": starts.to(device), "lengths": lengths.int().to(device)}
    return scores.to(device), options, torch.stack(positions)


def test_ragged_form(device):
    scores, options, positions = windows(device)
    offsets = torch.randint(10**6, (6, 1))
    found = octavo.top_k_indices(scores, 512, offsets=offsets[:, 0].to(device), **options)
    assert torch.equal(found.cpu().long(), torch.where(positions < 0, -1, positions + offsets))


@pytest.mark.parametrize("page_size", [1, 48, 64])
def test_paged_form(device, page_size):
    scores, options, positions = windows(device)
    table = torch.randint(10**6, (70_000 // page_size + 9, 3), dtype=torch.int32).T
    table_rows, table_starts = torch.randint(3, (6,)), torch.randint(8, (6,))
    raw = torch.full((6, 512), -7, device=device)
    found = octavo.top_k_indices(
        scores,
        512,
        page_table=table.to(device),
        table_rows=table_rows.to(device),
        table_starts=table_starts.to(device),
        page_size=page_size,
        positions=raw,
        **options,
    )
    pages = table[table_rows[:, None], table_starts[:, None] + positions // page_size].long()
    wanted = torch.where(positions < 0, -1, pages * page_size + positions % page_size)
    assert torch.equal(found.cpu().long(), wanted)
    assert torch.equal(raw.cpu(), positions)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("starts", [0, 9], "row 1: its start must be from 0 to 8, got 9"),
        ("lengths", [8, -1], "row 1: its length must be from 0 to 8, got -1"),
        ("lengths", [8, 9], "row 1: its length must be from 0 to 8, got 9"),
        ("table_rows", [0, 2], "row 1: its row of page_table must be from 0 to 1, got 2"),
        ("table_starts", [0, -1], "row 1: its start in page_table must be from 0 to 2, got -1"),
        ("table_starts", [0, 1], "row 1: its length must be from 0 to 4, got 8"),
        ("page_table", [[5, 6], [1, -1]], "request 1: each page id must be from 0 to .*, got -1"),
        ("page_table", [[5, 6], [1, 2**29]], "request 1: each page id .* got 536870912"),
    ],
)
def test_bad_indices_are_faults(device, name, values, message):
    scores = torch.arange(8.0, device=device).expand(2, 8)
    options = {"page_table": [[5, 6], [1, 2]], name: values}
    options = {key: torch.tensor(value, device=device) for key, value in options.items()}
    out = torch.full((2, 1), -7, dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match=f"top_k: {message}$"):
        octavo.top_k_indices(scores, 1, page_size=4, out=out, **options)
        octavo.check()
    assert out.tolist() == [[27], [-1]]


def test_bad_arguments(device):
    scores = torch.zeros(2, 8, device=device)
    pair = torch.zeros(2, dtype=torch.int32, device=device)
    table = torch.zeros(2, 8, dtype=torch.int32, device=device)
    for k, options, message in [
        (-1, {}, "k must be from 0 to 4194304, got -1"),
        (2**40, {}, "k must be from 0 to 4194304"),
        (3, {"out": table}, r"must have shape \[2, 3\], got \[2, 8\]"),
        (3, {"lengths": pair[:1]}, r"lengths must have shape \[2\]"),
        (3, {"offsets": pair, "page_table": table}, "offsets must be left out with a page_table"),
        (3, {"table_rows": pair}, "table_rows must be left out without a page_table"),
        (3, {"page_size": 2}, "page_size without a page_table"),
        (3, {"page_table": table, "page_size": 0}, "page_size must be from 1"),
        (3, {"page_table": table[:1]}, "the rows of page_table must be from 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            octavo.top_k_indices(scores, k, **options)
    with pytest.raises(TypeError, match="k must be an int"):
        octavo.top_k(scores, 2.0)
