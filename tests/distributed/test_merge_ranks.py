"""Decode context parallelism over real processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import attention.batch
from distributed.ranks import run_ranks
from mla.batch import Batch, Ranks, check_merged
from octavo.distributed import merge_ranks

# Beyond rank 0, no rank holds a token of the second request; none holds one of the third.
LENGTHS = [2, 1, 1, 3, 4], [300, 1, 0, 3, 66]


def gathered(tensor, group=None):
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, tensor.contiguous(), group=group)
    return torch.stack(parts, 1)


def check_both_forms(mine, expected, rank, world, group=None, **base):
    out, lse = merge_ranks(mine.out, mine.lse, group=group, **base)
    outs, lses = gathered(mine.out, group), gathered(mine.lse, group)
    check_merged(expected, outs, lses, (out, lse), **base)
    assert (gathered(out, group) == out[:, None]).all(), "the ranks differ"
    share = [torch.full_like(x.chunk(world, 1)[rank], torch.nan) for x in (out, lse)]
    merge_ranks(mine.out, mine.lse, group=group, scatter_heads=True, out=share, **base)
    for found, whole in zip(share, (out, lse), strict=True):
        assert torch.equal(found, whole.chunk(world, 1)[rank])


def mla_on(rank, world, group=None, dtype=torch.bfloat16, **base):
    whole = Batch("cpu", *LENGTHS, heads=8, rows=12, dtype=dtype)
    mine = Ranks(whole, world, page_size=16, dtype=dtype).attend(rank, **base)
    check_both_forms(mine, whole.expected(**base), rank, world, group, **base)


def every_op_on(rank, world):
    mla_on(rank, world)
    mla_on(rank, world, dtype=torch.float32, lse_base2=True)
    whole = attention.batch.Batch("cpu", *LENGTHS, dim=72)
    check_both_forms(whole.shard(world, rank).verify(), whole.expected(), rank, world)

    pairs = [dist.new_group([first, first + 1]) for first in range(0, world, 2)]
    mla_on(rank % 2, 2, pairs[rank // 2])
    out, lse = merge_ranks(torch.empty(0, 4, 8), torch.empty(0, 4), scatter_heads=True)
    assert out.shape == (0, 4 // world, 8) and lse.shape == (0, 4 // world)
    with pytest.raises(ValueError, match=f"heads must divide among {world} ranks, got 3"):
        merge_ranks(torch.zeros(1, 3, 8), torch.zeros(1, 3), scatter_heads=True)


@pytest.mark.parametrize("world", [2, 4])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_processes_equal_one_rank(world, tmp_path):
    run_ranks(every_op_on, world, tmp_path)


@pytest.mark.parametrize(
    ("v", "lse", "error", "match"),
    [
        (None, torch.zeros(2, 4), TypeError, "v must be a tensor"),
        (torch.zeros(2, 4, 8).double(), torch.zeros(2, 4), TypeError, "v must have dtype"),
        (torch.zeros(2, 4, 8), torch.zeros(2, 4).half(), TypeError, "lse must have dtype"),
        (torch.zeros(2, 4), torch.zeros(2, 4), ValueError, "v must have shape"),
        (torch.zeros(2, 4, 8), torch.zeros(1, 4), ValueError, r"lse must have shape \[2, 4\]"),
    ],
)
def test_bad_arguments_are_refused_before_any_traffic(v, lse, error, match):
    with pytest.raises(error, match=f"merge_ranks: {match}"):
        merge_ranks(v, lse)


@pytest.mark.gpu
def test_one_rank_over_nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("nccl", store=store, rank=0, world_size=1)
    try:
        whole = Batch("cuda", *LENGTHS)
        check_both_forms(whole.attend(), whole.expected(), 0, 1)
    finally:
        dist.destroy_process_group()


def test_the_example_under_torchrun():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    example = Path(__file__).parents[2] / "examples" / "context_parallel.py"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", str(example)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr
    assert "step 3: 2 ranks agree with one, at lengths [307, 7, 52]" in run.stdout
