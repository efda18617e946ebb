"""OCTAVO_LOG and OCTAVO_CHECK, which are read once in a process."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import torch, octavo
device = "{device}"
x = torch.ones(3, 128, dtype=torch.bfloat16, device=device)
octavo.rms_norm(x[:, :64], x[0, :64], eps=0.5)
if device == "cuda":
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        octavo.silu_and_mul(x)
cache = torch.zeros(1, 2, 4, 1, 128, dtype=x.dtype, device=device)
try:
    octavo.append_kv(x[:, None], x[:, None], cache, slots=torch.tensor([0, 9, 1], device=device))
except ValueError as error:
    print(error)
"""


def _run(device, **environment):
    command = [sys.executable, "-c", PROGRAM.format(device=device.type)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.timeout(120)
def test_calls_are_logged_and_faults_raised_at_once(device):
    done = _run(device, OCTAVO_LOG="1", OCTAVO_CHECK="1")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("append_kv: ") and "got 9" in done.stdout
    first, second, *_ = (line for line in done.stderr.splitlines() if line.startswith("octavo: "))
    assert first.startswith("octavo: rms_norm(x=bfloat16[3, 64] strides [128, 1]")
    assert "eps=0.5" in first and f") on {device.type}" in first
    if device.type == "cuda":
        assert second.startswith("octavo:   kernel ") and "norm" in second
    else:
        assert second.startswith("octavo: append_kv(")
