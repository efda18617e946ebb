"""Each bad argument gets an error that names it, and leaves outputs and the plan as they were."""

import math

import pytest
import torch

import octavo
from attention.batch import Batch, Outputs

SPEC = {"num_qo_heads": 8, "num_kv_heads": 2, "head_dim": 128, "max_requests": 4}


def _batch(device, **options):
    return Batch(device, [1, 20, 2], [30, 40, 5], **options)


def _every_other(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("num_qo_heads", 0, ValueError),
        ("num_qo_heads", 7, ValueError),
        ("num_qo_heads", 2048, ValueError),
        ("num_qo_heads", 8.0, TypeError),
        ("num_kv_heads", -1, ValueError),
        ("head_dim", 100, ValueError),
        ("head_dim", 4096, ValueError),
        ("head_dim", 1 << 40, ValueError),
        ("head_dim", 520, ValueError),
        ("head_dim_v", 100, ValueError),
        ("head_dim_v", 520, ValueError),
        ("dcp_world", 0, ValueError),
        ("dcp_rank", 1, ValueError),
        ("dcp_rank", -1, ValueError),
        ("batch_invariant", "yes", TypeError),
        ("page_size", 0, ValueError),
        ("page_size", -16, ValueError),
        ("max_requests", -1, ValueError),
        ("max_requests", 1 << 20, ValueError),
        ("max_requests", None, TypeError),
        ("max_query_len", 0, ValueError),
        ("layout", "nhd", ValueError),
        ("device", "meta", ValueError),
    ],
)
def test_constructor(device, name, value, error):
    with pytest.raises(error, match=f"^Attention: {name} must .*, got "):
        octavo.Attention(**SPEC | {"device": device, name: value})


@pytest.mark.parametrize("spoil", [torch.Tensor.float, _every_other, len])
def test_scratch(device, spoil):
    scratch = spoil(torch.empty(4096, dtype=torch.uint8, device=device))
    with pytest.raises((TypeError, ValueError), match="scratch must "):
        _batch(device).planned(scratch=scratch)


def test_run_before_plan(device):
    batch = _batch(device)
    with pytest.raises(ValueError, match=r"^Attention.run: plan must be called first"):
        batch.run(batch.attention())


# The form of the keys, an argument, what to pass for it, and the start of the error.
BAD_PLANS = [
    (
        "dense",
        "qo_indptr",
        lambda i: i["qo_indptr"].float(),
        TypeError,
        "qo_indptr must have dtype",
    ),
    ("dense", "qo_indptr", lambda i: i["qo_indptr"][None], ValueError, "qo_indptr must have shape"),
    ("dense", "qo_indptr", lambda i: i["qo_indptr"][:0], ValueError, "qo_indptr must have shape"),
    ("dense", "qo_indptr", lambda i: [0, 1, 21, 23], TypeError, "qo_indptr.* must be an int"),
    ("dense", "qo_indptr", lambda i: -1, ValueError, "the queries of each request must"),
    ("dense", "qo_indptr", lambda i: 21, ValueError, "the queries of each request .* 20, got 21"),
    ("dense", "qo_indptr", lambda i: torch.arange(5), ValueError, "the number of requests.*got 4"),
    ("dense", "kv_lens", lambda i: None, TypeError, "kv_lens must be a tensor"),
    ("dense", "kv_lens", lambda i: i["kv_lens"][:2], ValueError, r"kv_lens .*\[3\], got \[2\]"),
    ("dense", "kv_lens", lambda i: i["kv_lens"].short(), TypeError, "kv_lens must have dtype"),
    ("dense", "page_table", lambda i: None, TypeError, "page_table must be a tensor"),
    ("dense", "page_table", lambda i: [[1]], TypeError, "page_table must be a tensor"),
    (
        "dense",
        "page_table",
        lambda i: i["page_table"][:2],
        ValueError,
        "page_table must have a row",
    ),
    ("dense", "page_table", lambda i: i["page_table"][None], ValueError, "page_table must have 1"),
    ("dense", "page_table", lambda i: i["page_table"].half(), TypeError, "page_table must have dt"),
    ("dense", "kv_indptr", lambda i: i["qo_indptr"], ValueError, "kv_indptr must be left out"),
    ("dense", "last_page_lens", lambda i: i["kv_lens"], ValueError, "last_page_lens must be left"),
    ("dense", "causal", lambda i: "yes", TypeError, "causal must be a bool"),
    ("dense", "window_left", lambda i: -2, ValueError, "window_left must be from -1 .* got -2"),
    ("dense", "window_left", lambda i: 1.5, TypeError, "window_left must be an int"),
    ("dense", "chunk_size", lambda i: -1, ValueError, "chunk_size must be from 0 .* got -1"),
    ("dense", "global_kv_lens", lambda i: i["qo_indptr"], ValueError, "global_kv_lens must have"),
    ("csr", "kv_indptr", lambda i: None, TypeError, "kv_indptr must be a tensor"),
    ("csr", "kv_indptr", lambda i: i["kv_indptr"][1:], ValueError, "kv_indptr must have shape"),
    ("csr", "last_page_lens", lambda i: None, TypeError, "kv_lens or last_page_lens must"),
    ("csr", "kv_lens", lambda i: i["last_page_lens"], ValueError, "last_page_lens must be left"),
    ("indptr", "kv_indptr", lambda i: None, TypeError, "kv_indptr must be a tensor"),
    ("indptr", "page_table", lambda i: i["kv_indptr"], ValueError, "page_table must be left out"),
]


