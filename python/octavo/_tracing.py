"""Native calls under `torch.compile`, which alone imports this module.

Python allocates every output, so a native call only reads some tensors and writes others. One
operator, `octavo::call`, stands for them all.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ._native import lib

# The places of the arguments that each function writes. Scratch is left out, since no call depends
# on what another left there, and so are the counters that a run puts back as it found them.
_WRITTEN: dict[str, tuple[int, ...]] = {
    "append_kv": (2, 3),
    "append_mla": (2, 3, 4),
    "attend": (5, 13, 20, 21),
    "attention_plan": (0, 1),
    "attention_run": (8, 16, 23, 24),
    "concat_mla_keys": (2,),
    "fused_moe": (4,),
    "gelu_and_mul": (1,),
    "gelu_tanh_and_mul": (1,),
    "grouped_gemm": (5,),
    "kv_lengths": (3,),
    "layer_norm": (1, 4),
    "mask_logits": (8,),
    "merge_state": (4, 5),
    "merge_states": (2, 3),
    "mla_attend": (2, 11, 18, 19),
    "mla_attend_sparse": (2, 9, 16, 17),
    "mla_plan": (0, 1),
    "mla_run": (5, 11, 18, 19),
    "pack_bits": (1,),
    "quantize_fp8": (1, 2),
    "rms_norm": (1, 4),
    "rope": (2, 3),
    "rope_append_kv": (2, -9, -8),
    "route": (2, 3),
    "sample": (11, 12, 13),
    "sampling_probs": (8,),
    "scaled_gemm": (5,),
    "silu_and_mul": (1,),
    "token_positions": (2, 3),
    "top_k": (2, 3, 13),
    "verify_draft": (5, 6, 7),
}
# Given None as their last argument, the scratch, these answer how much they need. Its size may
# depend on a dynamic shape, so the operator asks, and allocates it.
_SIZE_THEIR_SCRATCH = ("attend", "fused_moe", "grouped_gemm", "scaled_gemm")


def trace(name: str, *arguments: Any) -> Any:
    """What the compiler follows in place of the native function `name`."""
    if name.endswith("_bytes"):
        return _constant(name, *arguments)
    if name == "attend" and arguments[-1] is None:
        return 0  # It never runs without scratch, so its caller calls again.
    if name != "copy_indices" and name not in _WRITTEN:
        raise NotImplementedError(f"octavo: {name} cannot be traced; call it outside the graph")
    written = range(1, 1 + arguments[0]) if name == "copy_indices" else _WRITTEN[name]
    kinds = ""
    values: dict[str, list[Any]] = {"r": [], "w": [], "i": [], "f": [], "b": [], "-": []}
    for place, value in enumerate(arguments):
        if isinstance(value, Tensor):
            kind = "w" if place in written or place - len(arguments) in written else "r"
        elif value is None:
            kind = "-"
        elif isinstance(value, bool):
            kind = "b"
        elif isinstance(value, int):
            kind = "i"
        elif isinstance(value, float):
            kind = "f"
        else:
            kind, value = "w" if place in written else "r", value.torch_tensor
        kinds += kind
        values[kind].append(value)
    torch.ops.octavo.call(name, kinds, *(values[kind] for kind in "rwifb"))
    return None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _constant(name: str, *arguments: Any) -> Any:
    return getattr(lib, name)(*arguments)


def _call(name: str, kinds: str, *lists: list[Any]) -> None:
    values: dict[str, Iterator[Any]] = dict(zip("rwifb", map(iter, lists), strict=True))
    arguments = [None if kind == "-" else next(values[kind]) for kind in kinds]
    function = getattr(lib, name)
    if name in _SIZE_THEIR_SCRATCH and (arguments[-1] is None or arguments[-1].numel() == 0):
        size = function(*arguments[:-1], None)
        if size == 0:
            return
        arguments[-1] = lists[0][0].new_empty(size, dtype=torch.uint8)
    if isinstance(fault := function(*arguments), str):
        logging.getLogger("octavo").error("%s", fault)  # A graph cannot call `on_fault`.


_library = torch.library.Library("octavo", "DEF")
_library.define(
    "call(str name, str kinds, Tensor[] read, Tensor(a!)[] written, SymInt[] ints, float[] reals, "
    "bool[] flags) -> ()",
    tags=[torch.Tag.needs_exact_strides],
)
_library.impl("call", _call, "CompositeExplicitAutograd")
torch.library.register_fake("octavo::call", lambda *arguments: None, lib=_library)
