"""Mixtures of experts."""

from ._layer import cutlass_fused_moe as cutlass_fused_moe
from ._layer import fused_topk_deepseek as fused_topk_deepseek
from .core import ActivationType as ActivationType
from .core import convert_to_block_layout as convert_to_block_layout
from .core import (
    interleave_moe_scales_for_sm90_mixed_gemm as interleave_moe_scales_for_sm90_mixed_gemm,
)
from .core import (
    interleave_moe_weights_for_sm90_mixed_gemm as interleave_moe_weights_for_sm90_mixed_gemm,
)
from .core import trtllm_fp4_block_scale_moe as trtllm_fp4_block_scale_moe
from .core import trtllm_fp4_block_scale_routed_moe as trtllm_fp4_block_scale_routed_moe
from .core import trtllm_mxint4_block_scale_moe as trtllm_mxint4_block_scale_moe
