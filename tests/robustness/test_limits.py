"""Each limit is refused at once and by its number, with little memory to spare.

Large inputs are broadcast from one row, and stand for the output too: an op allocates a missing
output before it checks anything.
"""

import contextlib
import gc
import re
import resource
import time
from pathlib import Path

import pytest
import torch

import octavo

BF16, I32 = torch.bfloat16, torch.int32
SPARE_BYTES = 256 << 20
HEADER = Path(__file__).parents[2] / "include/octavo/limits.h"


def big(*shape, dtype=BF16):
    return torch.zeros(shape[-1] if len(shape) > 1 else 1, dtype=dtype).expand(shape)


def attention(**spec):
    sizes = {"num_qo_heads": 1, "num_kv_heads": 1, "head_dim": 64, "max_requests": 1}
    return octavo.Attention(**sizes | spec, device=torch.get_default_device())


def mla(**spec):
    sizes = {"num_heads": 1, "max_requests": 1}
    return octavo.MLA(**sizes | spec, device=torch.get_default_device())


def attend(q, k, **options):
    octavo.attend(q, (k, k), **options, out=q)


def attend_paged(pages, length=0):
    lengths = torch.tensor([length], device="cpu")
    table = big(1, 1, dtype=I32).expand(1, 1 << 30)
    attend(big(1, 1, 8), big(pages, 16, 1, 8), kv_lens=lengths, page_table=table)


def sparse(pool, slots):
    octavo.mla_attend_sparse(big(1, 1, 576), pool, big(1, 1, dtype=I32).expand(1, slots), scale=1.0)


def norm(*shape):
    octavo.rms_norm(x := big(*shape), big(shape[-1]), out=x)


def product(m, n, k):
    octavo.scaled_gemm(big(m, k), big(n, k), out=big(m, n))


def append(heads, dim):
    cache = torch.zeros(1, 2, 1, heads, dim, dtype=BF16)
    octavo.append_kv(big(1, heads, dim), big(1, heads, dim), cache, slots=big(1, dtype=I32))


def moe(tokens=1, top_k=1, experts=1):
    ids, x = big(tokens, top_k, dtype=I32), big(tokens, 8)
    layer = octavo.Experts(big(experts, 16, 8), big(experts, 8, 8))
    octavo.fused_moe(x, ids, big(tokens, top_k), layer, out=x)


def cascade(levels):
    sizes = {"num_qo_heads": 1, "num_kv_heads": 1, "head_dim": 64, "max_requests": 1}
    octavo.CascadeAttention(levels, **sizes, device=torch.get_default_device())


def draft(steps):
    octavo.verify_draft(big(1, steps, 2), big(1, steps, dtype=I32), big(1, steps + 1, 2), seed=0)


