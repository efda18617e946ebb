"""Forked workers, threads, and machines with no usable GPU: each works or says what is wrong."""

import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import octavo
from attention.batch import MIXED, Batch
from mla import batch as mla
from moe.reference import random_batch, random_experts
from package.test_install import python

needs_cuda_build = pytest.mark.skipif("cuda" not in octavo.features(), reason="a CPU-only build")

WITHOUT_A_GPU = """
import torch, octavo
from octavo._cli import main
assert octavo.rms_norm(torch.ones(2, 8), torch.ones(8), eps=0).eq(1).all()
octavo.check()
try:
    octavo.Attention(num_qo_heads=1, num_kv_heads=1, head_dim=64, max_requests=1, device="cuda:0")
except RuntimeError as error:
    print(error)
main(["info"])
"""
# A child that hangs is ended by the alarm, and its status shows it.
IN_CHILD = """
import os, signal, torch, octavo
def in_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(20)
        work()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, "the child failed or hung"
"""


def without_a_gpu(**environment):
    """The error of a GPU call, which `octavo info` must give too."""
    error, info = python(WITHOUT_A_GPU, **environment).split("\n", 1)
    assert f"no GPU {error}" in " ".join(info.split())
    return error


def test_no_gpu():
    error = without_a_gpu(CUDA_VISIBLE_DEVICES="")
    causes = "no NVIDIA driver is installed", "no CUDA-capable device", "has no CUDA kernels"
    assert any(cause in error for cause in causes)


@needs_cuda_build
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_an_old_driver(tmp_path):
    source = Path(__file__).with_name("old_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", tmp_path / "libcuda.so.1"], check=True)
    path = os.pathsep.join([str(tmp_path), os.environ.get("LD_LIBRARY_PATH", "")]).rstrip(":")
    error = without_a_gpu(LD_LIBRARY_PATH=path)
    assert "the driver supports CUDA 11.4, but this build of Octavo needs CUDA 1" in error


def test_a_forked_worker_after_the_parent_has_used_threads():
    """The first child loads the library itself, and the second inherits it."""
    code = """
torch.set_num_threads(4)
x, weight = torch.ones(512, 1024).exp(), torch.ones(1024)
def work():
    assert abs(octavo.rms_norm(x, weight).numpy() - 1).max() < 1e-5
in_child(work)
work()
in_child(work)
"""
    python(IN_CHILD + code)


@pytest.mark.gpu
@pytest.mark.timed
def test_a_forked_worker_and_the_gpu():
    """It may use the GPU only if its parent has not. Loading the library does not count."""
    code = """
def work():
    q = torch.ones(1, 2, 64, dtype=torch.half, device="cuda")
    assert octavo.attend(q, (q, q)).eq(1).all()
def refused():
    try:
        octavo.check()
    except RuntimeError as error:
        print(error, flush=True)
assert "cuda" in octavo.features()
in_child(work)
work()
in_child(refused)
"""
    assert "forked after CUDA started" in python(IN_CHILD + code)


def test_threads_get_the_bits_that_they_would_get_in_turn(device):
    """Each has its own stream and objects, and provokes an error of its own between calls."""
    batch = Batch(device, *MIXED, heads=(4, 1), dim=64)
    latent = mla.Batch(device, [1, 2], [300, 70], heads=4)
    experts = random_experts("bf16", 4, 128, 64, device)
    tokens, logits = random_batch(experts, 9, 2), torch.randn(4, 9000, device=device)
    count = 4
    start = threading.Barrier(count)

    def step(index):
        with pytest.raises(ValueError, match=f"got -{index + 1}$"):
            octavo.top_k(logits, -index - 1)
        results = batch.run(batch.planned()).out, latent.attend().out
        results += octavo.fused_moe(*tokens, experts), octavo.sample(logits, top_p=0.9, seed=index)
        return [result.cpu() for result in results]

    def in_thread(index):
        start.wait()
        with torch.cuda.stream(torch.cuda.Stream() if device.type == "cuda" else None):
            return [step(index) for _ in range(10)]

    wanted = list(map(step, range(count)))
    with ThreadPoolExecutor(count) as pool:
        for steps, results in zip(pool.map(in_thread, range(count)), wanted, strict=True):
            assert all(all(map(torch.equal, found, results)) for found in steps)
