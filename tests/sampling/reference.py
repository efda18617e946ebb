"""The sampling rules in float64, by sorting, and the statistical check of drawn tokens."""

import math

import torch
from scipy import stats

INF = math.inf
ENOUGH = 10  # expected draws, for a pool to be tested
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def row_probs(
    scores,
    temperature=1.0,
    top_k=0,
    top_p=1.0,
    min_p=0.0,
    joint=False,
    allowed=None,
    from_probs=False,
):
    """The distribution of one row. `allowed` is a vector of bool."""
    scores = scores.detach().cpu().double()
    logits = scores.clamp(min=0).log() if from_probs else scores
    logits = logits.masked_fill(logits.isnan(), -INF)
    if allowed is not None:
        logits = logits.masked_fill(~allowed.cpu(), -INF)
    if logits.max() == -INF:
        return torch.zeros_like(logits)
    if temperature == 0 or logits.max() == INF:
        return torch.zeros_like(logits).index_fill(0, logits.argmax(), 1)
    probs = (logits / temperature).softmax(0)
    levels, level_of = logits.unique(return_inverse=True)

    def above(amounts):
        per_level = torch.zeros_like(levels).index_add(0, level_of, amounts)
        return (per_level.flip(0).cumsum(0).flip(0) - per_level)[level_of]

    keep = above(torch.ones_like(probs)) < (top_k if top_k > 0 else INF)
    if top_p < 1:
        whole = 1.0 if joint else probs[keep].sum()
        keep &= (above(probs) < top_p * whole) | (logits == logits.max())
    keep &= probs >= min_p * probs.max()
    return probs * keep / probs[keep].sum()


def surely_and_maybe_kept(scores, top_p=1.0, min_p=0.0, **options):
    """float32 cannot place a cut more closely than a few parts in a million."""
    margin = 3e-6
    tight_p, loose_p = (top_p - margin, top_p + margin) if top_p < 1 else (1, 1)
    surely = row_probs(scores, top_p=tight_p, min_p=min(min_p * (1 + 1e-5), 1), **options)
    maybe = row_probs(scores, top_p=loose_p, min_p=min_p * (1 - 1e-5), **options)
    return surely > 0, maybe > 0


def merge_rare(found, wanted):
    """Joins neighbouring pools until each expects ENOUGH draws. Returns [2, pools]."""
    pools = [[0.0, 0.0]]
    for count, expected in zip(found.tolist(), wanted.tolist(), strict=True):
        if pools[-1][1] >= ENOUGH:
            pools.append([0.0, 0.0])
        pools[-1][0] += count
        pools[-1][1] += expected
    pools = torch.tensor(pools, dtype=torch.float64)
    if len(pools) > 1 and pools[-1, 1] < ENOUGH:
        pools[-2] += pools[-1]
        pools = pools[:-1]
    return pools.T


def g_test(found, wanted):
    """The p-value, with Williams' correction. Chi-square's is far too low for small pools."""
    freedom = len(wanted) - 1
    correction = 1 + ((1 / wanted).sum() - 1 / wanted.sum()) / (6 * freedom)
    statistic = 2 * (torch.xlogy(found, found / wanted) - found + wanted).sum()
    return stats.chi2.sf(float(statistic / correction), freedom)


def expect_frequencies(tokens, probs):
    """No token of probability 0, and tests that a right sampler fails about 1 time in 10^6.

    Tokens are pooled by id, by probability and by their place in a vector or a block, so that a
    bias along any of these shows. The best token has a test of its own, as it may fill every draw.
    """
    tokens = tokens.cpu().long()
    assert tokens.min() >= 0 and tokens.max() < len(probs), "a token is out of range"
    counts = torch.bincount(tokens, minlength=len(probs)).double()
    assert counts[probs == 0].sum() == 0, "a forbidden token was drawn"
    ids = probs.nonzero()[:, 0]
    counts, probs = counts[ids], probs[ids] / probs.sum()
    expected = probs * len(tokens)

    def by_mass(order):
        pool = ((probs[order].cumsum(0) - probs[order] / 2) * 24).long()
        return torch.empty_like(pool).index_copy(0, order, pool)

    p_values = []
    orders = torch.arange(len(ids)), probs.argsort(stable=True)
    for pool in (*map(by_mass, orders), ids % 8, ids % 1024):
        found, wanted = merge_rare(torch.bincount(pool, counts), torch.bincount(pool, expected))
        if len(wanted) > 1:
            p_values.append(g_test(found, wanted))
    best = probs.argmax()
    if expected[best] >= ENOUGH:
        p_values.append(stats.binomtest(int(counts[best]), len(tokens), float(probs[best])).pvalue)
    assert p_values, "too few draws to test"
    assert all(p > 2e-7 for p in p_values), f"frequencies are off: p-values {p_values}"


def make_logits(kind, length, dtype=torch.float32):
    """One row, on the CPU."""
    normal = torch.randn(length)
    rows = {
        "normal": lambda: normal * 3,
        "mild": lambda: normal * 0.3 - 40,
        "flat": lambda: torch.full((length,), -2.5),
        "tied": lambda: (normal * 1.5).round(),
        "rising": lambda: (normal * 3).sort().values,
        "sparse": lambda: normal.index_fill(0, torch.randperm(length)[20:], -INF),
        "outliers": lambda: normal.index_fill(
            0, torch.randperm(length)[length // 2 + 1 :], torch.finfo(dtype).min
        ),
    }
    return rows[kind]().to(dtype)


KINDS = ["normal", "mild", "flat", "tied", "rising", "sparse", "outliers"]


def pack(allowed, dtype=torch.int32):
    """[rows, n] of bool to words, with the spare bits set."""
    width = 8 * dtype.itemsize
    padded = torch.nn.functional.pad(allowed, (0, -allowed.shape[1] % width), value=True)
    bits = padded.view(len(allowed), -1, width).long()
    return (bits << torch.arange(width, device=allowed.device)).sum(-1).to(dtype)


def in_buffer(rows, lead=0, trail=0):
    """The same rows, as a view into a wider buffer whose other columns would win every draw."""
    width = rows.shape[-1]
    buffer = rows.new_full((*rows.shape[:-1], lead + width + trail), 6e4)
    view = buffer[..., lead : lead + width]
    view.copy_(rows)
    return view
