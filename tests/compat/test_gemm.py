"""FlashInfer's products, routing and MoE layer, called as vLLM and SGLang call them."""

import pytest
import torch

import flashinfer
import octavo
from flashinfer.fused_moe import cutlass_fused_moe, fused_topk_deepseek
from flashinfer.fused_moe.core import ActivationType
from flashinfer.fused_moe.utils import get_hybrid_num_tokens_buckets
from flashinfer.gemm import fp8_blockscale_gemm_sm90, gemm_fp8_nt_groupwise
from gemm.reference import (
    BF16,
    E4M3,
    FP16,
    assert_within,
    block_scales,
    operand,
    product,
    row_scales,
    scales,
)
from layers.tensors import poisoned
from moe.reference import assert_is_layer, random_batch, random_experts
from moe.test_route import DEEPSEEK, reference


@pytest.mark.parametrize("m", [0, 1, 31, 40])
@pytest.mark.parametrize("weight_rows", [2, 256])
def test_blockscale_gemm_quantises_its_input(device, m, weight_rows):
    x, w = operand((m, 384), BF16, device), operand((256, 384), E4M3, device)
    w_scale = scales((weight_rows, 3), device)
    found = fp8_blockscale_gemm_sm90(input=x, weight=w, weight_scale=w_scale, out_dtype=BF16)
    values, scale = octavo.quantize_fp8(x)
    assert_within(found, *product(values, w, scale, w_scale))


@pytest.mark.parametrize(
    ("m", "layout"),
    [(6, "rows"), (6, "padded"), (6, "sliced"), (3, "sliced"), (3, "columns"), (1, "rows")],
)
def test_blockscale_gemm_takes_input_scales_either_way(device, m, layout):
    x, w = operand((m, 384), E4M3, device), operand((128, 384), E4M3, device)
    x_scale, w_scale = row_scales(x), block_scales(w)
    padded = torch.nn.functional.pad(x_scale.T, (0, -m % 4)).contiguous()
    given = {"rows": x_scale, "padded": padded, "sliced": padded[:, :m], "columns": padded.T[:m]}
    out = poisoned((m, 128), FP16, device)
    assert fp8_blockscale_gemm_sm90(x, w, given[layout], w_scale, out) is out
    assert_within(out, *product(x, w, x_scale, w_scale))


def test_blockscale_gemm_of_16_bits_and_its_refusals(device):
    x, w = operand((4, 512), BF16, device), operand((64, 512), BF16, device)
    assert_within(fp8_blockscale_gemm_sm90(x, w), *product(x, w))
    x, w = x.to(E4M3), w.to(E4M3)
    with pytest.raises(ValueError, match="input_scale is required"):
        fp8_blockscale_gemm_sm90(x, w, weight_scale=block_scales(w))
    with pytest.raises(ValueError, match="could have either axis first"):
        fp8_blockscale_gemm_sm90(x, w, row_scales(x), block_scales(w))


@pytest.mark.parametrize("n", [256, 384])
@pytest.mark.parametrize("form", ["K", "MN", "trtllm", "trtllm, transposed", "square"])
def test_groupwise_gemm(device, n, form):
    a, b = operand((132, 256), E4M3, device), operand((n, 256), E4M3, device)
    a_scale, b_scale = block_scales(a) if form == "square" else row_scales(a), block_scales(b)
    given, options = (a_scale, b_scale), {"scale_major_mode": "K"}
    if form == "MN":
        given, options = [scale.T.contiguous() for scale in given], {"scale_major_mode": "MN"}
    elif form == "square":
        options["scale_granularity_mnk"] = (128, 128, 128)
    elif form != "K":
        given = a_scale.T.contiguous().T, b_scale if form == "trtllm" else b_scale.T
        options = {"backend": "trtllm"}
    found = gemm_fp8_nt_groupwise(a, b, *given, out_dtype=FP16, **options)
    assert found.dtype == FP16
    assert_within(found, *product(a, b, a_scale, b_scale))


@pytest.mark.parametrize("batch", [1, 16])
def test_bmm_fp8(device, batch):
    a = operand((5, batch, 128), E4M3, device).transpose(0, 1)
    b = operand((batch, 64, 128), E4M3, device)
    a_scale, b_scale = scales((), device), scales(1, device)
    found = flashinfer.bmm_fp8(a, b.mT, a_scale, b_scale, BF16, backend="auto")
    assert_within(found, *product(a, b, a_scale, b_scale))


@pytest.mark.parametrize("dtype", [FP16, E4M3])
@pytest.mark.parametrize("column_major", [True, False])
@pytest.mark.parametrize("form", ["seg_lens", "seg_indptr", "weight_indices"])
def test_segment_gemm(device, dtype, column_major, form):
    x, weights = operand((11, 128), dtype, device), operand((4, 48, 128), dtype, device)
    options = {"seg_lens": torch.tensor([3, 0, 7])}
    if form == "seg_indptr":
        options = {form: torch.tensor([0, 3, 3, 10], device=device)}
    elif form == "weight_indices":
        options[form] = torch.tensor([3, 0, 1], device=device)
    wrapper = flashinfer.SegmentGEMMWrapper(torch.empty(0, dtype=torch.int8, device=device))
    given = weights if column_major else weights.mT.contiguous()
    found = wrapper.run(x, given, 3, column_major, **options)
    first, last = (3, 1) if form == "weight_indices" else (0, 2)
    assert_within(found[:3], *product(x[:3], weights[first]))
    assert_within(found[3:10], *product(x[3:10], weights[last]))
    assert not found[10:].any()


