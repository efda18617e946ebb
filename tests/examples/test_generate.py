"""examples/generate.py against transformers."""

import subprocess
import sys

import pytest
import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

import generate as example
from llama import Llama

CPU = torch.device("cpu")
LLAMA3 = dict(
    rope_type="llama3",
    rope_theta=50000.0,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=256,
)


@pytest.fixture(scope="module")
def checkpoint():
    try:
        return snapshot_download(example.MODEL, allow_patterns=["*.json", "model*.safetensors"])
    except LocalEntryNotFoundError:
        pytest.skip(f"{example.MODEL} is not cached and the hub is out of reach")


def serve(model, prompts, **options):
    """Each prompt's reply, and the logits that each token of it was chosen from."""
    replies, logits = [[] for _ in prompts], [[] for _ in prompts]
    for i, token, row in example.generate(model, prompts, **options):
        replies[i].append(token)
        logits[i].append(row.to(CPU, torch.float64))
    return replies, [torch.stack(rows) for rows in logits]


def test_greedy_tokens_equal_those_of_transformers(checkpoint):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    prompts = [example.encode(tokenizer, prompt) for prompt in example.PROMPTS]
    model = Llama(checkpoint, CPU, torch.float32)
    replies, _ = serve(model, prompts, max_new_tokens=24, budget=32, stop_tokens=model.stop_tokens)

    reference = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    for prompt, reply in zip(prompts, replies, strict=True):
        wanted = reference.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=24)
        assert reply == wanted[0, len(prompt) :].tolist()
    # One reply ended while the others went on.
    assert min(map(len, replies)) < max(map(len, replies)) == 24


def test_the_script_answers_a_question(checkpoint):
    arguments = ["--model", checkpoint, "--max-new-tokens", "12", "What is the capital of France?"]
    done = subprocess.run(
        [sys.executable, example.__file__, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Paris" in done.stdout


@pytest.mark.parametrize(
    "options",
    [
        dict(head_dim=128, num_attention_heads=8, num_key_value_heads=2, rope_parameters=LLAMA3),
        dict(head_dim=64, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True),
    ],
    ids=["dim128", "dim64"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def test_logits_match_transformers_on_a_random_model(device, dtype, options, tmp_path):
    if device.type == "cuda" and dtype == torch.float32:
        pytest.skip("attention on a GPU takes 16-bit types")
    # Weights this large make attention selective, so that a wrong key or position shows.
    sizes = dict(vocab_size=512, hidden_size=288, intermediate_size=512, num_hidden_layers=2)
    reference = LlamaForCausalLM(LlamaConfig(**sizes, **options, initializer_range=0.08))
    for name, weight in reference.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    reference.to(dtype).save_pretrained(tmp_path)

    # The long prompts take several chunks, beside the decodes of the short ones.
    prompts = [torch.randint(512, (length,)).tolist() for length in (700, 1, 17, 333, 48)]
    model = Llama(str(tmp_path), device, dtype)
    replies, logits = serve(model, prompts, max_new_tokens=20, budget=300)

    def logits_of_transformers(dtype):
        theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
        texts = (torch.tensor([p + r[:-1]]) for p, r in zip(prompts, replies, strict=True))
        with torch.no_grad():
            return torch.cat([theirs(text).logits[0, -20:] for text in texts]).double()

    # Rounding errors compound through a model, so the measure is what transformers itself loses
    # in this dtype. It computes angles and norms in float32 whatever the dtype.
    exact = logits_of_transformers(torch.float64)
    their_error = (logits_of_transformers(dtype) - exact).abs().max()
    assert their_error < 0.25 * exact.std()
    torch.testing.assert_close(torch.cat(logits), exact, rtol=0, atol=max(2 * their_error, 1e-3))


def test_the_schedule_keeps_to_the_budget_and_puts_decodes_first():
    def request(length, cached, done=False):
        return example.Request(list(range(length)), 100, cached, done=done)

    requests = [request(50, 10), request(9, 8), request(5, 4, done=True), request(3, 0)]
    assert example.schedule(requests, 8) == [[10, 11, 12, 13], [8], [], [0, 1, 2]]


def test_sampling_options_reach_the_draw(tmp_path):
    sizes = dict(vocab_size=512, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=1)).save_pretrained(tmp_path)
    model = Llama(str(tmp_path), CPU, torch.float32)

    def ranks_drawn(**options):
        (reply,), (logits,) = serve(model, [[1]], max_new_tokens=60, **options)
        return set((logits > logits[range(60), reply][:, None]).sum(1).tolist())

    assert ranks_drawn() == ranks_drawn(temperature=1.0, top_p=1e-6) == {0}
    assert ranks_drawn(temperature=1.0, top_k=3) == {0, 1, 2}
