"""`octavo info` and `octavo.features()`."""

import json
import subprocess
import sys

import pytest
import torch

import octavo
from octavo._cli import main


@pytest.fixture
def facts(capsys):
    assert main(["info", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_features_follow_the_build(facts):
    features = octavo.features()
    assert {"attention", "cpu"} <= features == set(facts["features"])
    assert ("cuda" in features) == (facts["cuda"] is not None) == bool(facts["cuda_archs"])
    named = {name.removeprefix("cuda.sm_") for name in features if name.startswith("cuda.sm_")}
    assert named == set(facts["cuda_archs"])


def test_the_library_and_the_package_have_one_version(facts):
    assert facts["version"] == octavo.__version__


def test_each_device_names_its_kernels(facts, device):
    on_gpu = device.type == "cuda"
    (found,) = (d for d in facts["devices"] if d["device"] == ("cuda:0" if on_gpu else "cpu"))
    assert (torch.cuda.get_device_name(0) if on_gpu else "threads") in found["name"]
    assert found["attention"] and not found["attention"].startswith("none")


def test_the_text_has_what_the_json_has(facts):
    text = subprocess.check_output([sys.executable, "-m", "octavo", "info"], text=True)
    assert set(facts["features"]) <= set(text.split())
    assert facts["compiler"] in text and facts["devices"][0]["attention"] in text
