"""Octavo as an attention implementation of Hugging Face transformers.

transformers builds a mask once a forward pass and hands it to each layer. Ours is always the whole
boolean mask, so it stays right whatever a model does to it. It also carries a note of what is known
about it on the host, which lets the kernels skip keys, or the mask itself.
"""

from __future__ import annotations

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ._attention import attend
from ._pack_bits import pack_bits

_NAME = "octavo"
_NOTE = "_octavo_bounds"
# Arguments that some models pass, and that would change the result.
_REFUSED = ("position_bias", "indices", "block_indices")


class _Bounds(NamedTuple):
    """Keys outside these bounds are hidden. If `exact`, no others are."""

    causal: bool = False
    window_left: int | None = None
    real_keys: Tensor | None = None  # Bits, [batch, 1, keys / 8]: those that are not padding.
    exact: bool = False


def register_transformers() -> None:
    """Let models of transformers 5 take ``attn_implementation="octavo"``, for inference."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_NAME, torch.compiler.disable(_attention))
    AttentionMaskInterface.register(_NAME, torch.compiler.disable(_make_mask))


def _make_mask(
    *,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    **others: Any,
) -> Tensor | None:
    """None stands for the layer's own causality. Either `allow` means that the mask is plain."""
    from transformers.masking_utils import sdpa_mask

    # Looking into a mask on a GPU would wait for it.
    unpadded = attention_mask is None or (
        attention_mask.is_cpu
        and attention_mask.shape[-1] >= kv_offset + kv_length
        and bool(attention_mask.all())
    )
    # A static cache has spare keys after the last query's, or keeps its length on the device.
    causal = (
        allow_is_causal_skip
        and not isinstance(q_offset, Tensor)
        and q_offset + q_length == kv_offset + kv_length
    )
    if unpadded and local_size is None and (causal or allow_is_bidirectional_skip):
        return None
    mask: Tensor = cast("Any", sdpa_mask)(  # Its annotations differ from release to release.
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,
        kv_offset=kv_offset,
        attention_mask=None if unpadded else attention_mask,
        allow_is_causal_skip=False,
        **others,
    )
    if causal:
        # `local_size` is a window or a chunk, and a chunk lies within a window of its size.
        chunked = getattr(others.get("config"), "attention_chunk_size", None) is not None
        window_left = None if local_size is None else local_size - 1
        real_keys = None
        if attention_mask is not None and not unpadded:
            real_keys = _packed_columns(attention_mask, kv_offset, kv_length)
        setattr(mask, _NOTE, _Bounds(True, window_left, real_keys, exact=not chunked))
    return mask


def _packed_columns(padding: Tensor, first: int, count: int) -> Tensor:
    """The kernels read bits faster than booleans. Columns that `padding` lacks are hidden."""
    columns = padding[:, first : first + count]
    columns = torch.nn.functional.pad(columns, (0, count - columns.shape[1]))
    return pack_bits(columns.bool().contiguous())[:, None]


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, dim], and gives [batch, tokens, heads, dim]."""
    refused = [name for name in _REFUSED if others.get(name) is not None]
    refused += ["dropout"] if dropout else []
    refused += ["output_attentions"] if others.get("output_attentions") else []
    if refused:
        raise ValueError(f'attn_implementation="{_NAME}" does not support {", ".join(refused)}')

    batch, heads, q_len, dim = query.shape
    if attention_mask is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        bounds = _Bounds(bool(causal), exact=True)
    else:
        bounds = getattr(attention_mask, _NOTE, _Bounds())
    mask = bounds.real_keys
    if attention_mask is not None and not bounds.exact:
        mask = _as_booleans(attention_mask)
    with torch.no_grad():
        # Under autocast, RoPE leaves queries and keys wider than values.
        q = query.to(value.dtype).transpose(1, 2).reshape(batch * q_len, heads, dim)
        kv_indptr, kv_lens = _place_sequences(key)
        out = attend(
            q if q.stride(-1) == 1 else q.contiguous(),
            (_as_ragged(key.to(value.dtype)), _as_ragged(value)),
            q_len,
            kv_lens,
            kv_indptr=kv_indptr,
            layout="HND",
            causal=bounds.causal,
            window_left=bounds.window_left,
            mask=None if mask is None else mask.expand(batch, q_len, -1),
            scale=scaling,
            soft_cap=softcap,
            sinks=None if s_aux is None else s_aux.float(),
        ).unflatten(0, (batch, q_len))
    if torch.is_grad_enabled():
        out = _NoGradient.apply(out, query, key, value, s_aux)
    return out, None


def _as_booleans(mask: Tensor) -> Tensor:
    """[batch, queries, keys], from one of ours or from a caller's own."""
    if mask.ndim != 4 or mask.shape[1] != 1:
        wanted = "have shape [batch, 1, queries, keys]"
        raise ValueError(f"{_NAME}: attention_mask must {wanted}, got {list(mask.shape)}")
    mask = mask[:, 0]
    if mask.dtype != torch.bool:
        allowed = mask == 0
        if not (allowed | (mask <= -1e4)).all():
            raise ValueError(f"{_NAME}: an additive attention_mask must only hide keys, got a bias")
        mask = allowed
    return mask if mask.stride(-1) == 1 else mask.contiguous()


def _as_ragged(states: Tensor) -> Tensor:
    """[heads, tokens, dim] without a copy: between two sequences lie the first's other heads."""
    batch, heads, length, dim = states.shape
    shape = heads, ((batch - 1) * heads + 1) * length, dim
    return states.contiguous().as_strided(shape, (length * dim, dim, 1))


def _place_sequences(states: Tensor) -> tuple[Tensor, Tensor]:
    """The offsets and lengths that go with `_as_ragged`. On the host they cost no launch."""
    batch, heads, length, _ = states.shape
    capturing = states.is_cuda and torch.cuda.is_current_stream_capturing()
    device = states.device if capturing else "cpu"
    starts = torch.arange(batch + 1, device=device) * (heads * length)
    end = ((batch - 1) * heads + 1) * length
    return starts.clamp_(max=end), torch.full((batch,), length, device=device)


class _NoGradient(torch.autograd.Function):
    """Makes a backward pass fail, which would otherwise go round attention in silence."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor | None) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError(f'attn_implementation="{_NAME}" is for inference, and has no gradient')
