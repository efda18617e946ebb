"""What engines ask of the package before any kernel runs: names, versions and the command."""

import importlib
import os
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.version import Version

import flashinfer
import octavo
from flashinfer.__main__ import main
from octavo._install import install_advice

NOT_IMPLEMENTED = """
    fp4_quantize mxfp8_quantize nvfp4_block_scale_interleave shuffle_matrix_a shuffle_matrix_sf_a
    nvfp4_quantize_append_paged_kv_cache_with_slot_mapping trtllm_fp4_block_scale_moe
    fp4_quantization.block_scale_interleave fused_moe.convert_to_block_layout
    fused_moe.trtllm_fp4_block_scale_moe fused_moe.trtllm_fp4_block_scale_routed_moe
    fused_moe.trtllm_mxint4_block_scale_moe fused_moe.core.get_w2_permute_indices_with_cache
    fused_moe.core._maybe_get_cached_w3_w1_permute_indices
    mamba.selective_state_update mamba.checkpointing_ssu
"""
# An engine that finds one of these uses it in place of its own code.
SWITCHES = """
    comm.allreduce_fusion comm.create_allreduce_fusion_workspace comm.trtllm_alltoall
    comm.trtllm_moe_alltoall decode._grouped_size_compiled_for_decode_kernels cute_dsl moe_ep
    mm_bf16 gemm.tinygemm_bf16 kda_decode
"""


@pytest.mark.parametrize("name", NOT_IMPLEMENTED.split())
def test_a_name_that_is_only_imported_says_what_is_missing(name):
    with pytest.raises(NotImplementedError, match=f"{name.split('.')[-1]} .* Octavo lacks"):
        pkgutil.resolve_name(f"flashinfer.{name}")(1, scale=2)


@pytest.mark.parametrize("name", SWITCHES.split())
def test_a_name_that_switches_a_feature_on_is_absent(name):
    with pytest.raises(AttributeError):
        pkgutil.resolve_name(f"flashinfer.{name}")


def test_start_up_calls():
    from flashinfer.comm.mnnvl import CommBackend

    assert issubclass(type("Backend", (CommBackend,), {}), CommBackend)
    assert flashinfer.jit.core.check_cuda_arch() is None
    assert flashinfer.jit.core.logger.name.startswith("flashinfer")
    assert flashinfer.__version__ in flashinfer.jit.env.FLASHINFER_WORKSPACE_DIR.parts
    assert importlib.import_module("flashinfer._build_meta").__version__ == flashinfer.__version__
    assert flashinfer.utils.device_support_pdl("cpu") is False


@pytest.mark.parametrize("least", ["0.7.7", "0.6.3"], ids=["sglang", "ktransformers"])
def test_the_default_version_lets_the_engines_start(least):
    assert Version(flashinfer.__version__) >= Version(least)


def test_the_package_needs_this_very_release_of_octavo():
    project = (Path(__file__).parents[2] / "compat/pyproject.toml").read_text()
    assert f'dependencies = ["octavo=={octavo.__version__}"]' in project


def test_show_config_says_that_this_is_octavo():
    text = subprocess.check_output([sys.executable, "-m", "flashinfer", "show-config"], text=True)
    assert text.startswith("This is not FlashInfer. It is Octavo")
    assert flashinfer.__version__ in text and "features" in text


class Site:
    """A folder of installed packages."""

    def __init__(self, root):
        self.root = root

    def install(self, name, version, files=()):
        info = self.root / f"{name}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (info / "RECORD").write_text("".join(f"{file},,\n" for file in files))
        for file in files:
            (self.root / file).parent.mkdir(exist_ok=True)
            (self.root / file).touch()

    def install_ours(self):
        files = ["flashinfer/__init__.py", "flashinfer/_missing.py"]
        self.install("flashinfer_python", "0.6.18+octavo", files)


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path), os.path.dirname(os.__file__)])
    monkeypatch.setattr(sys, "meta_path", [importlib.machinery.PathFinder])
    monkeypatch.delitem(sys.modules, "flashinfer")
    return Site(tmp_path)


def test_a_clean_install_of_either_package_needs_no_advice(site):
    site.install("flashinfer_python", "0.6.18", ["flashinfer/__init__.py"])
    site.install("flashinfer_cubin", "0.6.18")
    assert install_advice() == []
    for entry in site.root.iterdir():
        shutil.rmtree(entry)
    site.install_ours()
    importlib.invalidate_caches()
    assert install_advice() == []


@pytest.mark.parametrize("name", ["flashinfer_cubin", "flashinfer_jit_cache", "flashinfer_python"])
def test_a_left_over_distribution_is_named(site, name):
    site.install_ours()
    site.install(name, "0.6.18")
    (advice,) = install_advice()
    assert f"pip uninstall {name.replace('_', '-')}" in advice


def test_left_over_files_are_named(site):
    site.install_ours()
    (site.root / "flashinfer/cute_dsl").mkdir()
    (advice,) = install_advice()
    assert "cute_dsl" in advice and str(site.root) in advice
    (site.root / "flashinfer/_missing.py").unlink()
    (advice,) = install_advice()
    assert "finds the real FlashInfer" in advice


ENGINE = {
    "__init__.py": "",
    "lazy.py": 'norm = lazily("flashinfer.norm", "rmsnorm")',
    "tests/test_it.py": "from flashinfer import absent_from_a_test",
    "good.py": """
import flashinfer
from flashinfer import BatchPrefillWithRaggedKVCacheWrapper as Ragged, fp4_quantize
try:
    from flashinfer.gemm import absent_but_guarded
except ImportError:
    pass

class Backend:
    def __init__(self):
        self.ragged = Ragged(workspace, backend="fa2")
    def step(self, **options):
        self.ragged.plan(a, b, 8, **options)
        flashinfer.sampling.softmax(x, temperature=t)
        fp4_quantize(x)
""",
}
BAD = """
from flashinfer import BatchDecodeWithPagedKVCacheWrapper, absent_and_needed
from engine.lazy import norm

def step(decoder: BatchDecodeWithPagedKVCacheWrapper):
    norm(x, weight, colour=1)
    decoder.run(q)
"""


def test_the_check_of_an_engine(tmp_path, monkeypatch, capsys):
    for name, text in ENGINE.items():
        path = Path(tmp_path, "engine", name)
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["check-engine", "engine", "--all"]) == 0
    text = capsys.readouterr().out
    assert text.startswith("3 calls bind") and "absent_from_a_test" not in text
    assert "`try`: 1\n  flashinfer.gemm.absent_but_guarded  (engine/good.py:5)" in text
    assert "not implemented: 1\n  flashinfer.fp4_quantize" in text

    (tmp_path / "engine/bad.py").write_text(BAD)
    assert main(["check-engine", str(tmp_path / "engine")]) == 1
    text = capsys.readouterr().out
    assert "unexpected keyword argument 'colour'  (engine/bad.py:6)" in text
    assert "run: missing a required argument: 'paged_kv_cache'  (engine/bad.py:7)" in text
    assert "loads: 1\n  flashinfer.absent_and_needed" in text
    assert "engine" not in sys.modules


def test_the_check_goes_on_after_a_file_that_does_not_parse(tmp_path, capsys):
    (tmp_path / "a_template.py").write_text("import flashinfer\n{% if fast %}")
    (tmp_path / "good.py").write_text(ENGINE["good.py"])
    with pytest.warns(UserWarning, match=r"a_template\.py is left out"):
        assert main(["check-engine", str(tmp_path)]) == 0
    assert capsys.readouterr().out.startswith("3 calls bind")
