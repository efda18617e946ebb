"""Decode context parallelism for MLA: each rank caches every n-th token of each sequence.

    torchrun --nproc-per-node 4 examples/context_parallel.py

With a GPU for each rank it runs on those, over NCCL; otherwise on the CPU, over gloo. Each step is
compared with attention over the whole cache, which a real engine would not keep.
"""

from __future__ import annotations

import os

import torch
import torch.distributed as dist
from torch import Tensor

import octavo
from octavo.distributed import merge_ranks

HEADS_A_RANK, LATENT, ROPE, PAGE_SIZE, PAGES_EACH = 8, 512, 64, 16, 32
SCALE = 192**-0.5
# At first, most ranks hold no token of the shortest.
PROMPT_LENGTHS = [300, 0, 45]
# Plain decode, then drafts to verify.
QUERIES_A_STEP = [1, 1, 3, 2]


class Shard:
    """One rank's part of the cache: position p lies on rank p % world, at place p // world."""

    def __init__(self, heads: int, world: int, rank: int, device: torch.device) -> None:
        requests = len(PROMPT_LENGTHS)
        self.world, self.rank = world, rank
        shape = requests * PAGES_EACH, PAGE_SIZE, LATENT + ROPE
        self.cache = torch.empty(shape, dtype=torch.bfloat16, device=device)
        self.page_table = torch.arange(shape[0], device=device).view(requests, PAGES_EACH)
        self.mla = octavo.MLA(
            num_heads=heads,
            page_size=PAGE_SIZE,
            max_requests=requests,
            dcp_world=world,
            dcp_rank=rank,
            device=device,
        )

    def append(self, tokens: Tensor, requests: Tensor, positions: Tensor) -> None:
        """Every rank is given all new tokens. A batch index of -1 skips those of the others."""
        octavo.append_mla(
            tokens[:, :LATENT],
            tokens[:, LATENT:],
            self.cache,
            batch_indices=requests.where(positions % self.world == self.rank, -1),
            positions=positions // self.world,
            page_table=self.page_table,
        )

    def attend(self, q: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """`lengths` counts the tokens of all ranks."""
        held = (lengths + self.world - 1 - self.rank) // self.world
        queries = len(q) // len(lengths)
        self.mla.plan(queries, held, self.page_table, causal=True, global_kv_lens=lengths)
        return self.mla.run(q, self.cache, scale=SCALE, return_lse=True)


def decode(device: torch.device) -> None:
    world, rank = dist.get_world_size(), dist.get_rank()
    heads = world * HEADS_A_RANK
    shard, whole = Shard(heads, world, rank, device), Shard(heads, 1, 0, device)
    lengths = torch.zeros(len(PROMPT_LENGTHS), dtype=torch.int64, device=device)
    # The ranks draw alike. An engine would gather the queries from them.
    torch.manual_seed(0)

    def extend(counts: list[int]) -> None:
        offsets = torch.tensor([0, *counts], device=device).cumsum(0)
        lengths.add_(offsets.diff())
        tokens = torch.randn(sum(counts), LATENT + ROPE).to(device, torch.bfloat16)
        for cache in (shard, whole):
            cache.append(tokens, *octavo.token_positions(offsets, lengths, sum(counts)))

    extend(PROMPT_LENGTHS)
    for step, queries in enumerate(QUERIES_A_STEP):
        extend([queries] * len(lengths))
        q = torch.randn(queries * len(lengths), heads, LATENT + ROPE).to(device, torch.bfloat16)
        # Each rank goes on with its own heads, as the output projection wants them.
        out, _ = merge_ranks(*shard.attend(q, lengths), scatter_heads=True)
        wanted = whole.attend(q, lengths)[0].chunk(world, 1)[rank]
        torch.testing.assert_close(out, wanted, atol=0.03, rtol=0.02)
        if rank == 0:
            print(f"step {step}: {world} ranks agree with one, at lengths {lengths.tolist()}")


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        decode(device)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
