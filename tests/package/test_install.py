"""What importing and loading Octavo asks of a machine."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import octavo


def python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-B", "-c", code],
        capture_output=True,
        text=True,
        env=os.environ | environment,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_first_call_needs_no_compiler_home_or_other_library(tmp_path):
    code = """
import json, sys, torch, flashinfer, octavo
assert "tvm_ffi" not in sys.modules, "its import probes CUDA"
q, k = torch.ones(1, 2, 64), torch.ones(3, 2, 64)
assert octavo.attend(q, (k, 2 * k)).eq(2).all()
assert not torch.cuda.is_initialized()
print(json.dumps(sorted({line.split()[-1] for line in open("/proc/self/maps")})))
"""
    home = str(tmp_path)
    loaded = json.loads(python(code, HOME=home, XDG_CACHE_HOME=home, TMPDIR=home, PATH=""))
    assert list(tmp_path.iterdir()) == []
    assert len([path for path in loaded if "libgomp" in path]) == 1, "two thread pools"
    assert not [path for path in loaded if "libhwy" in path]


def test_the_library_links_to_neither_torch_nor_cuda_and_bundles_nothing():
    (library,) = Path(octavo.__file__).parent.rglob("*.so*")
    dynamic = subprocess.check_output(["readelf", "--dynamic", library], text=True).splitlines()
    needed = {line.split("[")[1].split(".so")[0] for line in dynamic if "(NEEDED)" in line}
    system = {"libc", "libm", "libdl", "librt", "libpthread", "libstdc++", "libgcc_s"}
    assert {name for name in needed - system if "ld-linux" not in name} == {"libgomp", "libtvm_ffi"}
    assert not [line for line in dynamic if "RPATH" in line or "RUNPATH" in line]


def test_the_installed_command_and_versions():
    try:
        assert metadata.version("octavo") == octavo.__version__
    except metadata.PackageNotFoundError:
        pytest.skip("Octavo runs from its source tree")
    (command,) = metadata.entry_points(group="console_scripts", name="octavo")
    assert command.load()(["info"]) == 0
    assert metadata.version("flashinfer-python").endswith("+octavo")
