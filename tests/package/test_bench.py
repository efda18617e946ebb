"""`octavo bench`: its verdicts, its arithmetic and its adapters, on small workloads."""

import json
import sys
from xml.etree import ElementTree

import pytest
import torch

from octavo._bench import attention, attention_peers, host, registry, runner, sweep
from octavo._bench.attention_batch import Batch, Shape
from octavo._bench.row import Case, Row, Unavailable, WrongAnswer, expect_close
from octavo._bench.timing import RECORDED, Ceilings
from octavo._cli import main

MIXED = Shape([1, 70, 4], [300, 70, 41])


@pytest.fixture
def bench(monkeypatch, capsys):
    """Runs the command over the given rows, on a machine half as fast as the recorded one."""
    half = Ceilings(RECORDED.bytes_per_s / 2, RECORDED.flops_per_s / 2)
    monkeypatch.setattr(runner, "measure_ceilings", lambda device: half)

    def run(rows, *arguments):
        monkeypatch.setattr(registry, "ROWS", rows)
        return main(["bench", *arguments]), capsys.readouterr()

    return run


def fake_row(name, run=lambda _: 20, peers=None, **options):
    """A call's result is its time in microseconds, and is right if that is even."""

    def check(call):
        expect_close(torch.tensor([call(0) % 2]), torch.zeros(1), 0)

    case = Case(run, check, bytes=15.8e6, peers=peers or {}, timer=lambda call: [call(0) * 1e-6])
    return Row(name, "fake", "title", lambda device: case, "cpu", **options)


def fail(error):
    def function(*_):
        raise error

    return function


def test_floors_records_and_targets_follow_this_runs_ceilings(bench):
    status, printed = bench([fake_row("A1", recorded=("FI", 8), target_us=6)], "--json")
    (row,) = json.loads(printed.out)["rows"]
    assert status == 0
    wanted = dict(us=20, floor_us=10, recorded_us=16, target_us=12, tb_per_s=0.79)
    assert {key: row[key] for key in wanted} == pytest.approx(wanted)


def test_the_rate_of_fp8_counts_every_operation(bench):
    case = Case(print, lambda _: None, flops=7.77e9, flops_speedup=2, timer=lambda _: [20e-6])
    printed = bench([Row("A1", "fake", "title", lambda device: case, "cpu")], "--json")[1]
    (row,) = json.loads(printed.out)["rows"]
    assert (row["floor_us"], row["tflop_per_s"]) == pytest.approx((10, 388.5))


def test_a_bad_row_fails_the_run_and_does_not_stop_it(bench):
    rows = [
        fake_row("A1", lambda _: 21),
        fake_row("A2", fail(RuntimeError("boom"))),
        fake_row("A3", fail(Unavailable("not here"))),
        fake_row("A4", recorded=("FI", 8)),
    ]
    status, printed = bench(rows)
    assert status == 1
    assert "A1 WRONG: 1 of 1 elements are off" in printed.out
    assert "A2 ERROR: RuntimeError: boom" in printed.out
    assert "Skipped (not here): A3" in printed.out
    assert "FI 16.00 1.25x" in printed.out
    assert bench(rows, "a3,A4")[0] == 0


def test_a_peer_counts_by_its_fastest_right_variant(bench):
    peers = {
        "torch/slow": lambda: lambda _: 80,
        "torch/fast": lambda: lambda _: 60,
        "torch/wrong": lambda: lambda _: 1,
        "cudnn": lambda: lambda _: 100,
        "fa3": fail(ImportError()),
    }
    rows = [fake_row("A1", peers=peers, target_speedup=2)]

    def result(*arguments):
        return json.loads(bench(rows, "--json", *arguments)[1].out)["rows"][0]

    assert result()["peer_us"] == pytest.approx({"torch": 60, "cudnn": 100})
    assert list(result()["peer_errors"]) == ["torch/wrong"]
    assert result()["target_us"] == pytest.approx(30)
    assert list(result("--peers", "cudnn")["peer_us"]) == ["cudnn"]
    assert result("--peers", "none")["peer_us"] == {}


