"""The page ids of an append."""

from __future__ import annotations

import torch
from torch import Tensor


def page_ids(kv_indices: Tensor) -> Tensor:
    """Under capture, runs on to the end of the tensor's memory.

    FlashInfer never reads the length. TensorRT-LLM captures the front of its buffer, as long as a
    dummy batch needs, and replays with more pages.
    """
    if torch.compiler.is_compiling() or not torch.cuda.is_initialized():
        return kv_indices
    if not torch.cuda.is_current_stream_capturing() or kv_indices.stride() != (1,):
        return kv_indices
    room = kv_indices.untyped_storage().nbytes() // kv_indices.itemsize
    return kv_indices.as_strided((room - kv_indices.storage_offset(),), (1,))
