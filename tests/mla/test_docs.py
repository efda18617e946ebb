"""The samples in the manual run as they are written, one after another."""

import re
from pathlib import Path

import torch


def test_samples(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device.type == "cuda")
    manual = Path(__file__).parents[2] / "docs" / "mla.md"
    names, shapes = {}, []
    for sample in re.findall(r"```python\n(.*?)```", manual.read_text(), re.DOTALL):
        exec(sample, names)
        assert names["out"].isfinite().all() and names["out"].any()
        shapes.append(names["out"].shape)
    assert shapes == [(4, 16, 512), (4, 16, 512), (30, 16, 128)]
