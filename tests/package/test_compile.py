"""`torch.compile(fullgraph=True)` traces every op, and the graph does what the eager call does."""

import re
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import flashinfer
import octavo
from attention.batch import MIXED, Batch, dirty_bytes
from compat.wrappers import make_batch, make_wrapper, plan
from package.test_install import python

E4M3 = torch.float8_e4m3fn


def _bytes(tensor):
    return tensor.contiguous().flatten().view(torch.uint8)


def check(function, *arguments, backend="aot_eager", **options):
    """Compares the results, and the arguments afterwards. A write that the graph misses shows."""
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend=backend, **options)
    outcomes = []
    for call in (compiled, function):
        copies = tree_map_only(torch.Tensor, torch.clone, arguments)
        outcomes.append([t for t in tree_leaves((call(*copies), copies)) if torch.is_tensor(t)])
    for got, wanted in zip(*outcomes, strict=True):
        assert got.shape == wanted.shape and _bytes(got).equal(_bytes(wanted))


@pytest.fixture
def rand(device):
    return lambda *shape, dtype=torch.bfloat16: torch.randn(shape, device=device).to(dtype)


@pytest.fixture
def ints(device):
    return lambda *values: torch.tensor(values, dtype=torch.int32, device=device)


def _twice(tensors):
    """A consumer in the graph, which reads what the op wrote."""
    return [tensor.clone() for tensor in tree_leaves(tensors)]


def test_every_native_op_is_known_to_the_tracer():
    from octavo._tracing import _WRITTEN

    sources = "".join(path.read_text() for path in Path(octavo.__file__).parent.glob("_*.py"))
    others = r"\w+_(bytes|create)|tuning_\w+|build_info|check|chosen\w+|force_portable|gpus"
    used = set(re.findall(r'(?:\blib\.|\bbound\(\s*")(\w+)', sources))
    assert {name for name in used if not re.fullmatch(others, name)} == {*_WRITTEN, "copy_indices"}


def test_layers(rand, ints):
    def step(x, residual, weight, q, k, positions, cache):
        rotary = octavo.Rotary(theta=1e4, llama3=(1.0, 4.0, 8192.0))
        octavo.rms_norm(x, weight, residual=residual, out=x)
        normed = octavo.layer_norm(x, weight, weight, residual=residual, eps=1e-3)
        gated = [f(x) for f in (octavo.silu_and_mul, octavo.gelu_and_mul, octavo.gelu_tanh_and_mul)]
        turned = octavo.rope(q, k, positions, rotary)
        appended = octavo.rope_append_kv(q, k, k, positions, rotary, cache, slots=positions)
        return _twice((normed, gated, turned, appended, cache))

    cache = rand(2, 4, 2, 64), rand(2, 4, 2, 64)
    x, q = (rand(3, 128), rand(3, 128), rand(128)), (rand(3, 4, 64), rand(3, 2, 64))
    check(step, *x, *q, ints(5, 0, 2), cache)


def test_cache_and_merge(rand, ints):
    def step(k, cache, indptr, last, buffer, states, lses):
        lens = octavo.kv_lengths(indptr, last, 4)
        places = octavo.token_positions(indptr, lens, 3)
        octavo.append_kv(k, k, cache.unbind(1), slots=places[1] + 2 * places[0])
        octavo.copy_indices([buffer], [lens])
        merged = octavo.merge_state(states[:, 0], lses[:, 0], states[:, 1], lses[:, 1])
        return _twice((lens, places, cache, buffer, merged, octavo.merge_states(states, lses)))

    states = rand(3, 2, 4, 64), rand(3, 2, 4, dtype=torch.float32)
    check(
        step, rand(3, 2, 64), rand(4, 2, 4, 2, 64), ints(0, 1, 3), ints(1, 2), ints(7, 7), *states
    )


def test_sampling(rand, ints):
    def step(logits, draft, logprobs, valid, counts, positions):
        ids = octavo.sample(logits, top_k=5, top_p=0.9, seed=3, logprobs=logprobs, valid=valid)
        probs = octavo.sampling_probs(logits, temperature=0.7)
        target = probs[:, None].repeat(1, 2, 1)
        verified = octavo.verify_draft(
            target[:, 1:], draft, target, seed=1, num_accepted=counts[0], num_passed=counts[1]
        )
        best = (
            octavo.top_k(logits, 4, sorted=True),
            octavo.top_k_indices(logits, 1, positions=positions),
        )
        rest = octavo.mask_logits(logits, top_k=3), octavo.pack_bits(logits > 0)
        return _twice((ids, probs, verified, best, rest, logprobs, valid, counts, positions))

    logits, counts = rand(2, 100, dtype=torch.float32), [ints(0, 0), ints(0, 0)]
    draft = ints(4, 9)[:, None]
    check(step, logits, draft, logits[:, 0] * 0, logits[:, 0] > 99, counts, draft * 0)


def test_sampling_without_a_seed_draws_afresh(device):
    compiled = torch.compile(octavo.sample, fullgraph=True, backend="aot_eager")
    logits = torch.zeros(8, 1000, device=device)
    assert not compiled(logits).equal(compiled(logits))


