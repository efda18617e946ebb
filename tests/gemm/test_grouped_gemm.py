"""Groups of rows against float64."""

import itertools

import pytest
import torch

import octavo
from gemm.reference import (
    BF16,
    E4M3,
    FP16,
    assert_within,
    block_scales,
    operand,
    product,
    row_scales,
)
from layers.tensors import is_poison, poisoned


class Problem:
    def __init__(self, rows, matrices, device, dtype=BF16, n=136, k=256):
        self.a, self.b = operand((rows, k), dtype, device), operand((matrices, n, k), dtype, device)
        self.a_scale = row_scales(self.a) if dtype == E4M3 else None
        self.b_scale = block_scales(self.b) if dtype == E4M3 else None
        self.bias = None
        self.out = poisoned((rows, n), FP16 if dtype == FP16 else BF16, device)

    def run(self, index_type=torch.int32, **indices):
        for name, values in indices.items():
            if isinstance(values, list):
                indices[name] = torch.tensor(values, dtype=index_type, device=self.a.device)
        octavo.grouped_gemm(
            self.a,
            self.b,
            a_scale=self.a_scale,
            b_scale=self.b_scale,
            bias=self.bias,
            out=self.out,
            **indices,
        )

    def check_rows(self, begin, end, matrix):
        rows = slice(begin, end)
        parts = (self.a, rows), (self.b, matrix), (self.a_scale, rows), (self.b_scale, matrix)
        operands = [None if x is None else x[at] for x, at in (*parts, (self.bias, matrix))]
        assert_within(self.out[rows], *product(*operands))

    def check(self, indptr, matrices=None):
        matrices = range(len(indptr) - 1) if matrices is None else matrices
        for (begin, end), matrix in zip(itertools.pairwise(indptr), matrices, strict=True):
            if matrix < 0:
                assert is_poison(self.out[begin:end])
            else:
                self.check_rows(begin, end, matrix)
        assert is_poison(self.out[: indptr[0]])
        assert is_poison(self.out[indptr[-1] :])


def indptr_of(lengths):
    return [0, *itertools.accumulate(lengths)]


LENGTHS = {
    "one": [5],
    "few rows": [1, 0, 3, 0, 0, 8, 2],
    "about a tile": [63, 64, 65, 0, 127, 129],
    "one large": [0, 700, 1, 0],
    "many": [i * 7 % 5 for i in range(150)],
    "all empty": [0, 0, 0],
}


@pytest.mark.parametrize("dtype", [BF16, FP16, E4M3])
@pytest.mark.parametrize("name", LENGTHS)
def test_groups(device, dtype, name):
    lengths = LENGTHS[name]
    problem = Problem(sum(lengths) + 3, len(lengths), device, dtype)
    problem.a[-3:] = poisoned((3, 256), dtype, device)
    problem.run(indptr=indptr_of(lengths))
    problem.check(indptr_of(lengths))


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
@pytest.mark.parametrize("name", ["few rows", "many"])
def test_lengths(device, index_type, name):
    problem = Problem(sum(LENGTHS[name]), len(LENGTHS[name]), device)
    problem.run(index_type, lengths=LENGTHS[name])
    problem.check(indptr_of(LENGTHS[name]))


@pytest.mark.parametrize("dtype", [BF16, E4M3])
@pytest.mark.parametrize(("n", "k"), [(16, 1024), (520, 16), (21, 35)])
def test_weight_indices_as_for_lora(device, dtype, n, k):
    problem = Problem(200, 3, device, dtype, n, k)
    problem.bias = operand((3, n), BF16, device)
    indptr, matrices = [2, 3, 90, 90, 120, 131, 199], [2, 0, 1, -1, 2, 2]
    every_other = torch.tensor(matrices, device=device).repeat_interleave(2)[::2]
    problem.run(torch.int64, indptr=indptr, weight_indices=every_other)
    problem.check(indptr, matrices)


def test_quantises_16_bit_rows(device):
    problem = Problem(80, 3, device, E4M3)
    problem.a, problem.a_scale = operand((80, 256), BF16, device), None
    problem.run(lengths=[9, 0, 71])
    problem.a, problem.a_scale = octavo.quantize_fp8(problem.a)
    problem.check([0, 9, 9, 80])


def test_row_count(device):
    problem = Problem(100, 3, device)
    problem.run(indptr=[0, 10, 90, 100], num_rows=[50])
    problem.check([0, 10, 50, 50])


def test_no_groups(device):
    problem = Problem(4, 0, device)
    problem.run(indptr=[0])
    assert is_poison(problem.out)


def run_to_fault(problem, match, **indices):
    with pytest.raises(ValueError, match=match):
        problem.run(**indices)
        octavo.check()


@pytest.mark.parametrize("bad", [-2, 3, 2**40])
def test_bad_weight_index(device, bad):
    problem = Problem(30, 3, device)
    indices = {"indptr": [0, 10, 20, 30], "weight_indices": [1, bad, 2]}
    message = f"grouped_gemm: group 1: .* from -1 to 2, got {bad}"
    run_to_fault(problem, message, index_type=torch.int64, **indices)
    problem.check_rows(0, 10, 1)
    problem.check_rows(20, 30, 2)


@pytest.mark.parametrize("bad", [-1, 31, 2**31 - 1])
def test_bad_offset(device, bad):
    problem = Problem(30, 4, device)
    run_to_fault(problem, f"group [12]: .* got {bad}", indptr=[0, 10, bad, 20, 30])
    problem.check_rows(0, 10, 0)
    problem.check_rows(20, 30, 3)


@pytest.mark.parametrize("bad", [-1, 25])
def test_bad_length(device, bad):
    problem = Problem(30, 3, device)
    run_to_fault(
        problem, f"group 1: its length must be from 0 to 20, got {bad}", lengths=[10, bad, 5]
    )
    problem.check([0, 10, 10, 15])


@pytest.mark.gpu
def test_a_graph_reads_new_groups():
    problem = Problem(300, 3, "cuda", E4M3)
    lengths = torch.tensor([1, 1, 1], device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        problem.run(lengths=lengths)
    lengths.copy_(torch.tensor([200, 0, 90]))
    graph.replay()
    problem.check([0, 200, 200, 290])