@pytest.mark.parametrize(("table", "name", "value", "error", "words"), BAD_PLANS)
def test_plan(device, table, name, value, error, words):
    batch = _batch(device, table=table, page_size=None if table == "indptr" else 16)
    attn = batch.planned(max_query_len=20)
    with pytest.raises(error, match=f"^Attention.plan: {words}"):
        attn.plan(**batch.indices | {name: value(batch.indices)})
    batch.run(attn).check(batch.expected())


def _both(change):
    return lambda kv: [change(side) for side in kv]


# An argument, how to spoil it, and the error. These are the same for `run` and for `attend`.
BAD_TENSORS = [
    ("q", torch.Tensor.double, TypeError, "q must have dtype .*got float64"),
    ("q", lambda q: q[0], ValueError, "q must have shape"),
    ("q", _every_other, ValueError, "q must have a last stride of 1, got 2"),
    ("q", lambda q: None, TypeError, "q must be a tensor"),
    (
        "kv_cache",
        _both(torch.Tensor.half),
        TypeError,
        "k must have dtype bfloat16, .*, got float16",
    ),
    ("kv_cache", lambda kv: (kv[0][..., :64], kv[1]), ValueError, "k must have 128 channels"),
    ("kv_cache", _both(_every_other), ValueError, "k must have a last stride of 1"),
    ("kv_cache", _both(lambda t: t[None]), ValueError, "k must have 4 axes"),
    ("kv_cache", lambda kv: (kv[0], kv[1][1:]), ValueError, "v must have the shape of k"),
    ("kv_cache", lambda kv: (kv[0], kv[1].half()), TypeError, "v must have dtype"),
    ("kv_cache", lambda kv: kv[0], ValueError, r"a cache .* must have shape \[pages, 2"),
    ("kv_cache", lambda kv: kv * 2, TypeError, "kv_cache must be a tensor or a"),
    ("out", torch.Tensor.float, TypeError, "out must have dtype bfloat16, got float32"),
    ("out", lambda t: t[1:], ValueError, r"out must have shape \[23, 8, 128\], got \[22, 8, 128\]"),
    ("out", lambda t: t[:1].expand_as(t), ValueError, "out must have no broadcast axis"),
    ("out", _every_other, ValueError, "out must have a last stride of 1"),
    ("lse", torch.Tensor.half, TypeError, "lse must have dtype float32"),
    ("lse", lambda t: t.T, ValueError, r"lse must have shape \[23, 8\]"),
    ("lse", lambda t: t[:1].expand_as(t), ValueError, "lse must have no broadcast axis"),
    ("scale", lambda _: 0.0, ValueError, "scale must be positive"),
    ("scale", lambda _: -1.0, ValueError, "scale must be positive"),
    ("scale", lambda _: math.nan, ValueError, "scale must be positive"),
    ("scale", lambda _: "1", TypeError, "scale must be a number"),
    ("out_scale", lambda _: math.inf, ValueError, "out_scale must be finite"),
    ("k_scale", lambda _: -1.0, ValueError, "k_scale must be positive"),
    ("v_scale", lambda _: math.nan, ValueError, "v_scale must be finite"),
    ("k_scale", torch.Tensor.half, TypeError, "k_scale must have dtype float32, got float16"),
    ("v_scale", lambda t: t.repeat(4), ValueError, r"v_scale must have .*\[2\], got .*\[8\]"),
    ("window_left", lambda _: -2, ValueError, "window_left must be from -1"),
    ("chunk_size", lambda _: 1 << 30, ValueError, "chunk_size must be from 0"),
    ("soft_cap", lambda _: -1.0, ValueError, "soft_cap must be positive"),
    ("soft_cap", lambda _: math.inf, ValueError, "soft_cap must be positive and finite"),
    ("sinks", lambda t: t[:2], ValueError, r"sinks must have shape \[8\], got \[2\]"),
    ("sinks", torch.Tensor.bfloat16, TypeError, "sinks must have dtype float32"),
    ("sinks", torch.Tensor.tolist, TypeError, "sinks must be a tensor"),
    ("alibi_slopes", lambda t: t[None], ValueError, r"alibi_slopes must have shape \[8\]"),
    ("mask", torch.Tensor.float, TypeError, "mask must have dtype bool or uint8, got float32"),
    ("mask", lambda t: t[None], ValueError, "mask must have 1, 2 or 3 axes"),
    ("mask", lambda t: t[:2], ValueError, "mask must cover 3 requests"),
    ("mask", _every_other, ValueError, "mask must have a last stride of 1"),
    ("draft_mask", lambda t: t[1:], ValueError, r"draft_mask must have shape \[23, \*\]"),
]
# These disagree with the object or its plan.
BAD_RUNS = [
    ("q", lambda q: q[:, :4], ValueError, r"q must have shape \[\*, 8, 128\], got \[23, 4, 128\]"),
    ("q", lambda q: q[..., :64], ValueError, "q must have shape"),
    ("kv_cache", lambda kv: (kv[0], kv[1][..., :64]), ValueError, "v must have 128 channels"),
    ("kv_cache", _both(lambda t: t[:, :8]), ValueError, "k must have 16 tokens a page, got 8"),
    ("kv_cache", _both(lambda t: t.transpose(1, 2)), ValueError, "k must have 2 heads, got 16"),
    ("page_table", lambda t: t[0], ValueError, "page_table must be dense, as planned"),
    ("page_table", lambda t: t[:2], ValueError, "page_table must have a row for each"),
    ("page_table", torch.Tensor.float, TypeError, "page_table must have dtype"),
]
BAD_ON_A_GPU = [
    ("q", torch.Tensor.float, TypeError, "q must have dtype bfloat16 or float16, got float32"),
    ("kv_cache", _both(torch.Tensor.cpu), ValueError, "k must be on cuda:0, got cpu"),
    *[
        (name, torch.Tensor.cpu, ValueError, f"{name} must be on cuda:0, got cpu")
        for name in ("q", "out", "lse", "page_table", "k_scale", "sinks", "alibi_slopes", "mask")
    ],
]


