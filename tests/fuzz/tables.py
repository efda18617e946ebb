"""What index tensors say, whatever they hold, read by the rules in the docs."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

LONGEST = 2**28
SKIPPED, BAD = -1, -2


def listed(tensors):
    """As Python's integers, which do not overflow."""
    return {name: None if tensor is None else tensor.tolist() for name, tensor in tensors.items()}


def rises(indptr, most):
    return all(0 <= begin <= end <= most for begin, end in pairwise(indptr))


@dataclass
class Requests:
    """`slots` has each key's place in the flattened pool, or -1 if its page id is bad.

    With `overruns`, ragged keys go on beyond the pool, but perhaps no query sees those.
    """

    q_lens: list
    kv_lens: list
    slots: torch.Tensor
    with_bad_pages: list
    overruns: bool


def read_requests(indices, rows, pool_size, page_size):
    """None if a length or an offset is bad. `pool_size` counts pages, or ragged tokens."""
    given = listed(indices)
    qo_indptr, table, indptr = given["qo_indptr"], given.get("page_table"), given.get("kv_indptr")
    lens, last = given.get("kv_lens"), given.get("last_page_lens")
    if not rises(qo_indptr, rows) or (len(qo_indptr) > 1 and qo_indptr[0] != 0):
        return None
    if not all(0 <= length <= LONGEST for length in given.get("global_kv_lens", ())):
        return None
    if indptr is not None and not rises(indptr, 2**31 - 1 if table is None else len(table)):
        return None
    q_lens = [end - begin for begin, end in pairwise(qo_indptr)]
    kv_lens, slots, with_bad_pages, overruns = [], [np.zeros(0, np.int64)], [], False
    for request, q_len in enumerate(q_lens):
        if indptr is None:
            ids = table[request]
        else:
            begin, end = indptr[request : request + 2]
            ids = range(begin, end) if table is None else table[begin:end]
        size = page_size or 1
        room = length = len(ids) * size
        if lens is not None:
            length = lens[request]
        elif last is not None and room > 0:
            if not 0 <= last[request] <= size:
                return None
            length = room - size + last[request]
        if not 0 <= length <= min(room, LONGEST):
            return None
        if table is None and length and ids[length - 1] >= pool_size:
            if q_len > 0 and "global_kv_lens" not in given:
                return None  # The last query sees the last key.
            overruns, length = True, min(length, pool_size + 4096)  # A reference must hold them.
        places = np.arange(length)
        pages = np.array(ids[: -(-length // size)], np.int64)[places // size]
        is_bad = (pages < 0) | (pages >= pool_size)
        slots.append(np.where(is_bad, -1, pages * ~is_bad * size + places % size))
        kv_lens.append(length)
        with_bad_pages += [request] * bool(is_bad.any())
    slots = torch.from_numpy(np.concatenate(slots))
    return Requests(q_lens, kv_lens, slots, with_bad_pages, overruns)


def gather(pool, slots, filler):
    """Tokens of `pool`, [slots, ...], in float64. Those of bad pages hold `filler`."""
    tokens = torch.full((len(slots), *pool.shape[1:]), filler, dtype=torch.float64)
    tokens[slots >= 0] = pool[slots[slots >= 0]].double()
    return tokens


def random_places(case, tokens, page_size):
    """Where an append is to put its tokens, in any form; and the pages of the pool."""
    requests, width = case.size(4, least=1), -(-tokens // page_size) + case.size(2, least=1)
    pages = requests * width + 1
    table = torch.randperm(pages)[1:].view(requests, width)
    chosen = torch.randperm(requests * width * page_size)[:tokens]
    request, position = chosen // (width * page_size), chosen % (width * page_size)
    is_skipped = torch.rand(tokens) < case.pick(0, 0.2)
    form = case.pick("slots", "dense", "csr")
    if form == "slots":
        slots = table[request, position // page_size] * page_size + position % page_size
        places = {"slots": slots.masked_fill(is_skipped, -1)}
    else:
        places = {"batch_indices": request.masked_fill(is_skipped, -1), "positions": position}
        places["page_table"] = table if form == "dense" else table.flatten()
    if form == "csr":
        places["kv_indptr"] = torch.arange(requests + 1) * width
    places = {name: case.indices(values) for name, values in places.items()}
    case.corrupt(*places.values(), beyond=pages * page_size if form == "slots" else pages)
    return places, pages


def read_places(places, pages, page_size):
    """Each token's slot, SKIPPED or BAD."""
    given = listed(places)
    if "slots" in given:
        return [slot if -1 <= slot < pages * page_size else BAD for slot in given["slots"]]
    table, indptr = given["page_table"], given.get("kv_indptr")

    def slot_of(request, position):
        if not 0 <= request < (len(table) if indptr is None else len(indptr) - 1):
            return SKIPPED if request == -1 else BAD
        if indptr is not None and not rises(indptr[request : request + 2], len(table)):
            return BAD
        ids = table[request] if indptr is None else table[indptr[request] : indptr[request + 1]]
        if not 0 <= position < len(ids) * page_size or not 0 <= ids[position // page_size] < pages:
            return BAD
        return ids[position // page_size] * page_size + position % page_size

    return list(map(slot_of, given["batch_indices"], given["positions"]))
