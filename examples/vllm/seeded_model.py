"""Writes a Qwen3 with seeded weights and a toy tokenizer, so that a GPU machine needs no download.

vLLM's own dummy weights are all within 0.001, the norms too, which would make the output blind to the KV cache.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file  # type: ignore[import-not-found, unused-ignore]
from tokenizers import Tokenizer, models, pre_tokenizers  # type: ignore[import-not-found, import-untyped, unused-ignore]

VOCABULARY = 32000


class Sizes(NamedTuple):
    """By their names in config.json."""

    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.num_hidden_layers * self.num_key_value_heads * self.head_dim


KV_OF_QWEN3_8B = Sizes(36, 2048, 4096, 32, 8, 128)  # 144 KiB a token.
TINY = Sizes(2, 128, 128, 2, 1, 64)


def _weights(sizes: Sizes) -> dict[str, Any]:
    layers, hidden, inner, heads, kv_heads, head = sizes
    generator = torch.Generator().manual_seed(0)

    def linear(rows: int, columns: int, gain: float = 1) -> Any:
        return torch.randn(rows, columns, generator=generator).mul_(gain / columns**0.5).bfloat16()

    def norm(size: int, gain: float = 1) -> Any:
        return torch.full((size,), gain, dtype=torch.bfloat16)

    weights = {"model.embed_tokens": linear(VOCABULARY, hidden, hidden**0.5), "model.norm": norm(hidden)}
    weights["lm_head"] = linear(VOCABULARY, hidden, 3)
    for number in range(layers):
        layer = {
            "input_layernorm": norm(hidden),
            "post_attention_layernorm": norm(hidden),
            "self_attn.q_norm": norm(head, 1.625),  # So that attention picks some tokens over the others.
            "self_attn.k_norm": norm(head, 1.625),
            "self_attn.q_proj": linear(heads * head, hidden),
            "self_attn.k_proj": linear(kv_heads * head, hidden),
            "self_attn.v_proj": linear(kv_heads * head, hidden),
            "self_attn.o_proj": linear(hidden, heads * head, 0.5),
            "mlp.gate_proj": linear(inner, hidden),
            "mlp.up_proj": linear(inner, hidden),
            "mlp.down_proj": linear(hidden, inner, 0.5),
        }
        weights |= {f"model.layers.{number}.{name}": tensor for name, tensor in layer.items()}
    return {f"{name}.weight": tensor for name, tensor in weights.items()}


def write(folder: Path, sizes: Sizes) -> None:
    config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        **sizes._asdict(),
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({f"t{number}": number for number in range(VOCABULARY)}, unk_token="t2"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "t1"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    save_file(_weights(sizes), folder / "model.safetensors")
