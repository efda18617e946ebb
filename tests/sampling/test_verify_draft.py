"""Chain speculative sampling."""

import pytest
import torch

import octavo
from sampling.reference import DTYPES, expect_frequencies, in_buffer


def one_hot(tokens, vocabulary, device):
    return torch.nn.functional.one_hot(torch.tensor(tokens), vocabulary).float().to(device)


@pytest.mark.parametrize("vocabulary", [12, 1001])
def test_the_output_follows_the_target(device, vocabulary):
    count, steps = 20_000, 3
    target = torch.randn(steps + 1, vocabulary).softmax(1)
    draft = (target[:steps].log() + torch.randn(steps, vocabulary)).softmax(1)
    tokens = torch.multinomial(draft, count, replacement=True).T.to(device)
    accepted, passed = torch.full((2, count), 10, device=device)
    out = octavo.verify_draft(
        draft.to(device).expand(count, -1, -1),
        tokens,
        target.to(device).expand(count, -1, -1),
        seed=4,
        num_accepted=accepted,
        num_passed=passed,
    ).cpu()
    accepted, passed = accepted.cpu() - 10, passed.cpu() - 10
    step = torch.arange(steps + 1)
    assert torch.equal(out >= 0, step <= accepted[:, None])
    assert (out[:, :steps] == tokens.cpu())[step[:steps] < accepted[:, None]].all()
    for i in range(steps + 1):
        expect_frequencies(out[accepted >= i, i], target[i].double())
    rates = torch.minimum(draft, target[:steps]).sum(1).double()
    reaches = torch.cat([torch.ones(1), rates.cumprod(0), torch.zeros(1)])
    expect_frequencies(accepted, reaches[:-1] - reaches[1:])
    assert (passed >= accepted).all()
    assert abs(passed.double().mean() - rates.sum()) < 5 * (steps / 4 / count) ** 0.5


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("vocabulary", "lead"), [(10, 0), (140_000, 0), (140_000, 1)])
def test_certain_outcomes(device, dtype, vocabulary, lead):
    last = vocabulary - 1
    drafts = [[1, 2, 3], [1, 5, 3], [4, 2, 3], [1, 2, 3]]
    draft = one_hot(drafts, vocabulary, device)
    target = one_hot([[1, 2, 3, last]] * 2 + [[last, 2, 3, 0], [1, 2, 3, 0]], vocabulary, device)
    tokens = torch.tensor(drafts, device=device)
    tokens[3, 1:] = -1
    accepted, passed = torch.zeros(2, 4, dtype=torch.int32, device=device)
    out = octavo.verify_draft(
        in_buffer(draft.to(dtype), lead),
        tokens,
        in_buffer(target.to(dtype), lead),
        num_accepted=accepted,
        num_passed=passed,
    )
    assert out.tolist() == [[1, 2, 3, last], [1, 2, -1, -1], [last, -1, -1, -1], [1, 2, -1, -1]]
    assert accepted.tolist() == [3, 1, 0, 1]
    assert passed.tolist() == [3, 2, 2, 1]


@pytest.mark.parametrize("vocabulary", [8, 70_000])
def test_without_a_residual_the_target_serves(device, vocabulary):
    last = vocabulary - 1
    probs = one_hot([[3, 3], [last, last]], vocabulary, device)
    out = octavo.verify_draft(probs[:, :1], torch.tensor([[2], [2]], device=device), probs)
    assert out.tolist() == [[3, -1], [last, -1]]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocabulary", [8, 70_000])
def test_without_a_residual_the_draw_is_that_of_an_empty_draft(device, dtype, vocabulary):
    logits = torch.randn(4, 1, vocabulary).index_fill(2, torch.tensor(2), -torch.inf)
    probs = logits.softmax(2).to(device, dtype)
    tokens = torch.full((4, 1), 2, device=device)
    out = octavo.verify_draft(probs, tokens, probs.expand(-1, 2, -1), seed=9)
    wanted = octavo.verify_draft(probs[:, :0], tokens[:, :0], probs, seed=9)
    assert out.tolist() == [[token, -1] for (token,) in wanted.tolist()]


@pytest.mark.parametrize("steps", [0, 31, 32, 70])
def test_chains_of_any_length(device, steps):
    tokens = torch.randint(9, (2, steps + 1))
    target = one_hot(tokens.tolist(), 10, device)
    drafted = tokens[:, :steps].clone()
    drafted[1, steps - 1 :] = 9
    out = octavo.verify_draft(target[:, :steps], drafted.to(device), target).cpu()
    if steps > 0:
        tokens[1, steps] = -1
    assert torch.equal(out.long(), tokens)


def test_own_seeds_and_row_count(device):
    draft = torch.randn(9, 2, 60_000, device=device).softmax(-1)
    target = torch.randn(9, 3, 60_000, device=device).softmax(-1)
    tokens, seed = torch.randint(60_000, (9, 2), device=device), torch.arange(9, device=device)
    wanted = octavo.verify_draft(draft, tokens, target, seed=seed)
    out = torch.full((4, 3), -7, dtype=torch.int32, device=device)
    count = torch.tensor([3], device=device)
    octavo.verify_draft(draft[5:], tokens[5:], target[5:], seed=seed[5:], out=out, num_rows=count)
    assert out.tolist() == [*wanted[5:8].tolist(), [-7] * 3]
    assert octavo.verify_draft(draft[:0], tokens[:0], target[:0]).shape == (0, 3)


def test_a_bad_token_is_a_fault(device):
    target = one_hot([[1, 2], [3, 4]], 5, device)
    out = torch.full((2, 2), -7, dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match=r"request 1: each draft token .* -1 to 4, got 5$"):
        octavo.verify_draft(target[:, :1], torch.tensor([[1], [5]]).to(device), target, out=out)
        octavo.check()
    assert out.tolist() == [[1, 2], [3, -1]]


def test_bad_arguments(device):
    probs = torch.ones(2, 3, 5, device=device)
    tokens = torch.zeros(2, 2, dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match=r"target_probs must have shape \[2, 4, 5\]"):
        octavo.verify_draft(probs, tokens, probs)
    with pytest.raises(ValueError, match=r"draft_tokens must have shape \[2, 2\], got \[2, 1\]"):
        octavo.verify_draft(probs[:, :2], tokens[:, :1], probs)
    with pytest.raises(TypeError, match="target_probs must have dtype float32, got float16"):
        octavo.verify_draft(probs[:, :2], tokens, probs.half())
