"""The supported architectures. A family is only what its config.json leaves unsaid, and how it names its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any] = field(default_factory=dict)  # as in transformers, under ModelConfig's names
    attention_bias: tuple[str, ...] = ("attn_q", "attn_k", "attn_v", "attn_output")  # what that setting gives a bias
    router: str = "mlp.gate"
    experts: str = "mlp.experts"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")  # of one expert
    fused: tuple[str, str] = ("gate_up_proj", "down_proj")  # of all experts, where a checkpoint stacks them
    shared: str = "mlp.shared_experts"


_QKV = ("attn_q", "attn_k", "attn_v")
_LATENT = ("attn_q_a", "attn_kv_a_mqa", "attn_output")
_SIGMOID = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True}
_DEEPSEEK_V3 = Family(_SIGMOID, _LATENT)

FAMILIES = {
    "deepseek_v2": Family({}, _LATENT),
    "deepseek_v3": _DEEPSEEK_V3,
    "kimi_k2": _DEEPSEEK_V3,
    "glm4_moe": Family({**_SIGMOID, "partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5}, _QKV),
    "qwen2": Family({"attention_bias": True}, _QKV),
    "qwen2_moe": Family({"attention_bias": True, "gated_shared_expert": True}, _QKV, shared="mlp.shared_expert"),
    "qwen3": Family({"use_qk_norm": True, "head_dim": 128}),
    "qwen3_moe": Family({"use_qk_norm": True}),
    "llama": Family(),
    "mixtral": Family(
        {"norm_topk_prob": True, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "use_sliding_window": True},
        router="block_sparse_moe.gate",
        experts="block_sparse_moe.experts",
        projections=("w1", "w3", "w2"),
    ),
    "granitemoe": Family(
        {"norm_topk_prob": True, "attention_multiplier": 1},
        router="block_sparse_moe.router.layer",
        experts="block_sparse_moe",
        fused=("input_linear", "output_linear"),
    ),
}