def test_wins_and_losses_are_drawn_and_losses_named(bench, tmp_path):
    times = {"A1": 80, "A2": 10, "A3": 40}
    rows = [fake_row(name, peers={"fa3": lambda us=us: lambda _: us}) for name, us in times.items()]
    printed = bench([*rows, fake_row("A4")], "--chart", str(tmp_path / "chart.svg"))[1]
    assert "More than 5% behind a peer: A2\n" in printed.out

    chart = ElementTree.parse(tmp_path / "chart.svg")
    labels = {text.text for text in chart.findall("{*}text")}
    assert {"4.00x", "0.50x", "2.00x", "20.0 / 80.0 fa3"} <= labels and "A4" not in labels
    bars = chart.findall("{*}rect")[1:]
    four, half, two = ([float(bar.get(name)) for name in ("x", "width")] for bar in bars)
    assert four[0] == two[0] == sum(half) and four[1] == 2 * two[1] == 2 * half[1]


def test_the_sweep_runs_only_when_named():
    assert {row.group for row in registry.select(["W"])} == {"sweep"}
    assert "sweep" not in {row.group for row in registry.select([])}


@pytest.mark.parametrize("options", sweep.VARIATIONS.values(), ids=sweep.VARIATIONS)
def test_each_variation_of_the_sweep_passes_its_check(device, options):
    batch = Batch(Shape([1, 20], [70, 20], **options), device, copies=1)
    batch.check(attention.planned(batch))


def test_the_progress_bar_is_for_terminals_only(bench, monkeypatch):
    rows = [fake_row("A1"), fake_row("A2")]
    assert bench(rows)[1].err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "1/2 A2" in bench(rows)[1].err


@pytest.mark.parametrize("arguments", [["Z9"], ["--peers", "Z9"]])
def test_an_unknown_name_is_refused(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert "named 'z9'" in capsys.readouterr().err.lower()


def test_rows_are_listed_by_id_letter_or_group(capsys):
    assert main(["bench", "--list", "d3", "X", "host"]) == 0
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:]]
    assert listed == ["D3", "X1", "H1", "H2", "H3", "H4", "H5", "H6"]
    assert len({row.id.lower() for row in registry.ROWS}) == len(registry.ROWS)


def test_work_is_counted_under_the_causal_mask():
    shape = Shape([2], [5], num_qo_heads=4, num_kv_heads=1, head_dim=8)
    assert shape.flops == (4 + 5) * 4 * 8 * 4
    assert shape.bytes == (2 * 2 * 4 + 2 * 5) * 8 * 2


@pytest.mark.parametrize("form", ["planned", "planned_without_mask", "one_call"])
def test_each_form_of_attention_passes_its_check(device, form):
    batch = Batch(MIXED, device, copies=2)
    batch.check(getattr(attention, form)(batch))


@pytest.mark.parametrize("flaw", ["lost key", "scaled", "unwritten"])
def test_the_check_catches_a_small_flaw(device, flaw):
    batch = Batch(Shape([1], [4096]), device, copies=1)
    if flaw == "lost key":
        batch.kv_lens -= 1
    call = attention.planned(batch)
    flawed = {"scaled": lambda i: call(i) * 1.03, "unwritten": lambda i: batch.out[0]}
    with pytest.raises(WrongAnswer):
        batch.check(flawed.get(flaw, call))


@pytest.mark.repetitive
@pytest.mark.parametrize(
    "shape", [Shape([1] * 3, [99] * 3), Shape([70] * 2, [70] * 2, 8, 2, 64, None)]
)
def test_a_row_is_timed_beside_torch(device, shape):
    def build(device):
        batch = Batch(shape, device, copies=2)
        peers = attention_peers.peers_for(batch)
        return Case(attention.planned(batch), batch.check, copies=2, peers=peers)

    result = runner.Runner(["torch"]).run(Row("A1", "fake", "title", build, device.type))
    assert (result.status, result.message, result.peer_errors) == ("ok", "", {})
    assert result.us > 0 and result.peer_us["torch"] > 0


def test_the_flashinfer_adapters_are_right_and_never_count_our_package_as_a_peer(device):
    for shape in MIXED, Shape(MIXED.q_lens, MIXED.kv_lens, page_size=None):
        batch = Batch(shape, device, copies=1)
        batch.check(attention_peers.flashinfer_prefill(batch, "fa2", ours=True))
    with pytest.raises(Unavailable, match="octavo"):
        attention_peers.flashinfer_prefill(batch, "fa2")


def test_a_first_decode_is_timed_in_a_new_process(device):
    case = host.first_decode(device)
    case.check(case.run)
    assert case.timer(case.run)[0] > 0


@pytest.mark.gpu
def test_a_sync_is_noticed():
    host.expect_no_sync(lambda _: None)
    with pytest.raises(WrongAnswer, match="waited"):
        host.expect_no_sync(lambda _: torch.cuda.synchronize())
