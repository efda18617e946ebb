"""Tuning on a Hopper GPU, and every variant that it may choose."""

import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import flashinfer
import octavo
from gemm.reference import BF16, E4M3, assert_within, block_scales, operand, product, row_scales
from moe.reference import assert_is_layer, random_batch, random_experts
from octavo import _tuning
from tuning.machine import entries

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _on_hopper():
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    if os.environ.get("OCTAVO_PORTABLE") == "1":
        pytest.skip("the portable kernel has no variants")


def dense(m, dtype=E4M3):
    a, b = operand((m, 1024), dtype, "cuda"), operand((392, 1024), dtype, "cuda")
    a_scale, b_scale = (row_scales(a), block_scales(b)) if dtype == E4M3 else (None, None)
    wanted = product(a, b, a_scale, b_scale)

    def run(check=True):
        found = octavo.scaled_gemm(a, b, a_scale=a_scale, b_scale=b_scale)
        return assert_within(found, *wanted) if check else found

    return run


def layer(tokens, kind):
    experts = random_experts(kind, 4, 1024, 256, "cuda")
    x, ids, weights = random_batch(experts, tokens, 2)

    def run():
        out = x.clone()
        octavo.fused_moe(out, ids, weights, experts, out=out)
        assert_is_layer(out, x, ids, weights, experts)

    return run


@pytest.mark.repetitive
def test_one_call_tunes_its_size_and_the_smaller_ones(tmp_path):
    path, run = tmp_path / "tuning.json", dense(12)
    run()
    assert entries() == []
    with octavo.autotune(path):
        run()
    tuned = entries()
    (table,) = json.loads(path.read_text())["tables"]
    assert table["gpu"] == torch.cuda.get_device_name()
    key = {"form": "batch", "operands": "float8_e4m3fn", "output": "bfloat16", "scales": "block"}
    key |= {"gated": False, "groups": 1, "n": 392, "k": 1024, "variant": None}
    found = [entry | {"variant": None} for entry in table["entries"]]
    assert found == [key | {"rows": rows} for rows in (1, 2, 4, 8, 16)]
    octavo.clear_tuning()
    assert octavo.load_tuning(path)
    assert entries() == tuned


@pytest.mark.repetitive
def test_a_layer_tunes_both_products():
    with octavo.autotune():
        layer(3, "block")()
    assert len(entries()) == 2 * 3


def test_graphs_other_threads_and_skipped_ops_are_not_tuned():
    run, graph = dense(4), torch.cuda.CUDAGraph()
    a, one = operand((1, 16, 128), E4M3, "cuda"), torch.ones((), device="cuda")
    with flashinfer.autotune(skip_ops="fp8_gemm"), ThreadPoolExecutor(1) as other:
        with torch.cuda.graph(graph):
            run(check=False)
        other.submit(run).result()
        flashinfer.bmm_fp8(a, a.mT, one, one, BF16)
    assert entries() == []


calls = pytest.mark.parametrize(
    ("make", "rows", "kind"),
    [
        (dense, 300, E4M3),
        (dense, 300, BF16),
        *((layer, tokens, kind) for tokens in (1, 300) for kind in ("bf16", "block", "tensor")),
    ],
)

# Every key that those calls may look up, in the codes of src/gemm/tuning.h.
KEYS = {
    (form, operands, output, scales, gated, 1 << groups, 1 << rows, n, k)
    for gated, n, k in [(0, 392, 1024), (1, 256, 1024), (0, 1024, 256)]
    for form, operands, output, scales in itertools.product((0, 1), (1, 2), (1, 2), range(3))
    for groups, rows in itertools.product(range(3), range(11))
}


@pytest.mark.repetitive
@calls
def test_a_tuned_call_is_right(make, rows, kind):
    with octavo.autotune():
        make(rows, kind)()
    tuned = {entry[:-1] for entry in entries()}
    assert tuned
    assert tuned <= KEYS


@calls
def test_whichever_variant_the_table_names_is_right(make, rows, kind):
    run = make(rows, kind)
    owner, *_ = _tuning.owners()
    for variant in range(len(_tuning.variants())):
        _tuning.add(owner, [(*key, variant) for key in KEYS])
        run()
