"""A Llama checkpoint's weights and forward pass. The caller supplies attention."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu
from transformers import AutoConfig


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
        self.theta = config.rope_parameters["rope_theta"]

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

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        steps = torch.arange(0, self.head_dim, 2, device=x.device) / self.head_dim
        angles = positions[:, None, None] * self.theta**-steps
        a, b = x.float().chunk(2, -1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

    def logits(
        self, tokens: Tensor, attend: Callable[[int, Tensor, Tensor, Tensor], Tensor], rows: Tensor
    ) -> Tensor:
        """The logits after `tokens[rows]`. `attend` gets a layer's index and its q, k and v."""
        heads = [self.num_qo_heads, self.num_kv_heads, self.num_kv_heads]
        x = self.embedding[tokens]
        for i, layer in enumerate(self.layers):
            qkv = linear(rms_norm(x, x.shape[1:], layer["attention_norm"], self.eps), layer["qkv"])
            q, k, v = qkv.view(len(x), -1, self.head_dim).split(heads, 1)
            x = x + linear(attend(i, q, k, v).flatten(1), layer["o"])
            normed = rms_norm(x, x.shape[1:], layer["mlp_norm"], self.eps)
            gate, up = linear(normed, layer["gate_up"]).chunk(2, -1)
            x = x + linear(silu(gate) * up, layer["down"])
        return linear(rms_norm(x[rows], x.shape[1:], self.final_norm, self.eps), self.head)
