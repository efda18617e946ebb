"""A DeepSeek-V3 attention layer from transformers, served by Octavo's prefill and decode."""

import copy

import pytest
import torch

import octavo
from attention.reference import offsets

transformers = pytest.importorskip("transformers")
modeling = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")

HIDDEN, HEADS, NOPE, ROPE, LATENT, PAGE_SIZE = 256, 16, 128, 64, 512, 16
# New tokens of two sequences: their prompts, a chunk over the cached prefix, decode, and drafts.
STEPS = [[70, 33], [20, 5], [1, 1], [1, 1], [3, 2]]


def seeded_layer():
    """DeepSeek-V3's head sizes and YaRN, in a narrow model. Every weight is exact in bfloat16."""
    yarn = {"factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0}
    config = transformers.DeepseekV3Config(
        hidden_size=HIDDEN,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        q_lora_rank=192,
        max_position_embeddings=40 * 4096,
        rope_parameters={"rope_type": "yarn", "rope_theta": 1e4, "beta_slow": 1.0, **yarn}
        | {"original_max_position_embeddings": 4096},
        attn_implementation="eager",
    )
    layer = modeling.DeepseekV3Attention(config, 0).eval().requires_grad_(False)
    for weight in layer.parameters():
        values = torch.randn_like(weight)
        values = values * weight.shape[1] ** -0.5 if weight.ndim == 2 else 1 + 0.1 * values
        weight.copy_(values.bfloat16())
    return layer, modeling.DeepseekV3RotaryEmbedding(config)


def their_output(layer, angles, x):
    layer = copy.deepcopy(layer).to(x)
    mask = torch.full((len(x), len(x)), -torch.inf).triu(1).to(x)
    angles = [part[:, : len(x)].to(x) for part in angles]
    return layer(x[None], angles, mask[None, None])[0][0]


class Served:
    """The layer as an engine runs it. torch does the projections."""

    def __init__(self, layer, angles, like):
        self.layer = copy.deepcopy(layer).to(like)
        table = torch.cat([part[0, :, : ROPE // 2] for part in angles], 1).to(like.device)
        self.rotary = octavo.Rotary(table=table, interleaved=True)
        self.cache = like.new_full((16, PAGE_SIZE, LATENT + ROPE), torch.nan)
        self.table = torch.randperm(16, device=like.device).view(2, 8)
        self.lengths = torch.zeros(2, dtype=torch.int64, device=like.device)
        self.mla = octavo.MLA(
            num_heads=HEADS, page_size=PAGE_SIZE, max_requests=2, device=like.device
        )

    def step(self, x, counts, is_prompt):
        layer = self.layer
        indptr = torch.from_numpy(offsets(counts)).to(x.device)
        self.lengths += indptr.diff()
        requests, positions = octavo.token_positions(indptr, self.lengths, len(x))
        q = layer.q_b_proj(octavo.rms_norm(layer.q_a_proj(x), layer.q_a_layernorm.weight))
        q = q.unflatten(1, (HEADS, NOPE + ROPE))
        q_nope, q_rope = q.split(NOPE, 2)
        latent, k_rope = layer.kv_a_proj_with_mqa(x).split(LATENT, 1)
        latent = octavo.rms_norm(latent, layer.kv_a_layernorm.weight)
        turned = q_rope, k_rope[:, None]
        octavo.rope(*turned, positions, self.rotary, out=turned)
        places = {"batch_indices": requests, "positions": positions, "page_table": self.table}
        octavo.append_mla(latent, k_rope, self.cache, **places)

        if is_prompt:
            k_nope, v = layer.kv_b_proj(latent).unflatten(1, (HEADS, -1)).split(NOPE, 2)
            k = octavo.concat_mla_keys(k_nope, k_rope)
            out = octavo.attend(
                q, (k, v), indptr, kv_indptr=indptr, causal=True, scale=layer.scaling
            )
        else:
            to_keys, to_values = layer.kv_b_proj.weight.unflatten(0, (HEADS, -1)).split(NOPE, 1)
            q_latent = torch.einsum("thd,hdl->thl", q_nope, to_keys)
            self.mla.plan(indptr, self.lengths, self.table, causal=True)
            mixed = self.mla.run((q_latent, q_rope), self.cache, scale=layer.scaling)
            out = torch.einsum("thl,hdl->thd", mixed, to_values)
        return layer.o_proj(out.flatten(1))


def compare(device, dtype):
    """Each token's error against float64 may be twice the worst of transformers' own in `dtype`."""
    layer, embedding = seeded_layer()
    angles = embedding(torch.zeros(1), torch.arange(128)[None])
    counts_of = list(zip(*STEPS, strict=True))
    inputs = [torch.randn(sum(counts), HIDDEN).bfloat16().to(device, dtype) for counts in counts_of]
    served = Served(layer, angles, inputs[0])
    chunks = zip(*(x.split(c) for x, c in zip(inputs, counts_of, strict=True)), strict=True)
    steps = [
        served.step(torch.cat(chunk), counts, i == 0).split(counts)
        for i, (chunk, counts) in enumerate(zip(chunks, STEPS, strict=True))
    ]
    for x, parts in zip(inputs, zip(*steps, strict=True), strict=True):
        exact = their_output(layer, angles, x.double())
        ours, theirs = (
            (out - exact).norm(dim=1) / exact.norm(dim=1)
            for out in (torch.cat(parts), their_output(layer, angles, x))
        )
        assert theirs.max() < 32 * torch.finfo(dtype).eps
        assert (ours < 2 * theirs.max()).all(), (ours.max(), theirs.max())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_prefill_then_decode(backend, dtype):
    compare(backend, dtype)


def test_in_float32():
    compare("cpu", torch.float32)
