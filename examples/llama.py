"""A Llama checkpoint's weights and forward pass. The caller supplies attention."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import linear
from transformers import AutoConfig

import octavo


def rotary_of(rope: dict[str, Any]) -> octavo.Rotary:
    if rope["rope_type"] not in ("default", "linear", "llama3"):
        raise ValueError(f"this example has no {rope['rope_type']} RoPE")
    rotary = octavo.Rotary(theta=rope["rope_theta"], scale=rope.get("factor", 1.0))
    if rope["rope_type"] == "llama3":
        context = rope["original_max_position_embeddings"]
        rotary.llama3 = rope["low_freq_factor"], rope["high_freq_factor"], context
    return rotary


class Llama:
    def __init__(self, name: str, device: torch.device, dtype: torch.dtype) -> None:
        """`name` is a folder or a repository on the Hugging Face hub."""
        if not Path(name).is_dir():
            name = snapshot_download(name, allow_patterns=["*.json", "model*.safetensors"])
        config = AutoConfig.from_pretrained(name)
        if config.model_type != "llama" or config.hidden_act != "silu":
            raise ValueError(f"{name} is no Llama: {config.model_type} with {config.hidden_act}")
        if config.attention_bias or config.mlp_bias:
            raise ValueError(f"{name} has biases, which this example leaves out")
        self.num_qo_heads: int = config.num_attention_heads
        self.num_kv_heads: int = config.num_key_value_heads
        self.head_dim: int = config.head_dim
        self.eps: float = config.rms_norm_eps
        stop = config.eos_token_id
        self.stop_tokens: list[int] = stop if isinstance(stop, list) else [stop]
        self.rotary = rotary_of(config.rope_parameters)

        weights: dict[str, Tensor] = {}
        for file in Path(name).glob("model*.safetensors"):
            weights |= load_file(file)

        def take(prefix: str, *names: str) -> Tensor:
            stacked = torch.cat([weights.pop(f"{prefix}{name}.weight") for name in names])
            return stacked.to(device, dtype)

        self.embedding = take("model.", "embed_tokens")
        self.head = self.embedding if config.tie_word_embeddings else take("", "lm_head")
        self.final_norm = take("model.", "norm")
        self.layers = [
            {
                "attention_norm": take(prefix, "input_layernorm"),
                "qkv": take(prefix + "self_attn.", "q_proj", "k_proj", "v_proj"),
                "o": take(prefix + "self_attn.", "o_proj"),
                "mlp_norm": take(prefix, "post_attention_layernorm"),
                "gate_up": take(prefix + "mlp.", "gate_proj", "up_proj"),
                "down": take(prefix + "mlp.", "down_proj"),
            }
            for prefix in (f"model.layers.{i}." for i in range(config.num_hidden_layers))
        ]

    def new_cache(self, num_pages: int, page_size: int) -> Tensor:
        """[layer, page, K or V, token, head, dim]. Unused slots may hold anything."""
        page = (2, page_size, self.num_kv_heads, self.head_dim)
        return self.embedding.new_empty(len(self.layers), num_pages, *page)

    def logits(
        self, tokens: Tensor, attend: Callable[[int, Tensor, Tensor, Tensor], Tensor], rows: Tensor
    ) -> Tensor:
        """The logits after `tokens[rows]`. `attend` gets a layer's index and its q, k and v."""
        heads = [self.num_qo_heads, self.num_kv_heads, self.num_kv_heads]
        x = self.embedding[tokens]
        # Each norm first adds the last block's output, x, to this.
        residual = torch.zeros_like(x)
        for i, layer in enumerate(self.layers):
            x = octavo.rms_norm(x, layer["attention_norm"], eps=self.eps, residual=residual)
            q, k, v = linear(x, layer["qkv"]).view(len(x), -1, self.head_dim).split(heads, 1)
            x = linear(attend(i, q, k, v).flatten(1), layer["o"])
            x = octavo.rms_norm(x, layer["mlp_norm"], eps=self.eps, residual=residual)
            x = linear(octavo.silu_and_mul(linear(x, layer["gate_up"])), layer["down"])
        x = octavo.rms_norm(x[rows], self.final_norm, eps=self.eps, residual=residual[rows])
        return linear(x, self.head)
