"""The sample in the manual runs as it is written."""

import re
from pathlib import Path

import octavo
from moe.reference import assert_is_layer


def test_sample():
    text = (Path(__file__).parents[2] / "docs/gemm-and-moe.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], names)
    out, x, ids, weights, w1, w2 = (
        names[name] for name in ["out", "x", "ids", "weights", "w1", "w2"]
    )
    assert_is_layer(out, x, ids, weights, octavo.Experts(w1, w2))
