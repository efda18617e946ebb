"""Properties of attention, in all its forms."""

import math

import torch

import octavo
from attention import cases, reference
from attention.batch import Batch, cpu_threads
from attention.reference import FLOAT8S, offsets
from fuzz.case import INDEX_TYPES, Ended, moved
from fuzz.tables import gather, read_requests

USUAL_DIMS = [(64, 64), (128, 128)] * 4 + [(192, 128), (256, 256), (512, 512)]
# The values of a bad page, which show in the output if it was neither hidden nor reported.
TELLING = 1000.0


def element_type(case):
    dtype = case.pick(torch.bfloat16, torch.bfloat16, torch.float16, torch.float32)
    return torch.bfloat16 if case.on_gpu and dtype == torch.float32 else dtype


def random_lengths(case, requests=None):
    count = case.size(5, 24) if requests is None else requests
    queries = case.pick((1, 1), (4, 4), (40, 300))
    q_lens = [case.size(*queries) if case.chance(0.7) else 1 for _ in range(count)]
    longest = min(6000, 2_000_000 // max(sum(q_lens), 1) // 8, 24_000 // max(count, 1))
    return q_lens, [case.size(150, longest) for _ in range(count)]


def random_batch(case, q_lens, kv_lens, **fixed):
    page_size = fixed.get("page_size", case.pick(None, None, 1, 3, 8, 16, 16, 40, 64, 256))
    dims = case.pick(*USUAL_DIMS, *[[8 * case.size(20, 64, least=1) for _ in "kv"]] * 4)
    kv_heads = 1 if max(dims) > 128 else case.pick(1, 1, 2, 3)
    group = case.pick(1, 2, 3, 4, 4, 7, 8, 16, 18) if sum(q_lens) < 100 else case.pick(1, 2, 4)
    form = {
        "heads": (kv_heads * group, kv_heads),
        "dim": dims[0],
        "dim_v": dims[1],
        "dtype": element_type(case),
        "cache_dtype": case.pick(None, None, None, *FLOAT8S),
        "page_size": page_size,
        "table": case.pick(*["dense", "csr", "csr_lens"] if page_size else ["indptr", "gaps"]),
        "layout": case.pick("NHD", "HND"),
        "index_dtype": case.pick(*INDEX_TYPES),
        "rows": sum(q_lens) + case.pick(0, 0, 1, 3),
    }
    batch = Batch("cpu", q_lens, kv_lens, **form | fixed)
    if case.corrupts:  # The indices may then name any memory, so all of it holds numbers.
        for tensor in (batch.q, *batch.kv):
            values = tensor.float()
            tensor.copy_(torch.where(values.isnan(), torch.randn(values.shape), values))
    return batch


def cache_of(case, batch):
    can_join = batch.page_size is not None and batch.dim == batch.dim_v
    return torch.stack(batch.kv, 1) if can_join and case.chance(0.3) else batch.kv


def free_layouts(case, indices, host_table=True):
    """Index tensors have any strides, and some lie on the host."""
    share = case.pick(0, 0, 0.5, 1)
    for name, tensor in indices.items():
        on_host = case.chance(share) and (host_table or name != "page_table")
        case.mark(tensor, dense_last_axis=False, on_host=on_host)


def spec_of(case, batch):
    heads = {"num_qo_heads": batch.heads[0], "num_kv_heads": batch.heads[1]}
    return heads | {"head_dim": batch.dim, "head_dim_v": batch.dim_v, "device": case.device}


def create(case, kind, *args, **spec):
    """On the CPU it may plan as for 8 threads, so that long requests are split."""
    spec |= case.some(scratch=lambda: case.scratch(case.pick(0, 1000, 1 << 16, 1 << 20)))
    if case.chance(0.5) or case.on_gpu:
        return case.call(kind, *args, **spec)
    with cpu_threads(8):
        return case.call(kind, *args, **spec)


def random_range(case):
    return {
        "causal": case.chance(0.6),
        "window_left": case.pick(-1, -1, case.size(200, 3000)),
        "chunk_size": case.pick(0, 0, 0, case.size(200, 3000)),
    }


def layer_options(case, batch, *more):
    """The options that every kind of attention takes, and those named in `more`."""
    kv_heads = batch.heads[1]
    forms = "flat", "flat_bits", "dense", "dense_bits"
    makers = {
        "scale": lambda: case.scale(kv_heads)[0] * 0.05,
        "k_scale": lambda: case.scale(kv_heads)[0],
        "v_scale": lambda: case.scale(kv_heads)[0],
        "out_scale": lambda: case.scale(kv_heads)[0],
        "soft_cap": lambda: case.pick(1.0, 30.0),
        "lse_base2": lambda: True,
        "sinks": lambda: case.mark(cases.sinks(batch), dense_last_axis=False),
    }
    others = {
        "alibi_slopes": lambda: case.mark(cases.slopes(batch), dense_last_axis=False),
        "mask": lambda: cases.random_mask(batch, case.pick(*forms)),
        "draft_mask": lambda: case.pick(cases.packed, torch.clone)(cases.random_trees(batch)),
    }
    makers |= {name: others[name] for name in more if batch.q_lens}
    options = {} if case.chance(0.35) else case.some(**makers)
    if "mask" in options:
        options.pop("draft_mask", None)
    return options


def new_results(case, q, dim_v, narrow=False):
    dtype = case.pick(*FLOAT8S) if narrow and case.chance(0.1) else q.dtype
    out = case.output((*q.shape[:2], dim_v), dtype)
    lse = case.output(q.shape[:2], torch.float32, dense_last_axis=False)
    return {"out": out, "lse": lse if case.chance(0.7) else None}


def read(batch, indices=None):
    pool_size = len(_tokens_first(batch, batch.kv[0]))
    return read_requests(indices or batch.indices, len(batch.q), pool_size, batch.page_size)


def _tokens_first(batch, side):
    return side.transpose(-2, -3) if batch.layout == "HND" else side


def tokens_in(batch, slots):
    keys, values = (_tokens_first(batch, side).flatten(0, -3) for side in batch.kv)
    return gather(keys, slots, 0.0), gather(values, slots, TELLING)


def check(case, expected, q, results, unspecified):
    if q.dtype == torch.float16 and case.on_gpu:
        # A weight below 2^-14 is subnormal, so it errs by up to 2^-25 however small it is. That
        # shows where the best key's value is 0. Eight deviations, for scaled values near 4.
        steps = 4 * 2.0**-25 * 4 * math.sqrt(max(expected.kv_lens, default=0))
        expected.out_error += steps * (expected.out_error > 0)
    unspecified = unspecified if case.outcome == "fault" else ()
    expected.check(results["out"], results["lse"], unspecified=unspecified)


def compare(case, results, q, keys, values, q_lens, kv_lens, unspecified=(), **options):
    """With `is_merged`, parts of the result were rounded before the whole was.

    That is one more rounding of the whole where the parts agree in sign. Where they cancel, each is
    of the size of the root of its squared terms, for which the bound on the weights has room.
    """
    is_merged = options.pop("is_merged", False)
    device = case.device if options.get("soft_cap") else "cpu"
    tensors, options, results = moved(((q, keys, values), options, results), device)
    expected = reference.attention(*tensors, q_lens, kv_lens, **options)
    if is_merged:
        expected.out_error += torch.finfo(q.dtype).eps / 2 * expected.out.abs()
    check(case, expected, q, results, unspecified)


def settle(case, requests, rows):
    """Ends a case whose lengths were bad, which a call with rows to fill must have reported."""
    if requests is None:
        case.expect_fault(must=rows > 0, may=True)
        raise Ended
    if requests.overruns and case.outcome == "fault":
        raise Ended
    case.expect_fault(must=False, may=bool(requests.with_bad_pages))


def check_run(case, batch, requests, results, **options):
    settle(case, requests, len(batch.q))
    if "global_kv_lens" in batch.indices:
        options |= batch.ranks | {"global_kv_lens": batch.indices["global_kv_lens"].tolist()}
    data = batch.q, *tokens_in(batch, requests.slots), requests.q_lens, requests.kv_lens
    compare(case, results, *data, requests.with_bad_pages, **options)


def corrupt(case, batch):
    """Returns what the indices say now, and gives the batch those lengths."""
    case.corrupt(*batch.indices.values(), beyond=len(_tokens_first(batch, batch.kv[0])))
    requests = read(batch)
    if requests is not None:
        batch.q_lens, batch.kv_lens = requests.q_lens, requests.kv_lens
    return requests


def plan(case, planner, *args, **arguments):
    """A plan that fails on the host leaves none to run. One that fails on a GPU must be safe."""
    case.call(planner.plan, *args, **arguments)
    return not case.was_raised_at_once


def attention(case):
    q_lens, kv_lens = random_lengths(case)
    world = case.pick(1, 1, 1, 1, 2, 3, 8)
    rank = case.random.randrange(world)
    whole = [length * world + case.random.randrange(world) for length in kv_lens]
    batch = random_batch(case, q_lens, [len(range(rank, length, world)) for length in whole])
    if world > 1:
        batch.ranks, batch.global_kv_lens = {"dcp_world": world, "dcp_rank": rank}, whole
        batch.indices["global_kv_lens"] = torch.tensor(whole, dtype=torch.int32)
    bounds = random_range(case)
    if not case.corrupts:
        batch.free_pages_behind(bounds["window_left"], bounds["chunk_size"])
    free_layouts(case, batch.indices)
    requests = corrupt(case, batch)
    layer = layer_options(case, batch, "alibi_slopes", "mask", "draft_mask")
    if case.corrupts and world > 1:
        layer.pop("draft_mask", None)  # The ranks' lengths may no longer agree on its columns.
    results = new_results(case, batch.q, batch.dim_v, narrow=True)
    mode = {"layout": batch.layout, "batch_invariant": case.chance(0.15)} | batch.ranks
    mode |= case.some(max_query_len=lambda: max([1, *batch.q_lens]))
    if results["out"].itemsize > 1 and case.chance(0.1):
        batch.q = batch.q.to(case.pick(*FLOAT8S))
    tensors = batch.q, cache_of(case, batch)

    if case.chance(0.35):
        # Decode prefetches by whatever plan it finds in scratch, which initcheck would report.
        if case.chance(0.3) or case.is_bare:
            mode["scratch"] = case.scratch(case.pick(1 << 18, 1 << 20))
        case.call(octavo.attend, *tensors, **batch.indices, **mode, **bounds, **layer, **results)
    else:
        sizes = {"page_size": batch.page_size, "max_requests": len(q_lens) + case.size(3, 500)}
        attn = create(case, octavo.Attention, **spec_of(case, batch), **sizes, **mode)
        overrides = bounds if case.chance(0.3) else {}
        if plan(case, attn, **batch.indices, **random_range(case) if overrides else bounds):
            if case.chance(0.2):  # An earlier layer must leave the plan as it found it.
                case.call(attn.run, *tensors, **overrides)
            case.call(attn.run, *tensors, **overrides, **layer, **results)
    check_run(case, batch, requests, results, **bounds, **layer)


def shared_prefixes(case):
    """Each request copies the first pages of an earlier one, so prefixes nest in any way."""
    count, page_size = case.size(6, 30, least=2), case.pick(1, 3, 16, 16, 64)
    q_lens = [case.pick(1, 1, 1, 2, 4, 5, 0, 17) for _ in range(count)]
    kv_lens = [case.random.randint(250, 1100 if case.is_large else 450) for _ in q_lens]
    shapes = {"heads": (case.pick(1, 4, 7), 1), "dim": case.pick(8, 64, 128), "dim_v": None}
    batch = random_batch(case, q_lens, kv_lens, page_size=page_size, **shapes)
    table, starts = batch.indices["page_table"], batch.indices.get("kv_indptr")
    rows = list(table) if starts is None else [table[start:] for start in starts]
    for request in range(1, count):
        source = case.random.randrange(request)
        pages = min(kv_lens[request], kv_lens[source]) // page_size
        pages -= case.size(max(pages // 2, 1))
        rows[request][:pages] = rows[source][:pages]
    free_layouts(case, batch.indices, host_table=False)
    requests = corrupt(case, batch)
    layer = layer_options(case, batch, *case.pick(["draft_mask"], ["mask", "alibi_slopes"]))
    spec = spec_of(case, batch) | {"page_size": page_size, "layout": batch.layout}
    spec |= case.some(max_query_len=lambda: max([1, *batch.q_lens]))
    attn = create(case, octavo.Attention, **spec, max_requests=count, share_prefixes=True)
    results, causal = new_results(case, batch.q, batch.dim_v), case.chance(0.6)
    if plan(case, attn, **batch.indices, causal=causal):
        case.call(attn.run, batch.q, cache_of(case, batch), **layer, **results)
    check_run(case, batch, requests, results, causal=causal, is_merged=True, **layer)


def window_pools(case):
    batch = random_batch(case, *random_lengths(case), page_size=case.pick(1, 16, 40))
    free_layouts(case, batch.indices)
    requests = corrupt(case, batch)
    windows = [None, case.size(100)]
    sizes = {"page_size": batch.page_size, "max_requests": len(batch.q_lens)}
    spec = spec_of(case, batch) | sizes | {"layout": batch.layout}
    pools = create(case, octavo.WindowPools, windows, **spec)
    lengths = {"kv_lens": None} | batch.indices
    tables = dict.fromkeys(windows, lengths.pop("page_table"))
    results, window = new_results(case, batch.q, batch.dim_v), case.pick(*windows)
    if plan(case, pools, **lengths, page_tables=tables, causal=True):
        case.call(pools[window].run, batch.q, batch.kv, **results)
    check_run(case, batch, requests, results, causal=True, window_left=window)


def cascade(case):
    """One pool holds the runs of every level. At the last level each request is a run."""
    q_lens, own = random_lengths(case, case.size(5, 12, least=1))
    count, rows = len(q_lens), offsets(q_lens)
    cuts = [case.random.sample(range(1, count), case.size(count) // 2) for _ in range(case.size(2))]
    bounds = [[0, *sorted(cut), count] for cut in cuts] + [list(range(count + 1))]
    lengths = [case.size(150, 1000) for level in bounds[:-1] for _ in level[1:]]
    lengths += [max(pair) for pair in zip(q_lens, own, strict=True)]
    padded = q_lens + [0] * (len(lengths) - count)
    batch = random_batch(case, padded, lengths, page_size=case.pick(1, 16, 40), table="dense")
    batch.q_lens = q_lens
    levels, first = [], 0
    for level in bounds:
        runs = slice(first, first := first + len(level) - 1)
        levels.append({name: batch.indices[name][runs] for name in ("kv_lens", "page_table")})
        levels[-1]["qo_indptr"] = case.indices(rows[level])
        free_layouts(case, levels[-1])
    case.corrupt(*(level["page_table"] for level in levels), beyond=len(batch.kv[0]))
    spec = spec_of(case, batch) | {"page_size": batch.page_size, "layout": batch.layout}
    attn = create(case, octavo.CascadeAttention, len(levels), **spec, max_requests=count)
    causal, layer = case.chance(0.6), layer_options(case, batch, "draft_mask")
    results = new_results(case, batch.q, batch.dim_v)
    names = "qo_indptr", "kv_lens", "page_table"
    case.call(attn.plan, *([level[name] for level in levels] for name in names), causal=causal)
    case.call(attn.run, batch.q, batch.kv, **layer, **results)

    slots = [torch.zeros(0, dtype=torch.int64)] * count
    for level, indices in zip(bounds, levels, strict=True):
        runs = read(batch, indices)
        for run, keys in enumerate(runs.slots.split(runs.kv_lens)):
            for request in range(level[run], level[run + 1]):
                slots[request] = torch.cat([slots[request], keys])
    spoiled = [request for request in range(count) if (slots[request] < 0).any()]
    case.expect_fault(must=False, may=bool(spoiled))
    data = batch.q, *tokens_in(batch, torch.cat(slots)), q_lens, list(map(len, slots))
    compare(case, results, *data, spoiled, causal=causal, is_merged=len(levels) > 1, **layer)


def block_sparse(case):
    height, width = case.pick(1, 4, 7, 16, 64, 128), case.pick(1, 5, 16, 64)
    rows, key_blocks = case.size(3 * height, 10 * height), case.size(6, 20, least=1)
    q_lens = [min(height, rows - first) for first in range(0, rows, height)]
    visible = torch.rand(len(q_lens), key_blocks) < 0.5
    form = {"page_size": width, "table": "csr", "layout": "NHD", "rows": rows}
    batch = random_batch(case, q_lens, visible.sum(1) * width, **form)
    pool_size = len(batch.kv[0])
    indptr, indices = batch.indices["kv_indptr"], batch.indices["page_table"]
    batch.indices["last_page_lens"].fill_(width)
    free_layouts(case, {"kv_indptr": indptr, "page_table": indices})
    within = torch.rand(len(indices), height, width) < 0.7 if case.chance(0.4) else None
    case.corrupt(indptr, indices, beyond=pool_size)
    requests = read(batch)
    spec = spec_of(case, batch) | {"block_size": (height, width), "max_rows": rows + case.size(9)}
    attn = create(case, octavo.BlockSparseAttention, **spec)
    causal, layer = case.chance(0.3), layer_options(case, batch)
    results = new_results(case, batch.q, batch.dim_v)
    if plan(case, attn, indptr, indices, rows, mask=within, causal=causal):
        case.call(attn.run, batch.q, *(side.flatten(0, 1) for side in batch.kv), **layer, **results)
    if within is not None and requests is not None and q_lens:
        blocks = [within[indptr[i] : indptr[i + 1], :q_len] for i, q_len in enumerate(q_lens)]
        layer["mask"] = torch.cat([own.transpose(0, 1).flatten() for own in blocks])
    check_run(case, batch, requests, results, causal=causal, **layer)


def variable_block_sparse(case):
    kv_heads, group, dim = case.pick(1, 2, 3), case.pick(1, 2, 4), case.pick(8, 64, 128)
    dtype, key_step = element_type(case), case.pick(1, 3, 8)
    rows, keys = case.size(40, 400), case.size(20, 200) * key_step

    def sizes(total, step):
        cuts = torch.randint(total // step + 1, (kv_heads, case.size(4))).sort().values * step
        ends = cuts.new_zeros(kv_heads, 1)
        return case.indices(cuts.diff(prepend=ends, append=ends + total), on_host=case.chance(0.5))

    row_sizes, key_sizes = sizes(rows, 1), sizes(keys, key_step)
    visible = torch.rand(kv_heads, row_sizes.shape[1], key_sizes.shape[1]) < 0.5
    q = torch.randn(kv_heads * group, rows, dim).to(dtype)
    k, v = torch.randn(2, kv_heads, keys, dim).to(dtype)
    spec = {"num_qo_heads": len(q), "num_kv_heads": kv_heads, "head_dim": dim}
    spec |= {"max_row_blocks": 5, "key_step": key_step, "device": case.device}
    attn = create(case, octavo.VariableBlockSparseAttention, **spec)
    results = new_results(case, q, dim)
    case.call(attn.plan, visible, row_sizes, key_sizes)
    case.call(attn.run, q, k, v, **results)
    case.expect_fault(must=False)
    for head in range(kv_heads):
        mask = visible[head].repeat_interleave(row_sizes[head], 0)
        mask = mask.repeat_interleave(key_sizes[head], 1)
        own = slice(head * group, (head + 1) * group)
        found = {name: t if t is None else t[own].transpose(0, 1) for name, t in results.items()}
        data = q[own].transpose(0, 1), k[head, :, None], v[head, :, None], [rows], [keys]
        compare(case, found, *data, causal=False, mask=mask)


PROPERTIES = {
    attention: 6,
    shared_prefixes: 1,
    window_pools: 1,
    cascade: 1,
    block_sparse: 1,
    variable_block_sparse: 1,
}
