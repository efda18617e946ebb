"""Custom masks, which FlashInfer takes in `plan` and Octavo in `run`."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

import octavo

from ._wrapper import Wrapper


def one_mask(custom_mask: Tensor | None, packed_custom_mask: Tensor | None) -> Tensor | None:
    """The packed one wins. The other may be of any type, and true where it is not zero."""
    if packed_custom_mask is not None:
        if packed_custom_mask.dtype is not torch.uint8:
            found = packed_custom_mask.dtype
            raise TypeError(f"packed_custom_mask must have dtype uint8, got {found}")
        return packed_custom_mask.flatten()
    return None if custom_mask is None else custom_mask.bool().contiguous()


def offsets(sizes: Tensor) -> Tensor:
    return torch.nn.functional.pad(sizes.cumsum(0), (1, 0))


def planned_mask(wrapper: Wrapper, custom: Tensor | None, packed: Tensor | None) -> Tensor | None:
    """The mask that was given to a plan, flat and on the device."""
    mask = one_mask(custom, packed)
    if mask is None:
        return None
    if wrapper._use_cuda_graph:
        buffer = wrapper._custom_mask_buf
        if buffer is None or wrapper._mask_indptr_buf is None:
            raise ValueError(
                "plan: in graph mode a custom mask needs custom_mask_buf and mask_indptr_buf"
            )
        needed = mask.numel() if packed is not None else -(-mask.numel() // 8)
        if needed > buffer.numel():
            raise ValueError(
                f"plan: the custom mask must fit custom_mask_buf, which holds {buffer.numel()} "
                f"bytes, got {needed}"
            )
    return mask.to(wrapper.device).flatten()


def keep_mask(wrapper: Wrapper, mask: Tensor | None, kv_lens: Callable[[], Tensor]) -> None:
    """After the plan. In graph mode the buffer is the mask, whether or not a plan fills it."""
    buffer, indptr_buffer = wrapper._custom_mask_buf, wrapper._mask_indptr_buf
    if not wrapper._use_cuda_graph:
        wrapper._custom_mask_buf = mask
    elif mask is not None and buffer is not None and indptr_buffer is not None:
        count = wrapper._batch_size
        bits = wrapper._qo_indptr_buf[: count + 1].diff().long() * kv_lens()[:count]
        starts = offsets((bits + 7) // 8)
        octavo.copy_indices([indptr_buffer], [starts])
        if mask.dtype is torch.uint8:
            buffer[: len(mask)] = mask
        else:
            octavo.pack_bits(mask, indptr=offsets(bits), out_indptr=starts, out=buffer)
