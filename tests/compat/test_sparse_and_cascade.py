"""The cascade wrapper and the two block-sparse wrappers."""

import pytest
import torch

import flashinfer
from attention import reference
from attention.batch import Batch, dirty_bytes
from compat.wrappers import replayable


def _ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize("graph_mode", [False, True])
def test_cascade(device, graph_mode):
    """Requests 0 and 1 share pages 0 to 2, and request 2 shares nothing."""
    cache = torch.randn(8, 2, 16, 2, 128, dtype=torch.bfloat16, device=device)
    q = torch.randn(9, 8, 128, dtype=torch.bfloat16, device=device)
    shared = [0, 6, 9], [0, 3, 3], [0, 1, 2], [16, 0]
    own = [0, 5, 6, 9], [0, 1, 3, 4], [7, 3, 5, 4], [9, 1, 16]
    arrays = [[_ints(values, device) for values in pair] for pair in zip(shared, own, strict=True)]
    buffers = [[torch.zeros_like(t) for t in pair] for pair in arrays] if graph_mode else []
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(
        2, dirty_bytes(4 << 20, device), "NHD", graph_mode, *buffers
    )
    options = {"causal": True, "sm_scale": 0.1, "logits_soft_cap": 4.0, "q_data_type": q.dtype}
    wrapper.plan(*arrays, 8, 2, 128, 16, **options)
    out = replayable(device, wrapper.run, q, cache)()
    sequences = ([0, 1, 2, 7], 57), ([0, 1, 2, 3, 5], 65), ([4], 16)
    keys, values = (
        torch.cat([side[pages].flatten(0, 1)[:count] for pages, count in sequences])
        for side in cache.unbind(1)
    )
    expected, magnitudes = (
        reference.attention(q, keys, v, [5, 1, 3], [57, 65, 16], causal=True, scale=0.1, soft_cap=4)
        for v in (values, values.abs())
    )
    expected.out_error += 2.0**-8 * magnitudes.out  # Each level's output is rounded too.
    expected.check(out)
    with pytest.raises(NotImplementedError, match="window_left"):
        wrapper.plan(*arrays, 8, 2, 128, 16, window_left=9)
    with pytest.raises(ValueError, match="2 levels, got 1"):
        wrapper.plan(arrays[0][:1], *arrays[1:], 8, 2, 128, 16)


@pytest.mark.parametrize("masked", [False, True])
def test_block_sparse(device, masked):
    batch = Batch(device, [24], [64], dtype=torch.float16)
    blocks = torch.tensor([[1, 0, 1, 0], [0, 0, 0, 0], [1, 1, 0, 1]], device=device).bool()
    inner = torch.rand(5, 8, 16, device=device) < (0.5 if masked else 2)
    dense = torch.zeros(3, 4, 8, 16, dtype=torch.bool, device=device)
    dense[blocks] = inner
    wrapper = flashinfer.BlockSparseAttentionWrapper(dirty_bytes(4 << 20, device))
    pattern = _ints([0, 2, 2, 5], device), _ints([0, 2, 0, 1, 3], device), 24, 64, 8, 16
    wrapper.plan(*pattern, 8, 2, 128, inner if masked else None, sm_scale=0.1, logits_soft_cap=3.0)
    inputs, mask = (batch.q, batch.keys, batch.values), dense.transpose(1, 2).flatten()
    expected = batch.expected(False, mask=mask, scale=0.1, soft_cap=3.0, lse_base2=True)
    expected.check(*wrapper.run(*inputs, return_lse=True))
    half = torch.full((2,), 0.5, device=device)
    batch.expected(False, mask=mask, v_scale=0.5).check(wrapper.forward(*inputs, scale_v=half))
    with pytest.raises(NotImplementedError, match="packed_mask"):
        wrapper.plan(*pattern, 8, 2, 128, packed_mask=inner)


def test_block_sparse_output_is_float16_by_default(device):
    batch = Batch(device, [8], [16])
    wrapper = flashinfer.BlockSparseAttentionWrapper(dirty_bytes(1 << 20, device))
    pattern = _ints([0, 1], device), _ints([0], device), 8, 16, 8, 16
    wrapper.plan(*pattern, 8, 2, 128, q_data_type=torch.bfloat16)
    out = wrapper.run(batch.q, batch.keys, batch.values)
    assert out.dtype == torch.float16
    batch.expected(False).check(out)


@pytest.mark.parametrize("columns", [[[7, 30, 11], [1, 2, 45]], [[16, 0, 32], [16, 16, 16]]])
def test_variable_blocks(device, columns):
    rows, columns = _ints([[5, 15], [19, 1]], device), _ints(columns, device)
    visible = torch.tensor([[[1, 0, 1], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]], device=device).bool()
    heads = [Batch(device, [20], [48], heads=(2, 1)) for _ in range(2)]
    inputs = (
        torch.cat([getattr(head, name).transpose(0, 1) for head in heads])
        for name in ("q", "keys", "values")
    )
    wrapper = flashinfer.VariableBlockSparseAttentionWrapper(dirty_bytes(4 << 20, device))
    wrapper.plan(visible, rows, columns, 4, 2, 128, sm_scale=0.1, q_data_type=torch.bfloat16)
    out, lse = wrapper.run(*inputs, return_lse=True)
    for i, head in enumerate(heads):
        mask = visible[i].repeat_interleave(rows[i], 0).repeat_interleave(columns[i], 1).flatten()
        own = (t[2 * i : 2 * i + 2].transpose(0, 1) for t in (out, lse))
        head.expected(False, mask=mask, scale=0.1, lse_base2=True).check(*own)
