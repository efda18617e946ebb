"""What engines import from here whatever the model. The Blackwell functions are not implemented."""

from .._missing import BLACKWELL_MOE, not_implemented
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
