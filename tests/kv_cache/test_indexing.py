"""token_positions and kv_lengths, against plain Python."""

import itertools

import pytest
import torch

import octavo
from attention.batch import raises_fault


def indices(device, *lists, dtype=torch.int32):
    """Views with a step of 2."""
    tensors = (torch.tensor(values, dtype=dtype, device=device) for values in lists)
    return [tensor.repeat_interleave(2)[::2] for tensor in tensors]


def pairs(batch_indices, positions):
    return list(zip(batch_indices.tolist(), positions.tolist(), strict=True))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("requests", [0, 1, 7, 1000])
@pytest.mark.parametrize(("before", "after"), [(0, 0), (2, 131)])
def test_token_positions(device, dtype, requests, before, after):
    q_lens = (torch.randint(40, (requests,)) * torch.randint(3, (requests,))).tolist()
    kv_lens = [length + int(torch.randint(500, ())) for length in q_lens]
    indptr = list(itertools.accumulate(q_lens, initial=before))
    wanted = [
        (request, position)
        for request, (new, length) in enumerate(zip(q_lens, kv_lens, strict=True))
        for position in range(length - new, length)
    ]
    got = octavo.token_positions(*indices(device, indptr, kv_lens, dtype=dtype), indptr[-1] + after)
    assert [tensor.dtype for tensor in got] == [torch.int32] * 2
    assert pairs(*got) == [(-1, 0)] * before + wanted + [(-1, 0)] * after


def test_token_positions_into_views_with_a_row_count(device):
    buffer = torch.full((5, 3), 77, device=device)
    out = (buffer[:, 0], buffer[:, 2])
    count = torch.tensor(3, device=device)
    got = octavo.token_positions(*indices(device, [0, 1, 5], [9, 4]), 5, out=out, num_rows=count)
    assert got[0] is out[0] and got[1] is out[1]
    assert buffer.tolist() == [[0, 77, 8], [1, 77, 0], [1, 77, 1], [77] * 3, [77] * 3]


def test_requests_beyond_a_count_are_not_read(device):
    count = torch.tensor([1], device=device)
    got = octavo.token_positions(*indices(device, [0, 2, -7], [9, -7]), 3, num_requests=count)
    assert pairs(*got) == [(0, 7), (0, 8), (-1, 0)]


@pytest.mark.parametrize(
    ("indptr", "kv_lens", "message"),
    [
        ([0, 2, 5], [6, 9], "its offset in qo_indptr must be from 2 to 4, got 5"),
        ([0, 2, 1], [6, 9], "its offset in qo_indptr must be from 2 to 4, got 1"),
        ([0, 2, 4], [6, 1], "its KV length must be from 2 to .* got 1"),
        ([0, 2, 2], [6, -1], "its KV length must be from 0 to .* got -1"),
    ],
)
def test_the_tokens_of_a_bad_request_are_skipped(device, indptr, kv_lens, message):
    buffer = torch.full((2, 6), 77, device=device)
    out = buffer[:, :4].unbind()
    with raises_fault(device, "token_positions: request 1: " + message):
        octavo.token_positions(*indices(device, indptr, kv_lens), 4, out=out)
    assert pairs(*buffer) == [(0, 4), (0, 5), (-1, 0), (-1, 0), (77, 77), (77, 77)]


@pytest.mark.parametrize("offset", [-5, 99])
def test_a_bad_offset_spares_the_requests_on_either_side(device, offset):
    out = torch.full((2, 8), 77, device=device).unbind()
    with raises_fault(device, "token_positions: request [12]: its offset in qo_indptr"):
        octavo.token_positions(*indices(device, [0, 2, offset, 6, 8], [2] * 4), 8, out=out)
    assert out[0].tolist() == [0, 0, -1, -1, -1, -1, 3, 3]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("requests", [0, 1, 300])
@pytest.mark.parametrize("page_size", [1, 5, 16])
def test_kv_lengths(device, dtype, requests, page_size):
    wanted = (torch.randint(90, (requests,)) * torch.randint(3, (requests,))).tolist()
    indptr = list(itertools.accumulate((-(-length // page_size) for length in wanted), initial=3))
    # An empty request gets a full last page this way, as it does in vLLM.
    last = [(length - 1) % page_size + 1 for length in wanted]
    got = octavo.kv_lengths(*indices(device, indptr, last, dtype=dtype), page_size)
    assert got.dtype == dtype and got.tolist() == wanted


@pytest.mark.parametrize(
    ("end", "last", "message"),
    [
        (1, 1, "its offset in kv_indptr must be from 2 to"),
        (2**62, 1, "its offset in kv_indptr"),
        (3, 17, "the length of its last page must be from 0 to 16, got 17"),
        (3, -1, "the length of its last page"),
    ],
)
def test_a_bad_request_has_length_zero(device, end, last, message):
    out = torch.full((2,), 77, dtype=torch.int32, device=device)
    with raises_fault(device, "kv_lengths: request 1: " + message):
        octavo.kv_lengths(*indices(device, [0, 2, end], [3, last], dtype=torch.int64), 16, out=out)
    assert out.tolist() == [19, 0]


def test_bad_arguments(device):
    indptr, lens = indices(device, [0, 1, 2], [1, 1])
    with pytest.raises(ValueError, match=r"qo_indptr must have shape \[2\], got \[3\]"):
        octavo.token_positions(indptr, lens[:1], 2)
    with pytest.raises(ValueError, match=r"num_tokens must be from 0 to .*, got -1"):
        octavo.token_positions(indptr, lens, -1)
    with pytest.raises(ValueError, match=r"positions must have shape \[2\], got \[3\]"):
        octavo.token_positions(indptr, lens, 2, out=(None, indptr))
    with pytest.raises(TypeError, match="out must be a pair of tensors, got Tensor"):
        octavo.token_positions(indptr, lens, 2, out=lens)
    with pytest.raises(TypeError, match="kv_lens must have dtype int32 or int64, got float32"):
        octavo.token_positions(indptr, lens.float(), 2)
    with pytest.raises(ValueError, match="page_size must be from 1 to"):
        octavo.kv_lengths(indptr, lens, 0)
    with pytest.raises(ValueError, match=r"out must have shape \[2\], got \[3\]"):
        octavo.kv_lengths(indptr, lens, 4, out=indptr)
