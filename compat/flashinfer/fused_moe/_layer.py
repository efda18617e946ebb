"""Routing and the fused layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

import octavo

from .._missing import OTHER_MOE
from .._skipped_ops import MOE, untuned_if_skipped
from ..gemm import _output
from ..tllm_enums import ActivationType

_ACTIVATIONS: dict[int, Any] = {
    ActivationType.Swiglu: "silu",
    ActivationType.SwigluBias: "silu",
    ActivationType.Geglu: "gelu",
    ActivationType.GegluTanh: "gelu_tanh",
    ActivationType.Relu2: "relu_squared",
    ActivationType.Identity: "identity",
}


def fused_topk_deepseek(
    scores: Tensor,
    bias: Tensor,
    n_group: int,
    topk_group: int,
    topk: int,
    routed_scaling_factor: float,
    topk_values: Tensor,
    topk_indices: Tensor,
    launch_with_pdl: bool = True,
    routing_replay_out: Tensor | None = None,
) -> None:
    """DeepSeek-V3's routing, into `topk_values` and `topk_indices`."""
    replay = None if routing_replay_out is None else routing_replay_out[: len(scores)]
    if replay is not None and replay.shape != topk_indices.shape:
        raise ValueError(
            f"routing_replay_out must have at least {len(scores)} rows of {topk}, "
            f"got {list(replay.shape)}"
        )
    octavo.route(
        scores,
        topk,
        scoring="sigmoid",
        bias=bias,
        num_groups=n_group,
        top_groups=topk_group,
        scale=routed_scaling_factor,
        out=(topk_indices, topk_values),
    )
    if replay is not None:
        replay.copy_(topk_indices)


def cutlass_fused_moe(
    input: Tensor,
    token_selected_experts: Tensor,
    token_final_scales: Tensor | None,
    fc1_expert_weights: Tensor,
    fc2_expert_weights: Tensor,
    output_dtype: torch.dtype,
    quant_scales: Sequence[Tensor] | None,
    fc1_expert_biases: Tensor | None = None,
    fc2_expert_biases: Tensor | None = None,
    input_sf: Tensor | None = None,
    swiglu_alpha: Tensor | None = None,
    swiglu_beta: Tensor | None = None,
    swiglu_limit: Tensor | None = None,
    tp_size: int = 1,
    tp_rank: int = 0,
    ep_size: int = 1,
    ep_rank: int = 0,
    cluster_size: int = 1,
    cluster_rank: int = 0,
    output: Tensor | None = None,
    enable_alltoall: bool = False,
    use_deepseek_fp8_block_scale: bool = False,
    use_w4_group_scaling: bool = False,
    use_mxfp8_act_scaling: bool = False,
    min_latency_mode: bool = False,
    use_packed_weights: bool = False,
    use_wfp4afp8_humming: bool = False,
    tune_max_num_tokens: int = 8192,
    enable_pdl: bool | None = None,
    activation_type: ActivationType = ActivationType.Swiglu,
    swizzled_input_sf: bool = True,
    use_fused_finalize: bool = True,
    profile_ids: Sequence[int] | None = None,
    workspace_buffer: Tensor | None = None,
) -> list[Tensor]:
    """An MoE layer whose `fc1_expert_weights` hold the up half first. Returns [output].

    `tune_max_num_tokens`, `enable_pdl`, `use_fused_finalize` and `profile_ids` are hints.
    """
    packed = use_w4_group_scaling or use_packed_weights or use_wfp4afp8_humming
    if packed or not fc1_expert_weights.is_floating_point():
        _refuse("4-bit weights")
    if use_mxfp8_act_scaling or input_sf is not None:
        _refuse("the MXFP8 and FP4 inputs of use_mxfp8_act_scaling and input_sf")
    if min_latency_mode or (cluster_size, cluster_rank) != (1, 0):
        _refuse("min_latency_mode and its cluster_size")
    if activation_type not in _ACTIVATIONS:
        _refuse(f"the activation {ActivationType(activation_type).name}")
    for name, rank, size in (("tp_rank", tp_rank, tp_size), ("ep_rank", ep_rank, ep_size)):
        if not 0 <= rank < size:
            raise ValueError(f"{name} must be from 0 to {size - 1}, got {rank}")

    count = len(fc1_expert_weights)
    experts = octavo.Experts(
        fc1_expert_weights,
        fc2_expert_weights,
        w1_bias=fc1_expert_biases,
        # The engine adds up the outputs of its tensor-parallel ranks.
        w2_bias=fc2_expert_biases if tp_rank == 0 else None,
        activation=_ACTIVATIONS[activation_type],
        up_first=True,
        alpha=swiglu_alpha,
        beta=swiglu_beta,
        limit=swiglu_limit,
        first=ep_rank * count,
        # An exchange between ranks pads with the id after the last.
        total=ep_size * count + (ep_size > 1 or enable_alltoall),
    )
    _take_scales(experts, input, quant_scales or (), use_deepseek_fp8_block_scale)
    if token_final_scales is None:
        token_final_scales = torch.ones_like(token_selected_experts, dtype=torch.float32)
    out = _output(output, output_dtype, input, input.shape)
    scratch = None if workspace_buffer is None else workspace_buffer.view(torch.uint8)
    with untuned_if_skipped(MOE):
        octavo.fused_moe(
            input, token_selected_experts, token_final_scales, experts, out=out, scratch=scratch
        )
    return [out]


def _take_scales(
    experts: octavo.Experts, x: Tensor, scales: Sequence[Tensor], blocks: bool
) -> None:
    wanted = 2 if blocks else 4 if experts.w1.element_size() == 1 else 0
    if len(scales) != wanted:
        raise ValueError(f"quant_scales must have {wanted} tensors here, got {len(scales)}")
    if wanted and (x.element_size() == 1) == blocks:
        kind = "16 bits with block scales" if blocks else "FP8 with per-tensor scales"
        raise TypeError(f"input must be {kind}, got {x.dtype}")
    if blocks:
        experts.w1_scale, experts.w2_scale = scales
    elif wanted:
        # The first includes the input's scale, which the last repeats.
        experts.w1_scale, experts.inner_gain, experts.w2_scale, _ = scales


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"flashinfer.cutlass_fused_moe: Octavo lacks {what}. {OTHER_MOE}")