def test_attention(device):
    batch = Batch(device, *MIXED)
    attn = batch.attention()

    def step(q, cache, indices, narrow):
        attn.plan(**indices, causal=True, window_left=99)
        planned = attn.run(q, cache, return_lse=True, soft_cap=5.0)
        attn.run(q.to(E4M3), cache, out=narrow)
        alone = octavo.attend(q, cache, **indices, return_lse=True)
        return _twice((planned, alone, narrow, octavo.attend(q.to(E4M3), cache, **indices)))

    check(step, batch.q, batch.kv, batch.indices, batch.q.to(E4M3))


@pytest.mark.parametrize("qo_heads", [2, 4], ids=["in_place", "copied"])
def test_variable_blocks(device, rand, qo_heads):
    sizes = {"num_qo_heads": qo_heads, "num_kv_heads": 2, "head_dim": 64, "max_row_blocks": 2}
    attn = octavo.VariableBlockSparseAttention(**sizes, device=device)
    blocks = torch.full((2, 2), 16)
    attn.plan(torch.ones(2, 2, 2, dtype=torch.bool), blocks, blocks)
    tensors = rand(qo_heads, 32, 64), rand(2, 32, 64), rand(2, 32, 64)
    check(lambda *qkv: _twice(attn.run(*qkv, return_lse=True)), *tensors, dynamic=True)


def test_mla(device, rand, ints):
    mla = octavo.MLA(num_heads=4, page_size=16, max_requests=2, device=device)

    def step(q, new, cache, lens, table):
        octavo.append_mla(new[:, :512], new[:, 512:], cache, slots=lens)
        mla.plan(1, lens, table)
        options = {"scale": 0.1, "return_lse": True}
        planned = mla.run(q, cache, **options)
        alone = octavo.mla_attend(q, cache, 1, lens, table, **options)
        sparse = octavo.mla_attend_sparse(q, cache, table, **options)
        keys = octavo.concat_mla_keys(q[..., :128], new[:, None, 512:])
        return _twice((cache, planned, alone, sparse, keys))

    table = ints(2, 0, 1, 3).view(2, 2)
    check(step, rand(2, 4, 576), rand(2, 576), rand(4, 16, 576), ints(20, 3), table)


def test_gemm_and_moe(rand, ints):
    def step(x, w1, w2, indptr):
        values, scales = octavo.quantize_fp8(x)
        weights, weight_scales = octavo.quantize_fp8(w1[0], square=True)
        dense = octavo.scaled_gemm(values, weights, a_scale=scales, b_scale=weight_scales)
        grouped = octavo.grouped_gemm(x, w1, indptr=indptr)
        routed = octavo.route(x[:, :2], 1)
        mixed = octavo.fused_moe(x, *routed, octavo.Experts(w1, w2))
        return _twice((values, scales, dense, grouped, routed, mixed))

    check(step, rand(4, 128), rand(2, 256, 128), rand(2, 128, 128), ints(0, 1, 4))


def test_the_flashinfer_names(device, rand):
    batch, dense = make_batch("decode", device), Batch(device, [1, 1], [40, 7])
    decode = plan("decode", make_wrapper("decode", device), batch)
    prefill = plan("paged", make_wrapper("paged", device), batch, window_left=9)
    workspace, table, lens = (
        dirty_bytes(4 << 20, device),
        *map(dense.indices.get, ["page_table", "kv_lens"]),
    )

    def step(q, cache, weight):
        q = flashinfer.rmsnorm(q, weight)
        xqa = flashinfer.decode.xqa_batch_decode_with_kv_cache
        alone = xqa(dense.q, dense.kv, workspace, table, lens, 40, 0.1)
        prefilled = prefill.run(q, cache), prefill.run_return_lse(q, cache)
        return _twice((decode.run(q, cache), *prefilled, alone))

    check(step, batch.q, batch.kv, rand(128))


def test_the_flashinfer_products(rand, ints):
    def step(a, scale, x, ids, w1, w2):
        product = flashinfer.bmm_fp8(a, a.mT, scale, scale, x.dtype)
        return _twice((product, flashinfer.cutlass_fused_moe(x, ids, None, w1, w2, x.dtype, None)))

    layer = rand(2, 128), ints(1, 0)[:, None], rand(2, 256, 128), rand(2, 128, 128)
    check(step, rand(1, 16, 128, dtype=E4M3), rand(1, dtype=torch.float32), *layer)


def test_one_graph_serves_any_number_of_rows(rand):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def step(x, weight):
        return octavo.top_k(octavo.silu_and_mul(octavo.rms_norm(x, weight)), x.shape[0])[0]

    compiled, weight = torch.compile(step, fullgraph=True, dynamic=True, backend=backend), rand(128)
    step(rand(2, 128), weight)
    for rows in (3, 9, 20):
        x = rand(rows, 128)
        assert compiled(x, weight).sort()[0].equal(step(x, weight).sort()[0])
    assert len(graphs) == 1


@pytest.mark.timeout(120)
def test_in_a_process_that_has_made_no_call(device):
    # For the CPU, Inductor first spends a minute on trying the C++ compiler.
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    code = f"""
import torch, octavo
torch.set_default_device("{device}")
def step(x, residual, weight):
    octavo.rms_norm(x, weight, residual=residual, out=x)
    return octavo.silu_and_mul(x)
first = [torch.randn(3, 64), torch.randn(3, 64), torch.randn(64)]
second = [t.clone() for t in first]
results = torch.compile(step, fullgraph=True, backend="{backend}")(*first), step(*second)
print(results[0].equal(results[1]), all(map(torch.equal, first, second)))
"""
    assert python(code, TORCHINDUCTOR_COMPILE_THREADS="1") == "True True\n"
