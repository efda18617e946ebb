"""A paged cache inside a larger buffer of random bytes, and where some new tokens must land."""

import itertools
import math

import torch

import octavo

FORMS = ["slots", "dense", "csr"]


def random_bytes(shape, dtype, device):
    count = math.prod(shape) * dtype.itemsize
    return torch.randint(256, (count,), dtype=torch.uint8).view(dtype).view(shape).to(device)


def as_bytes(tensor):
    return tensor.view(torch.uint8).cpu().clone()


class Pool:
    """Request i holds kv_lens[i] tokens, of which the last new_lens[i] are to be appended.

    `margin` elements lie on either side of every head, in the cache and in the new tokens.
    """

    def __init__(
        self,
        device,
        new_lens=(1, 0, 19, 5),
        kv_lens=(33, 7, 19, 16),
        *,
        page_size=4,
        heads=3,
        dim=64,
        dtype=torch.bfloat16,
        layout="NHD",
        joint=False,
        margin=0,
    ):
        self.device, self.layout, self.joint, self.page_size = device, layout, joint, page_size
        counts = [-(-length // page_size) for length in kv_lens]
        self.num_pages = sum(counts) + 2
        self.pages = [ids.tolist() for ids in torch.randperm(self.num_pages).split([*counts, 2])]
        self.pages.pop()
        self.tokens = [
            (request, position)
            for request, (new, length) in enumerate(zip(new_lens, kv_lens, strict=True))
            for position in range(length - new, length)
        ]
        self._columns = slice(margin, margin + dim)
        inner = (page_size, heads) if layout == "NHD" else (heads, page_size)
        # A page on either side of the pool shows a write that is out of bounds.
        shape = (self.num_pages + 2, 2, *inner, dim + 2 * margin)
        self.buffer = random_bytes(shape, dtype, device)
        self._before = as_bytes(self.buffer)
        new = random_bytes((len(self.tokens) + 1, 2, heads, dim + 2 * margin), dtype, device)
        self.k, self.v = new[1:, :, :, self._columns].unbind(1)

    @property
    def cache(self):
        pool = self.buffer[1:-1, ..., self._columns]
        return pool if self.joint else pool.unbind(1)

    def _place(self, request, position):
        return self.pages[request][position // self.page_size], position % self.page_size

    def places(self, form, dtype=torch.int32):
        def tensor(values):
            return torch.tensor(values, dtype=dtype, device=self.device)

        if form == "slots":
            places = itertools.starmap(self._place, self.tokens)
            return {"slots": tensor([page * self.page_size + at for page, at in places])}
        places = {
            "batch_indices": tensor([request for request, _ in self.tokens]),
            "positions": tensor([position for _, position in self.tokens]),
        }
        if form == "dense":
            width = max(map(len, self.pages))
            table = [ids + [-1] * (width - len(ids)) for ids in self.pages]
            return places | {"page_table": tensor(table)}
        return places | {
            "page_table": tensor([page for ids in self.pages for page in ids]),
            "kv_indptr": tensor([0, *itertools.accumulate(map(len, self.pages))]),
        }

    def append(self, **arguments):
        tensors = {"k": self.k, "v": self.v, "kv_cache": self.cache, "layout": self.layout}
        octavo.append_kv(**(tensors | arguments))

    def check(self, skipped=()):
        """Every byte of the buffer is as before, but for the tokens that were not skipped."""
        wanted = self._before.clone()
        pool = wanted[1:-1] if self.layout == "NHD" else wanted[1:-1].transpose(2, 3)
        size = self.k.dtype.itemsize
        columns = slice(self._columns.start * size, self._columns.stop * size)
        new = torch.stack([as_bytes(self.k), as_bytes(self.v)], 1)
        for token, owner in enumerate(self.tokens):
            if token not in skipped:
                page, at = self._place(*owner)
                pool[page, :, at, :, columns] = new[token]
        assert torch.equal(as_bytes(self.buffer), wanted)

    def check_untouched(self):
        assert torch.equal(as_bytes(self.buffer), self._before)
