"""The suite runs the CPU's best instruction set. This reruns part of it on the lesser ones."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from octavo._info import _build

TARGETS = ["baseline", "avx2", "avx512"]
TESTS = ["cpu/test_attention_tiles.py", "attention/test_edges.py", "merge"]
TESTS += [f"layers/test_{op}.py" for op in ("norm", "activation", "rope")]
TESTS += ["kv_cache/test_quantise.py", "attention/test_batch_invariance.py"]
TESTS += ["attention/test_fp8_cache.py::test_every_finite_code_is_read_exactly"]
TESTS += ["sampling/test_top_k.py", "sampling/test_verify_draft.py"]
TESTS += ["sampling/test_filters.py::test_rows_mix_their_options"]
TESTS += ["gemm/test_quantize.py", "moe/test_layer.py::test_widths_that_fill_no_block"]


@pytest.mark.parametrize("target", TARGETS[:-1])
def test_a_lesser_target(target):
    if TARGETS.index(target) >= TARGETS.index(_build()["simd"]):
        pytest.skip("not below the target in use")
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", "-p", "no:cacheprovider", *TESTS],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"OCTAVO_SIMD": target},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-4000:]
