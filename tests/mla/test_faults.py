"""Plans and runs that disagree, and bad indices: a named error, and the next call works."""

import math

import pytest
import torch

import octavo
from attention.batch import raises_fault
from mla.batch import Batch

LENGTHS = [1, 2, 3, 1], [200, 700, 70, 5]


def run_into(result, batch, form, **options):
    options |= {"out": result.out, "lse": result.lse}
    batch.attend(**options) if form == "attend" else batch.run(batch.planned(), **options)


@pytest.mark.parametrize("rows", ["int", "host"])
def test_174_rows_for_a_plan_of_180(device, rows):
    batch = Batch(device, [2] * 90, [5] * 90, heads=2, page_size=8, host_lengths=True)
    if rows == "int":
        batch.indices["qo_indptr"] = 2
    mla, result = batch.planned(), batch.outputs()
    with pytest.raises(ValueError, match=r"MLA\.run: q must have at least the 180 rows.* got 174"):
        batch.run(mla, q=batch.q[:174], out=result.out[:174], lse=result.lse[:174])
    result.check_untouched()
    batch.run(mla).check(batch.expected())


def test_too_few_rows_that_only_the_device_can_see(backend):
    batch = Batch(backend, [2] * 90, [5] * 90, heads=2, page_size=8)
    mla, result = batch.planned(), batch.outputs()
    with raises_fault(backend, "174.*180|180.*174"):
        batch.run(mla, q=batch.q[:174], out=result.out[:174], lse=result.lse[:174])
    assert result.out[174:].isnan().all() and result.lse[174:].isnan().all()
    batch.run(mla).check(batch.expected())


@pytest.mark.parametrize("beyond", [False, True])
@pytest.mark.parametrize(("form", "page_size"), [("joint", 64), ("joint", 16), ("packed", 64)])
def test_a_bad_page_id(backend, form, page_size, beyond):
    batch = Batch(backend, *LENGTHS, form=form, page_size=page_size)
    table, bad = batch.indices["page_table"], len(batch.kv) if beyond else -1
    good, result = table[1, 3].item(), batch.outputs()
    table[1, 3] = bad
    with raises_fault(backend, f"MLA.run: request 1: each page id must be .* got {bad}"):
        run_into(result, batch, "run")
    result.check(batch.expected(), unspecified=[1])
    table[1, 3] = good
    batch.verify()


@pytest.mark.parametrize("form", ["attend", "run"])
@pytest.mark.parametrize(
    ("table", "name", "index", "value", "words", "spoiled"),
    [
        ("dense", "kv_lens", 2, 5000, "request 2: its KV length", [2]),
        ("dense", "kv_lens", 2, -1, "request 2: its KV length", [2]),
        ("csr_lens", "kv_lens", 2, 129, "request 2: its KV length", [2]),
        ("csr", "last_page_lens", 0, 65, "request 0: the length of its last page", [0]),
        ("csr_lens", "kv_indptr", 4, 1 << 20, "request 3: its offset in kv_indptr", [3]),
        ("csr_lens", "kv_indptr", 4, 2, "request 3: its offset in kv_indptr", [3]),
        ("dense", "qo_indptr", 2, 0, "request [12]: its offset in qo_indptr", [1, 2]),
    ],
)
def test_bad_lengths(backend, form, table, name, index, value, words, spoiled):
    batch = Batch(backend, *LENGTHS, table=table)
    result = batch.outputs()
    batch.indices[name][index] = value
    with raises_fault(backend, words):
        run_into(result, batch, form)
    if backend.type == "cuda":
        result.check(batch.expected(), unspecified=spoiled)
    else:
        result.check_untouched()


def test_a_table_narrower_than_planned(backend):
    batch = Batch(backend, *LENGTHS)
    result = batch.outputs()
    with raises_fault(backend, "request 1: its place in page_table"):
        run_into(result, batch, "run", page_table=batch.indices["page_table"][:, :5])
    result.check(batch.expected(), unspecified=[1])


@pytest.mark.parametrize("heads", [8, 64])
@pytest.mark.parametrize(
    ("name", "value"), [("scale", -0.1), ("scale", math.nan), ("kv_scale", -1.0)]
)
def test_a_bad_scale_on_the_device(backend, name, value, heads):
    batch = Batch(backend, *LENGTHS, heads=heads)
    result = batch.outputs()
    with raises_fault(backend, "the sign of its logit scale"):
        run_into(result, batch, "run", **{name: torch.tensor([value], device=backend)})
    assert result.out.isfinite().all() and result.lse.isfinite().all()


def test_a_refused_plan_leaves_the_last_one(device):
    batch = Batch(device, *LENGTHS, host_lengths=True)
    mla = batch.planned()
    with pytest.raises(ValueError, match="request 0: its KV length"):
        mla.plan(**batch.indices | {"kv_lens": -batch.indices["kv_lens"]})
    batch.run(mla).check(batch.expected())


@pytest.mark.gpu
@pytest.mark.parametrize("handled", [False, True])
def test_the_next_plan_reports_its_own_objects_fault(handled):
    good, bad, faults = Batch("cuda", *LENGTHS), Batch("cuda", *LENGTHS), []
    bad.indices["page_table"][2, 0] = -1
    mla = bad.planned(on_fault=faults.append if handled else None)
    bad.run(mla)
    torch.cuda.synchronize()
    good.verify()
    octavo.check(wait=False)
    if not handled:
        with pytest.raises(ValueError) as raised:
            mla.plan(**good.indices, causal=True)
        faults.append(raised.value)
    mla.plan(**good.indices, causal=True)
    assert len(faults) == 1 and "request 2: each page id" in str(faults[0])
    good.run(mla).check(good.expected())
