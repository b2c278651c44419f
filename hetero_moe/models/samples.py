"""Small configs for checks on random weights. `selftest` runs each of these models, and each distinct mixer in them.

Heads and routers have the released models' sizes, since vendor kernels are specialised for them. CANN 8.3
documents MLA only from 32 heads on. The indexers choose every key here: rounding would decide their last choices, so
they have a check of their own.
"""

from typing import Any

_COMMON = {
    "vocab_size": 512, "hidden_size": 256, "num_hidden_layers": 2, "max_position_embeddings": 512,
    "num_attention_heads": 8, "moe_intermediate_size": 256, "num_experts_per_tok": 8, "norm_topk_prob": True,
    "intermediate_size": 256, "rms_norm_eps": 1e-6,
}  # fmt: skip

_DEEPSEEK = {
    **_COMMON, "model_type": "deepseek_v3", "q_lora_rank": 256, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64, "v_head_dim": 128, "n_routed_experts": 256, "n_group": 8, "topk_group": 4,
    "num_attention_heads": 32, "n_shared_experts": 1, "first_k_dense_replace": 1, "routed_scaling_factor": 1,
}  # fmt: skip

SAMPLES: dict[str, dict[str, Any]] = {
    "Qwen": {**_COMMON, "model_type": "qwen3_moe", "head_dim": 128, "num_key_value_heads": 2, "num_experts": 16},
    "DeepSeek": _DEEPSEEK,
    "V3.2": {**_DEEPSEEK, "model_type": "deepseek_v32", "index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048},
    "gpt-oss": {
        **_COMMON, "model_type": "gpt_oss", "num_key_value_heads": 1, "num_experts": 16, "num_experts_per_tok": 4,
        "sliding_window": 20,
    },
    "Qwen3.5": {
        **_COMMON, "model_type": "qwen3_5_moe", "head_dim": 256, "num_attention_heads": 4, "num_key_value_heads": 2,
        "num_experts": 16, "shared_expert_intermediate_size": 256, "full_attention_interval": 2,
        "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
    },
}  # fmt: skip
