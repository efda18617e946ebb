"""`pack_bits`."""

import numpy as np
import pytest
import torch

import octavo


@pytest.mark.parametrize("shape", [(0,), (1,), (8,), (200_003,), (3, 77), (0, 9), (2, 0)])
@pytest.mark.parametrize("order", ["little", "big"])
def test_against_numpy(device, shape, order):
    bits = torch.randint(3, shape, dtype=torch.uint8)
    wanted = np.packbits(bits.numpy(), axis=-1, bitorder=order)
    for given in (bits, bits.bool()):
        packed = octavo.pack_bits(given.to(device), high_bit_first=order == "big")
        np.testing.assert_array_equal(packed.cpu().numpy(), wanted, strict=True)


def test_segments(device):
    lengths = torch.tensor([0, 0, 5, 0, 8, 1001, 1, 0])
    bits = torch.rand(int(lengths.sum())) < 0.5
    parts = [
        np.packbits(part.numpy(), bitorder="little") for part in bits.split(lengths[1:].tolist())
    ]
    wanted = [*np.concatenate(parts), 7]
    out = torch.full((len(wanted),), 7, dtype=torch.uint8, device=device)
    indptr, out_indptr = (n.cumsum(0).to(device) for n in (lengths, (lengths + 7) // 8))
    octavo.pack_bits(bits.to(device), indptr=indptr, out_indptr=out_indptr.int(), out=out)
    assert out.tolist() == wanted


@pytest.mark.parametrize(
    ("indptr", "out_indptr", "message"),
    [
        ([0, 8, 21], [0, 1, 3], "indptr must be from 8 to 20, got 21"),
        ([0, 8, 4], [0, 1, 3], "indptr must be from 8 to 20, got 4"),
        ([0, 8, 20], [0, 1, 2], "out_indptr must be from 3 to 3, got 2"),
    ],
)
def test_bad_segments_are_faults(device, indptr, out_indptr, message):
    bits = torch.ones(20, dtype=torch.bool, device=device)
    out = torch.zeros(3, dtype=torch.uint8, device=device)
    indptr, out_indptr = torch.tensor([indptr, out_indptr], device=device)
    with pytest.raises(ValueError, match=f"pack_bits: segment 1: its bounds in {message}$"):
        octavo.pack_bits(bits, indptr=indptr, out_indptr=out_indptr, out=out)
        octavo.check()
    assert out[0] == 255


def test_bad_arguments(device):
    bits = torch.ones(9, dtype=torch.bool, device=device)
    with pytest.raises(TypeError, match="bits must have dtype bool or uint8, got float32"):
        octavo.pack_bits(bits.float())
    with pytest.raises(ValueError, match=r"out must have shape \[2\], got \[9\]"):
        octavo.pack_bits(bits, out=bits.byte())
    with pytest.raises(TypeError, match="out must be a tensor"):
        octavo.pack_bits(bits, indptr=bits.int(), out_indptr=bits.int())
