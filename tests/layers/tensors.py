"""Inputs and outputs with poison around them."""

import pytest
import torch


def bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


def same_bits(a, b):
    return torch.equal(bits(a), bits(b))


def poisoned(shape, dtype, device):
    """All bits set, which is NaN in every float type."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    bits(tensor).fill_(255 if tensor.element_size() == 1 else -1)
    return tensor


def is_poison(tensor):
    return same_bits(tensor, poisoned(tensor.shape, tensor.dtype, tensor.device))


def random(shape, dtype, device):
    return torch.randn(shape).to(dtype).to(device)


class Framed:
    """`view` lies within a poisoned buffer, `margin` columns and one row from its edges."""

    def __init__(self, shape, dtype, device, margin=16):
        *outer, width = shape
        self._buffer = poisoned([*(n + 2 for n in outer), width + 2 * margin], dtype, device)
        self._inside = (*(slice(1, n + 1) for n in outer), slice(margin, margin + width))
        self.view = self._buffer[self._inside]

    @classmethod
    def random(cls, shape, dtype, device, margin=16):
        framed = cls(shape, dtype, device, margin)
        framed.view.copy_(torch.randn(shape))
        return framed

    def frame_is_intact(self):
        copy = self._buffer.clone()
        copy[self._inside] = poisoned(self.view.shape, copy.dtype, copy.device)
        return is_poison(copy)


def far_apart(shape, device, axis=0):
    """bf16 with a stride of 2^31 elements along `axis`. The pages between are never touched."""
    strides = list(torch.empty(shape, device="meta").stride())
    strides[axis] = 2**31
    try:
        tensor = torch.empty_strided(shape, strides, dtype=torch.bfloat16, device=device)
    except RuntimeError:
        pytest.skip("needs 4 GiB of address space")
    return tensor.copy_(torch.randn(shape))
