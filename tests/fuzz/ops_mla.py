"""Properties of MLA, dense and sparse, and of the ops that prepare its keys."""

import torch

import octavo
from attention.reference import FLOAT8S
from fuzz.case import INDEX_TYPES
from fuzz.memory import words
from fuzz.ops_attention import TELLING, check, element_type, free_layouts, new_results, plan, settle
from fuzz.ops_cache import check_pool, new_pool
from fuzz.tables import BAD, LONGEST, gather, random_places, read_places, read_requests
from layers.reference import FLOATS
from mla import reference
from mla.batch import FORMS, Batch, Pool
from mla.reference import LATENT, SCALE, quantised


def random_form(case):
    form = case.pick("joint", "joint", "joint", "packed", *FORMS)
    fixed = {"dtype": torch.bfloat16, "rope": 64}
    free = {"dtype": element_type(case), "rope": case.pick(64, 64, 0)}
    sizes = {"form": form, "page_size": case.pick(1, 3, 16, 40, 64, 64, 64, 192)}
    return sizes | (fixed if form == "packed" else free)


def random_heads(case, rows):
    many = (32, 64, 65, 128) if rows < 4 or case.is_large else ()
    return case.pick(1, 3, 8, 16, 16, 20, *many)


def keys_in(pool, slots, pool_slots, all_slots):
    """The keys in `slots`. The pool has its own in `pool_slots`, and zeros in the others."""
    index = torch.full((all_slots + 1,), len(pool.keys))
    index[pool_slots], index[-1] = torch.arange(len(pool.keys)), -1
    return gather(torch.nn.functional.pad(pool.keys, (0, 0, 0, 1)), index[slots], TELLING)


def layer_arguments(case, q, pool):
    """The arguments of a call, and the options of its reference."""
    is_float32 = q.dtype == torch.float32
    options = {"scale": SCALE} | case.some(
        scale=lambda: case.pick(0.02, 0.3),
        out_scale=lambda: 1.75,
        lse_base2=lambda: True,
        sinks=lambda: 4 * torch.randn(q.shape[1]),
    )
    arguments = options | new_results(case, q[..., :LATENT], LATENT, narrow=True)
    for name in ("scale", "out_scale"):
        if name in options and case.chance(0.3):
            arguments[name] = torch.tensor([options[name]])
    if case.chance(0.2):
        arguments["kv_scale"] = case.pick(0.5, torch.tensor([0.5]))
        pool.keys *= 0.5
    if isinstance(pool.kv, torch.Tensor) and pool.kv.dtype == torch.uint8:
        case.mark(pool.kv, least_step=4)
    if arguments["out"].itemsize > 1 and case.chance(0.1):
        narrow = q.to(case.pick(*FLOAT8S))
        q.copy_(narrow)
        q = narrow
    parts = q[..., :LATENT], q[..., LATENT:]
    arguments |= {"q": parts if case.chance(0.3) else q, "kv_cache": pool.kv}
    # A float32 result shows the roundings in a sum of 576 terms, which act as an error in each.
    key_error = max(pool.key_error, 2.0**-21 if is_float32 else 0)
    return arguments, options | {"key_error": key_error}


def random_scratch(case):
    return case.scratch(case.pick(1 << 10, 1 << 17, 1 << 19, 3 << 20))


