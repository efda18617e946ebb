"""The tree masks of speculative decoding, which cover only a request's own queries."""

import pytest
import torch

from attention.batch import Batch, Outputs, raises_fault
from attention.cases import both_kernels, both_masks, every_batch, make, packed, random_trees


@every_batch
def test_trees(device, kind, keys):
    batch = make(device, kind, keys)
    batch.verify(draft_mask=random_trees(batch))


@pytest.mark.parametrize("q_len", [4, 8, 16, 33, 64])
@pytest.mark.parametrize("heads", [(2, 2), (8, 1)], ids=str)
def test_packed_trees(device, heads, q_len):
    batch = Batch(device, [q_len] * 4, [q_len, 127, 130, 1000], heads=heads)
    batch.verify(draft_mask=packed(random_trees(batch)))


@both_kernels
@both_masks
def test_any_pattern_with_a_window(device, kind, causal):
    batch = make(device, kind).free_pages_behind(9)
    mask = torch.rand(len(batch.q), 200, device=device) < 0.5
    batch.verify(causal, draft_mask=mask[:, 3:], window_left=9)


def test_a_mask_narrower_than_a_request_is_a_fault(device):
    batch = Batch(device, [3, 20], [50, 200])
    mask, attn, result = random_trees(batch), batch.planned(), Outputs(batch.q)
    with raises_fault(device, "mask"):
        attn.run(batch.q, batch.kv, draft_mask=mask[:, :19], out=result.out, lse=result.lse)
    result.check(batch.expected(draft_mask=mask), unspecified=[1])
