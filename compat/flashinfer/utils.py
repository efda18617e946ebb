"""What engines ask about a device, and how they describe an FP4 tensor."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class FP4Tensor:
    """Two values a byte, and their scales. No function here accepts one."""

    data: Tensor
    scale: Tensor
    scale_start_index: int = 0
    original_shape: tuple[int, ...] | None = None
    dtype = "nvfp4"


def get_compute_capability(device: torch.device) -> tuple[int, int]:
    """The major and the minor version."""
    return torch.cuda.get_device_capability(device)


def device_support_pdl(device: torch.device) -> bool:
    """Whether a launch may overlap the one before it."""
    return torch.device(device).type == "cuda" and get_compute_capability(device)[0] >= 9


def get_device_sm_count(device: torch.device) -> int:
    """The GPU's streaming multiprocessors."""
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def get_trtllm_gen_multi_ctas_kv_counter_bytes(
    batch_size: int, num_qo_heads: int, sm_count: int
) -> int:
    """The size of a `multi_ctas_kv_counter_buffer`: the least there is, since none is read."""
    return 4
