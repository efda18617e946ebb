"""`copy_indices`: index vectors to the front of buffers."""

import pytest
import torch

import octavo
from attention.batch import busy_gpu, captured

TYPES = [torch.int32, torch.int64]


def _buffer(size, device, dtype=torch.int32):
    return torch.full((size,), -9, dtype=dtype, device=device)


# A launch takes four vectors, and 8000 int32 from the host.
@pytest.mark.parametrize(
    "sizes", [[], [0], [1], [65, 0, 64], [1025, 1024], [4096], [8000, 1], [7] * 9, [3, 70001, 5]]
)
@pytest.mark.parametrize("on_host", [False, True], ids=["device", "host"])
@pytest.mark.parametrize(("value_type", "buffer_type"), [(a, b) for a in TYPES for b in TYPES])
@pytest.mark.parametrize("step", [1, 3])
def test_copies_to_the_front(device, sizes, on_host, value_type, buffer_type, step):
    like = {"dtype": value_type, "device": "cpu" if on_host else device}
    values = [torch.randint(-5, 1 << 30, (size * step,), **like)[::step] for size in sizes]
    memory = [_buffer((size + 2) * step, device, buffer_type) for size in sizes]
    octavo.copy_indices([whole[::step] for whole in memory], values)
    for whole, vector in zip(memory, values, strict=True):
        wanted = torch.full_like(whole, -9)
        wanted[::step][: len(vector)] = vector
        assert torch.equal(whole, wanted)


@pytest.mark.parametrize("on_host", [False, True], ids=["device", "host"])
def test_values_beyond_int32_saturate(device, on_host):
    values = torch.tensor([(1 << 32) + 1, -(1 << 32), 5], device="cpu" if on_host else device)
    narrow, wide, before = _buffer(3, device), _buffer(3, device, torch.int64), _buffer(1, device)
    octavo.copy_indices([before, narrow, wide], [values[2:].int(), values, values])
    assert narrow.tolist() == [2**31 - 1, -(2**31), 5] and wide.tolist() == values.tolist()


def test_a_buffer_may_be_its_own_source(device):
    own, other = torch.arange(5, device=device), _buffer(2, device)
    octavo.copy_indices([own], [own])
    octavo.copy_indices([own, other], [own[:3], own[3:]])
    assert own.tolist() == [0, 1, 2, 3, 4] and other.tolist() == [3, 4]


@pytest.mark.parametrize(
    ("spoil", "error", "words"),
    [
        (lambda b, v: ([b[:2]], [v]), ValueError, "values must fit its buffer of 2, got 3"),
        (lambda b, v: ([b], [v.float()]), TypeError, "values must have dtype"),
        (lambda b, v: ([b.float()], [v]), TypeError, "buffers must have dtype"),
        (lambda b, v: ([b], [v[None]]), ValueError, "values must have shape"),
        (lambda b, v: ([b[:1].expand(4)], [v]), ValueError, "buffers must have no broadcast"),
        (lambda b, v: ([b], [None]), TypeError, "values must be a tensor"),
        (lambda b, v: ([b], []), ValueError, "values must be as many as the 2 buffers, got 1"),
    ],
)
def test_bad_arguments_leave_every_buffer_untouched(device, spoil, error, words):
    first, good = _buffer(4, device), torch.arange(3, device=device)
    buffers, values = spoil(_buffer(4, device), good)
    with pytest.raises(error, match=f"^copy_indices: .*{words}"):
        octavo.copy_indices([first, *buffers], [good, *values])
    assert (first == -9).all()


@pytest.mark.gpu
@pytest.mark.timed
def test_host_values_are_consumed_without_waiting():
    buffer, values = _buffer(20000, "cuda"), torch.zeros(20000, dtype=torch.int32).pin_memory()
    octavo.copy_indices([buffer], [values])
    with busy_gpu():
        octavo.copy_indices([buffer], [values.fill_(1)])
        values.fill_(2)
    assert (buffer == 1).all()


@pytest.mark.gpu
def test_under_capture():
    buffer, values = _buffer(3, "cuda"), _buffer(2, "cuda")
    with captured() as graph:
        with pytest.raises(ValueError, match="values must be on cuda:0 under graph capture"):
            octavo.copy_indices([buffer], [torch.arange(2)])
        octavo.copy_indices([buffer], [values])
    values.fill_(4)
    graph.replay()
    assert buffer.tolist() == [4, 4, -9]
