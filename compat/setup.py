"""Sets the version. OCTAVO_FLASHINFER_VERSION=0.6.3 matches an engine that pins that release."""

import os
import runpy
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

VERSION_FILE = Path("flashinfer", "_version.py")
DEFAULT: str = runpy.run_path(str(Path(__file__).parent / VERSION_FILE))["__version__"]
PIN = os.environ.get("OCTAVO_FLASHINFER_VERSION")
VERSION = f"{PIN}+octavo" if PIN else DEFAULT


class BuildWithVersion(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            Path(self.build_lib, VERSION_FILE).write_text(f'__version__ = "{VERSION}"\n')
        elif VERSION != DEFAULT:
            raise SystemExit(
                "OCTAVO_FLASHINFER_VERSION needs a regular install, not an editable one"
            )


setup(version=VERSION, cmdclass={"build_py": BuildWithVersion})