# The name in limits.h, if it has one; the limit; and calls that take a size.
LIMITS = {
    "kMaxRequests": (
        2**16,
        lambda n: attention(max_requests=n),
        lambda n: mla(max_requests=n),
        lambda n: attend(big(1, 1, 8), big(1, 1, 8), qo_indptr=0, kv_indptr=big(n + 1, dtype=I32)),
        lambda n: octavo.kv_lengths(big(n + 1, dtype=I32), big(n, dtype=I32), 16),
    ),
    "kMaxSharingRequests": (2**12, lambda n: attention(max_requests=n, share_prefixes=True)),
    "kMaxContextRanks": (2**10, lambda n: attention(dcp_world=n), lambda n: mla(dcp_world=n)),
    "kMaxHeads": (
        2**10,
        lambda n: attention(num_qo_heads=n),
        lambda n: mla(num_heads=n),
        lambda n: append(n, 8),
    ),
    "kMaxHeadDim": (
        512,
        lambda n: attention(head_dim=n + 7),
        lambda n: attention(head_dim_v=n + 7),
    ),
    "kHeadDimStep": (8, lambda n: attention(head_dim=n)),
    "kMaxSequenceLength": (
        2**28,
        lambda n: attention(page_size=n),
        lambda n: mla(page_size=n),
        lambda n: attend(big(1, 1, 8), big(n, 1, 8)),
        lambda n: attend_paged(1, n),
        lambda n: sparse(big(1, 1, 576), n),
    ),
    "kMaxQueryVectors": (
        2**30,
        lambda n: attend(big(n, 1, 8), big(1, 1, 8)),
        lambda n: octavo.token_positions(big(2, dtype=I32), big(1, dtype=I32), n),
    ),
    "pages": (2**31 - 1, attend_paged, lambda n: sparse(big(n // 2, 2, 576), 1)),
    "MLA's width": (576, lambda n: sparse(big(1, 1, n), 1)),
    "levels": (64, cascade),
    "kMaxVectorLength": (
        2**16,
        lambda n: append(1, n),
        lambda n: octavo.merge_states(big(1, 1, 1, n), torch.zeros(1, 1, 1)),
        lambda n: octavo.rope(big(1, 1, n), big(1, 1, n), big(1, dtype=I32), octavo.Rotary(dim=0)),
    ),
    "kMaxVocabulary": (
        2**22,
        lambda n: octavo.sample(big(1, n), seed=0),
        lambda n: octavo.sampling_probs(big(1, n)),
        lambda n: octavo.top_k(big(1, n), 1),
        lambda n: octavo.top_k(big(4096, 1), n),
    ),
    "kMaxSamplingRows": (
        2**26,
        lambda n: octavo.sample(big(n, 2), seed=0, out=big(n, dtype=I32)),
        lambda n: octavo.top_k(big(n, 2), 0),
    ),
    "kMaxDraftTokens": (2**16, draft),
    "kMaxRows": (
        2**28,
        lambda n: norm(n, 1),
        lambda n: octavo.silu_and_mul(big(n, 2), out=big(n, 1)),
    ),
    "kMaxRowWidth": (2**24, lambda n: norm(1, n)),
    "kMaxRowElements": (2**35, lambda n: norm(n // 1024 + 1, 1024)),
    "kMaxGemmRows": (
        2**24,
        lambda n: product(n, 1, 1),
        lambda n: moe(tokens=n),
        lambda n: octavo.route(big(n, 2), 1, out=(big(n, 1, dtype=I32), big(n, 1))),
    ),
    "kMaxGemmWidth": (
        2**20,
        lambda n: product(1, n, 1),
        lambda n: product(1, 1, n),
        lambda n: octavo.quantize_fp8(big(1, n)),
    ),
    "kMaxGemmGroups": (
        2**16,
        lambda n: octavo.scaled_gemm(big(n, 1, 1), big(n, 1, 1)),
        lambda n: octavo.grouped_gemm(big(1, 1), big(n, 1, 1), lengths=big(n, dtype=I32)),
    ),
    "kMaxGemmBlocks": (2**30, lambda n: product(n // 128 + 1, 1, 128 * 128)),
    "kMaxExperts": (2**10, lambda n: octavo.route(big(1, n), 1), lambda n: moe(experts=n)),
    "kMaxExpertGroups": (32, lambda n: octavo.route(big(1, n), 1, num_groups=n)),
    "kMaxExpertsPerToken": (32, lambda n: octavo.route(big(1, 64), n), lambda n: moe(top_k=n)),
}


@contextlib.contextmanager
def little_memory(device):
    """Caps the address space on the CPU. A GPU's driver maps much of it, so there torch counts."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield
        assert torch.cuda.max_memory_allocated() - before < SPARE_BYTES
        return
    before = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_BYTES, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.fixture
def without_collections():
    """A full collection of a long test run's objects would count as the call's time."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.timed
@pytest.mark.usefixtures("without_collections")
@pytest.mark.parametrize("name", LIMITS)
def test_one_more_than_the_limit(device, name):
    limit, *calls = LIMITS[name]
    # These load the library and start its threads, which take time and address space.
    octavo.rms_norm(torch.ones(512, 512, device=device), torch.ones(512, device=device))
    for call in calls:
        started = time.thread_time()
        words = rf"^[\w.]+: .* must .*\b{limit}\b.*, got "
        with device, little_memory(device), pytest.raises(ValueError, match=words):
            call(limit + 1)
        assert time.thread_time() - started < 0.25


@pytest.mark.skipif(not HEADER.exists(), reason="needs the source tree")
def test_every_limit_of_the_header_is_tried():
    assert set(re.findall(r"constexpr \w+ (k\w+) =", HEADER.read_text())) <= set(LIMITS)
