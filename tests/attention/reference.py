"""Attention in float64, with a bound on the error of each element."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch

from offload import where_cheapest

FLOAT8S = (torch.float8_e4m3fn, torch.float8_e5m2)


@dataclass
class Expected:
    out: torch.Tensor
    lse: torch.Tensor
    out_error: torch.Tensor
    lse_error: torch.Tensor
    q_lens: list
    kv_lens: list

    def check(self, out, lse=None, *, unspecified=()):
        """Compares every element. The `unspecified` requests only have to be finite."""
        assert out.shape == self.out.shape
        starts = offsets(self.q_lens)
        wanted, allowed = self.out, self.out_error
        if out.dtype in FLOAT8S:  # It saturates, and is rounded once more.
            info = torch.finfo(out.dtype)
            wanted = wanted.clamp(info.min, info.max)
            allowed = allowed + (wanted.abs() + allowed).clamp(min=info.tiny) * info.eps / 2
        out = out.double()
        wrong = ~((out - wanted).abs() <= allowed)
        for request in unspecified:
            rows = slice(starts[request], starts[request + 1])
            wrong[rows] = ~out[rows].isfinite()
        problems = [self._locate("out", wrong, out, wanted, allowed)]
        if lse is not None:
            assert lse.shape == self.lse.shape and lse.dtype == torch.float32
            wrong = ~((lse == self.lse) | ((lse - self.lse).abs() <= self.lse_error))
            for request in unspecified:
                rows = slice(starts[request], starts[request + 1])
                wrong[rows] = lse[rows].isnan()
            tensors = (wrong, lse, self.lse, self.lse_error)
            problems.append(self._locate("lse", *(t[..., None] for t in tensors)))
        if any(problems):
            raise AssertionError("\n".join(filter(None, problems)))

    def _locate(self, name, wrong, got, wanted, allowed):
        if not wrong.any():
            return ""
        wrong, got, wanted, allowed = wrong.cpu(), got.double().cpu(), wanted.cpu(), allowed.cpu()
        starts = offsets(self.q_lens)
        owner = np.searchsorted(starts, np.arange(len(got)), side="right") - 1
        requests = np.unique(owner[wrong.flatten(1).any(1).numpy()])
        lines = [
            f"{name}: {int(wrong.sum())} of {wrong.numel()} wrong, in requests {_ranges(requests)}"
        ]
        for request in requests[:4]:
            is_padding = request == len(self.q_lens)
            rows = slice(starts[request], None if is_padding else starts[request + 1])
            bad, mine = wrong[rows], got[rows]
            excess = ((mine - wanted[rows]).abs() / allowed[rows]).nan_to_num(0, math.inf)
            worst = np.unravel_index(int(excess.masked_fill(~bad, -1).argmax()), bad.shape)
            places = [_ranges(axis) for axis in bad.nonzero().T.numpy()]
            who = "padding"
            if not is_padding:
                who = f"request {request} ({self.q_lens[request]} x {self.kv_lens[request]})"
            lines.append(
                f"  {who}: rows {places[0]}; heads {places[1]}; columns {places[2]}; "
                f"{int(bad.sum())} wrong, {int(mine.isnan().sum())} NaN, "
                f"{int((mine[bad] == 0).sum())} zero; at {tuple(map(int, worst))} "
                f"got {mine[worst]:.6g} for {wanted[rows][worst]:.6g}, "
                f"{excess[worst]:.3g}x the bound"
            )
        return "\n".join(lines)


def offsets(lengths):
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def attention(q, keys, values, q_lens, kv_lens, **options):
    """`keys` and `values` are [tokens, heads, dim], one request after another.

    The options are those of `octavo.attend`, but `global_kv_lens` is a list.
    """
    logits = sum(int(a) * int(b) for a, b in zip(q_lens, kv_lens, strict=True)) * q.shape[1]
    cost = {"multiplies": logits * q.shape[2], "elements": q.numel() + keys.numel()}
    batch = q, keys, values, q_lens, kv_lens
    return where_cheapest(_attention, *batch, on_gpu=q.is_cuda, **cost, **options)


def _attention(
    q,
    keys,
    values,
    q_lens,
    kv_lens,
    *,
    on_gpu,
    causal,
    window_left=None,
    chunk_size=None,
    scale=None,
    k_scale=1.0,
    v_scale=1.0,
    out_scale=1.0,
    soft_cap=None,
    sinks=None,
    alibi_slopes=None,
    mask=None,
    draft_mask=None,
    dcp_world=1,
    dcp_rank=0,
    global_kv_lens=None,
    lse_base2=False,
):
    kv_heads, device = keys.shape[1], q.device
    group = q.shape[1] // kv_heads

    def each_kv_head(value):
        return torch.as_tensor(value, dtype=torch.float64, device=device).flatten().expand(kv_heads)

    def each_query_head(value):
        return None if value is None else value.double().view(kv_heads, 1, group, 1)

    scale = each_kv_head(q.shape[-1] ** -0.5 if scale is None else scale) * each_kv_head(k_scale)
    logits = _Logits(
        scale.view(-1, 1, 1, 1),
        soft_cap,
        2.0**-11 if on_gpu else 0.0,
        each_query_head(alibi_slopes),
        each_query_head(sinks if dcp_rank == 0 else None),
    )
    roundoff = torch.finfo(torch.bfloat16 if q.dtype in FLOAT8S else q.dtype).eps / 2
    q, keys, values = (t.float() if t.dtype in FLOAT8S else t for t in (q, keys, values))
    out, out_error = q.new_zeros((2, *q.shape[:2], values.shape[-1]), dtype=torch.float64)
    lse_error = q.new_zeros(q.shape[:2], dtype=torch.float64)
    lse = torch.full_like(lse_error, -math.inf)

    # Requests of one shape go together, so that a batch of thousands takes a few products.
    shapes = defaultdict(list)
    for request, shape in enumerate(zip(q_lens, kv_lens, global_kv_lens or kv_lens, strict=True)):
        if shape[0] > 0:
            shapes[shape].append(request)
    q_starts, kv_starts = offsets(q_lens), offsets(kv_lens)
    masks = None if mask is None else _request_masks(mask, q_lens, kv_lens)
    for (q_len, kv_len, length), requests in shapes.items():
        rows = torch.from_numpy(q_starts[requests, None] + np.arange(q_len)).to(device)
        tokens = torch.from_numpy(kv_starts[requests, None] + np.arange(kv_len)).to(device)
        query_at = torch.arange(length - q_len, length, device=device)[:, None]
        key_at = torch.arange(kv_len, device=device) * dcp_world + dcp_rank
        visible = _in_range(query_at, key_at, causal, window_left, chunk_size)[None]
        if masks is not None:
            visible = visible & torch.stack([masks[request] for request in requests])
        if draft_mask is not None:
            column = key_at - (length - q_len)
            visible = visible & ((column < 0) | _entries(draft_mask)[rows][..., column.clamp(0)])
        # Large shapes go one KV head at a time, which keeps the logits under a gigabyte.
        step = kv_heads if rows.numel() * kv_len * q.shape[1] < 1 << 24 else 1
        for first in range(0, kv_heads, step):
            heads = slice(first, first + step)
            at = rows, slice(first * group, (first + step) * group)
            tensors = q[at], keys[tokens, heads], values[tokens, heads]
            out[at], out_error[at], lse[at], lse_error[at] = _dense_attention(
                *tensors, visible, key_at - query_at, logits.of(heads), roundoff
            )
    factor = (each_kv_head(v_scale) * each_kv_head(out_scale)).repeat_interleave(group)[:, None]
    base = math.log2(math.e) if lse_base2 else 1.0
    out_error = out_error * factor.abs() + 2.0**-24 * (out_error > 0)
    return Expected(
        out * factor, lse * base, out_error, lse_error * base, list(q_lens), list(kv_lens)
    )


def _in_range(query_at, key_at, causal, window_left, chunk_size):
    """[queries, keys], from their positions in the sequence."""
    visible = (key_at <= query_at) | (not causal)
    if window_left is not None and window_left >= 0:
        visible &= query_at - key_at <= window_left
    if chunk_size:
        visible &= key_at // chunk_size == query_at // chunk_size
    return visible


def _entries(mask):
    """A boolean or packed mask as booleans."""
    if mask.dtype == torch.bool:
        return mask
    return (mask[..., None] >> torch.arange(8, device=mask.device) & 1).flatten(-2).bool()


def _request_masks(mask, q_lens, kv_lens):
    entries, shapes = _entries(mask), list(zip(q_lens, kv_lens, strict=True))
    if mask.ndim > 1:
        entries = entries if mask.ndim == 3 else entries[None]
        return [entries[i, :q_len, :kv_len] for i, (q_len, kv_len) in enumerate(shapes)]
    unit = 1 if mask.dtype == torch.bool else 8
    starts = offsets([-(-math.prod(shape) // unit) * unit for shape in shapes])
    return [
        entries[start : start + math.prod(shape)].view(shape)
        for start, shape in zip(starts, shapes, strict=False)
    ]


@dataclass
class _Logits:
    """How products become logits. Tensors broadcast to [kv_heads, queries, group, keys]."""

    scale: torch.Tensor
    cap: float | None
    tanh_error: float
    slopes: torch.Tensor | None
    sinks: torch.Tensor | None

    def of(self, heads):
        slopes, sinks = (t if t is None else t[heads] for t in (self.slopes, self.sinks))
        return _Logits(self.scale[heads], self.cap, self.tanh_error, slopes, sinks)


def _dense_attention(q, k, v, visible, distance, rule, u):
    """The bounds allow for four things, with u the unit roundoff of the element type.

    - The output is rounded once: u |out|. The caller adds one step of float16's subnormals.
    - Each weight p may be rounded to the element type before it multiplies v. These errors are
      independent, with a deviation under u p |v| / 2 each, so 4 u sqrt(sum p^2 v^2) is eight
      deviations of their sum. Unlike a fixed tolerance it shrinks as the output does, with length.
    - Logits, exponentials and sums are float32. A logit is off by a few 2^-24 of the largest, which
      is a relative error in its weight and an absolute one in the LSE. If all of a row's logits
      happen to be small, their partial sums were not, so a typical logit stands in for the largest.
    - On a GPU, a capped logit has the relative error of the tanh instruction, 2^-11.
    """
    q = q.double().unflatten(2, (k.shape[2], -1))
    k, v = k.double(), v.double()
    logits = torch.einsum("bqhgd,bkhd->bhqgk", q, k) * rule.scale
    if k.shape[1] == 0:
        size = logits.new_ones(logits.shape[:-1])
    else:
        squares = torch.einsum("bqhgd,bhd->bhqg", q * q, k.square().mean(1))
        size = 1 + logits.abs().amax(-1).fmax(squares.sqrt() * rule.scale[..., 0].abs())
    if rule.cap:
        logits = rule.cap * (logits / rule.cap).tanh()
    tanh_error = rule.tanh_error * logits.abs() if rule.cap and rule.tanh_error else None
    if rule.slopes is not None:
        logits = logits + rule.slopes * distance[:, None]
    logits.masked_fill_(~visible[:, None, :, None], -math.inf)
    lse = logits.logsumexp(-1)
    if rule.sinks is not None:
        lse = torch.logaddexp(lse, rule.sinks[..., 0])
    finite_lse = lse.nan_to_num(neginf=0)
    if rule.slopes is not None or rule.sinks is not None:
        size += finite_lse.abs()
    p = (logits - finite_lse[..., None]).exp()

    def mix(weights, values):
        return torch.einsum("bhqgk,bkhd->bhqgd", weights, values)

    out = mix(p, v)
    error = u * out.abs() + 4 * u * mix(p * p, v * v).sqrt()
    error += 2.0**-20 * size[..., None] * mix(p, v.abs())
    lse_error = 2.0**-17 * size
    if tanh_error is not None:
        drift = (p * tanh_error).sum(-1)
        error += mix(p * tanh_error, v.abs()) + drift[..., None] * out.abs()
        lse_error += drift
    return (t.transpose(1, 2).flatten(2, 3) for t in (out, error, lse, lse_error))


def _ranges(numbers):
    numbers = np.unique(numbers)
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    text = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs]
    return ",".join(text if len(text) <= 8 else [*text[:6], "...", text[-1]])
