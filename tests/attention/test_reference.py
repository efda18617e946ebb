"""The reference agrees with torch's, and its bounds are tight enough to catch small mistakes."""

import pytest
import torch

from attention import reference
from attention.batch import Batch


def test_agrees_with_torch():
    batch = Batch("cpu", [5], [40])
    q, k, v = (t.double().transpose(0, 1) for t in (batch.q, batch.keys, batch.values))
    mask = torch.ones(5, 40, dtype=torch.bool).tril(35)
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    torch.testing.assert_close(batch.expected().out, out.transpose(0, 1))


def test_one_key_missing_of_4096_is_caught_and_located():
    batch = Batch("cpu", [1, 1], [10, 4096])
    short = reference.attention(batch.q, batch.keys, batch.values, [1, 1], [10, 4095], causal=True)
    with pytest.raises(AssertionError, match=r"(?s)^out: .*request 1 \(1 x 4096\): rows 0;.*lse: "):
        batch.expected().check(short.out.bfloat16(), short.lse.float())


def test_nan_in_padding_is_caught_and_located():
    expected = Batch("cpu", [2], [10], rows=5).expected()
    out = expected.out.bfloat16()
    out[3, 2, 64:] = torch.nan
    with pytest.raises(AssertionError, match="padding: rows 1; heads 2; columns 64-127; 64 wrong"):
        expected.check(out)
