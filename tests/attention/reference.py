"""Attention in float64, with a bound on the error of each element."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch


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
        wrong = ~((out.double() - self.out).abs() <= self.out_error)
        for request in unspecified:
            rows = slice(starts[request], starts[request + 1])
            wrong[rows] = ~out[rows].isfinite()
        problems = [self._locate("out", wrong, out, self.out, self.out_error)]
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


def attention(
    q, keys, values, q_lens, kv_lens, *, causal, scale=None, out_scale=1.0, lse_base2=False
):
    """`keys` and `values` are [tokens, heads, dim], one request after another."""
    dim = q.shape[-1]
    scale = dim**-0.5 if scale is None else scale
    out, out_error = q.new_zeros((2, *q.shape), dtype=torch.float64)
    lse_error = q.new_zeros(q.shape[:2], dtype=torch.float64)
    lse = torch.full_like(lse_error, -math.inf)

    # Requests of one shape go together, so that a batch of thousands takes a few products.
    shapes = defaultdict(list)
    for request, shape in enumerate(zip(q_lens, kv_lens, strict=True)):
        if min(shape) > 0:
            shapes[shape].append(request)
    q_starts, kv_starts = offsets(q_lens), offsets(kv_lens)
    for (q_len, kv_len), requests in shapes.items():
        first_row = max(q_len - kv_len, 0) if causal else 0  # Rows before it see no key.
        rows = torch.from_numpy(q_starts[requests, None] + np.arange(first_row, q_len)).to(q.device)
        tokens = torch.from_numpy(kv_starts[requests, None] + np.arange(kv_len)).to(q.device)
        # Large shapes go one KV head at a time, which keeps the logits under a gigabyte.
        kv_heads = keys.shape[1]
        group = q.shape[1] // kv_heads
        step = kv_heads if rows.numel() * kv_len * q.shape[1] < 1 << 24 else 1
        for first in range(0, kv_heads, step):
            own = tokens, slice(first, first + step)
            at = rows, slice(first * group, (first + step) * group)
            out[at], out_error[at], lse[at], lse_error[at] = _dense_attention(
                q[at], keys[own], values[own], causal, scale
            )
    base = math.log2(math.e) if lse_base2 else 1.0
    return Expected(
        out * out_scale,
        lse * base,
        out_error * abs(out_scale),
        lse_error * base,
        list(q_lens),
        list(kv_lens),
    )


def _dense_attention(q, k, v, causal, scale):
    """The bounds allow for three things, with u the unit roundoff of the element type.

    - The output is rounded once: u |out|, and one step of float16's subnormals.
    - Each weight p may be rounded to the element type before it multiplies v. These errors are
      independent, with a deviation under u p |v| / 2 each, so 4 u sqrt(sum p^2 v^2) is eight
      deviations of their sum. Unlike a fixed tolerance it shrinks as the output does, with length.
    - Logits, exponentials and sums are float32. A logit is off by a few 2^-24 of the largest, which
      is a relative error in its weight and an absolute one in the LSE.
    """
    u = torch.finfo(q.dtype).eps / 2
    q_len, kv_len = q.shape[1], k.shape[1]
    q = q.double().unflatten(2, (k.shape[2], -1))
    k, v = k.double(), v.double()
    logits = torch.einsum("bqhgd,bkhd->bhqgk", q, k) * scale
    size = 1 + logits.abs().amax(-1)
    if causal:
        position = torch.arange(kv_len - q_len, kv_len, device=q.device)
        hidden = torch.arange(kv_len, device=q.device) > position[:, None, None]
        logits.masked_fill_(hidden, -math.inf)
    lse = logits.logsumexp(-1)
    p = (logits - lse[..., None]).exp()

    def mix(weights, values):
        return torch.einsum("bhqgk,bkhd->bhqgd", weights, values)

    out = mix(p, v)
    error = u * out.abs() + 2.0**-24 + 4 * u * mix(p * p, v * v).sqrt()
    error += 2.0**-20 * size[..., None] * mix(p, v.abs())
    return (t.transpose(1, 2).flatten(2, 3) for t in (out, error, lse, 2.0**-17 * size))


def _ranges(numbers):
    numbers = np.unique(numbers)
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    text = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs]
    return ",".join(text if len(text) <= 8 else [*text[:6], "...", text[-1]])