def mla(case):
    count = case.size(4, 20)
    q_lens = [
        case.size(*case.pick((1, 1), (4, 4), (6, 40))) or case.pick(0, 1) for _ in range(count)
    ]
    heads, form = random_heads(case, sum(q_lens)), random_form(case)
    world = case.pick(1, 1, 1, 2, 3, 8)
    rank = case.random.randrange(world)
    longest = min(300_000 // max(heads * sum(q_lens), 100), 8000 // max(count, 1))
    whole = [case.size(140, longest) * world + case.random.randrange(world) for _ in q_lens]
    batch = Batch(
        "cpu",
        q_lens,
        [len(range(rank, length, world)) for length in whole],
        **form,
        heads=heads,
        table=case.pick("dense", "csr", "csr_lens"),
        index_dtype=case.pick(*INDEX_TYPES),
        rows=sum(q_lens) + case.pick(0, 0, 2),
        poison=0 if case.corrupts else 0xFF,
    )
    indices = dict(batch.indices)
    ranks = {"dcp_world": world, "dcp_rank": rank}
    if world > 1:
        indices["global_kv_lens"] = torch.tensor(whole, dtype=torch.int64)
    free_layouts(case, indices)
    pages = len(batch.kv if isinstance(batch.kv, torch.Tensor) else batch.kv[0])
    case.corrupt(*indices.values(), beyond=pages)
    if case.corrupts:
        batch.q.nan_to_num_(0)
    requests = read_requests(indices, len(batch.q), pages, batch.page_size)
    arguments, options = layer_arguments(case, batch.q, batch.pool)
    causal = case.chance(0.6)
    scratch = case.some(scratch=lambda: random_scratch(case))

    if case.chance(0.5):
        case.call(octavo.mla_attend, **arguments, **indices, causal=causal, **ranks, **scratch)
    else:
        spec = {"num_heads": heads, "page_size": batch.page_size, "device": case.device}
        planner = case.call(
            octavo.MLA, **spec, max_requests=count + case.size(3), **ranks, **scratch
        )
        if plan(case, planner, **indices, causal=causal):
            if case.chance(0.2):  # An earlier layer must leave the plan as it found it.
                case.call(planner.run, arguments["q"], arguments["kv_cache"], scale=1.0)
            case.call(planner.run, **arguments)

    # A kernel need not read the global length of a request without queries or keys.
    whole = indices["global_kv_lens"].tolist() if world > 1 else []
    lengths = zip(whole, q_lens, batch.kv_lens, strict=False)
    is_unread = any(0 in own and not 0 <= length <= LONGEST for length, *own in lengths)
    settle(case, requests, 0 if is_unread else len(batch.q))
    whole = whole or requests.kv_lens

    def hidden_of(i):
        queries = torch.arange(whole[i] - requests.q_lens[i], whole[i])
        return (torch.arange(requests.kv_lens[i]) * world + rank > queries[:, None]) & causal

    if rank > 0:
        options.pop("sinks", None)
    keys = keys_in(batch.pool, requests.slots, batch.slots, pages * batch.page_size)
    keys_of = keys.split(requests.kv_lens) if count else []
    expected = reference.mla(batch.q, keys_of, requests.q_lens, hidden_of=hidden_of, **options)
    check(case, expected, batch.q, arguments, requests.with_bad_pages)


def mla_attend_sparse(case):
    """A row's slots are distinct, as the reference takes their errors to be independent."""
    rows, top_k = case.size(4, 40), case.size(100, 600)
    tokens = top_k + case.size(30, least=1)
    heads, form = random_heads(case, rows), random_form(case)
    pages = 2 * tokens // form["page_size"] + 2
    capacity = pages * form["page_size"]
    filled = 1 + torch.randperm(capacity - 1)[:tokens]
    pool = Pool("cpu", filled, pages, **form, poison=0 if case.corrupts else 0xFF)
    q = torch.randn(rows, heads, LATENT + form["rope"]).to(form["dtype"])
    is_hole = torch.rand(rows, top_k) < case.pick(0, 0.1, 0.95)
    chosen = torch.rand(rows, tokens).argsort()[:, :top_k]
    slots = case.indices(filled[chosen].masked_fill(is_hole, -1))
    run = case.pick(*[length for length in (1, 1, 2, 3) if rows % length == 0])
    counts = case.indices(torch.randint(top_k + 2, (rows // run,))) if case.chance(0.4) else None
    case.corrupt(slots, counts, beyond=capacity)
    arguments, options = layer_arguments(case, q, pool)
    scratch = case.some(scratch=lambda: random_scratch(case))
    case.call(octavo.mla_attend_sparse, **arguments, slots=slots, counts=counts, **scratch)

    limits = torch.full((rows,), top_k) if counts is None else counts.repeat_interleave(run)
    is_read = torch.arange(top_k) < limits[:, None]
    is_bad = (slots < -1) | (slots >= capacity)
    spoiled = (
        ((is_bad & is_read).any(1) | (limits < 0) | (limits > LONGEST)).nonzero()[:, 0].tolist()
    )
    case.expect_fault(must=bool(spoiled))
    hidden = is_bad | ~is_read | (slots < 0)
    keys = keys_in(pool, slots.masked_fill(hidden, filled[0]).flatten(), filled, capacity)
    keys_of = keys.view(rows, top_k, keys.shape[1])
    expected = reference.mla(q, keys_of, [1] * rows, hidden_of=lambda i: hidden[i, None], **options)
    check(case, expected, q, arguments, spoiled)


def append_mla(case):
    tokens, page_size = case.size(12, 200), case.pick(1, 3, 16)
    form = case.pick("joint", "split", "blocks", "packed")
    dtype = torch.bfloat16 if form == "packed" else case.pick(*FLOATS)
    narrow = case.pick(*FLOAT8S) if form == "blocks" else case.pick(dtype, dtype, *FLOAT8S)
    width = 64 if form != "joint" else case.pick(64, 0)
    sizes = 2.0 ** torch.randint(-6, 6, (tokens, 4)).repeat_interleave(128, 1)
    latent = (torch.randn(tokens, LATENT) * sizes).to(dtype)
    rope = case.normal((tokens, width), dtype)
    scale = {}
    if form == "packed":
        fields = *quantised(latent), rope.contiguous()
        wanted = [torch.cat([field.view(torch.uint8) for field in fields], 1)]
    elif form == "blocks":
        codes, scales = quantised(latent, narrow)
        wanted = [codes, rope, scales]
    else:
        scale = case.some(kv_scale=lambda: case.pick(0.25, torch.tensor([0.25])))
        largest, both = torch.finfo(narrow).max, torch.cat([latent, rope], 1).float()
        both = (both * (4 if scale else 1)).clamp(-largest, largest).to(narrow)
        wanted = [both] if form == "joint" else both.split(LATENT, 1)
    places, pages = random_places(case, tokens, page_size)
    pools = [new_pool(case, (pages, page_size, part.shape[1]), part.dtype) for part in wanted]
    case.mark(pools[0], least_step=4 if form == "packed" else 1)
    num_rows, live = case.row_count(tokens)
    cache = pools[0] if len(pools) == 1 else pools
    rope = rope if width else None
    case.call(octavo.append_mla, latent, rope, cache, **places, **scale, num_rows=num_rows)

    slots = read_places(places, pages, page_size)[:live]
    case.expect_fault(must=BAD in slots)
    for pool, part in zip(pools, wanted, strict=True):
        check_pool(pool.flatten(0, 1), slots, part)


def concat_mla_keys(case):
    tokens, heads, dtype = (
        case.size(8, 100),
        case.size(8, 128, least=1),
        case.pick(*FLOATS, *FLOAT8S),
    )
    a, b = case.width(130), case.pick(64, case.size(70))
    k_nope, k_rope = case.normal((tokens, heads, a), dtype), case.normal((tokens, 1, b), dtype)
    out, (num_rows, live) = case.output((tokens, heads, a + b), dtype), case.row_count(tokens)
    given = case.pick(k_rope, k_rope[:, 0])
    case.call(octavo.concat_mla_keys, k_nope, given, out=out, num_rows=num_rows)
    case.expect_fault(must=False)
    wanted = torch.cat([words(k_nope), words(k_rope).expand(-1, heads, -1)], 2)
    assert torch.equal(words(out)[:live], wanted[:live])


PROPERTIES = {mla: 3, mla_attend_sparse: 2, append_mla: 1, concat_mla_keys: 1}
