"""Serves several prompts at once from a Llama checkpoint, to show how Octavo's calls fit together.

Each step feeds the model a few tokens: one from every request that is decoding, and chunks of the
prompts that are still being read. Keys and values live in a pool of pages. On a GPU a step is one
CUDA graph, the plan included, so the host only refills some buffers. This is no engine: nothing is
ever queued or evicted.
"""

from __future__ import annotations

import argparse
import itertools
import math
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

import octavo
from llama import Llama

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE_SIZE = 16
PROMPTS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "My garden gets about four hours of sun a day, the soil is heavy clay, and I can only water it"
    " at weekends. Name three vegetables that I could grow there.",
]


@dataclass
class Request:
    tokens: list[int]  # The prompt, then the reply so far.
    max_len: int
    cached: int = 0  # How many of the tokens are in the cache.
    pages: list[int] = field(default_factory=list)
    done: bool = False


class Batch:
    """Runs steps of up to `rows` tokens. Its buffers never move, so a graph can hold them."""

    def __init__(self, model: Llama, cache: Tensor, page_table: Tensor, rows: int, decode: bool):
        self.model, self.cache, self.page_table = model, cache, page_table
        requests = len(page_table)
        self.attention = octavo.Attention(
            num_qo_heads=model.num_qo_heads,
            num_kv_heads=model.num_kv_heads,
            head_dim=model.head_dim,
            page_size=PAGE_SIZE,
            max_requests=requests,
            max_query_len=1 if decode else None,
            device=cache.device,
        )
        self.inputs = page_table.new_zeros(rows + (requests + 1) + requests)
        self.tokens, self.qo_indptr, self.kv_lens = self.inputs.split(
            [rows, requests + 1, requests]
        )
        self.graph = None
        if cache.is_cuda:
            self.forward()  # An empty step, so that cuBLAS sets itself up outside the graph.
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.logits = self.forward()

    def forward(self) -> Tensor:
        """The logits of each request's last row. Rows that no request owns are padding."""
        self.attention.plan(self.qo_indptr, self.kv_lens, self.page_table, causal=True)
        owners, positions = octavo.token_positions(self.qo_indptr, self.kv_lens, len(self.tokens))

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            cache, rotary, table = self.cache[layer], self.model.rotary, self.page_table
            q = octavo.rope_append_kv(
                q, k, v, positions, rotary, cache, batch_indices=owners, page_table=table
            )
            return self.attention.run(q, cache)

        return self.model.logits(self.tokens, attend, rows=self.qo_indptr[1:] - 1)

    def step(self, chunks: list[list[int]], kv_lens: list[int]) -> Tensor:
        tokens = [token for chunk in chunks for token in chunk]
        tokens += [0] * (len(self.tokens) - len(tokens))
        qo_indptr = [0, *itertools.accumulate(map(len, chunks))]
        self.inputs.copy_(torch.tensor(tokens + qo_indptr + kv_lens))
        if self.graph is None:
            return self.forward()
        self.graph.replay()
        return self.logits


def schedule(requests: list[Request], budget: int) -> list[list[int]]:
    """The tokens that each request feeds this step. Decodes are shortest, so they come first."""
    chunks = [[] if r.done else r.tokens[r.cached :] for r in requests]
    for chunk in sorted(chunks, key=len):
        del chunk[budget:]
        budget -= len(chunk)
    return chunks


@torch.inference_mode()
def generate(
    model: Llama,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int,
    budget: int = 64,
    stop_tokens: Collection[int] = (),
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
) -> Iterator[tuple[int, int, Tensor]]:
    """Yields a prompt's index, its next token, and logits that the next step overwrites."""
    requests = [Request(list(prompt), len(prompt) + max_new_tokens) for prompt in prompts]
    most_pages = [math.ceil(request.max_len / PAGE_SIZE) for request in requests]
    free_pages = list(range(sum(most_pages)))
    cache = model.new_cache(len(free_pages), PAGE_SIZE)
    page_table = cache.new_zeros(len(requests), max(most_pages), dtype=torch.int32)
    mixed = Batch(model, cache, page_table, rows=budget, decode=False)
    decode = Batch(model, cache, page_table, rows=len(requests), decode=True)

    while not all(request.done for request in requests):
        chunks = schedule(requests, budget)
        for i, (request, chunk) in enumerate(zip(requests, chunks, strict=True)):
            request.cached += len(chunk)
            while len(request.pages) * PAGE_SIZE < request.cached:
                request.pages.append(free_pages.pop())
                page_table[i, len(request.pages) - 1] = request.pages[-1]

        batch = decode if max(map(len, chunks)) == 1 else mixed
        logits = batch.step(chunks, [0 if r.done else r.cached for r in requests])
        tokens = octavo.sample(logits, temperature=temperature, top_k=top_k, top_p=top_p)

        for i, (request, token) in enumerate(zip(requests, tokens.tolist(), strict=True)):
            if request.done or request.cached < len(request.tokens):
                continue
            request.tokens.append(token)
            request.done = token in stop_tokens or len(request.tokens) == request.max_len
            if request.done:
                free_pages += request.pages
            yield i, token, logits[i]
    octavo.check()


def encode(tokenizer: Any, prompt: str) -> list[int]:
    if tokenizer.chat_template is None:
        return list(tokenizer.encode(prompt))
    chat = [{"role": "user", "content": prompt}]
    return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    parser.add_argument("--max-new-tokens", type=positive, default=64)
    parser.add_argument("--budget", type=positive, default=64, help="the most tokens in one step")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 is greedy")
    parser.add_argument("--top-k", type=int, default=0)
    parser.add_argument("--top-p", type=float, default=1.0)
    has_gpu = torch.cuda.is_available() and "cuda" in octavo.features()
    parser.add_argument("--device", type=torch.device, default="cuda" if has_gpu else "cpu")
    args = parser.parse_args()

    if args.device.type == "cuda" and args.device.index is not None:
        torch.cuda.set_device(args.device)
    dtype = torch.bfloat16 if args.device.type == "cuda" else torch.float32
    model = Llama(args.model, args.device, dtype)
    tokenizer = AutoTokenizer.from_pretrained(args.model)

    replies: list[list[int]] = [[] for _ in args.prompts]
    start = time.perf_counter()
    for i, token, _ in generate(
        model,
        [encode(tokenizer, prompt) for prompt in args.prompts],
        max_new_tokens=args.max_new_tokens,
        budget=args.budget,
        stop_tokens={*model.stop_tokens, tokenizer.eos_token_id},
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
    ):
        replies[i].append(token)
    seconds = time.perf_counter() - start

    for prompt, reply in zip(args.prompts, replies, strict=True):
        print(f"\n> {prompt}\n{tokenizer.decode(reply, skip_special_tokens=True)}")
    print(f"\n{sum(map(len, replies))} tokens in {seconds:.1f} s on {args.device}, set-up included")


if __name__ == "__main__":
    main()
