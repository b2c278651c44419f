"""Which weights a model has: their shapes, their roles, and their names here and on Hugging Face.

Our names are GGUF's, such as `blk.3.attn_q`. A module's tensors add a suffix: `.weight`, `.bias`, `.weight_scale`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

from hetero_moe.weights.config import ModelConfig

PROJECTIONS = ("gate", "up", "down")


class Role(Enum):
    EMBEDDING = auto()
    HEAD = auto()
    VECTOR = auto()  # a norm, or a router's correction bias
    LINEAR = auto()
    EXACT_LINEAR = auto()  # one that quantizers leave alone: routers, and MLA's up-projections
    EXPERTS = auto()


@dataclass(frozen=True)
class Module:
    name: str
    role: Role
    shape: tuple[int, ...]
    hf_name: str = ""  # for experts, with {} for the expert's number
    needs_bias: bool = False
    layer: int | None = None
    # For one rank's share of a layer's experts: where it starts, and of how many.
    first_expert: int = 0
    all_experts: int | None = None


def modules(config: ModelConfig) -> Iterator[Module]:
    table = (config.vocab_size, config.hidden_size)
    yield Module("token_embd", Role.EMBEDDING, table, "model.embed_tokens")
    yield Module("output_norm", Role.VECTOR, (config.hidden_size,), "model.norm")
    if not config.tie_word_embeddings:
        yield Module("output", Role.HEAD, table, "lm_head")
    biased = [*config.family.attention_bias] if config.attention_bias else []
    if config.mlp_bias:
        biased += [f"ffn_{projection}{suffix}" for projection in PROJECTIONS for suffix in ("", "_shexp")]
    for layer in range(config.num_hidden_layers):
        for module in (
            Module("attn_norm", Role.VECTOR, (config.hidden_size,), "input_layernorm"),
            *(_latent_attention(config) if config.kv_lora_rank else _attention(config)),
            Module("ffn_norm", Role.VECTOR, (config.hidden_size,), "post_attention_layernorm"),
            *(_moe(config) if config.has_experts(layer) else _mlp(config, config.intermediate_size, "", "mlp")),
        ):
            name, hf_name = f"blk.{layer}.{module.name}", f"model.layers.{layer}.{module.hf_name}"
            yield replace(module, name=name, hf_name=hf_name, needs_bias=module.name in biased, layer=layer)


def mtp_modules(config: ModelConfig) -> Iterator[Module]:
    """The first multi-token prediction layer: one more layer, and what joins it to the model's embedding and head."""
    layer, hidden = config.num_hidden_layers, config.hidden_size
    yield from (
        each for each in modules(config.model_copy(update={"num_hidden_layers": layer + 1})) if each.layer == layer
    )
    for hf_name in ("enorm", "hnorm", "eh_proj", "shared_head.norm"):
        role, shape = (Role.EXACT_LINEAR, (hidden, 2 * hidden)) if hf_name == "eh_proj" else (Role.VECTOR, (hidden,))
        name = f"blk.{layer}.nextn.{hf_name.replace('.', '_')}"
        yield Module(name, role, shape, f"model.layers.{layer}.{hf_name}", layer=layer)


def _attention(config: ModelConfig) -> Iterator[Module]:
    hidden = config.hidden_size
    queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    for x, rows in (("q", queries), ("k", keys), ("v", keys)):
        yield Module(f"attn_{x}", Role.LINEAR, (rows, hidden), f"self_attn.{x}_proj")
        if config.use_qk_norm and x != "v":
            yield Module(f"attn_{x}_norm", Role.VECTOR, (config.head_dim,), f"self_attn.{x}_norm")
    yield Module("attn_output", Role.LINEAR, (hidden, queries), "self_attn.o_proj")


def _latent_attention(config: ModelConfig) -> Iterator[Module]:
    hidden, heads, latent = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
    queries = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim)
    if rank := config.q_lora_rank:
        yield Module("attn_q_a", Role.LINEAR, (rank, hidden), "self_attn.q_a_proj")
        yield Module("attn_q_a_norm", Role.VECTOR, (rank,), "self_attn.q_a_layernorm")
        yield Module("attn_q_b", Role.LINEAR, (queries, rank), "self_attn.q_b_proj")
    else:
        yield Module("attn_q", Role.LINEAR, (queries, hidden), "self_attn.q_proj")
    yield Module(
        "attn_kv_a_mqa", Role.LINEAR, (latent + config.qk_rope_head_dim, hidden), "self_attn.kv_a_proj_with_mqa"
    )
    yield Module("attn_kv_a_norm", Role.VECTOR, (latent,), "self_attn.kv_a_layernorm")
    expanded = heads * (config.qk_nope_head_dim + config.v_head_dim)
    yield Module("attn_kv_b", Role.EXACT_LINEAR, (expanded, latent), "self_attn.kv_b_proj")
    yield Module("attn_output", Role.LINEAR, (hidden, heads * config.v_head_dim), "self_attn.o_proj")


def _shape(config: ModelConfig, projection: str, size: int) -> tuple[int, int]:
    return (config.hidden_size, size) if projection == "down" else (size, config.hidden_size)


def _mlp(config: ModelConfig, size: int, suffix: str, hf_name: str) -> Iterator[Module]:
    for x in PROJECTIONS:
        yield Module(f"ffn_{x}{suffix}", Role.LINEAR, _shape(config, x, size), f"{hf_name}.{x}_proj")


def _moe(config: ModelConfig) -> Iterator[Module]:
    family, experts = config.family, config.num_experts
    yield Module("ffn_gate_inp", Role.EXACT_LINEAR, (experts, config.hidden_size), family.router)
    if config.topk_method == "noaux_tc":
        yield Module("exp_probs_b", Role.VECTOR, (experts,), f"{family.router}.e_score_correction_bias")
    for x, hf_name in zip(PROJECTIONS, family.projections, strict=True):
        shape = (experts, *_shape(config, x, config.expert_size))
        yield Module(f"ffn_{x}_exps", Role.EXPERTS, shape, f"{family.experts}.{{}}.{hf_name}")
    if config.shared_size:
        yield from _mlp(config, config.shared_size, "_shexp", family.shared)
        if config.gated_shared_expert:
            yield Module("ffn_gate_inp_shexp", Role.EXACT_LINEAR, (1, config.hidden_size), f"{family.shared}_gate")


def split_kv_b(config: ModelConfig, layer: int | None) -> tuple[Module, Module]:
    """The halves of `attn_kv_b`, one matrix a head: queries to latents (so transposed), and latents to values."""
    heads, latent = config.num_attention_heads, config.kv_lora_rank
    return (
        Module(f"blk.{layer}.attn_k_b", Role.EXACT_LINEAR, (heads, latent, config.qk_nope_head_dim), layer=layer),
        Module(f"blk.{layer}.attn_v_b", Role.EXACT_LINEAR, (heads, config.v_head_dim, latent), layer=layer),
    )


def adapters(config: ModelConfig) -> Iterator[Module]:
    """What a merged folder may add, to give a GGUF's experts their own input inside a smoothed or rotated model."""
    hidden = config.hidden_size
    for name in ("experts_in", "experts_out"):
        yield Module(name, Role.EXACT_LINEAR, (hidden, hidden))
    for layer in filter(config.has_experts, range(config.num_hidden_layers)):
        yield Module(f"blk.{layer}.ffn_exps_norm", Role.VECTOR, (hidden,), layer=layer)
