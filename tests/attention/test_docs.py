"""The samples in the manual run as they are written."""

import re
from pathlib import Path

import pytest
import torch

PAGES = ("attention", "attention-options", "attention-patterns", "flashinfer")


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_samples(device, page, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device.type == "cuda")
    text = (Path(__file__).parents[2] / page).read_text()
    names = {}
    for sample in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(sample, names)
        out = names["out"]
        assert out.device.type == device.type and out.shape == names["q"].shape
        assert out.isfinite().all() and out.any()
    assert names
