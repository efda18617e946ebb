"""Two expert-parallel processes against one."""

import dataclasses

import pytest
import torch
import torch.distributed as dist

import octavo
from distributed.ranks import run_ranks
from flashinfer import autotuner
from moe.reference import random_batch, random_experts
from octavo import _tuning
from octavo.distributed import expert_parallel_moe
from tuning.machine import entries, pose

RANKS = 2


def share_of(experts, rank):
    """Three experts and five."""
    part = slice(3) if rank == 0 else slice(3, None)
    tensors = {k: v[part] for k, v in dataclasses.asdict(experts).items() if torch.is_tensor(v)}
    return dataclasses.replace(experts, **tensors, first=3 * rank, total=8)


def assert_equals_one_process(found, batch, experts):
    """Each rank's share is rounded once more, and so is their sum."""
    whole = octavo.fused_moe(*batch, experts).float()
    shares = sum(octavo.fused_moe(*batch, share_of(experts, r)).float().abs() for r in range(RANKS))
    assert found.shape == whole.shape
    assert ((found - whole).abs() <= 2**-8 * (shares + 2 * whole.abs())).all()


def layers(rank, world):
    for kind, hidden in (("bf16", 100), ("block", 256)):
        experts = random_experts(kind, 8, hidden, 128, "cpu")
        experts.w2_bias = torch.randn(8, hidden)
        batch, mine = random_batch(experts, 12, 3), share_of(experts, rank)
        assert_equals_one_process(expert_parallel_moe(*batch, mine), batch, experts)
        for cut in (6, 9, 0):
            own = [t[:cut] if rank == 0 else t[cut:] for t in batch]
            out = torch.full_like(own[0], torch.nan)
            expert_parallel_moe(*own, mine, tokens_per_rank=max(cut, 12 - cut), out=out)
            assert_equals_one_process(out, own, experts)
        for tokens_per_rank in (None, 0):
            none = [t[:0] for t in batch]
            assert len(expert_parallel_moe(*none, mine, tokens_per_rank=tokens_per_rank)) == 0


def refusals(rank, world):
    experts = random_experts("bf16", 8, 16, 16, "cpu")
    (x, ids, weights), mine = random_batch(experts, 4, 2), share_of(experts, rank)
    with pytest.raises(ValueError, match="x must have at most 3 tokens, got 4"):
        expert_parallel_moe(x, ids, weights, mine, tokens_per_rank=3)
    with pytest.raises(ValueError, match=r"experts\.total must be"):
        expert_parallel_moe(x, ids, weights, experts)
    with pytest.raises(ValueError, match=r"expert_weights must have shape \[4, 2\], got \[4, 1\]"):
        expert_parallel_moe(x, ids, weights[:, :1], mine, tokens_per_rank=4)
    with pytest.raises(TypeError, match="expert_ids must have dtype"):
        expert_parallel_moe(x, ids.float(), weights, mine, tokens_per_rank=4)
    # Every rank sees one rank's bad id, so none is left waiting.
    ids[0, 0] = 8 if rank == 1 else 0
    with pytest.raises(ValueError, match="token 4: each expert id"):
        expert_parallel_moe(x, ids, weights, mine, tokens_per_rank=4)


def tuning(rank, world):
    pose(setattr)
    (owner,) = _tuning.owners()
    key = (0, 1, 1, 0, 0, 1, 64, 128)
    autotuner.set_autotune_process_group(dist.group.WORLD)
    with autotuner.autotune():
        _tuning.add(owner, [(*key, 128, rank), (*key, 256 + rank, 1)])
    assert entries() == [(*key, 128, 0), (*key, 256, 1), (*key, 257, 1)]


@pytest.mark.parametrize("part", [layers, refusals, tuning])
def test_two_ranks(part, tmp_path):
    run_ranks(part, RANKS, tmp_path)
