"""ktransformers' forms of the norm and page calls, which read a count on the device."""

import pytest
import torch

import flashinfer
from layers import reference


def _ints(values, device, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def _normed(x, weight, eps):
    return reference.norm(x, weight, eps=eps)[0].float()


def test_rmsnorm(device):
    x, weight = torch.randn(5, 64, device=device), torch.randn(64, device=device)
    count, out = _ints([3], device), torch.full_like(x, 7)
    assert flashinfer.rmsnorm(x, weight, count, 0.5, out) is out
    torch.testing.assert_close(out[:3], _normed(x, weight, 0.5)[:3])
    assert out[3:].eq(7).all()
    for result in (
        flashinfer.rmsnorm(x, weight, count),
        flashinfer.rmsnorm(x, weight, batch_size_tensor=count),
    ):
        torch.testing.assert_close(result[:3], _normed(x, weight, 1e-6)[:3])


def test_fused_add_rmsnorm(device):
    x, residual = torch.randn(2, 5, 64, device=device)
    weight = torch.randn(64, device=device)
    wanted_x, wanted_residual = x.clone(), residual.clone()
    wanted_residual[:3] += x[:3]
    wanted_x[:3] = _normed(wanted_residual, weight, 0.5)[:3]
    flashinfer.fused_add_rmsnorm(x, residual, weight, _ints([3], device), 0.5)
    torch.testing.assert_close((x, residual), (wanted_x, wanted_residual))


def test_positions_ignore_the_requests_beyond_the_count(device):
    indptr, lens = _ints([0, 2, 3, -77, 1], device), _ints([9, 4, -5, 0], device)
    found = flashinfer.get_batch_indices_positions(indptr, lens, _ints([2], device), 5)
    assert [t.tolist() for t in found] == [[0, 0, 1, -1, -1], [7, 8, 3, 0, 0]]


@pytest.mark.parametrize("layout", [(), ("HND",)])
def test_append_stops_at_the_token_count(device, layout):
    k, v = torch.randn(2, 3, 4, 64, device=device)
    cache = torch.zeros(2, 2, 4, 4, 64, device=device)
    places = _ints([0, 0, 0], device), _ints([1, 2, 3], device)
    table = _ints([1], device), _ints([0, 1], device), _ints([4], device)
    count = _ints([2], device, torch.uint32)
    flashinfer.append_paged_kv_cache(k, v, *places, cache, *table, count, *layout)
    wanted = torch.zeros_like(cache)
    wanted[1, 0, 1:3], wanted[1, 1, 1:3] = k[:2], v[:2]
    assert cache.equal(wanted.transpose(2, 3) if layout else wanted)
    with pytest.raises(TypeError, match="tenth argument"):
        flashinfer.append_paged_kv_cache(k, v, *places, cache, *table, "NHD", "HND")
