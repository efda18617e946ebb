"""Names that an engine imports in order to start, and that Octavo does not implement.

A name belongs here only if an engine cannot load without it. Engines switch other features on when
a name is present, so those stay absent.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

FP4 = "FP4 and MXFP8 formats"
BLACKWELL_MOE = "the MoE kernels of TensorRT-LLM for Blackwell GPUs"
OTHER_MOE = (
    "Choose another MoE back end: --moe-backend marlin or triton in vLLM, "
    "--moe-runner-backend marlin or triton in SGLang"
)
MAMBA = "Mamba state updates"


def not_implemented(name: str, lacks: str) -> Callable[..., NoReturn]:
    def function(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"flashinfer.{name} is not implemented: Octavo lacks {lacks}")

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Not implemented: Octavo lacks {lacks}."
    function.__dict__["octavo_lacks"] = lacks
    return function
