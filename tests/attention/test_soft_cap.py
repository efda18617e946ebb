"""Logits that are capped by a tanh."""

import pytest

from attention.cases import both_kernels, every_batch, make, reach


@every_batch
def test_soft_cap(device, kind, keys):
    make(device, kind, keys).verify(soft_cap=2.5)


@both_kernels
@pytest.mark.parametrize(("soft_cap", "scale"), [(50, None), (30, 2.0), (0.01, None), (1e4, None)])
def test_caps_far_above_and_below_the_logits(device, kind, soft_cap, scale):
    make(device, kind).verify(False, soft_cap=soft_cap, scale=scale)


@both_kernels
def test_hidden_keys_stay_hidden(device, kind):
    """A cap that came after the mask would turn -inf into -soft_cap."""
    window_left = reach(device, kind)
    batch = make(device, kind).free_pages_behind(window_left)
    batch.verify(soft_cap=0.5, window_left=window_left, lse_base2=True)


def test_a_cap_of_zero_is_none(device):
    batch = make(device, "mixed")
    batch.verify(soft_cap=0.0).check_same_bits(batch.verify())
