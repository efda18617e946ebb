"""The fused layer against float64."""

import dataclasses

import pytest
import torch

import octavo
from gemm.reference import BF16, E4M3, FP16, operand, row_scales, scales
from layers.tensors import Framed, is_poison, poisoned, same_bits
from moe.reference import KINDS, assert_is_layer, random_batch, random_experts


def run(x, ids, weights, experts, margin=16, dtype=None, **options):
    """With poison in the scratch, and in and around the output."""
    out = Framed(x.shape, dtype or (FP16 if x.dtype == FP16 else BF16), x.device, margin)
    size = octavo.fused_moe_scratch_bytes(experts, max_tokens=len(x), top_k=ids.shape[1])
    scratch = Framed((size,), torch.uint8, x.device, margin)
    octavo.fused_moe(x, ids, weights, experts, out=out.view, scratch=scratch.view, **options)
    assert out.frame_is_intact()
    assert scratch.frame_is_intact()
    return out.view


def check(x, ids, weights, experts, x_scale=None, **options):
    found = run(x, ids, weights, experts, x_scale=x_scale, **options)
    assert_is_layer(found, x, ids, weights, experts, x_scale)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokens", [1, 2, 9, 70, 400])
def test_kinds_and_batches(device, kind, tokens):
    experts = random_experts(kind, 8, 256, 384, device)
    check(*random_batch(experts, tokens, 3), experts)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bf16", "block"])
@pytest.mark.parametrize("tokens", [1, 64, 1500])
def test_model_shapes(kind, tokens):
    experts = random_experts(kind, 32, 2048, 768, "cuda")
    check(*random_batch(experts, tokens, 8), experts)


@pytest.mark.parametrize("kind", ["bf16", "block", "tensor"])
@pytest.mark.parametrize(("hidden", "inner"), [(144, 48), (400, 192), (131, 67)])
@pytest.mark.parametrize("tokens", [1, 150])
def test_widths_that_fill_no_block(device, kind, hidden, inner, tokens):
    experts = random_experts(kind, 4, hidden, inner, device)
    check(*random_batch(experts, tokens, 2), experts, margin=16 if hidden % 2 == 0 else 1)


@pytest.mark.parametrize("kind", ["bf16", "block", "tensor"])
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu_squared", "identity"])
@pytest.mark.parametrize("tokens", [1, 200])
def test_activations_with_biases_and_up_first(device, kind, activation, tokens):
    experts = random_experts(kind, 4, 128, 256, device, activation, up_first=True)
    experts.w1_bias = operand(experts.w1.shape[:2], BF16, device)
    experts.w2_bias = operand((4, 128), BF16, device) / 2
    check(*random_batch(experts, tokens, 2), experts)


@pytest.mark.parametrize("kind", ["fp16", "block"])
@pytest.mark.parametrize("given", [("limit",), ("alpha", "beta", "limit")])
@pytest.mark.parametrize("shape", [(), (4,)])
def test_clamped_swiglu(device, kind, given, shape):
    numbers = {name: scales(shape, device) for name in given}
    experts = random_experts(kind, 4, 128, 128, device, **numbers)
    check(*random_batch(experts, 40, 2), experts)


@pytest.mark.parametrize("kind", ["block", "tensor"])
@pytest.mark.parametrize("tokens", [1, 90])
def test_tokens_that_are_float8_already(device, kind, tokens):
    experts = random_experts(kind, 4, 256, 128, device)
    x, ids, weights = random_batch(experts, tokens, 2)
    x_scale = row_scales(x) if kind == "block" else scales((), device)
    check(x.to(E4M3), ids, weights, experts, x_scale, dtype=FP16)


def test_inner_values_saturate(device):
    experts = random_experts("tensor", 2, 128, 128, device)
    experts.inner_gain = torch.tensor(1000.0, device=device)
    check(*random_batch(experts, 8, 2), experts)


@pytest.mark.parametrize(
    ("count", "tokens", "top_k"), [(1, 5, 1), (300, 40, 8), (40, 3, 32), (40, 1, 22), (5, 17000, 4)]
)
@pytest.mark.parametrize("form", ["int32", "int64", "strided"])
def test_sizes_and_forms_of_the_choices(device, count, tokens, top_k, form):
    experts = random_experts("fp16", count, 16, 16, device)
    x, ids, weights = random_batch(experts, tokens, top_k)
    if form == "int64":
        ids, weights = ids.long(), weights.bfloat16()
    elif form == "strided":
        ids, weights = (t.repeat(1, 2)[:, :top_k] for t in (ids, weights.half()))
    check(x, ids, weights, experts)


@pytest.mark.parametrize("tokens", [1, 300])
def test_every_token_chooses_one_expert_twice(device, tokens):
    experts = random_experts("bf16", 6, 128, 128, device)
    x, ids, weights = random_batch(experts, tokens, 3)
    ids[:, 0] = ids[:, 2] = 4
    check(x, ids, weights, experts)


