"""Routing against float64."""

import numpy as np
import pytest
import torch

import octavo
from gemm.reference import BF16, FP16, FP32
from layers.tensors import Framed, is_poison, poisoned

DEEPSEEK = {"scoring": "sigmoid", "num_groups": 8, "top_groups": 4, "scale": 2.5}


def best_first(values):
    return values.sort(dim=1, descending=True, stable=True)


def reference(
    logits,
    top_k,
    scoring="softmax",
    bias=None,
    num_groups=1,
    top_groups=None,
    renormalize=True,
    scale=1.0,
):
    """The ids, the weights, and the tokens whose choices float32 can tell apart."""
    logits = logits.double()
    scores = logits.softmax(1) if scoring == "softmax" else logits.sigmoid()
    merits = logits if bias is None else scores + bias.double()
    groups = merits.unflatten(1, (num_groups, -1)).sort(descending=True).values
    worth, order = best_first(groups[..., : 1 if bias is None else 2].sum(2))
    dropped = order.argsort(1) >= (top_groups or num_groups)
    merits, ids = best_first(
        merits.masked_fill(dropped.repeat_interleave(groups.shape[2], 1), -1e9)
    )
    gaps = torch.cat([worth.diff(), merits[:, : top_k + 1].diff()], 1).abs()
    weights = scores.gather(1, ids[:, :top_k])
    weights = weights / weights.sum(1, keepdim=True) if renormalize else weights
    return ids[:, :top_k], weights * scale, (gaps > 1e-6).all(1) | (bias is None)


def check(logits, top_k, **options):
    ids, weights = octavo.route(logits, top_k, **options)
    wanted_ids, wanted_weights, clear = reference(logits, top_k, **options)
    assert (ids.dtype, weights.dtype) == (torch.int32, FP32)
    assert clear.float().mean() > 0.9
    assert torch.equal(ids[clear].long(), wanted_ids[clear])
    torch.testing.assert_close(weights[clear].double(), wanted_weights[clear], rtol=4e-6, atol=0)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (8, 2), (60, 4), (128, 8), (1024, 32)])
@pytest.mark.parametrize("renormalize", [False, True])
def test_softmax(device, dtype, experts, top_k, renormalize):
    """16-bit logits often tie."""
    check((2 * torch.randn(77, experts)).to(dtype).to(device), top_k, renormalize=renormalize)


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize(
    ("experts", "num_groups", "top_groups"),
    [(256, 8, 4), (384, 1, 1), (160, 8, 3), (60, 3, 2), (64, 32, 5), (32, 32, 8), (512, 2, 1)],
)
@pytest.mark.parametrize("scoring", ["sigmoid", "softmax"])
@pytest.mark.parametrize("biased", [False, True])
def test_groups_and_bias(device, dtype, experts, num_groups, top_groups, scoring, biased):
    logits = torch.randn(130, experts).to(dtype).to(device)
    bias = (torch.randn(experts) / 4 - 1).to(dtype).to(device) if biased else None
    groups = {"num_groups": num_groups, "top_groups": top_groups}
    check(logits, 8, scoring=scoring, bias=bias, scale=2.5, **groups)


def test_top_k_may_be_a_numpy_integer(device):
    check(torch.randn(5, 8, device=device), np.int64(2))


def test_ties_go_to_the_lower_id(device):
    logits = torch.zeros(2, 256, device=device)
    logits[1, :100] = -0.0
    for options in ({}, {**DEEPSEEK, "bias": logits[0]}):
        assert octavo.route(logits, 8, **options)[0].tolist() == [list(range(8))] * 2


@pytest.mark.parametrize("options", [{}, DEEPSEEK])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_bad_rows_get_distinct_ids_in_range(device, options, value):
    logits = torch.randn(3, 200, device=device)
    logits[1] = value
    options = {**options, "bias": torch.zeros(200, device=device)} if options else {}
    ids, weights = octavo.route(logits, 8, **options)
    assert len(set(ids[1].tolist()) & set(range(200))) == 8
    assert torch.equal(ids[::2].long(), reference(logits[::2], 8, **options)[0])
    assert weights[::2].isfinite().all()


def test_masked_and_far_logits(device):
    logits = torch.tensor([[-torch.inf, 500.0, -500.0, 499.0, -400.0]], device=device)
    ids, weights = octavo.route(logits, 4)
    assert ids.tolist() == [[1, 3, 4, 2]]
    torch.testing.assert_close(weights.double(), reference(logits, 4)[1], rtol=1e-6, atol=1e-30)
    assert not octavo.route(logits[:, 2:3], 1, scoring="sigmoid")[1].any()


def test_strided_tensors_and_row_count(device):
    logits = Framed.random((9, 50), BF16, device, margin=1).view
    ids = torch.full((9, 7), -5, device=device)
    weights = poisoned((9, 7), FP16, device)
    count = torch.tensor([6], device=device)
    octavo.route(logits, 4, out=(ids[:, :4], weights[:, :4]), num_rows=count)
    wanted_ids, wanted_weights, _ = reference(logits[:6], 4)
    assert torch.equal(ids[:6, :4], wanted_ids)
    torch.testing.assert_close(weights[:6, :4].double(), wanted_weights, rtol=2**-10, atol=0)
    for rest in (slice(6, None), (slice(None), slice(4, None))):
        assert (ids[rest] == -5).all()
        assert is_poison(weights[rest])


def test_no_tokens(device):
    assert [t.shape for t in octavo.route(torch.empty(0, 8, device=device), 2)] == [(0, 2)] * 2
