"""Writes docs/flashinfer-api.md from the `flashinfer` package. Run it after a change of names.

Whether a name exists, is only a placeholder, or refuses an argument is read from the code.
"""

from __future__ import annotations

import ast
import fnmatch
import importlib.util
import inspect
import re
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parents[1] / "docs" / "flashinfer-api.md"
HEAD = """\
# FlashInfer's API, name by name

`python tools/flashinfer_table.py` writes this page from the code. It lists what FlashInfer 0.6.18
exports at the top level, and the other names that engines use.

| Status | Meaning |
|---|---|
| Works | As in FlashInfer. |
| Differs | Works, with the difference stated. A refused value raises `NotImplementedError`. |
| Not implemented | Imports, so that an engine starts. A call raises `NotImplementedError`. |
| Missing | Does not import, so that an engine does not switch the feature on. |
"""
# Each of FlashInfer's modules, with those of its names that may be absent here.
MODULES = {
    "activation": "silu_and_mul_scaled_nvfp4_experts_quantize",
    "attention": "",
    "autotune_cache": "MeasurementPolicy ReplayCoverage",
    "autotuner": "",
    "cascade": """BatchDecodeWithSharedPrefixPagedKVCacheWrapper
        BatchPrefillWithSharedPrefixPagedKVCacheWrapper""",
    "comm": """allreduce_fusion create_allreduce_fusion_workspace MoeAlltoAll trtllm_alltoall
        trtllm_moe_alltoall dcp_alltoall""",
    "comm.mnnvl": "MnnvlConfig McastGPUBuffer TorchDistBackend",
    "concat_ops": "",
    "decode": "BatchDecodeMlaWithPagedKVCacheWrapper cudnn_batch_decode_with_kv_cache",
    "fp4_quantization": """e2m1_and_ufp8sf_scale_to_float get_fp4_quantization_module
        mxfp4_dequantize mxfp4_dequantize_host mxfp4_quantize mxfp8_dequantize_host
        mxfp8_grouped_quantize nvfp4_batched_quantize nvfp4_kv_dequantize nvfp4_kv_dequantize_paged
        nvfp4_kv_quantize nvfp4_quantize nvfp4_quantize_paged_kv_cache scaled_fp4_grouped_quantize
        silu_and_mul_nvfp4_quantize""",
    "fused_moe": """B12xMoEWrapper CuteDslMoEWrapper CuteDslMxfp8Mxfp4MoEWrapper b12x_fused_moe
        cute_dsl_fused_moe_mxfp8_mxfp4 cute_dsl_fused_moe_nvfp4 reorder_rows_for_gated_act_gemm
        trtllm_bf16_moe trtllm_bf16_routed_moe trtllm_fp8_block_scale_moe
        trtllm_fp8_block_scale_routed_moe trtllm_fp8_per_tensor_scale_moe
        trtllm_fp8_per_tensor_scale_routed_moe""",
    "fused_moe.core": "",
    "gemm": """bmm_bf16 bmm_mxfp8 mm_bf16 mm_bf16_fp4 mm_fp4 mm_fp8 mm_mxfp8 mm_nvfp4_svdquant
        nvfp4_quantize_smooth prepare_bf16_fp4_weights svdquant_linear tgv_gemm_sm100
        tinygemm_bf16""",
    "jit.core": "gen_jit_spec",
    "mamba": "",
    "mla": "trtllm_batch_decode_sparse_mla_dsv4",
    "norm": """add_rmsnorm_fp4quant fused_dit_gate_residual_layernorm_gamma_beta
        fused_dit_gate_residual_layernorm_scale_shift fused_dit_residual_layernorm_scale_shift
        fused_qk_rmsnorm_rope fused_rmsnorm_silu rmsnorm_fp4quant""",
    "page": "nvfp4_quantize_append_paged_kv_cache",
    "pod": "",
    "prefill": "trtllm_ragged_attention_deepseek trtllm_sage_attention_quantize",
    "quantization": "",
    "rope": "",
    "sampling": "",
    "sparse": "",
    "tllm_enums": "SfLayout is_gated_activation",
    "topk": "",
    "utils": "next_positive_power_of_2",
}
OTHER_MODULES = """artifacts cute_dsl fi_trace gdn_decode gdn_prefill green_ctx grouped_mm kda
    kda_decode kda_prefill logits_processor mhc moe_ep msa_ops nvfp4_attention_sm120
    parallel_attention profiler testing topk_varlen triton trtllm_low_latency_gemm xqa"""
