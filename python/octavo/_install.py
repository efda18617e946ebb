"""Finds what is left of the real FlashInfer beside Octavo's `flashinfer` package."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.metadata import Distribution

_REINSTALL = "install Octavo's compat folder again"


def install_advice() -> list[str]:
    """One sentence for each thing to mend. The real FlashInfer, alone, needs none."""
    from importlib import metadata, util

    found = [
        (name, dist)
        for dist in metadata.distributions()
        if (name := re.sub(r"[-_.]+", "-", dist.name or "").lower()).startswith("flashinfer")
    ]
    ours = next((dist for _, dist in found if dist.version.endswith("+octavo")), None)
    if ours is None:
        return []
    advice = []
    for name, dist in found:
        if name.startswith(("flashinfer-cubin", "flashinfer-jit-cache")):
            advice.append(f"{name} is left from FlashInfer, and unused. Run: pip uninstall {name}")
        elif name in ("flashinfer", "flashinfer-python") and dist.version != ours.version:
            advice.append(
                f"{name} {dist.version} is installed too, in {dist.locate_file('')}. Run "
                f"`pip uninstall {name}` until none is left, then {_REINSTALL}."
            )
    spec = util.find_spec("flashinfer")
    folder = Path(spec.origin).parent if spec and spec.origin else None
    if folder is None or not (folder / "_missing.py").exists():
        place = f"the real FlashInfer in {folder}" if folder else "no package"
        advice.append(f"`import flashinfer` finds {place}. Remove it, then {_REINSTALL}.")
    elif strays := _strays(folder, ours):
        advice.append(
            f"{folder} holds parts of the real FlashInfer ({', '.join(strays[:4])}), which engines "
            f"take for features. Delete the folder, then {_REINSTALL}."
        )
    return advice


def _strays(folder: Path, ours: Distribution) -> list[str]:
    """An empty folder counts: it imports as a namespace package."""
    if Path(str(ours.locate_file("flashinfer"))) != folder:
        return []  # An editable install.
    own = {file.parts[1] for file in ours.files or () if file.parts[0] == "flashinfer"}
    return sorted({entry.name for entry in folder.iterdir()} - own - {"__pycache__"})
