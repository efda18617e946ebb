"""Each bad argument is named, and leaves the outputs untouched."""

import pytest
import torch

import octavo
from mla.batch import Batch, SparseBatch

FP8 = torch.float8_e4m3fn


def packed(batch):
    return batch.kv.new_zeros(*batch.kv.shape[:2], 656, dtype=torch.uint8)


def parts(batch, dtype=None):
    return tuple(batch.kv.to(dtype).split(512, -1))


def floats(batch, *shape):
    return batch.q.new_ones(shape, dtype=torch.float32)


BAD_RUNS = [
    (TypeError, "q must be a tensor or a pair", lambda b: {"q": None}),
    (TypeError, "q must have dtype", lambda b: {"q": b.q.double()}),
    (ValueError, r"q must have shape \[3, 16, 576\]", lambda b: {"q": b.q[..., :512]}),
    (ValueError, r"q must have shape \[3, 16, 512\]", lambda b: {"q": (b.q, b.q[..., 512:])}),
    (ValueError, "rotary part of q must have shape", lambda b: {"q": (b.q[..., :512], b.q)}),
    (ValueError, "q must have a last stride of 1", lambda b: {"q": b.q.repeat(1, 1, 2)[..., ::2]}),
    (ValueError, "q must have two leading axes", lambda b: {"q": b.q.expand(2, -1, -1, -1)}),
    (TypeError, "kv_cache must be a tensor,", lambda b: {"kv_cache": (b.kv,)}),
    (TypeError, "kv_cache must have dtype", lambda b: {"kv_cache": b.kv.half()}),
    (ValueError, "kv_cache must have shape", lambda b: {"kv_cache": b.kv[0]}),
    (ValueError, "last axis of 576, 512", lambda b: {"kv_cache": b.kv[..., :544]}),
    (ValueError, "kv_cache must have 64 tokens a page", lambda b: {"kv_cache": b.kv[:, :32]}),
    (ValueError, "latent cache must have shape", lambda b: {"kv_cache": (b.kv, parts(b)[1])}),
    (ValueError, "rotary cache must", lambda b: {"kv_cache": (parts(b)[0], parts(b)[1][:1])}),
    (TypeError, "rotary cache must", lambda b: {"kv_cache": (parts(b)[0], parts(b, FP8)[1])}),
    (ValueError, "unless the latent cache is FP8", lambda b: {"kv_cache": (*parts(b), b.q)}),
    (ValueError, "block scales must", lambda b: {"kv_cache": (*parts(b, FP8), floats(b, 4))}),
    (TypeError, "must go with bfloat16", lambda b: {"q": b.q.half(), "kv_cache": packed(b)}),
    (ValueError, "with a packed kv_cache", lambda b: {"kv_cache": (packed(b), parts(b)[1])}),
    (ValueError, "to 4 bytes", lambda b: {"kv_cache": packed(b).repeat(1, 1, 2)[..., 1:657]}),
    (ValueError, r"out must have shape \[3, 16, 512\]", lambda b: {"out": b.q.clone()}),
    (TypeError, "out must have dtype", lambda b: {"out": floats(b, 3, 16, 512)}),
    (
        ValueError,
        "out must have no broadcast",
        lambda b: {"out": b.q[0, :, :512].expand(3, -1, -1)},
    ),
    (ValueError, r"lse must have shape \[3, 16\]", lambda b: {"lse": floats(b, 3, 8)}),
    (ValueError, "scale must be positive", lambda b: {"scale": 0.0}),
    (TypeError, "scale must be a number", lambda b: {"scale": None}),
    (ValueError, "scale must have one element", lambda b: {"scale": floats(b, 2)}),
    (ValueError, "kv_scale must be positive", lambda b: {"kv_scale": -1.0}),
    (ValueError, "k_rope_scale must be 1 unless", lambda b: {"k_rope_scale": 2.0}),
    (ValueError, "out_scale must be finite", lambda b: {"out_scale": torch.inf}),
    (ValueError, r"sinks must have shape \[16\]", lambda b: {"sinks": floats(b, 3)}),
    (ValueError, "must be dense, as planned", lambda b: {"page_table": b.indices["kv_lens"]}),
]


@pytest.mark.parametrize(("error", "match", "change"), BAD_RUNS, ids=[c[1] for c in BAD_RUNS])
def test_bad_runs(device, error, match, change):
    batch = Batch(device, [1, 2], [70, 5])
    result = batch.outputs()
    with pytest.raises(error, match=f"MLA.run: .*{match}"):
        batch.run(batch.planned(), **{"out": result.out, "lse": result.lse} | change(batch))
    result.check_untouched()


@pytest.mark.parametrize(
    ("name", "value"),
    [("num_heads", 0), ("page_size", 0), ("max_requests", -1), ("dcp_world", 0), ("dcp_rank", 1)],
)
def test_bad_specs(device, name, value):
    with pytest.raises(ValueError, match=f"MLA: {name} must be from"):
        Batch(device, [1], [1]).mla(**{name: value})


def test_calls_that_do_not_fit_the_object(device):
    batch = Batch(device, [1, 2], [70, 5])
    with pytest.raises(ValueError, match="plan must be called first"):
        batch.run(batch.mla())
    with pytest.raises(ValueError, match="the number of requests must be from 0 to 1, got 2"):
        batch.planned(max_requests=1)
    with pytest.raises(TypeError, match="page_table must be a tensor"):
        batch.mla().plan(1, batch.indices["kv_lens"])
    with pytest.raises(ValueError, match="q must have 8 heads, got 16"):
        batch.run(batch.planned(num_heads=8))
    with pytest.raises(TypeError, match="scratch must have dtype uint8"):
        batch.run(batch.planned(scratch=floats(batch, 8)))
    with pytest.raises(ValueError, match="rows of q must divide among 2 requests, got 3"):
        batch.attend(qo_indptr=None)


def test_bad_slots_and_counts(device):
    batch = SparseBatch(device, 4, 10)
    for error, match, change in (
        (ValueError, r"slots must have shape \[4, \*\]", {"slots": batch.slots[:3]}),
        (TypeError, "slots must have dtype", {"slots": batch.slots.short()}),
        (ValueError, "counts must have a size that divides", {"counts": batch.slots[0, :3]}),
    ):
        with pytest.raises(error, match=f"mla_attend_sparse: {match}"):
            batch.attend(**change)


@pytest.mark.gpu
def test_what_a_gpu_refuses():
    batch = Batch("cuda", [1], [5], host_lengths=True)
    with pytest.raises(ValueError, match="kv_cache must be on cuda:0, got cpu"):
        batch.attend(kv_cache=batch.kv.cpu())
    with pytest.raises(TypeError, match="q must have dtype bfloat16 or float16, got float32"):
        batch.attend(q=batch.q.float())
    with pytest.raises(ValueError, match=r"scratch must have at least \d+ bytes, got 0"):
        batch.attend(scratch=torch.empty(0, dtype=torch.uint8, device="cuda"))


def test_features():
    assert {"mla", "mla.append", "mla.dcp", "mla.one_call", "mla.sparse"} <= octavo.features()


def test_a_scalar_fp8_query_is_named(device):
    batch = Batch(device, [1], [5])
    scalar = batch.q[0, 0, 0].to(torch.float8_e4m3fn)
    for q in (scalar, (batch.q[..., :512].to(scalar.dtype), scalar)):
        with pytest.raises(ValueError, match=r"^mla_attend: .* must have shape"):
            batch.attend(q=q)
