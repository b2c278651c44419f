"""The supported architectures. A family is which keys of config.json it reads, and how it names its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    keys: tuple[str, ...]  # those that transformers applies to it, under ModelConfig's names
    fixed: Mapping[str, Any] = field(default_factory=dict)  # what its code does, whatever the config says
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of switches that are on unless the config says no
    attention_bias: tuple[str, ...] = ("attn_q", "attn_k", "attn_v", "attn_output")  # what that setting gives a bias
    router: str = "mlp.gate"
    experts: str = "mlp.experts"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")  # of one expert
    fused: tuple[str, str] = ("gate_up_proj", "down_proj")  # of all experts, where a checkpoint stacks them
    shared: str = "mlp.shared_experts"


_COMMON = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_nextn_predict_layers",
    "num_attention_heads", "max_position_embeddings", "rms_norm_eps", "tie_word_embeddings", "hidden_act",
)  # fmt: skip
_GQA = (*_COMMON, "num_key_value_heads", "head_dim")
_MLA = (*_COMMON, "attention_bias", "kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_WINDOW = ("use_sliding_window", "sliding_window")
_MOE = ("num_experts", "num_experts_per_tok")
_QWEN_MOE = (*_MOE, "moe_intermediate_size", "norm_topk_prob", "decoder_sparse_step", "mlp_only_layers")
_DEEPSEEK_MOE = (
    *_MOE, "moe_intermediate_size", "n_shared_experts", "first_k_dense_replace", "n_group", "topk_group",
    "routed_scaling_factor",
)  # fmt: skip
_MULTIPLIERS = ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")

_QKV = ("attn_q", "attn_k", "attn_v")
_LATENT = ("attn_q_a", "attn_kv_a_mqa", "attn_output")
_SIGMOID = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_DEEPSEEK_V3 = Family(
    keys=(*_MLA, *_DEEPSEEK_MOE, "norm_topk_prob", "rope_interleave"),
    fixed=_SIGMOID,
    defaults={"norm_topk_prob": True, "rope_interleave": True},
    attention_bias=_LATENT,
)

FAMILIES = {
    "deepseek_v2": Family(
        keys=(*_MLA, *_DEEPSEEK_MOE, "topk_method", "mlp_bias"),
        fixed={"rope_interleave": True},
        attention_bias=_LATENT,
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "kimi_k2": _DEEPSEEK_V3,
    "glm4_moe": Family(
        keys=(*_GQA, *_DEEPSEEK_MOE, "norm_topk_prob", "attention_bias", "use_qk_norm", "partial_rotary_factor"),
        fixed=_SIGMOID,
        defaults={"norm_topk_prob": True, "partial_rotary_factor": 0.5},
        attention_bias=_QKV,
    ),
    "qwen2": Family(keys=(*_GQA, *_WINDOW), fixed={"attention_bias": True}, attention_bias=_QKV),
    "qwen2_moe": Family(
        keys=(*_GQA, *_WINDOW, *_QWEN_MOE, "attention_bias", "shared_expert_intermediate_size"),
        fixed={"gated_shared_expert": True},
        defaults={"attention_bias": True},
        attention_bias=_QKV,
        shared="mlp.shared_expert",
    ),
    "qwen3": Family(keys=(*_GQA, *_WINDOW, "attention_bias"), fixed={"use_qk_norm": True}, defaults={"head_dim": 128}),
    "qwen3_moe": Family(keys=(*_GQA, *_WINDOW, *_QWEN_MOE, "attention_bias"), fixed={"use_qk_norm": True}),
    "llama": Family(keys=(*_GQA, "attention_bias", "mlp_bias")),
    "mixtral": Family(
        keys=(*_GQA, *_MOE, "sliding_window"),
        fixed={"norm_topk_prob": True, "use_sliding_window": True},
        defaults={"rope_theta": 1e6},
        router="block_sparse_moe.gate",
        experts="block_sparse_moe.experts",
        projections=("w1", "w3", "w2"),
    ),
    "granitemoe": Family(
        keys=(*_GQA, *_MOE, *_MULTIPLIERS, "attention_bias"),
        fixed={"norm_topk_prob": True},
        defaults={"attention_multiplier": 1},
        router="block_sparse_moe.router.layer",
        experts="block_sparse_moe",
        fused=("input_linear", "output_linear"),
    ),
}
