"""The MoE blocks of seeded random models from transformers, computed by us."""

import copy

import pytest
import torch

import octavo
from gemm.reference import BF16, FP16, ROUNDING, widened

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 16,
    "hidden_size": 256,
    "intermediate_size": 16,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 8,
    "initializer_range": 1 / 16,
    "experts_implementation": "eager",
}


def qwen3(renormalize):
    config = transformers.Qwen3MoeConfig(**SIZES, num_experts=32, norm_topk_prob=renormalize)
    return transformers.Qwen3MoeModel(config).layers[0].mlp, {"renormalize": renormalize}


def deepseek_v3(renormalize):
    config = transformers.DeepseekV3Config(
        **SIZES,
        n_routed_experts=32,
        n_group=8,
        topk_group=4,
        first_k_dense_replace=0,
        norm_topk_prob=renormalize,
        q_lora_rank=16,
        kv_lora_rank=16,
    )
    block = transformers.DeepseekV3Model(config).layers[0].mlp
    block.gate.e_score_correction_bias.normal_(std=0.1)
    groups = {"num_groups": config.n_group, "top_groups": config.topk_group}
    scale = config.routed_scaling_factor
    return block, {"scoring": "sigmoid", **groups, "renormalize": renormalize, "scale": scale}


def in_float8(weights):
    """Quantises a stack of matrices, and rewrites it as what FP8 holds."""
    values, scales = octavo.quantize_fp8(weights.flatten(0, 1).float(), square=True)
    values, scales = values.view(weights.shape), scales.unflatten(0, (len(weights), -1))
    weights.copy_(widened(values, scales))
    return values, scales


@pytest.mark.parametrize("model", [qwen3, deepseek_v3])
@pytest.mark.parametrize(
    ("dtype", "renormalize", "float8"),
    [(BF16, True, False), (FP16, False, False), (BF16, True, True)],
)
@torch.no_grad()
def test_block(device, model, dtype, renormalize, float8):
    block, routing = model(renormalize)
    block = block.to(device, dtype)
    exact = copy.deepcopy(block).double()
    experts = octavo.Experts(block.experts.gate_up_proj.data, block.experts.down_proj.data)
    if float8:
        experts.w1, experts.w1_scale = in_float8(exact.experts.gate_up_proj)
        experts.w2, experts.w2_scale = in_float8(exact.experts.down_proj)
    bias = getattr(block.gate, "e_score_correction_bias", None)

    for tokens in (1, 50):
        x = torch.randn(tokens, 256, device=device).to(dtype)
        logits = x.float() @ block.gate.weight.float().T
        found = octavo.fused_moe(
            x, *octavo.route(logits, 8, bias=bias, **routing), experts
        ).double()
        wanted = exact(x.double()[None])[0]
        if model is deepseek_v3:
            wanted = wanted - exact.shared_experts(x.double())
        # Three roundings lie on each path. Each averages 0.42 of its bound, so together 0.73.
        rounding = ROUNDING[experts.w1.dtype] * wanted.std(1, keepdim=True)
        assert ((found - wanted).abs() <= 5 * rounding + ROUNDING[dtype] * wanted.abs()).all()
        assert (found - wanted).norm() <= ROUNDING[experts.w1.dtype] * wanted.norm()
