"""A server's step, replayed on two streams with changing lengths and with bad batches mixed in.

OCTAVO_SOAK_REPLAYS sets the length of the run on a GPU. The CPU has no graphs, and takes few steps.
"""

import faulthandler
import os
import random
import resource
import sys
import time
from itertools import accumulate

import pytest
import torch

import octavo
from attention import reference
from attention.batch import captured, sized
from fuzz.tables import read_requests
from mla import reference as mla_reference

REQUESTS, PAGE, GOOD, BAD = 8, 64, 24, 6
HEADS, KV_HEADS, DIM = 8, 2, 128
ROUND = 1000  # Replays of each stream between two looks at the results.


class Workload:
    """The data, and the index tensors of every batch, of which the last `BAD` are corrupted."""

    def __init__(self, device):
        def normal(*shape):
            return torch.randn(shape, device=device).bfloat16()

        self.device, self.rows = device, sized(device, gpu=64, cpu=24)
        self.width = sized(device, gpu=32, cpu=2)
        self.pages = REQUESTS * self.width
        self.cache = normal(self.pages, 2, PAGE, KV_HEADS, DIM)
        self.latent_cache = normal(self.pages, PAGE, 576)
        self.q, self.new_kv = normal(self.rows, HEADS, DIM), normal(2, self.rows, KV_HEADS, DIM)
        # Few heads and many take different kernels.
        self.latent_q = [normal(self.rows, n, 576) for n in sized(device, gpu=(16, 128), cpu=(2,))]
        self.new_latent = normal(self.rows, 576)
        self.logits = 3 * torch.randn(REQUESTS, sized(device, gpu=32_000, cpu=500), device=device)
        self.batches = torch.stack([self._batch(index) for index in range(GOOD + BAD)]).to(device)

    def _batch(self, index):
        draw = random.Random(index)
        longest = self.width * PAGE // draw.choice([1, 1, 2, 4])
        q_lens = [draw.choice([0, 1, 1, 1, 2] if index % 3 else [1]) for _ in range(REQUESTS)]
        if index % 3 == 2:
            q_lens[draw.randrange(REQUESTS)] = draw.randint(5, self.rows - 2 * REQUESTS)
        kv_lens = [draw.randint(length, max(longest, length)) for length in q_lens]
        lengths = torch.tensor([0, *accumulate(q_lens), *kv_lens])
        batch = torch.cat([lengths, torch.randperm(self.pages)]).int()
        if index >= GOOD:
            qo_indptr, lens, table = self.indices(batch).values()
            spoiled, values = [
                (table, (-1, 1 << 30)),
                (lens, (-5, 1 << 20)),
                (qo_indptr, (-1, 999)),
            ][index % 3]
            spoiled[2:5] = values[index % 2]
        return batch

    def indices(self, batch):
        qo_indptr, kv_lens, table = batch.split([REQUESTS + 1, REQUESTS, self.pages])
        return {"qo_indptr": qo_indptr, "kv_lens": kv_lens, "page_table": table.view(REQUESTS, -1)}


