"""Not implemented. Engines import these names whatever the model."""

from ._missing import FP4, not_implemented

block_scale_interleave = not_implemented("block_scale_interleave", FP4)
fp4_quantize = not_implemented("fp4_quantize", FP4)
mxfp8_quantize = not_implemented("mxfp8_quantize", FP4)
nvfp4_block_scale_interleave = not_implemented("nvfp4_block_scale_interleave", FP4)
nvfp4_quantize_append_paged_kv_cache_with_slot_mapping = not_implemented(
    "nvfp4_quantize_append_paged_kv_cache_with_slot_mapping", FP4
)
shuffle_matrix_a = not_implemented("shuffle_matrix_a", FP4)
shuffle_matrix_sf_a = not_implemented("shuffle_matrix_sf_a", FP4)
