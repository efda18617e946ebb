"""Random MLA batches whose pages are shuffled and whose unowned memory is poisoned."""

import dataclasses
import math

import numpy as np
import torch

import octavo
from attention.batch import Outputs, dirty_bytes
from attention.reference import offsets
from mla import reference
from mla.reference import LATENT, SCALE

# Decode, verify and prefill, either side of a block of keys, and without rows or keys.
MIXED = ([1, 9, 2, 0, 4, 1, 3, 5], [300, 70, 17, 9, 129, 0, 64, 3])
FORMS = ("joint", "split", "e4m3", "e5m2", "blocks", "packed")
_FP8 = {"e5m2": torch.float8_e5m2}


def spread(tensor, offset, gap):
    """A copy that starts `offset` elements into its memory, with `gap` after each row."""
    *outer, width = tensor.shape
    size = (math.prod(outer) * (width + gap) + offset) * tensor.element_size()
    memory = torch.full((size,), 0xFF, dtype=torch.uint8, device=tensor.device).view(tensor.dtype)
    return memory[offset:].view(*outer, width + gap)[..., :width].copy_(tensor)


class Pool:
    """A cache with random tokens in `slots`. Every other byte is `poison`: 0xFF is NaN in any type.

    The forms are one "joint" tensor; a "split" pair; joint "e4m3" or "e5m2"; an FP8 pair with
    "blocks" of scales; and the 656 "packed" bytes. `keys` holds the tokens' values in float64.
    """

    def __init__(self, device, slots, pages, page_size, form, dtype, rope, poison=0xFF):
        slots = torch.as_tensor(slots, device=device)
        narrow = dtype if form in ("joint", "split") else _FP8.get(form, torch.float8_e4m3fn)
        latent = torch.randn(len(slots), LATENT, device=device).to(narrow)
        rotary = torch.randn(len(slots), rope, device=device)
        rotary = rotary.to(torch.bfloat16 if form == "packed" else narrow)
        scales = 0.5 + torch.rand(len(slots), 4, device=device)
        self.keys = torch.cat([latent.double(), rotary.double()], 1)
        self.key_error = 0.0
        if form in ("blocks", "packed"):
            self.keys[:, :LATENT] *= scales.double().repeat_interleave(128, 1)
            # The scale, and then the product, may be rounded.
            self.key_error = torch.finfo(dtype).eps * 0.75

        def paged(*fields, dtype=None):
            tokens = torch.cat([f.view(torch.uint8) for f in fields if f.shape[1]], 1)
            pool = tokens.new_full((pages * page_size, tokens.shape[1]), poison)
            pool[slots] = tokens
            return pool.view(dtype or fields[0].dtype).unflatten(0, (pages, page_size))

        if form == "packed":
            self.kv = paged(latent, scales, rotary, dtype=torch.uint8)
        elif form in ("split", "blocks"):
            self.kv = (paged(latent), paged(rotary) if rope else paged(latent)[..., :0])
            self.kv += (paged(scales),) if form == "blocks" else ()
        else:
            self.kv = paged(latent, rotary)


class _Step:
    """What dense and sparse batches share."""

    def _make_queries(self, rows, used, heads, dtype, rope):
        self.q = torch.randn(rows, heads, LATENT + rope, dtype=dtype, device=self.device)
        self.q[used:] = math.nan

    def outputs(self):
        return Outputs(self.q[..., :LATENT])

    def _call(self, function, *indices, **options):
        result = self.outputs()
        options = {"scale": SCALE, "out": result.out, "lse": result.lse} | options
        function(options.pop("q", self.q), options.pop("kv_cache", self.kv), *indices, **options)
        return result


