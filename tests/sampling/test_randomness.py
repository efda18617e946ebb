"""Seeds, offsets, generators and graphs."""

import pytest
import torch

import octavo
from sampling.reference import expect_frequencies

PATHS = [{}, {"top_p": 0.8}, {"top_k": 40, "top_p": 0.9}, {"top_k": 5000, "top_p": 0.7}]


def flat(rows, device):
    return torch.zeros(1, 1000, device=device).expand(rows, -1)


def test_each_row_follows_its_own_seed(device):
    def draw(*seeds):
        seeds = torch.tensor(seeds, device=device)
        return octavo.sample(torch.zeros(len(seeds), 10**5, device=device), seed=seeds).tolist()

    first, second = draw(1, 2, 3, 4), draw(1, 7, 8, 9)
    assert first[0] == second[0]
    assert len({*first, *second}) == 7
    assert first + second == [draw(seed)[0] for seed in (1, 2, 3, 4, 1, 7, 8, 9)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", PATHS, ids=str)
def test_place_and_batch_size_do_not_matter(device, dtype, options):
    """On a GPU these batch sizes also give every cluster size."""
    sizes = [200, 100, 50, 12, 1] if device.type == "cuda" else [24, 5, 1]
    logits = (torch.randn(sizes[0], 200_000, device=device) * 3).to(dtype)
    seed, offset = torch.randint(2**62, (2, sizes[0]), device=device)

    def draw(rows):
        logprobs = torch.empty(len(rows), device=device)
        random = {"seed": seed[rows], "offset": offset[rows]}
        return octavo.sample(logits[rows], logprobs=logprobs, **random, **options), logprobs

    tokens, logprobs = draw(torch.arange(sizes[0], device=device))
    for size in sizes:
        rows = torch.randperm(sizes[0], device=device)[:size]
        found_tokens, found_logprobs = draw(rows)
        assert torch.equal(found_tokens, tokens[rows])
        assert torch.equal(found_logprobs, logprobs[rows])


def test_threads_do_not_matter():
    logits = torch.randn(40, 30_000) * 3
    before = torch.get_num_threads()
    draws = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        draws.append([octavo.sample(logits, seed=1, **options).tolist() for options in PATHS])
    torch.set_num_threads(before)
    assert draws[0] == draws[1]


def philox(counter, key):
    """Philox4x32-10 as published, on lists of 32-bit words."""
    for _ in range(10):
        high_0, low_0 = divmod(0xD2511F53 * counter[0], 2**32)
        high_1, low_1 = divmod(0xCD9E8D57 * counter[2], 2**32)
        counter = [high_1 ^ counter[1] ^ key[0], low_1, high_0 ^ counter[3] ^ key[1], low_0]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return counter


def test_the_numbers_are_those_of_philox(device):
    """A flat row shows the top bits of two words: one picks 64 tokens, the other one of them."""
    assert philox([0] * 4, [0] * 2) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    tokens = octavo.sample(
        torch.zeros(8, 2**16, device=device), seed=5 << 32 | 6, offset=7 << 32 | 8
    )
    words = [philox([8, 7, row, 2**31], [6, 5]) for row in range(8)]
    assert tokens.tolist() == [(w[1] >> 22) * 64 + (w[3] >> 26) for w in words]


@pytest.mark.parametrize("varies", ["seed", "offset"])
def test_neighbouring_values_give_independent_draws(device, varies):
    count = 20_000
    random = {"seed": torch.full((count,), 5, device=device), "offset": 0}
    random[varies] = torch.arange(count, device=device)
    tokens = octavo.sample(torch.zeros(count, 4, device=device), **random)
    expect_frequencies(tokens[::2] * 4 + tokens[1::2], torch.full((16,), 1 / 16).double())


def test_numbers_and_tensors_agree_and_are_left_alone(device):
    seed, offset = 2**64 - 3, 2**40 + 1
    tensors = torch.tensor([-3, offset], device=device)
    wanted = octavo.sample(flat(50, device), seed=seed, offset=offset)
    assert len(wanted.unique()) > 40
    for given in (tensors, tensors[:, None], tensors.view(torch.uint64)):
        assert torch.equal(octavo.sample(flat(50, device), seed=given[0], offset=given[1]), wanted)
    assert tensors.tolist() == [-3, offset]
    for other in ({"seed": seed - 2**32, "offset": offset}, {"seed": seed, "offset": 1}):
        assert not torch.equal(octavo.sample(flat(50, device), **other), wanted)


@pytest.mark.parametrize("own", [False, True])
def test_a_generator_advances_and_can_be_reseeded(device, own):
    generator = torch.Generator(device) if own else None

    def two_draws(seed):
        (generator or torch).manual_seed(seed)
        return [octavo.sample(flat(20, device), generator=generator).tolist() for _ in range(2)]

    first, second = two_draws(2**63 + 1)
    assert first != second
    assert two_draws(2**63 + 1) == [first, second]
    assert two_draws(2)[0] != first


@pytest.mark.gpu
def test_a_generator_of_another_device_is_refused():
    with pytest.raises(ValueError, match="generator must be on cuda, got cpu"):
        octavo.sample(flat(1, "cuda"), generator=torch.Generator())


@pytest.mark.gpu
@pytest.mark.parametrize("own", [False, True])
def test_graph_replays_draw_fresh_numbers(own):
    logits = flat(20, "cuda")
    graph = torch.cuda.CUDAGraph()
    generator = torch.Generator("cuda") if own else None
    if own:
        graph.register_generator_state(generator)
    with torch.cuda.graph(graph):
        tokens = octavo.sample(logits, generator=generator)
    draws = set()
    for _ in range(4):
        graph.replay()
        draws.add(tuple(tokens.tolist()))
    assert len(draws) == 4


@pytest.mark.gpu
def test_graph_replays_read_their_tensors_anew():
    logits = torch.randn(4, 100_000, device="cuda")
    options = {
        name: torch.ones(4, dtype=torch.int64).cuda() for name in ("seed", "offset", "top_k")
    }
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tokens = octavo.sample(logits, **options)
    for _ in range(3):
        logits.normal_()
        for value in options.values():
            value.random_(2000)
        graph.replay()
        assert torch.equal(tokens, octavo.sample(logits, **options))
