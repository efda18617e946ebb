"""The batches in which every option is tried, and random values for the options.

Each test id names its batch, so `-k decode`, `-k prefill`, `-k split` or `-k page16` picks some.
"""

import numpy as np
import pytest
import torch

from attention.batch import Batch, sized

# Query lengths, and key lengths on a GPU and on the CPU. With 4 heads to a KV head, up to 4 queries
# are decode work.
KINDS = {
    "decode": ([1, 1, 1, 4, 2, 1, 3, 1, 0, 1], *[[1, 16, 100, 129, 17, 300, 2, 0, 9, 700]] * 2),
    "decode_split": ([1, 3, 1], [9000, 4097, 40], [2500, 1025, 40]),
    "prefill": ([150, 33, 5, 40, 6], [150, 801, 5, 20, 0], [150, 301, 5, 20, 0]),
    "prefill_split": ([20], [6000], [2500]),
    "mixed": ([1, 70, 2, 0, 37, 1], [3000, 70, 17, 9, 1401, 0], [600, 70, 17, 9, 301, 0]),
}
# Each takes another loader on a GPU. Two also vary the element type and the head size.
KEYS = {
    "page16": {"page_size": 16},
    "page1": {"page_size": 1, "table": "csr"},
    "page64": {"page_size": 64, "dtype": torch.float16, "dim": 64, "layout": "HND"},
    "ragged": {"page_size": None, "table": "gaps", "dtype": torch.float16},
}
every_kind = pytest.mark.parametrize("kind", KINDS)
every_keys = pytest.mark.parametrize("keys", KEYS)
both_kernels = pytest.mark.parametrize("kind", ["decode", "prefill"])
both_masks = pytest.mark.parametrize("causal", [True, False], ids=["causal", "full"])
both_halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half], ids=["bf16", "fp16"])
both_places = pytest.mark.parametrize("host_lengths", [False, True], ids=["device", "host"])
every_loader = pytest.mark.parametrize("page_size", [16, 1, None])

# The ways to name keys, as the `page_size` and the `table` of a batch.
TABLES = [(16, "dense"), (16, "csr"), (1, "csr_lens"), (None, "indptr"), (None, "gaps")]
TUNED = {"d64": (64, 64), "d128": (128, 128), "d192": (192, 128), "d256": (256, 256)}
TUNED |= {"d512": (512, 512)}

# For five requests with these keys: options of the batch, the tensor and element to spoil, its
# value, and the requests that it spoils.
KV_LENS_TO_SPOIL = [50, 150, 300, 290, 33]
BAD_LENGTHS = {
    "negative length": ({}, "kv_lens", 2, -1, [2]),
    "length beyond the table": ({}, "kv_lens", 3, 321, [3]),
    "length beyond 32 bits": ({"index_dtype": torch.int64}, "kv_lens", 2, (1 << 32) + 5, [2]),
    "length beyond its pages": ({"table": "csr_lens"}, "kv_lens", 1, 161, [1]),
    "last page too long": ({"table": "csr"}, "last_page_lens", 3, 17, [3]),
    "last page negative": ({"table": "csr"}, "last_page_lens", 2, -1, [2]),
    "kv_indptr falls": ({"table": "csr"}, "kv_indptr", 5, 3, [4]),
    "kv_indptr negative": ({"table": "csr"}, "kv_indptr", 0, -2, [0]),
    "kv_indptr beyond the table": ({"table": "csr"}, "kv_indptr", 5, 1 << 20, [4]),
    "ragged indptr falls": ({"page_size": None}, "kv_indptr", 5, 3, [4]),
    "ragged length beyond its span": ({"page_size": None, "table": "gaps"}, "kv_lens", 1, 154, [1]),
}


def every_batch(test):
    return every_kind(every_keys(test))


def make(device, kind, keys="page16", **options):
    """A batch with two rows of padding."""
    q_lens, gpu, cpu = KINDS[kind]
    form = {"rows": sum(q_lens) + 2, "workers": 8 if "split" in kind else None} | KEYS[keys]
    return Batch(device, q_lens, sized(device, gpu=gpu, cpu=cpu), **form | options)


def sizes(name):
    return dict(zip(("dim", "dim_v"), TUNED[name], strict=True))


def spoiled(batch, name, index, value):
    tensor = batch.indices[name].clone()
    tensor[index] = value
    return batch.indices | {name: tensor}


def inside(tensor, before, after, fill):
    """The same values, as a window of a buffer with more columns and one more head."""
    *outer, heads, dim = tensor.shape
    buffer = tensor.new_full((*outer, heads + 1, before + dim + after), fill)
    window = buffer[..., :heads, before : before + dim]
    return window.copy_(tensor), buffer


def verify_local(batch, causal=True, **local):
    """Under a window or chunks, with the pages behind them freed."""
    return batch.free_pages_behind(**local).verify(causal, **local)


def reach(device, kind):
    """A window or chunk that hides keys, yet leaves enough to split in the batches that do."""
    return sized(device, gpu=3333, cpu=1777) if "split" in kind else 77


def sinks(batch):
    """Some far below the logits, and some that outweigh them."""
    return torch.linspace(-3, 9, batch.heads[0])[torch.randperm(batch.heads[0])].to(batch.device)


def slopes(batch):
    return 2 ** -torch.linspace(1, 11, batch.heads[0], device=batch.device)


def head_scales(batch):
    return 0.25 + 2 * torch.rand(batch.heads[1], device=batch.device)


def packed(entries):
    """Booleans as bits along the last axis. The spare bits are set."""
    filled = torch.nn.functional.pad(entries.cpu(), (0, -entries.shape[-1] % 8), value=True)
    bits = np.packbits(filled.numpy(), axis=-1, bitorder="little")
    return torch.from_numpy(bits).to(entries.device)


def random_mask(batch, form="flat", density=0.6):
    """`form` is "flat" or "dense", with "_bits" to pack it. Some rows and runs are all off."""
    masks = [torch.rand(shape) < density for shape in zip(batch.q_lens, batch.kv_lens, strict=True)]
    for mask in masks:
        mask[2::7] = False
        mask[::2, 20:290] = False
    if form.startswith("flat"):
        pack = packed if form == "flat_bits" else torch.as_tensor
        return torch.cat([pack(mask.flatten()) for mask in masks]).to(batch.device)
    dense = torch.ones(len(masks), max(batch.q_lens) + 1, max(batch.kv_lens) + 3, dtype=torch.bool)
    for room, mask in zip(dense, masks, strict=True):
        room[: mask.shape[0], : mask.shape[1]] = mask
    return (packed(dense) if form == "dense_bits" else dense).to(batch.device)


def random_trees(batch):
    """A draft mask: each query sees itself and its ancestors in a random tree."""
    mask = torch.zeros(len(batch.q), max([1, *batch.q_lens]), dtype=torch.bool)
    first = 0
    for q_len in batch.q_lens:
        for node, draw in enumerate(torch.rand(q_len).tolist()):
            if node > 0:
                mask[first + node] = mask[first + int(draw * node)]
            mask[first + node, node] = True
        first += q_len
    return mask.to(batch.device)
