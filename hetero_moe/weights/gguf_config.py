"""GGUF metadata as a model config."""

import logging
from typing import Any

from hetero_moe.errors import InputError
from hetero_moe.weights.config import ModelConfig, parse_config
from hetero_moe.weights.gguf_file import Gguf

log = logging.getLogger(__name__)

_FAMILIES = {
    "deepseek2": "deepseek_v2",
    "glm4moe": "glm4_moe",
    "qwen2": "qwen2",
    "qwen2moe": "qwen2_moe",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "llama": "llama",
    "granitemoe": "granitemoe",
}
# Keys, after the architecture's prefix, and their names in config.json.
_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "nextn_predict_layers": "num_nextn_predict_layers",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "leading_dense_block_count": "first_k_dense_replace",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
}
_ROPE_KEYS = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_truncate": "truncate",
}
# Older converters dropped DeepSeek's expert groups. The releases that have any are told apart by their experts.
_RELEASED_GROUPS = {("deepseek_v2", 160): (8, 3), ("deepseek_v3", 256): (8, 4)}
_SIGMOID = 2


def config_from_gguf(gguf: Gguf) -> ModelConfig:
    origin, tensors = gguf.files[0], gguf.tensors
    architecture = gguf.metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in _FAMILIES:
        raise InputError(f"{origin}: the architecture {architecture!r} is not supported ({', '.join(_FAMILIES)} are)")

    def number(key: str) -> Any:
        value = gguf.metadata.get(f"{architecture}.{key}")
        if not isinstance(value, int | float | None):
            raise InputError(f"{origin}: {architecture}.{key} is not a single number")
        return value

    raw = {name: number(key) for key, name in _KEYS.items()}
    rope = {name: number(key) for key, name in _ROPE_KEYS.items()}
    if (scaling := gguf.metadata.get(f"{architecture}.rope.scaling.type")) != "none":
        rope["rope_type"] = scaling
    if (divisors := tensors.get("rope_freqs.weight")) and divisors.type == "F32" and divisors.nbytes < 1 << 16:
        rope["divisors"] = divisors.floats().tolist()
    raw |= {
        "model_type": "mixtral" if architecture == "llama" and raw["num_experts"] else _FAMILIES[architecture],
        "num_hidden_layers": (number("block_count") or 0) - (raw["num_nextn_predict_layers"] or 0),
        "vocab_size": tensors["token_embd.weight"].shape[0] if "token_embd.weight" in tensors else None,
        "tie_word_embeddings": "output.weight" not in tensors,
        "rope_parameters": rope,
    }
    if architecture == "qwen3moe":
        raw["norm_topk_prob"] = True
    if architecture == "glm4moe":
        raw["use_qk_norm"] = "blk.0.attn_q_norm.weight" in tensors
        if (turned := number("rope.dimension_count")) and raw["head_dim"]:
            rope["partial_rotary_factor"] = turned / raw["head_dim"]
    if architecture == "deepseek2":
        # Newer files describe the absorbed form, and keep the heads' real sizes under *_mla.
        raw["qk_rope_head_dim"] = number("rope.dimension_count") or 0
        raw["qk_nope_head_dim"] = (number("attention.key_length_mla") or raw["head_dim"] or 0) - raw["qk_rope_head_dim"]
        raw["v_head_dim"] = number("attention.value_length_mla") or number("attention.value_length")
        raw["norm_topk_prob"] = bool(raw["norm_topk_prob"])
        rope["mscale"] = rope["mscale_all_dim"] = 10 * (number("rope.scaling.yarn_log_multiplier") or 0)
        # The bias gives V3 away even where the converter, finding no scoring_func, left the gating out.
        if number("expert_gating_func") == _SIGMOID or any(name.endswith("exp_probs_b.bias") for name in tensors):
            raw["model_type"] = "deepseek_v3"
        else:
            raw["topk_method"] = "group_limited_greedy"
        if raw["n_group"] is None and (groups := _RELEASED_GROUPS.get((raw["model_type"], raw["num_experts"]))):
            log.warning("%s records no expert groups; routing among %d of %d, as DeepSeek does", origin, *groups[::-1])
            raw["n_group"], raw["topk_group"] = groups
    return parse_config(raw, origin)