@pytest.mark.parametrize("kind", ["bf16", "block"])
@pytest.mark.parametrize("tokens", [1, 50])
@pytest.mark.parametrize("first", [0, 3, 6])
def test_one_rank_of_three(device, kind, tokens, first):
    experts = random_experts(kind, 3, 128, 128, device, first=first, total=9)
    check(*random_batch(experts, tokens, 4), experts)


@pytest.mark.parametrize("kind", KINDS)
def test_no_tokens(device, kind):
    experts = random_experts(kind, 4, 128, 128, device)
    assert octavo.fused_moe(*random_batch(experts, 0, 2), experts).shape == (0, 128)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("padding_id", [-1, 0])
def test_nan_in_padding_rows_harms_no_other(device, kind, padding_id):
    experts = random_experts(kind, 4, 128, 128, device)
    x, ids, weights = random_batch(experts, 30, 2)
    real = torch.arange(30, device=device) % 3 != 0
    x[~real], ids[~real], weights[~real] = torch.nan, padding_id, torch.nan
    found = run(x, ids, weights, experts)
    assert_is_layer(found[real], x[real], ids[real], weights[real], experts)
    assert padding_id == 0 or not found[~real].any()


@pytest.mark.parametrize("tokens", [1, 150])
@pytest.mark.parametrize("which", ["w1", "w2", "both", "one block"])
def test_tiny_block_scales_stay_finite(device, tokens, which):
    experts = random_experts("block", 4, 256, 256, device)
    if which == "one block":
        experts.w1_scale[:, ::2] = 1e-23
    for name in ("w1", "w2"):
        if which in (name, "both"):
            getattr(experts, f"{name}_scale").fill_(1e-23)
    x, ids, weights = random_batch(experts, tokens, 2)
    found = run(x, ids, weights, experts)
    assert found.isfinite().all()
    if which in ("w2", "one block"):
        assert_is_layer(found, x, ids, weights, experts)
    else:
        assert found.abs().max() < 1e-30


@pytest.mark.parametrize("kind", ["bf16", "block"])
@pytest.mark.parametrize(("tokens", "live"), [(1, 0), (1, 1), (80, 0), (80, 33)])
def test_row_count(device, kind, tokens, live):
    experts = random_experts(kind, 4, 128, 128, device)
    x, ids, weights = random_batch(experts, tokens, 2)
    x[live:], ids[live:] = torch.nan, 999
    found = run(x, ids, weights, experts, num_rows=torch.tensor([live], device=device))
    assert_is_layer(found[:live], x[:live], ids[:live], weights[:live], experts)
    assert is_poison(found[live:])


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("bad", [-2, 4, 2**31 - 1, 2**40 + 1, -(2**40)])
def test_a_bad_id_names_its_token(device, tokens, bad):
    experts = random_experts("bf16", 4, 128, 128, device)
    x, ids, weights = random_batch(experts, tokens, 2)
    ids = ids if abs(bad) < 2**31 else ids.long()
    ids[-1, 1] = bad
    out = poisoned(x.shape, BF16, device)
    message = f"fused_moe: token {tokens - 1}: each expert id must be from -1 to 3, got {bad}"
    with pytest.raises(ValueError, match=message):
        octavo.fused_moe(x, ids, weights, experts, out=out)
        octavo.check()
    assert_is_layer(out, x, ids, weights, experts)


@pytest.mark.parametrize("kind", ["bf16", "block"])
@pytest.mark.parametrize("tokens", [1, 200])
def test_repeats_its_bits_and_works_in_place(device, kind, tokens):
    experts = random_experts(kind, 8, 256, 128, device)
    x, ids, weights = random_batch(experts, tokens, 4)
    first = octavo.fused_moe(x, ids, weights, experts)
    assert same_bits(first, run(x, ids, weights, experts))
    assert same_bits(first, octavo.fused_moe(x, ids, weights, experts, out=x))


def test_weights_that_are_views(device):
    experts = random_experts("bf16", 8, 256, 128, device)
    views = dataclasses.replace(experts, w1=experts.w1[::2, :, :128], w2=experts.w2[1::2, 128:])
    check(*random_batch(views, 20, 2), views)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bf16", "block", "tensor"])
@pytest.mark.parametrize("tokens", [1, 100])
def test_a_graph_of_layers_that_share_scratch(kind, tokens):
    """Each kernel may start early, and must still see what the one before it wrote."""
    experts = random_experts(kind, 16, 256, 128, "cuda")
    x = random_batch(experts, tokens, 4)[0]
    logits = torch.randn(3, tokens, 16, device="cuda")
    size = octavo.fused_moe_scratch_bytes(experts, max_tokens=128, top_k=4)
    scratch = poisoned((size,), torch.uint8, "cuda")
    choices = octavo.route(logits[0], 4)

    def layers():
        y = x
        for layer_logits in logits:
            octavo.route(layer_logits, 4, out=choices)
            y = octavo.fused_moe(y, *choices, experts, scratch=scratch)
        return y

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = layers()
    for _ in range(3):
        wanted = x.normal_()
        for layer_logits in logits.normal_():
            ids, weights = octavo.route(layer_logits, 4)
            torch.cuda.synchronize()
            wanted = octavo.fused_moe(wanted, ids, weights, experts)
        graph.replay()
        assert same_bits(found, wanted)
