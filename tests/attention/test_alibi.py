"""A bias that is linear in the distance from query to key."""

import pytest

from attention.batch import Batch
from attention.cases import both_kernels, every_batch, make, reach, slopes


@every_batch
def test_alibi(device, kind, keys):
    batch = make(device, kind, keys)
    batch.verify(alibi_slopes=slopes(batch))


@both_kernels
def test_later_keys_gain(device, kind):
    batch = make(device, kind)
    batch.verify(False, alibi_slopes=slopes(batch))


@both_kernels
def test_the_bias_is_neither_scaled_nor_capped(device, kind):
    batch = make(device, kind)
    options = {"scale": 0.2, "soft_cap": 3.0, "window_left": reach(device, kind)}
    batch.verify(alibi_slopes=slopes(batch), **options)


@pytest.mark.parametrize("heads", [(3, 3), (28, 4), (34, 2)], ids=str)
def test_head_ratios(device, heads):
    batch = Batch(device, [1, 40, 2], [200, 90, 33], heads=heads, dim=64)
    batch.verify(alibi_slopes=slopes(batch))
