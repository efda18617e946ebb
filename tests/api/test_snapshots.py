"""The public interfaces change only on purpose."""

import difflib

import pytest

import api_reference
import api_snapshot
import flashinfer
import flashinfer_table


@pytest.mark.parametrize("name", api_snapshot.INTERFACES)
def test_the_interface_is_as_recorded(name):
    recorded = api_snapshot.record_of(name).read_text().splitlines()
    now = list(api_snapshot.INTERFACES[name]())
    if lines := list(difflib.unified_diff(recorded, now, n=0, lineterm="")):
        advice = "If no existing program can break, run `python tools/api_snapshot.py`."
        pytest.fail("\n".join([*lines[2:], advice]), pytrace=False)


@pytest.mark.parametrize("tool", [api_reference, flashinfer_table], ids=lambda tool: tool.__name__)
def test_a_generated_page_is_current(tool):
    assert tool.PAGE.read_text() == tool.page(), f"run python tools/{tool.__name__}.py"


def test_the_table_of_flashinfers_names_lacks_none():
    text = flashinfer_table.PAGE.read_text()
    offered = (name for name, value in vars(flashinfer).items() if callable(value))
    assert [name for name in offered if f"`{name}`" not in text] == []
