"""How the ops are run: in graphs, back to back and on threads."""

import subprocess
import sys

import pytest
import torch

import octavo
from layers import reference
from layers.tensors import is_poison, poisoned, random, same_bits

BF16 = torch.bfloat16


class Chain:
    """Every op, each reading what the one before has just written, weights included."""

    def __init__(self, tokens, device):
        self.x, self.residual = random((2, tokens, 1024), BF16, device)
        self.weight = random(1024, BF16, device)
        self.positions = torch.arange(tokens, device=device)
        self.rotary = octavo.Rotary(table=reference.table(tokens, 64, device))
        self.cache = poisoned((tokens, 2, 2, 64), BF16, device)
        self.out = poisoned((tokens, 4, 64), BF16, device)

    def run(self, num_rows=None, between=lambda: None):
        normed = octavo.rms_norm(self.x, self.weight, residual=self.residual, num_rows=num_rows)
        between()
        normed = octavo.layer_norm(normed, normed[0], normed[1], num_rows=num_rows)
        between()
        normed = octavo.rms_norm(normed, normed[1], num_rows=num_rows)
        between()
        gated = octavo.silu_and_mul(normed, num_rows=num_rows)
        between()
        q, k, v = gated.view(-1, 8, 64).split([4, 2, 2], 1)
        options = {
            "slots": self.positions,
            "q_norm": v[1, 1],
            "out": self.out,
            "num_rows": num_rows,
        }
        octavo.rope_append_kv(q, k, v, self.positions, self.rotary, self.cache, **options)

    def agrees_with(self, other, rows=slice(None)):
        return all(
            same_bits(getattr(self, name)[rows], getattr(other, name)[rows])
            for name in ("residual", "cache", "out")
        )


def twins(tokens, device):
    with torch.random.fork_rng(devices=[]):
        first = Chain(tokens, device)
    return first, Chain(tokens, device)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 64, 3000])
def test_overlapped_launches_see_the_kernel_before(tokens):
    overlapped, stepped = twins(tokens, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(10):
            overlapped.run()
    graph.replay()
    for _ in range(10):
        stepped.run(between=torch.cuda.synchronize)
    assert overlapped.agrees_with(stepped)


@pytest.mark.gpu
def test_one_graph_serves_many_row_counts():
    captured, eager = twins(40, "cuda")
    residual, num_rows = captured.residual.clone(), torch.zeros(1, dtype=torch.int32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.run(num_rows)
    eager.run()
    for count in (2, 17, 40):
        captured.residual.copy_(residual)
        num_rows.fill_(count)
        graph.replay()
        assert captured.agrees_with(eager, slice(count))
        assert is_poison(captured.out[count:])
        assert is_poison(captured.cache[count:])


def test_threads_give_the_same_bits():
    one, several = twins(500, "cpu")
    before = torch.get_num_threads()
    try:
        for chain, threads in ((one, 1), (several, 3)):
            torch.set_num_threads(threads)
            chain.run()
    finally:
        torch.set_num_threads(before)
    assert one.agrees_with(several)


@pytest.mark.gpu
def test_capture_at_the_first_call():
    test = f"{__file__}::test_one_graph_serves_many_row_counts"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", test]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
