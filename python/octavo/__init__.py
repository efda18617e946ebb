"""Octavo: kernels for LLM serving, on Hopper GPUs and CPUs."""

from ._activation import gelu_and_mul as gelu_and_mul
from ._activation import gelu_tanh_and_mul as gelu_tanh_and_mul
from ._activation import silu_and_mul as silu_and_mul
from ._attention import Attention as Attention
from ._attention import attend as attend
from ._attention import attention_scratch_bytes as attention_scratch_bytes
from ._gemm import grouped_gemm as grouped_gemm
from ._gemm import quantize_fp8 as quantize_fp8
from ._gemm import scaled_gemm as scaled_gemm
from ._info import features as features
from ._kv_cache import append_kv as append_kv
from ._kv_cache import copy_indices as copy_indices
from ._kv_cache import kv_lengths as kv_lengths
from ._kv_cache import token_positions as token_positions
from ._merge import merge_state as merge_state
from ._merge import merge_states as merge_states
from ._mla import MLA as MLA
from ._mla import mla_attend as mla_attend
from ._mla import mla_attend_sparse as mla_attend_sparse
from ._mla import mla_scratch_bytes as mla_scratch_bytes
from ._mla_cache import append_mla as append_mla
from ._mla_cache import concat_mla_keys as concat_mla_keys
from ._moe import Experts as Experts
from ._moe import fused_moe as fused_moe
from ._moe import fused_moe_scratch_bytes as fused_moe_scratch_bytes
from ._moe import route as route
from ._norm import layer_norm as layer_norm
from ._norm import rms_norm as rms_norm
from ._pack_bits import pack_bits as pack_bits
from ._rope import Rotary as Rotary
from ._rope import rope as rope
from ._rope import rope_append_kv as rope_append_kv
from ._runtime import check as check
from ._sampling import mask_logits as mask_logits
from ._sampling import sample as sample
from ._sampling import sampling_probs as sampling_probs
from ._sampling import verify_draft as verify_draft
from ._top_k import top_k as top_k
from ._top_k import top_k_indices as top_k_indices
from ._transformers import register_transformers as register_transformers

__version__ = "0.1.0"
