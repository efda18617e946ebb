"""MLA in float64, with a bound on the error of each element."""

import math

import torch

from attention.reference import Expected, offsets
from offload import where_cheapest

LATENT = 512
# DeepSeek-V3's: its heads are 192 wide before the projections are absorbed.
SCALE = 192**-0.5


def quantised(latent, dtype=torch.float8_e4m3fn):
    """The codes and block scales that `append_mla` stores."""
    blocks = latent.double().unflatten(1, (4, 128))
    exponents = (blocks.abs().amax(2) / torch.finfo(dtype).max).log2().ceil().clamp(min=-126)
    scales = 2.0**exponents
    return (blocks / scales[..., None]).flatten(1).float().to(dtype), scales.float()


def attend(q, keys, hidden, *, scale, sinks=None, key_error=0.0, dtype=None):
    """`q` [rows, heads, width] over `keys` [tokens, width]; `hidden` is bool [rows, tokens].

    Returns the output, its error bound, the LSE and its bound. The bounds are those explained in
    attention/reference.py, and one more: a kernel may round a scaled FP8 key to the element type,
    a relative `key_error` in each channel. Those errors are independent too, in a logit and in the
    output, and are given as many deviations.
    """
    u = torch.finfo(dtype or q.dtype).eps / 2
    q, keys = q.double(), keys.double()
    values = keys[:, :LATENT]
    logits = q @ keys.T * scale
    typical = (q.square() @ keys.square().mean(0)).sqrt() * abs(scale)
    size = 1 + torch.nn.functional.pad(logits.abs(), (0, 1)).amax(-1).fmax(typical)
    logits.masked_fill_(hidden[:, None], -math.inf)
    lse = logits.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.double())
    p = (logits - lse[..., None]).exp().nan_to_num(0)
    out = p @ values
    noise = ((p * p) @ (values * values)).sqrt()
    error = u * out.abs() + 4 * u * noise + 2.0**-20 * size[..., None] * (p @ values.abs())
    lse_error = 2.0**-17 * size
    if key_error:
        variance = (p * p) * ((q * q) @ (keys * keys).T) * scale**2
        shift = variance.sum(-1).sqrt()
        moved = (variance @ (values * values)).sqrt() + shift[..., None] * out.abs()
        error += 4 * key_error * (noise + moved)
        lse_error += 4 * key_error * shift
    return out, error, lse, lse_error


def mla(q, keys_of, q_lens, **options):
    """Request i has `q_lens[i]` rows, the keys `keys_of[i]` and the mask `hidden_of(i)`."""
    sizes = [keys.numel() for keys in keys_of]
    multiplies = q.shape[1] * sum(int(n) * size for n, size in zip(q_lens, sizes, strict=True))
    cost = {"multiplies": multiplies, "elements": q.numel() + sum(sizes)}
    return where_cheapest(_mla, q, keys_of, q_lens, **cost, **options)


def _mla(q, keys_of, q_lens, *, hidden_of, scale=SCALE, out_scale=1.0, lse_base2=False, **options):
    out, out_error = q.new_zeros((2, *q.shape[:2], LATENT), dtype=torch.float64)
    lse_error = q.new_zeros(q.shape[:2], dtype=torch.float64)
    lse = torch.full_like(lse_error, -math.inf)
    starts = offsets(q_lens)
    for i, keys in enumerate(keys_of):
        if q_lens[i] > 0:
            at = slice(starts[i], starts[i + 1])
            out[at], out_error[at], lse[at], lse_error[at] = attend(
                q[at], keys, hidden_of(i).to(q.device), scale=scale, **options
            )
    base = math.log2(math.e) if lse_base2 else 1.0
    # float16's subnormal step, which applies to the output once it is scaled.
    out_error = out_error * abs(out_scale) + 2.0**-24 * (out_error > 0)
    scaled = out * out_scale, lse * base, out_error, lse_error * base
    return Expected(*scaled, list(q_lens), [len(keys) for keys in keys_of])