def test_fused_topk_deepseek(device):
    scores, bias = torch.randn(7, 256, device=device), operand(256, BF16, device) / 8
    values = poisoned((7, 8), torch.float32, device)
    indices = torch.empty(7, 8, dtype=torch.int32, device=device)
    replay = torch.full((9, 8), -1, dtype=torch.int16, device=device)
    fused_topk_deepseek(scores, bias, 8, 4, 8, 2.5, values, indices, True, replay)
    wanted_ids, wanted_values, _ = reference(scores, 8, bias=bias, **DEEPSEEK)
    assert indices.tolist() == wanted_ids.tolist() == replay[:7].tolist()
    assert (replay[7:] == -1).all()
    torch.testing.assert_close(values, wanted_values.float())


def call(x, ids, weights, e, quant_scales=(), **options):
    out = poisoned(x.shape, BF16, x.device)
    found = cutlass_fused_moe(
        x, ids, weights, e.w1, e.w2, BF16, quant_scales, output=out, **options
    )
    assert found[0] is out
    return out


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("Swiglu", "silu"),
        ("Geglu", "gelu"),
        ("GegluTanh", "gelu_tanh"),
        ("Relu2", "relu_squared"),
        ("Identity", "identity"),
    ],
)
def test_moe_activations(device, name, activation):
    experts = random_experts("bf16", 4, 128, 64, device, activation, up_first=True)
    batch = random_batch(experts, 9, 2)
    assert_is_layer(call(*batch, experts, activation_type=ActivationType[name]), *batch, experts)


def test_moe_with_block_scales_on_a_rank_whose_batch_is_padded(device):
    experts = random_experts("block", 4, 256, 128, device, up_first=True, first=4, total=8)
    experts.limit = scales(4, device)
    x, ids, weights = random_batch(experts, 20, 3)
    ids[-2], ids[-1] = 8, -1
    options = {"use_deepseek_fp8_block_scale": True, "swiglu_limit": experts.limit}
    given = [experts.w1_scale, experts.w2_scale]
    found = call(x, ids, weights, experts, given, ep_size=2, ep_rank=1, **options)
    assert_is_layer(found, x, ids, weights, experts)


@pytest.mark.parametrize("tokens", [1, 20])
def test_moe_with_a_scale_for_each_tensor(device, tokens):
    experts = random_experts("tensor", 4, 128, 128, device, up_first=True)
    experts.inner_gain = experts.inner_gain[0]
    x, ids, weights = random_batch(experts, tokens, 2)
    x, x_scale = x.to(E4M3), scales((), device)
    given = [experts.w1_scale * x_scale, experts.inner_gain, experts.w2_scale, x_scale]
    assert_is_layer(call(x, ids, weights, experts, given), x, ids, weights, experts, x_scale)


@pytest.mark.parametrize("tp_rank", [0, 1])
def test_moe_adds_the_last_bias_on_one_rank_only(device, tp_rank):
    numbers = {name: scales(4, device) for name in ("alpha", "beta", "limit")}
    experts = random_experts("bf16", 4, 128, 64, device, up_first=True, **numbers)
    experts.w1_bias, last_bias = operand((2, 4, 128), BF16, device)
    experts.w2_bias = last_bias if tp_rank == 0 else None
    batch = random_batch(experts, 9, 2)
    options = {f"swiglu_{name}": number for name, number in numbers.items()}
    options |= {"fc1_expert_biases": experts.w1_bias, "fc2_expert_biases": last_bias}
    assert_is_layer(call(*batch, experts, tp_size=2, tp_rank=tp_rank, **options), *batch, experts)


def test_moe_refusals_name_the_engines_flags():
    experts = random_experts("bf16", 2, 32, 32, "cpu")
    batch = random_batch(experts, 2, 1)
    for options in (
        {"use_w4_group_scaling": True},
        {"min_latency_mode": True},
        {"activation_type": ActivationType.SwigluStep},
    ):
        with pytest.raises(NotImplementedError, match=r"--moe-backend.*--moe-runner-backend"):
            call(*batch, experts, **options)
    with pytest.raises(NotImplementedError, match=r"4-bit weights.*--moe-backend"):
        flashinfer.fused_moe.interleave_moe_weights_for_sm90_mixed_gemm(experts.w1, "fp4")
    with pytest.raises(ValueError, match="quant_scales must have 0 tensors here, got 1"):
        call(*batch, experts, [torch.ones(2)])
    experts.w1 = experts.w1.view(torch.long)
    with pytest.raises(NotImplementedError, match="4-bit weights"):
        call(*batch, experts)


def test_the_sizes_that_vllm_asks_to_tune():
    assert get_hybrid_num_tokens_buckets(12) == (1, 2, 4, 8, 12)
    assert get_hybrid_num_tokens_buckets(8, 3) == (4, 8)