class Server:
    """One stream with its own caches, plans and graph. Each step logs a digest of its results."""

    def __init__(self, work):
        self.work, self.on_gpu = work, work.device.type == "cuda"
        self.batch = work.batches[0].clone()
        self.cache, self.latent_cache = work.cache.clone(), work.latent_cache.clone()
        spec = {"page_size": PAGE, "max_requests": REQUESTS, "device": work.device}
        heads = {"num_qo_heads": HEADS, "num_kv_heads": KV_HEADS, "head_dim": DIM}
        self.attention = octavo.Attention(**heads, **spec)
        self.mlas = [octavo.MLA(num_heads=q.shape[1], **spec) for q in work.latent_q]
        self.log = torch.zeros(ROUND, 3 + len(self.mlas), dtype=torch.int64, device=work.device)
        self.count = torch.zeros(1, dtype=torch.int64, device=work.device)
        self.stream = torch.cuda.Stream() if self.on_gpu else None
        if self.on_gpu:
            with captured() as self.graph:
                self._step()

    def _step(self):
        work, indices = self.work, self.work.indices(self.batch)
        qo_indptr, kv_lens, table = indices.values()
        owners, positions = octavo.token_positions(qo_indptr, kv_lens, work.rows)
        places = {"batch_indices": owners, "positions": positions, "page_table": table}
        # A step must not depend on what earlier ones appended.
        self.cache.copy_(work.cache)
        self.latent_cache.copy_(work.latent_cache)
        octavo.append_kv(*work.new_kv, self.cache, **places)
        self.attention.plan(**indices, causal=True)
        out, lse = self.attention.run(work.q, self.cache, return_lse=True)
        octavo.append_mla(*work.new_latent.split(512, 1), self.latent_cache, **places)
        self.outs = [out]
        for mla, q in zip(self.mlas, work.latent_q, strict=True):
            mla.plan(**indices, causal=True)
            self.outs.append(mla.run(q, self.latent_cache, scale=mla_reference.SCALE))
        tokens = octavo.sample(work.logits, top_k=kv_lens, top_p=0.9, seed=kv_lens, offset=1)
        results = (*self.outs, lse, tokens)
        digest = torch.stack([result.view(torch.int64).sum() for result in results])
        self.log.index_copy_(0, self.count, digest[None])
        self.count += 1

    def serve(self, index):
        with torch.cuda.stream(self.stream):
            self.batch.copy_(self.work.batches[index])
            self.graph.replay() if self.on_gpu else self._step()

    def take_log(self):
        with torch.cuda.stream(self.stream):
            log = self.log[: int(self.count)].to("cpu", copy=True)
            self.count.zero_()
        return log

    def check_against_float64(self, index):
        """After `serve(index)`. The new tokens must be among the keys."""
        work = self.work
        requests = read_requests(work.indices(work.batches[index]), work.rows, work.pages, PAGE)
        q_lens, kv_lens, slots = requests.q_lens, requests.kv_lens, requests.slots.to(work.device)
        kv = work.cache.transpose(0, 1).flatten(1, 2)[:, slots]
        latent = work.latent_cache.flatten(0, 1)[slots]
        ends = zip(accumulate(kv_lens), q_lens, strict=True)
        new = [key for end, q_len in ends for key in range(end - q_len, end)]
        kv[:, new], latent[new] = work.new_kv[:, : len(new)], work.new_latent[: len(new)]
        reference.attention(work.q, *kv, q_lens, kv_lens, causal=True).check(self.outs[0])

        def hidden_of(i):
            later = torch.ones(q_lens[i], kv_lens[i], dtype=torch.bool, device=work.device)
            return later.triu(kv_lens[i] - q_lens[i] + 1)

        for q, out in zip(work.latent_q, self.outs[1:], strict=True):
            mla_reference.mla(q, latent.split(kv_lens), q_lens, hidden_of=hidden_of).check(out)


def memory_in_use(device):
    on_device = torch.cuda.memory_reserved() if device.type == "cuda" else 0
    with open("/proc/self/statm") as statm:
        return on_device, int(statm.read().split()[1]) * resource.getpagesize()


def serve_round(servers, steps, draw):
    """Returns the batches that each server took."""
    orders = [[draw.randrange(GOOD) for _ in range(steps)] for _ in servers]
    for order in orders:
        for at in draw.sample(range(steps), steps // 10):
            order[at] = GOOD + draw.randrange(BAD)
    for indices in zip(*orders, strict=True):
        for server, index in zip(servers, indices, strict=True):
            if index < GOOD or server.on_gpu:
                server.serve(index)
                continue
            with pytest.raises(ValueError, match=r"(request|token) \d+: "):
                server.serve(index)
            server.count += 1
    return map(torch.tensor, orders)


@pytest.fixture
def watchdog():
    """A call that hangs in the driver ignores signals, so this ends the process."""
    yield lambda: faulthandler.dump_traceback_later(120, exit=True, file=sys.__stderr__)
    faulthandler.cancel_dump_traceback_later()


@pytest.mark.timed
def test_soak(device, watchdog):
    replays = sized(device, gpu=int(os.environ.get("OCTAVO_SOAK_REPLAYS", 4000)), cpu=80)
    steps = min(ROUND, replays // 4)
    work, draw = Workload(device), random.Random(0)
    servers = [Server(work), Server(work)]
    watchdog()
    for index in range(GOOD):
        servers[0].serve(index)
        if index < 3:
            octavo.check()
            servers[0].check_against_float64(index)
            octavo.check()
    wanted = servers[0].take_log()
    assert len(wanted.unique(dim=0)) == GOOD

    started, usage = time.monotonic(), []
    for done in range(2 * steps, replays + 2 * steps, 2 * steps):
        watchdog()
        for server, order in zip(servers, serve_round(servers, steps, draw), strict=True):
            is_good = order < GOOD
            differ = server.take_log()[is_good] != wanted[order[is_good]]
            assert not differ.any(), (
                f"by replay {done}, (step, result) {differ.nonzero()[:9]} differ"
            )
        if device.type == "cuda":
            with pytest.raises(ValueError, match=r"(request|token) \d+: "):
                octavo.check()
        usage.append(memory_in_use(device))
        print(f"{done} replays in {time.monotonic() - started:.1f} s; bytes in use: {usage[-1]}")
    assert usage[-1][0] == usage[0][0]
    assert usage[-1][1] - usage[0][1] < 8 << 20
