"""Which weights a model has: their shapes, their roles, and their names here and on Hugging Face.

Our names are GGUF's, such as `blk.3.attn_q`. A module's tensors add a suffix: `.weight`, `.bias`, `.weight_scale`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from hetero_moe.weights.config import ModelConfig


class Role(Enum):
    EMBEDDING = auto()
    HEAD = auto()
    NORM = auto()
    LINEAR = auto()
    ROUTER = auto()
    EXPERTS = auto()


@dataclass(frozen=True)
class Module:
    name: str
    role: Role
    shape: tuple[int, ...]
    hf_name: str
    half: int | None = None  # which half of each expert's rows, where the checkpoint fuses gate and up
    needs_bias: bool = False
    layer: int | None = None


def modules(config: ModelConfig) -> Iterator[Module]:
    table = (config.vocab_size, config.hidden_size)
    yield Module("token_embd", Role.EMBEDDING, table, "model.embed_tokens")
    yield Module("output_norm", Role.NORM, (config.hidden_size,), "model.norm")
    if not config.tie_word_embeddings:
        yield Module("output", Role.HEAD, table, "lm_head")
    for layer in range(config.num_hidden_layers):
        yield from _layer(config, layer)


def _layer(config: ModelConfig, layer: int) -> Iterator[Module]:
    def module(name: str, role: Role, shape: tuple[int, ...], hf_name: str, half: int | None = None) -> Module:
        needs_bias = role is Role.LINEAR and config.attention_bias
        return Module(f"blk.{layer}.{name}", role, shape, f"model.layers.{layer}.{hf_name}", half, needs_bias, layer)

    hidden, inner, experts = config.hidden_size, config.intermediate_size, config.num_local_experts
    queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    yield module("attn_norm", Role.NORM, (hidden,), "input_layernorm")
    yield module("attn_q", Role.LINEAR, (queries, hidden), "self_attn.q_proj")
    yield module("attn_k", Role.LINEAR, (keys, hidden), "self_attn.k_proj")
    yield module("attn_v", Role.LINEAR, (keys, hidden), "self_attn.v_proj")
    yield module("attn_output", Role.LINEAR, (hidden, queries), "self_attn.o_proj")
    yield module("ffn_norm", Role.NORM, (hidden,), "post_attention_layernorm")
    yield module("ffn_gate_inp", Role.ROUTER, (experts, hidden), "block_sparse_moe.router.layer")
    yield module("ffn_gate_exps", Role.EXPERTS, (experts, inner, hidden), "block_sparse_moe.input_linear", half=0)
    yield module("ffn_up_exps", Role.EXPERTS, (experts, inner, hidden), "block_sparse_moe.input_linear", half=1)
    yield module("ffn_down_exps", Role.EXPERTS, (experts, hidden, inner), "block_sparse_moe.output_linear")
