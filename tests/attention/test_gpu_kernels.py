"""What only a GPU's kernels have: the portable ones, and decode's tree of merges.

OCTAVO_PORTABLE=1 runs all other tests on the portable kernels too.
"""

import pytest
import torch

from attention.batch import Batch
from attention.cases import (
    TUNED,
    every_kind,
    head_scales,
    make,
    random_mask,
    reach,
    sinks,
    sizes,
    slopes,
)
from octavo._native import lib

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda")


@pytest.mark.usefixtures("portable")
def test_the_switch_chooses_the_portable_kernels():
    assert "wgmma" not in lib.chosen_attention_kernels(0)


@pytest.mark.usefixtures("portable")
@pytest.mark.parametrize("size", TUNED)
@every_kind
def test_portable_kernels(size, kind):
    make(GPU, kind, **sizes(size)).verify()


@pytest.mark.usefixtures("portable")
@pytest.mark.parametrize("size", TUNED)
def test_portable_kernels_with_options(size):
    form = {"dtype": torch.float16, "cache_dtype": torch.float8_e4m3fn, **sizes(size)}
    batch = make(GPU, "mixed", "page1", **form)
    window = 2 * reach(GPU, "mixed")
    batch.free_pages_behind(window).verify(
        window_left=window,
        sinks=sinks(batch),
        k_scale=head_scales(batch),
        soft_cap=5.0,
        alibi_slopes=slopes(batch),
        mask=random_mask(batch),
    )


@pytest.mark.parametrize("size", ["d64", "d128", "d256"])
@pytest.mark.parametrize("kv_heads", [1, 4])
@pytest.mark.parametrize("kv_lens", [[1100], [2150], [20000], [9000, 300, 6000]], ids=str)
def test_a_decode_in_many_parts(size, kv_heads, kv_lens):
    """Few KV heads spread a request over more blocks than one of them merges at once."""
    batch = Batch(GPU, [2] * len(kv_lens), kv_lens, heads=(8 * kv_heads, kv_heads), **sizes(size))
    attention = batch.planned()
    first = batch.run(attention)
    first.check(batch.expected())
    # The counters are back at 0, and the order of arrival does not show.
    batch.run(attention).check_same_bits(first)
