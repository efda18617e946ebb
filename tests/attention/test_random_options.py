"""Mixes of options that nobody thought of."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attention import cases
from attention.batch import Batch
from attention.reference import FLOAT8S
from attention.test_random_shapes import SEEDED, batch_options
from attention.test_shared_prefixes import share

REQUESTS = st.tuples(
    st.integers(0, 4) | st.integers(0, 70),
    st.integers(0, 40) | st.integers(0, 300) | st.integers(0, 1500),
)
SIZES = [(64, 64), (128, 128), (192, 128), (256, 256), (512, 512), (72, 72), (8, 136), (264, 40)]
SCALES = ("scale", "k_scale", "v_scale", "out_scale")


def draw_batch(draw, device):
    form = draw(batch_options())
    form["dim"], form["dim_v"] = draw(st.sampled_from(SIZES))
    if form["dim"] != form["dim_v"] and form["storage"] == "joint":
        form["storage"] = "pair"
    if form["dim"] > 128:  # Keeps the reference quick.
        form["heads"] = form["heads"][0] // form["heads"][1], 1
    form["cache_dtype"] = draw(st.sampled_from([None, None, *FLOAT8S]))
    form["workers"] = draw(st.sampled_from([1, 8]))
    q_lens, kv_lens = zip(*draw(st.lists(REQUESTS, min_size=1, max_size=4)), strict=True)
    batch = Batch(device, q_lens, kv_lens, rows=sum(q_lens) + draw(st.integers(0, 2)), **form)
    world = draw(st.sampled_from([1, 1, 2, 3, 8]))
    return batch if world == 1 else batch.shard(world, draw(st.integers(0, world - 1)))


def draw_range(draw):
    """The options that a plan takes, and a run may override."""
    return {
        "causal": draw(st.booleans()),
        "window_left": draw(st.just(-1) | st.integers(0, 40) | st.integers(0, 1000)),
        "chunk_size": draw(st.sampled_from([0, 0, 0, 7, 64, 200])),
    }


def draw_layer(draw, batch):
    """The options of a run. Each is on in about a third of the examples."""
    forms = ["flat", "flat_bits", "dense", "dense_bits"]
    makers = {
        "soft_cap": lambda: draw(st.sampled_from([1.0, 30.0])),
        "sinks": lambda: cases.sinks(batch),
        "alibi_slopes": lambda: cases.slopes(batch),
        "mask": lambda: cases.random_mask(batch, draw(st.sampled_from(forms))),
        "draft_mask": lambda: cases.packed(cases.random_trees(batch)),
        "lse_base2": lambda: True,
    }
    for name in SCALES:
        size = 0.05 if name == "scale" else 1.0
        heads = cases.head_scales(batch) * size
        choice = draw(st.integers(0, 2))
        makers[name] = lambda values=(0.7 * size, heads[0], heads), at=choice: values[at]
    options = {name: make() for name, make in makers.items() if draw(st.integers(0, 2)) == 2}
    if "mask" in options:
        options.pop("draft_mask", None)
    return options


@settings(SEEDED, max_examples=120)
@given(data=st.data(), form=st.sampled_from(["planned", "overridden", "one_call"]))
def test_random_options(device, data, form):
    torch.manual_seed(0)
    draw = data.draw
    batch = draw_batch(draw, device)
    bounds, layer = draw_range(draw), draw_layer(draw, batch)
    batch.free_pages_behind(bounds["window_left"], bounds["chunk_size"])
    mode = {"batch_invariant": draw(st.integers(0, 4)) == 4}
    out_dtype = draw(st.sampled_from([None, None, None, FLOAT8S[0]]))
    if form == "one_call":
        result = batch.attend(out_dtype=out_dtype, **bounds, **layer, **mode)
    elif form == "planned":
        result = batch.run(batch.planned(**bounds, **mode), out_dtype, **layer)
    else:
        result = batch.run(batch.planned(**draw_range(draw), **mode), out_dtype, **bounds, **layer)
    result.check(batch.expected(**bounds, **layer))


@settings(SEEDED, max_examples=30)
@given(data=st.data())
def test_random_shared_prefixes(device, data):
    """Each request copies the first pages of an earlier one, so prefixes nest in any way."""
    torch.manual_seed(0)
    draw = data.draw
    form = draw(batch_options())
    form["page_size"] = form["page_size"] or 32
    form["table"] = draw(st.sampled_from(["dense", "csr", "csr_lens"]))
    form["heads"] = form["heads"][0] // form["heads"][1], 1
    form["workers"] = draw(st.sampled_from([1, 8]))
    requests = st.tuples(st.sampled_from([1, 1, 1, 2, 4, 5, 0, 17]), st.integers(250, 1100))
    q_lens, kv_lens = zip(*draw(st.lists(requests, min_size=2, max_size=9)), strict=True)
    batch = Batch(device, q_lens, kv_lens, rows=sum(q_lens) + 1, **form)
    for request in range(1, len(q_lens)):
        source = draw(st.integers(0, request - 1))
        pages = min(kv_lens[request], kv_lens[source]) // batch.page_size
        share(batch, request, source, (pages - draw(st.integers(0, pages // 2))) * batch.page_size)
    layer = draw_layer(draw, batch)
    if draw(st.integers(0, 3)) < 3:  # Most examples keep to the options that allow sharing.
        layer = {name: layer[name] for name in layer.keys() - {"mask", "alibi_slopes"}}
    bound = draw(st.sampled_from([None, 17]))
    batch.verify(draw(st.booleans()), share_prefixes=True, max_query_len=bound, **layer)