_ATTENTION = "[(more)](flashinfer.md#how-attention-differs)"
_OTHER = "[(more)](flashinfer.md#how-the-other-attention-names-differ)"
_PAGES = "[(more)](flashinfer.md#how-page-and-cascade-differ)"
_PRODUCTS = "[(more)](flashinfer.md#products-and-moe)"
_SAMPLING = "[(more)](flashinfer.md#sampling)"
# How a name differs. The first pattern that matches counts.
NOTES = {
    "*RangesWrapper": f"Runs under a custom mask, and has no graph mode {_OTHER}",
    "*POD*": f"Two runs, one after the other {_OTHER}",
    "*SparseAttentionWrapper": f"Refuses ALiBi {_OTHER}",
    "MultiLevel*": f"With several levels, refuses a window and ALiBi {_OTHER}",
    "*MLA*Wrapper": "`plan` does not wait for the GPU [(more)](flashinfer.md#mla)",
    "*_cache_mla": "Runs on every device [(more)](flashinfer.md#mla)",
    "*Batch*": f"`plan` does not wait for the GPU, and extra rows are padding {_ATTENTION}",
    "single_*": f"ALiBi follows the query's position {_ATTENTION}",
    "fast_decode_plan": "Reads the lengths on the device [(more)](flashinfer.md#internals)",
    "cudnn_*": f"The offsets of V and of the output follow those of K and Q {_OTHER}",
    "trtllm_*": f"Runs on every device {_OTHER}",
    "xqa_*": f"Runs on every device {_OTHER}",
    "append_paged_kv_cache": f"A bad index skips its token {_PAGES}",
    "get_batch_indices_positions": f"Padding gets position 0 {_PAGES}",
    "get_seq_lens": f"A request with no pages has length 0 {_PAGES}",
    "merge_state*": f"An LSE of +inf marks an empty state too {_PAGES}",
    "*sampling_from_*": f"A seed gives other tokens {_SAMPLING}",
    "chain_*": f"A seed gives other tokens {_SAMPLING}",
    "softmax": f"A temperature of 0 is greedy {_SAMPLING}",
    "top_k_mask_logits": f"A row with +inf keeps only the first {_SAMPLING}",
    "*rope_quantize*": "Up to four launches [(more)](flashinfer.md#layer-ops)",
    "*with_cos_sin*": "A bad position is a fault [(more)](flashinfer.md#layer-ops)",
    "cutlass_fused_moe": f"No FP4, MXFP8 or minimum-latency mode {_PRODUCTS}",
    "fp8_blockscale_*": f"Does not quantise two bfloat16 operands {_PRODUCTS}",
    "gemm_fp8_nt_groupwise": f"Only blocks of 1 or 128 {_PRODUCTS}",
    "AutoTuner": "Has its own file format [(more)](flashinfer.md#tuning)",
    "autotune": "Has its own file format [(more)](flashinfer.md#tuning)",
    "autotune_v2": "`strict_replay` finds no misses [(more)](flashinfer.md#tuning)",
    "CommBackend": "An empty base class",
    "FP4Tensor": "No function accepts one",
    "check_cuda_arch": "Does nothing",
    "get_sampling_module": "Does nothing",
    "get_trtllm_gen_*": "Always 4, since the buffer is not read",
}


def _offered(module: Any) -> dict[str, Any]:
    """The module's own names, and those that it exports as `from .x import y as y`."""
    source = inspect.getsource(module)
    exported = set(re.findall(r"\b(\w+) as \1\b", source))
    return {
        name: value
        for name, value in vars(module).items()
        if callable(value) and not inspect.ismodule(value)
        if name in exported or re.search(rf"^(def |class )?{name}( = |\(|:)", source, re.MULTILINE)
        if name[0] != "_" or hasattr(value, "octavo_lacks")
    }


def _refused(value: Any) -> list[str]:
    """The arguments that its own source hands to `refuse` or `refuse_given`."""
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        return []
    names: set[str] = set()
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(value)))):
        match node:
            case ast.Call(ast.Name("refuse_given"), _, keywords):
                names.update(str(keyword.arg) for keyword in keywords)
            case ast.Call(ast.Name("refuse"), [ast.Constant(str(name)), *_]) if name.isidentifier():
                names.add(name)
    return sorted(names - {"args"})


def _row(name: str, value: Any) -> tuple[str, str]:
    if value is None:
        return "Missing", ""
    if hasattr(value, "octavo_lacks"):
        return "Not implemented", f"Octavo lacks {value.octavo_lacks}."
    notes = [note for pattern, note in NOTES.items() if fnmatch.fnmatchcase(name, pattern)][:1]
    if refused := _refused(value):
        notes.append(f"Refuses some or all values of {_listed(refused)}")
    return "Differs" if notes else "Works", " ".join(f"{note}." for note in notes)


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def page() -> str:
    lines = [HEAD]
    for module_name, others in MODULES.items():
        module = importlib.import_module(f"flashinfer.{module_name}")
        values = {name: getattr(module, name, None) for name in others.split()} | _offered(module)
        rows = defaultdict(list)
        for name in sorted(values):
            rows[_row(name, values[name])].append(name)
        lines += [f"## `{module_name}`\n", "| Names | Status | How |", "|---|---|---|"]
        for status in ("Works", "Differs", "Not implemented", "Missing"):
            lines += [f"| {_listed(rows[r])} | {status} | {r[1]} |" for r in rows if r[0] == status]
        lines.append("")
    absent = [m for m in OTHER_MODULES.split() if not importlib.util.find_spec(f"flashinfer.{m}")]
    lines += ["## Missing modules\n", textwrap.fill(_listed(absent) + ".", 120), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
