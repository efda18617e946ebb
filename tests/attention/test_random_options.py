"""Mixes of options that nobody thought of."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attention import cases
from attention.batch import Batch
from attention.reference import FLOAT8S
from attention.test_random_shapes import SEEDED, batch_options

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
