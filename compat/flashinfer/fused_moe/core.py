"""What engines import from here whatever the model. Only the layer itself is implemented."""

from .._missing import BLACKWELL_MOE, OTHER_MOE, not_implemented
from ..tllm_enums import ActivationType as ActivationType
from ..tllm_enums import RoutingMethodType as RoutingMethodType
from ._layer import cutlass_fused_moe as cutlass_fused_moe

convert_to_block_layout = not_implemented("convert_to_block_layout", BLACKWELL_MOE)
get_w2_permute_indices_with_cache = not_implemented(
    "get_w2_permute_indices_with_cache", BLACKWELL_MOE
)
_maybe_get_cached_w3_w1_permute_indices = not_implemented(
    "_maybe_get_cached_w3_w1_permute_indices", BLACKWELL_MOE
)
trtllm_fp4_block_scale_moe = not_implemented("trtllm_fp4_block_scale_moe", BLACKWELL_MOE)
trtllm_fp4_block_scale_routed_moe = not_implemented(
    "trtllm_fp4_block_scale_routed_moe", BLACKWELL_MOE
)
trtllm_mxint4_block_scale_moe = not_implemented("trtllm_mxint4_block_scale_moe", BLACKWELL_MOE)

# vLLM calls these as it loads 4-bit experts for cutlass_fused_moe, so the refusal must come here.
interleave_moe_scales_for_sm90_mixed_gemm = not_implemented(
    "interleave_moe_scales_for_sm90_mixed_gemm", f"4-bit weights. {OTHER_MOE}"
)
interleave_moe_weights_for_sm90_mixed_gemm = not_implemented(
    "interleave_moe_weights_for_sm90_mixed_gemm", f"4-bit weights. {OTHER_MOE}"
)
