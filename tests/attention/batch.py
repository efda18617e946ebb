"""Random batches whose pages are shuffled and whose unowned memory is poisoned."""

import contextlib
import math

import numpy as np
import pytest
import torch

import octavo
from attention import reference
from attention.reference import offsets

# Requests for the kernel of few rows, for the kernel of many, and without rows or keys.
MIXED = ([1, 150, 2, 0, 37, 1, 3], [300, 150, 17, 9, 401, 0, 64])

PLAN_OPTIONS = ("window_left", "chunk_size")
RUN_OPTIONS = ("scale", "k_scale", "v_scale", "out_scale", "soft_cap", "sinks", "alibi_slopes")
RUN_OPTIONS += ("mask", "draft_mask", "lse_base2")


class Batch:
    """The tensors of one step.

    `table` names the keys: "dense", "csr" (with last page lengths) or "csr_lens" when paged;
    "indptr" or "gaps" (with lengths, and poison between requests) when `page_size` is None.
    `storage` is a "pair" of tensors, one "joint" tensor, or the two "halves" of a last axis.
    `rows`, `pages` and `width` make q, the pool and the table larger than the lengths need.
    On the CPU, `workers` plans as for that many threads, so that long requests are split.
    Pages are shuffled in runs of `run` neighbours.
    `data` is (q, keys, values), in place of random ones.
    """

    def __init__(
        self,
        device,
        q_lens,
        kv_lens,
        *,
        heads=(8, 2),
        dim=128,
        dim_v=None,
        dtype=torch.bfloat16,
        cache_dtype=None,
        page_size=16,
        table=None,
        layout="NHD",
        storage="pair",
        host_lengths=False,
        index_dtype=torch.int32,
        rows=None,
        pages=None,
        width=None,
        poison=math.nan,
        workers=None,
        data=None,
        run=1,
    ):
        self._form = {"page_size": page_size, "table": table, "layout": layout, "storage": storage}
        self._form |= {"host_lengths": host_lengths, "index_dtype": index_dtype, "workers": workers}
        self.device = torch.device(device)
        self.q_lens, self.kv_lens = list(map(int, q_lens)), list(map(int, kv_lens))
        self.heads, self.dim, self.page_size, self.layout = heads, dim, page_size, layout
        self._random = np.random.default_rng(int(torch.randint(1 << 30, ())))
        like = {"dtype": dtype, "device": device}
        self.dim_v = dim_v or dim
        self.ranks, self.global_kv_lens = {}, None
        if data is None:
            q = torch.randn(sum(self.q_lens) if rows is None else rows, heads[0], dim, **like)
            q[sum(self.q_lens) :] = poison
            both = torch.randn(2, sum(self.kv_lens), heads[1], max(dim, self.dim_v), **like)
            both = both.to(cache_dtype or dtype)
            data = q, both[0, ..., :dim], both[1, ..., : self.dim_v]
        self.q, self.keys, self.values = data

        if page_size is None:
            indices, slots, shape = self._lay_out_ragged(table or "indptr", pages)
        else:
            indices, slots, shape = self._lay_out_pages(table or "dense", pages, width, run)
        indices["qo_indptr"] = offsets(self.q_lens)
        self.indices = {
            name: torch.as_tensor(np.asarray(values), dtype=index_dtype).to(
                "cpu" if host_lengths and name != "page_table" else device
            )
            for name, values in indices.items()
        }
        self._slots = slots
        pool = self._fill_pool(shape, poison)
        if storage == "joint":
            self.kv = torch.stack(pool, 1)
        elif storage == "halves":
            self.kv = torch.cat(pool, -1).split([dim, self.dim_v], -1)
        else:
            self.kv = pool

    def _fill_pool(self, shape, poison):
        sides, slots = [], torch.from_numpy(self._slots).to(self.device)
        for tokens in (self.keys, self.values):
            side = tokens.new_full((math.prod(shape), *tokens.shape[1:]), poison, dtype=torch.float)
            side[slots] = tokens.float()
            side = side.to(tokens.dtype).unflatten(0, shape)
            sides.append(side.transpose(-2, -3).contiguous() if self.layout == "HND" else side)
        return tuple(sides)

    def _tokens(self):
        """The request of each key, and its place there."""
        request = np.repeat(np.arange(len(self.kv_lens)), self.kv_lens)
        return request, np.arange(len(request)) - offsets(self.kv_lens)[request]

    def _lay_out_ragged(self, table, tokens):
        gap = 3 if table == "gaps" else 0
        indptr = gap + offsets(np.add(self.kv_lens, gap))
        indices = {"kv_indptr": indptr} | ({"kv_lens": self.kv_lens} if gap else {})
        request, place = self._tokens()
        return indices, indptr[request] + place, (tokens or int(indptr[-1]) + 5,)

    def _lay_out_pages(self, table, pages, width, run):
        lens = np.array(self.kv_lens, dtype=np.int64)
        counts = -(-lens // self.page_size)
        indptr = offsets(counts)
        pages = pages or int(indptr[-1]) + 3
        # Page 0 stays poisoned: it is where a kernel would most likely read by mistake.
        ids = (
            run * self._random.permutation(-(-(pages - 1) // run))[:, None] + np.arange(run)
        ).ravel()
        ids = 1 + ids[ids < pages - 1][: indptr[-1]]
        if table == "dense":
            dense = np.full((len(lens), width or counts.max(initial=0) + 1), -1)
            dense[np.arange(dense.shape[1]) < counts[:, None]] = ids
            indices = {"page_table": dense, "kv_lens": lens}
        else:
            spare = np.full(width - len(ids) if width else 0, -1)
            indices = {"page_table": np.concatenate([ids, spare]), "kv_indptr": indptr}
            if table == "csr":
                indices["last_page_lens"] = lens - np.maximum(counts - 1, 0) * self.page_size
            else:
                indices["kv_lens"] = lens
        request, place = self._tokens()
        page = ids[indptr[request] + place // self.page_size]
        return indices, page * self.page_size + place % self.page_size, (pages, self.page_size)

    def shard(self, world, rank):
        """The batch of one rank of decode context parallelism."""
        mine = torch.from_numpy(np.flatnonzero(self._tokens()[1] % world == rank)).to(self.device)
        kv_lens = [len(range(rank, length, world)) for length in self.kv_lens]
        data = self.q, *(t.float()[mine].to(t.dtype) for t in (self.keys, self.values))
        shapes = {"heads": self.heads, "dim": self.dim, "dim_v": self.dim_v}
        part = Batch(self.device, self.q_lens, kv_lens, data=data, **shapes, **self._form)
        part.ranks, part.global_kv_lens = {"dcp_world": world, "dcp_rank": rank}, self.kv_lens
        part.indices["global_kv_lens"] = self.indices["qo_indptr"].new_tensor(self.kv_lens)
        return part

    def free_pages_behind(self, window_left=None, chunk_size=None):
        """Fills with NaN the pages that lie wholly behind every query, and gives them the id -1."""
        if self.page_size is None:
            return self
        first = np.subtract(self.global_kv_lens or self.kv_lens, self.q_lens).clip(0)
        low = np.zeros_like(first) if window_left in (None, -1) else first - window_left
        low = np.maximum(low, first // chunk_size * chunk_size if chunk_size else 0)
        request, place = self._tokens()
        last = (place // self.page_size + 1) * self.page_size - 1
        last = last * self.ranks.get("dcp_world", 1) + self.ranks.get("dcp_rank", 0)
        ids = np.unique(self._slots[last < low[request]] // self.page_size)
        ids, table = torch.from_numpy(ids).to(self.device), self.indices["page_table"]
        table[torch.isin(table, ids)] = -1
        for side in [self.kv] if isinstance(self.kv, torch.Tensor) else self.kv:
            side.view(torch.uint8)[ids] = 0xFF
        return self

    def attention(self, **options):
        """An object that fits this batch."""
        spec = {
            "num_qo_heads": self.heads[0],
            "num_kv_heads": self.heads[1],
            "head_dim": self.dim,
            "page_size": self.page_size,
            "max_requests": max(len(self.q_lens), 1),
            "layout": self.layout,
            "device": self.device,
        }
        if self.dim_v != self.dim:
            spec["head_dim_v"] = self.dim_v
        with cpu_threads(self._form["workers"]):
            return octavo.Attention(**spec | self.ranks | options)

    def planned(self, causal=True, **options):
        """Takes the options of the object and of its plan."""
        plan = {name: options.pop(name) for name in PLAN_OPTIONS if name in options}
        attn = self.attention(**options)
        attn.plan(**self.indices, causal=causal, **plan)
        return attn

    def expected(self, causal=True, **options):
        options |= self.ranks | {"global_kv_lens": self.global_kv_lens}
        return reference.attention(
            self.q, self.keys, self.values, self.q_lens, self.kv_lens, causal=causal, **options
        )

    def run(self, attn, out_dtype=None, **options):
        result = Outputs(self.q, self.dim_v, out_dtype)
        attn.run(self.q, self.kv, out=result.out, lse=result.lse, **options)
        return result

    def attend(self, causal=True, out_dtype=None, **options):
        result = Outputs(self.q, self.dim_v, out_dtype)
        options = {"layout": self.layout, "causal": causal} | self.indices | self.ranks | options
        octavo.attend(self.q, self.kv, out=result.out, lse=result.lse, **options)
        return result

    def verify(self, causal=True, out_dtype=None, **options):
        """Plans, runs and compares. Takes the options of the object, its plan and its run."""
        run = {name: options.pop(name) for name in RUN_OPTIONS if name in options}
        plan = {name: options[name] for name in PLAN_OPTIONS if name in options}
        result = self.run(self.planned(causal, **options), out_dtype, **run)
        result.check(self.expected(causal, **plan, **run))
        return result

    def load(self, other):
        """Takes another batch's data into this one's memory, as an engine does before a replay."""
        for mine, theirs in zip((self.q, *self.kv), (other.q, *other.kv), strict=True):
            mine.copy_(theirs)
        for name, tensor in other.indices.items():
            self.indices[name][: len(tensor)].copy_(tensor)


class Outputs:
    """An output and an LSE that are full of NaN, between rows that must stay as they are."""

    GUARD_ROWS = 4
    GUARD = 96.0

    def __init__(self, q, dim_v=None, dtype=None):
        rows = len(q) + 2 * self.GUARD_ROWS
        self._buffers = (
            q.new_full((rows, q.shape[1], dim_v or q.shape[2]), self.GUARD, dtype=dtype),
            q.new_full((rows, q.shape[1]), self.GUARD, dtype=torch.float32),
        )
        self.out, self.lse = (t[self.GUARD_ROWS : -self.GUARD_ROWS] for t in self._buffers)
        self.poison()

    def poison(self):
        self.out.fill_(math.nan)
        self.lse.fill_(math.nan)

    def check_guards(self):
        for name, buffer in zip(("out", "lse"), self._buffers, strict=True):
            assert (buffer[: self.GUARD_ROWS].float() == self.GUARD).all(), f"wrote before {name}"
            assert (buffer[-self.GUARD_ROWS :].float() == self.GUARD).all(), f"wrote after {name}"

    def check(self, expected, **options):
        expected.check(self.out, self.lse, **options)
        self.check_guards()

    def check_untouched(self):
        assert self.out.isnan().all() and self.lse.isnan().all()
        self.check_guards()

    def check_same_bits(self, other):
        for name, a, b in (("out", self.out, other.out), ("lse", self.lse, other.lse)):
            differ = (a.view(torch.int16) != b.view(torch.int16)).flatten(1).any(1)
            assert not differ.any(), f"{name} differs in rows {differ.nonzero()[:8, 0].tolist()}"


def sized(device, *, gpu, cpu):
    """Sizes that fill a GPU would take the float64 reference minutes on a CPU."""
    return gpu if torch.device(device).type == "cuda" else cpu


def dirty_bytes(count, device):
    """All ones: NaN as a float and -1 as an integer."""
    return torch.full((count,), 0xFF, dtype=torch.uint8, device=device)


@contextlib.contextmanager
def cpu_threads(count):
    """None leaves them as they are."""
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def raises_fault(device, match):
    """The CPU raises from the call itself, a GPU from the next `octavo.check`."""
    if torch.device(device).type == "cuda":
        yield
        with pytest.raises(ValueError, match=match):
            octavo.check()
    else:
        with pytest.raises(ValueError, match=match):
            yield


@contextlib.contextmanager
def captured():
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            yield graph
        finally:
            graph.capture_end()


@contextlib.contextmanager
def busy_gpu():
    """Holds the stream up for 100 ms or so, and fails if the body waited for it."""
    torch.cuda.synchronize()
    torch.cuda._sleep(200_000_000)
    done = torch.cuda.Event()
    done.record()
    yield
    assert not done.query(), "a call waited for the GPU"