def _options(device):
    """Good values of the tensors that a run may go without."""
    ones = torch.ones(8, device=device)
    mask = torch.ones(3, 23, 40, dtype=torch.bool, device=device)
    scales = {"k_scale": ones[:2], "v_scale": ones[:2]}
    return scales | {"sinks": ones, "alibi_slopes": ones, "mask": mask, "draft_mask": mask[0]}


def _refuses(device, op, name, spoil, error, words):
    batch = _batch(device)
    attn, result = batch.planned(), Outputs(batch.q)
    good = {"q": batch.q, "kv_cache": batch.kv, "out": result.out, "lse": result.lse}
    call = attn.run
    if op == "attend":
        call, good = octavo.attend, good | batch.indices | {"causal": True}
    good["page_table"] = batch.indices["page_table"]
    with pytest.raises(error, match=f"^{op}: {words}"):
        call(**good | {name: spoil((_options(device) | good).get(name))})
    result.check_untouched()
    call(**good)
    result.check(batch.expected())


@pytest.mark.parametrize(("name", "spoil", "error", "words"), BAD_TENSORS + BAD_RUNS)
def test_run(device, name, spoil, error, words):
    _refuses(device, "Attention.run", name, spoil, error, words)


@pytest.mark.parametrize(("name", "spoil", "error", "words"), BAD_TENSORS)
def test_attend(device, name, spoil, error, words):
    _refuses(device, "attend", name, spoil, error, words)


def test_two_masks(device):
    batch, options = _batch(device), _options(device)
    with pytest.raises(ValueError, match="mask must be left out when draft_mask is given"):
        batch.run(batch.planned(), **options)


def test_ranks_need_the_global_lengths(device):
    with pytest.raises(TypeError, match=r"^Attention.plan: global_kv_lens must be a tensor"):
        _batch(device).planned(dcp_world=2)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "spoil", "error", "words"), BAD_ON_A_GPU)
def test_run_on_a_gpu(name, spoil, error, words):
    _refuses("cuda", "Attention.run", name, spoil, error, words)


@pytest.mark.gpu
def test_a_cpu_object_refuses_lengths_on_a_gpu():
    batch = _batch("cpu")
    with pytest.raises(ValueError, match="kv_lens must be on cpu, got cuda:0"):
        batch.attention().plan(**batch.indices | {"kv_lens": batch.indices["kv_lens"].cuda()})
