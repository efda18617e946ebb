"""Sampling: float32 logits, normal with deviation 3, over Llama 3's vocabulary."""

from __future__ import annotations

import functools

import torch

from .._sampling import sample
from .row import Case, Row, WrongAnswer, import_flashinfer
from .timing import Call

_VOCABULARY = 128256
_TOP_P = 0.9


def _sorted_probs(logits: torch.Tensor, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    values, tokens = logits.sort(descending=True)
    return values[:, : top_k or None].softmax(-1), tokens


def _case(batch: int, top_k: int, device: torch.device) -> Case:
    logits = torch.randn(batch, _VOCABULARY, device=device) * 3
    out = torch.empty(batch, dtype=torch.int32, device=device)

    def check(call: Call) -> None:
        probs, tokens = _sorted_probs(logits.double(), top_k)
        num_kept = (probs.cumsum(-1) - probs < _TOP_P + 1e-5).sum(-1)
        places = tokens.argsort()
        ranks = []
        for i in range(16):
            drawn = call(i)
            assert isinstance(drawn, torch.Tensor)
            ranks.append(places.gather(1, drawn.long().view(-1, 1)).view(-1))
        if (torch.stack(ranks) >= num_kept).any():
            raise WrongAnswer("drew a token that the filters drop")
        if all(torch.equal(rank, ranks[0]) for rank in ranks):
            raise WrongAnswer("always draws the same tokens")

    def with_torch(_: int) -> torch.Tensor:
        probs, tokens = _sorted_probs(logits, top_k)
        kept = probs * (probs.cumsum(-1) - probs < _TOP_P)
        return tokens.gather(1, torch.multinomial(kept, 1))

    def flashinfer() -> Call:
        ops = import_flashinfer(ours=False).sampling
        if top_k:
            return lambda i: ops.top_k_top_p_sampling_from_logits(
                logits, top_k, _TOP_P, seed=1, offset=i
            )
        return lambda i: ops.top_p_sampling_from_probs(
            ops.softmax(logits), _TOP_P, seed=1, offset=i
        )

    return Case(
        run=lambda i: sample(logits, top_k=top_k, top_p=_TOP_P, seed=1, offset=i, out=out),
        check=check,
        bytes=logits.nbytes,
        peers={"flashinfer": flashinfer} if logits.is_cuda else {"torch": lambda: with_torch},
    )


def _row(name: str, batch: int, top_k: int, recorded: float, target: float) -> Row:
    title = f"{f'top-k {top_k} then ' if top_k else ''}top-p {_TOP_P}, batch {batch}"
    build = functools.partial(_case, batch, top_k)
    return Row(name, "sampling", title, build, recorded=("FI", recorded), target_us=target)


ROWS = [
    _row("S1", 1, 50, 52.7, 10),
    _row("S2", 64, 50, 62.6, 20),
    _row("S3", 256, 50, 149, 60),
    _row("S1p", 1, 0, 51.2, 14),
    _row("S2p", 64, 0, 113, 30),
    _row("S3p", 256, 0, 251, 80),
    Row(
        "U3",
        "cpu",
        "top-k 50 then top-p 0.9, batch 64",
        functools.partial(_case, 64, 50),
        device="cpu",
        target_speedup=10,
    ),
]
