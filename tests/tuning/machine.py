"""Makes any machine pass for the one that wrote version_1.json, which must never be edited."""

from pathlib import Path

from octavo import _tuning

VERSION_1 = Path(__file__).with_name("version_1.json")
BUILD = "0.1.0 cuda-13.0 variants-00000000"


def pose(setter, gpu="NVIDIA H100 80GB HBM3", sms=132, build=BUILD):
    setter(_tuning, "gpu_facts", lambda: [(gpu, 90, sms)] * 2)
    setter(_tuning, "build_name", lambda: build)
    setter(_tuning, "variants", lambda: ["few16", "few64_split2"])


def entries():
    return sorted(entry for table in _tuning.results().values() for entry in table)