class Batch(_Step):
    """The tensors of one step.

    `table` is "dense", "csr" (with last page lengths) or "csr_lens". `rows`, `pages` and `width`
    make q, the pool and the table larger than the lengths need.
    """

    def __init__(
        self,
        device,
        q_lens,
        kv_lens,
        *,
        heads=16,
        rope=64,
        dtype=torch.bfloat16,
        form="joint",
        page_size=64,
        table="dense",
        host_lengths=False,
        index_dtype=torch.int32,
        rows=None,
        pages=None,
        width=None,
        poison=0xFF,
    ):
        self.device, self.heads, self.page_size = torch.device(device), heads, page_size
        self.q_lens, self.kv_lens = list(map(int, q_lens)), list(map(int, kv_lens))
        used = sum(self.q_lens)
        self._make_queries(used if rows is None else rows, used, heads, dtype, rope)

        lens = np.array(self.kv_lens, dtype=np.int64)
        counts = -(-lens // page_size)
        indptr = offsets(counts)
        pages = pages or int(indptr[-1]) + 3
        # Page 0 stays poisoned: it is where a kernel would most likely read by mistake.
        ids = 1 + torch.randperm(pages - 1)[: indptr[-1]].numpy()
        indices = {"qo_indptr": offsets(self.q_lens), "kv_lens": lens}
        if table == "dense":
            indices["page_table"] = np.full((len(lens), width or counts.max(initial=0) + 1), -1)
            indices["page_table"][np.arange(indices["page_table"].shape[1]) < counts[:, None]] = ids
        else:
            spare = np.full(width - len(ids) if width else 0, -1)
            indices |= {"page_table": np.concatenate([ids, spare]), "kv_indptr": indptr}
        if table == "csr":
            indices["last_page_lens"] = indices.pop("kv_lens") - (counts - 1).clip(0) * page_size
        self.indices = {
            name: torch.as_tensor(values, dtype=index_dtype).to(
                "cpu" if host_lengths and name != "page_table" else device
            )
            for name, values in indices.items()
        }
        request = np.repeat(np.arange(len(lens)), lens)
        place = np.arange(len(request)) - offsets(lens)[request]
        self.slots = ids[indptr[request] + place // page_size] * page_size + place % page_size
        self.pool = Pool(device, self.slots, pages, page_size, form, dtype, rope, poison)
        self.kv = self.pool.kv

    def mla(self, **options):
        """An object that fits this batch."""
        spec = {"num_heads": self.heads, "page_size": self.page_size, "device": self.device}
        return octavo.MLA(**spec | {"max_requests": max(len(self.q_lens), 1)} | options)

    def planned(self, causal=True, **options):
        mla = self.mla(**options)
        mla.plan(**self.indices, causal=causal)
        return mla

    def expected(self, causal=True, keys=None, **options):
        def hidden_of(i):
            q_len, kv_len = self.q_lens[i], self.kv_lens[i]
            later = torch.ones(q_len, kv_len, dtype=torch.bool, device=self.device)
            return later.triu(kv_len - q_len + 1) & causal

        keys_of = (self.pool.keys if keys is None else keys).split(self.kv_lens)
        options = {"key_error": self.pool.key_error} | options
        return reference.mla(self.q, keys_of, self.q_lens, hidden_of=hidden_of, **options)

    def run(self, mla, **options):
        return self._call(mla.run, **options)

    def attend(self, causal=True, **options):
        return self._call(octavo.mla_attend, **self.indices | {"causal": causal} | options)

    def verify(self, causal=True, **options):
        """Plans, runs and compares."""
        result = self.run(self.planned(causal, **options))
        result.check(self.expected(causal))
        return result

    def verify_with_sinks_and_scales(self):
        """With and without a plan, in dirty scratch."""
        sinks = 4 * torch.randn(self.heads, device=self.device) + 5
        sinks[0] = -math.inf
        options = {"sinks": sinks, "out_scale": -1.5, "lse_base2": True}
        scratch = dirty_bytes(octavo.mla_scratch_bytes(self.device), self.device)
        first = self.attend(scratch=scratch, **options)
        first.check(self.expected(**options))
        first.check_same_bits(self.run(self.planned(scratch=scratch), **options))

    def load(self, other):
        """Takes another batch's data into this one's memory, as an engine does before a replay."""
        self.q.copy_(other.q)
        self.kv.copy_(other.kv)
        for name, tensor in other.indices.items():
            self.indices[name][: len(tensor)].copy_(tensor)


class Ranks:
    """A batch with a joint cache, dealt out token by token to `world` ranks."""

    def __init__(self, whole, world, **options):
        self.whole, self.world = whole, world
        self.batches = []
        for rank in range(world):
            keys = [keys[rank::world] for keys in whole.pool.keys.split(whole.kv_lens)]
            local = Batch(whole.device, whole.q_lens, map(len, keys), heads=whole.heads, **options)
            local.q, local.pool.keys = whole.q, torch.cat(keys)
            local.kv.flatten(0, 1)[local.slots] = local.pool.keys.to(local.kv.dtype)
            self.batches.append(local)

    def options(self, rank):
        lengths = self.batches[rank].indices["qo_indptr"].new_tensor(self.whole.kv_lens)
        return {"dcp_world": self.world, "dcp_rank": rank, "global_kv_lens": lengths}

    def attend(self, rank, causal=True, **options):
        return self.batches[rank].attend(causal, **self.options(rank), **options)

    def run(self, rank, causal=True, **options):
        local, ranks = self.batches[rank], self.options(rank)
        lengths = ranks.pop("global_kv_lens")
        mla = local.mla(**ranks)
        mla.plan(**local.indices, causal=causal, global_kv_lens=lengths)
        return local.run(mla, **options)

    def expected(self, rank, causal=True, **options):
        """What one rank finds among its own keys."""
        local = self.batches[rank]

        def hidden_of(i):
            length = self.whole.kv_lens[i]
            queries = torch.arange(length - local.q_lens[i], length, device=local.device)
            keys = torch.arange(length, device=local.device)[rank :: self.world]
            return (keys > queries[:, None]) & causal

        keys_of = local.pool.keys.split(local.kv_lens)
        return reference.mla(local.q, keys_of, local.q_lens, hidden_of=hidden_of, **options)


def check_merged(expected, outs, lses, merged, lse_base2=False):
    """`merged` came from the parts on axis 1, each of which was rounded before it."""
    weights = ((lses - expected.lse[:, None]) * (math.log(2) if lse_base2 else 1)).exp()
    rounding = torch.finfo(outs.dtype).eps / 2 * weights.nan_to_num(0)[..., None] * outs.abs()
    dataclasses.replace(expected, out_error=expected.out_error + rounding.sum(1)).check(*merged)


class SparseBatch(_Step):
    """Rows that each name `top_k` slots, of which about a share `holes` are -1."""

    def __init__(
        self,
        device,
        rows,
        top_k,
        *,
        holes=0.2,
        tokens=500,
        heads=16,
        rope=64,
        dtype=torch.bfloat16,
        form="joint",
        page_size=64,
    ):
        self.device = torch.device(device)
        self._make_queries(rows, rows, heads, dtype, rope)
        pages = 2 * tokens // page_size + 2
        filled = 1 + torch.randperm(pages * page_size - 1, device=device)[:tokens]
        self.pool = Pool(device, filled, pages, page_size, form, dtype, rope)
        self.kv = self.pool.kv
        self._chosen = torch.randint(tokens, (rows, top_k), device=device)
        self.slots = filled[self._chosen].int()
        self.slots[torch.rand(rows, top_k, device=device) < holes] = -1

    def expected(self, counts=None, **options):
        hidden = self.slots < 0
        if counts is not None:
            hidden |= torch.arange(hidden.shape[1], device=self.device) >= counts[:, None]
        return reference.mla(
            self.q,
            [self.pool.keys[chosen] for chosen in self._chosen],
            [1] * len(self.q),
            hidden_of=lambda i: hidden[i : i + 1],
            key_error=self.pool.key_error,
            **options,
        )

    def attend(self, **options):
        return self._call(octavo.mla_attend_sparse, options.pop("slots", self.slots), **options)
