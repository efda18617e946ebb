"""Seeded random models give the logits of eager attention with attn_implementation="octavo"."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import octavo
from attention.batch import captured

WINDOW = 24
SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    # Large enough for attention to be far from uniform, and for a soft cap to bite.
    "initializer_range": 0.15,
}
LOCAL_THEN_FULL = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "gemma2": LOCAL_THEN_FULL | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 50},
    "gemma3_text": LOCAL_THEN_FULL | {"head_dim": 256},
    "gpt_oss": LOCAL_THEN_FULL | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "mistral": {"sliding_window": WINDOW, "head_dim": 128},
}
# Chunks, with a dense MLP in place of the experts.
OTHERS = {"llama4_text": {"attention_chunk_size": WINDOW, "no_rope_layers": [1, 0]}}
OTHERS["llama4_text"] |= {"moe_layers": [], "intermediate_size_mlp": 64}
every_model = pytest.mark.parametrize("name", MODELS | OTHERS)


class Models:
    """One set of weights: eager in float32 for the truth, and ours in the device's narrowest type.

    On a GPU that is bfloat16, where we may err twice as much as eager attention does.
    """

    def __init__(self, name, device):
        octavo.register_transformers()
        config = transformers.AutoConfig.for_model(name, **SIZES | (MODELS | OTHERS)[name])
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="eager", experts_implementation="eager"
        )
        for parameter_name, parameter in model.named_parameters():
            if parameter_name.endswith("sinks"):
                parameter.data.uniform_(0, 4)
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        self.eager = model.to(device, dtype).eval().requires_grad_(False)
        self.exact, self.ours = copy.deepcopy(self.eager).float(), copy.deepcopy(self.eager)
        self.ours.set_attn_implementation("octavo")
        assert self.ours.config._attn_implementation == "octavo"

    def check(self, logits_of):
        exact, eager, ours = (logits_of(m).float() for m in (self.exact, self.eager, self.ours))
        allowed = 2 * (eager - exact).abs().max() + 2e-5 * exact.abs().max()
        assert allowed < 0.2 * exact.abs().max()
        torch.testing.assert_close(ours, exact, rtol=0, atol=float(allowed))


def prompts(device, padding, length=70):
    """Tokens and their mask."""
    tokens = torch.randint(1, SIZES["vocab_size"], (3, length), device=device)
    mask = torch.arange(length, device=device) < torch.tensor([[length], [5], [41]], device=device)
    return tokens, {"none": None, "ones": mask | True, "right": mask, "left": mask.flip(1)}[padding]


@every_model
@pytest.mark.parametrize("padding", ["none", "left", "right"])
def test_logits(device, name, padding):
    tokens, mask = prompts(device, padding)
    real = slice(None) if mask is None else mask
    Models(name, device).check(lambda model: model(tokens, attention_mask=mask).logits[real])


@every_model
@pytest.mark.parametrize(
    ("padding", "static"), [("none", False), ("left", False), ("right", False), ("left", True)]
)
def test_steps_with_a_cache(device, name, padding, static):
    """A prefill, a second chunk, and decodes. Padding on the right ends up between tokens."""
    tokens, mask = prompts(device, padding)
    tokens = torch.cat([tokens, tokens[:, :3]], 1)
    mask = mask if mask is None else torch.nn.functional.pad(mask, (0, 3), value=True)

    def logits_of(model):
        cache = transformers.DynamicCache(config=model.config)
        if static:
            cache = transformers.StaticCache(config=model.config, max_cache_len=90)
        steps = []
        for begin, end in [(0, 18), (18, 70), (70, 71), (71, 72), (72, 73)]:
            seen = mask if mask is None else mask[:, :end]
            steps += [
                model(tokens[:, begin:end], attention_mask=seen, past_key_values=cache).logits
            ]
        return torch.cat(steps, 1)[slice(None) if mask is None else mask]

    Models(name, device).check(logits_of)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("padding", "cache"), [("ones", None), ("left", None), ("left", "static")])
def test_generate(device, name, padding, cache):
    tokens, mask = prompts(device, padding)
    forced = torch.randint(1, SIZES["vocab_size"], (4,)).tolist()
    options = {"cache_implementation": cache, "disable_compile": True, "max_new_tokens": 4}
    options |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    # Rounding could break a near tie, after which the models would see different tokens.
    options["prefix_allowed_tokens_fn"] = lambda _, ids: [forced[len(ids) - tokens.shape[1]]]
    Models(name, device).check(
        lambda model: torch.stack(model.generate(tokens, attention_mask=mask, **options).logits)
    )


def test_packed_sequences(device):
    tokens = prompts(device, "none")[0][:1]
    positions = torch.cat([torch.arange(n) for n in (30, 3, 37)])[None].to(device)
    Models("mistral", device).check(
        lambda model: model(tokens, position_ids=positions, use_cache=False).logits
    )


def test_a_callers_own_additive_mask(device):
    tokens = prompts(device, "none")[0]
    hidden = (torch.rand(3, 1, 70, 70, device=device) < 0.5) & ~torch.eye(70, device=device).bool()
    models = Models("mistral", device)
    models.check(lambda m: m(tokens, attention_mask=(hidden * -1e9).to(m.dtype)).logits)
    with pytest.raises(ValueError, match="must only hide keys, got a bias"):
        models.ours(tokens, attention_mask=hidden * -0.5)


@pytest.mark.parametrize("padding", ["none", "right"])
def test_an_encoder(padding):
    octavo.register_transformers()
    tokens, mask = prompts("cpu", padding)
    model = transformers.BertModel(transformers.BertConfig(**SIZES, attn_implementation="eager"))
    wanted = model.eval()(tokens, attention_mask=mask).last_hidden_state
    model.set_attn_implementation("octavo")
    found = model(tokens, attention_mask=mask).last_hidden_state
    torch.testing.assert_close(found, wanted, rtol=0, atol=5e-5)


def test_a_compiled_model():
    models = Models("gemma2", torch.device("cpu"))
    tokens, mask = prompts("cpu", "left")
    models.ours = torch.compile(models.ours, backend="eager")
    models.check(lambda model: model(tokens, attention_mask=mask).logits[mask])


def test_training_is_refused():
    model = Models("mistral", torch.device("cpu")).ours.requires_grad_()
    tokens = prompts("cpu", "none")[0]
    with pytest.raises(RuntimeError, match="is for inference"):
        model(tokens).logits.sum().backward()
    with pytest.raises(ValueError, match="does not support output_attentions"):
        model(tokens, output_attentions=True)
    model.model.layers[0].self_attn.attention_dropout = 0.1
    with pytest.raises(ValueError, match="does not support dropout"):
        model.train()(tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gemma2", "mistral"])
def test_a_padded_forward_pass_never_waits_and_so_can_be_captured(name):
    model = Models(name, torch.device("cuda")).ours
    tokens, mask = prompts("cuda", "left")
    wanted = model(tokens, attention_mask=mask.flip(0), use_cache=False).logits
    with captured() as graph:
        found = model(tokens, attention_mask=mask, use_cache=False).logits
    mask.copy_(mask.flip(0))
    graph.replay()
    torch.testing.assert_close(
        found[mask], wanted[mask], rtol=0, atol=0.02 * wanted.abs().max().item()
    )


def test_importing_octavo_does_not_import_transformers():
    code = "import octavo, sys; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_sample_in_the_manual(tmp_path):
    Models("mistral", torch.device("cpu")).eager.save_pretrained(tmp_path)
    text = (Path(__file__).parents[2] / "docs/transformers.md").read_text()
    names = {"checkpoint": tmp_path, "tokens": prompts("cpu", "none")[0][:1]}
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], names)
    assert names["model"].config._attn_implementation == "octavo"
    assert names["output"].shape == (1, 90)
