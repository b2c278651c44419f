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
_QWEN_HYBRID = {
    **_COMMON, "model_type": "qwen3_5_moe", "head_dim": 256, "num_attention_heads": 4, "num_key_value_heads": 2,
    "num_experts": 16, "shared_expert_intermediate_size": 256, "full_attention_interval": 2,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4, "partial_rotary_factor": 0.25,
}  # fmt: skip
_INDEXER = {"index_n_heads": 4, "index_head_dim": 128, "index_topk": 512}

SAMPLES: dict[str, dict[str, Any]] = {
    "Qwen": {**_COMMON, "model_type": "qwen3_moe", "head_dim": 128, "num_key_value_heads": 2, "num_experts": 16},
    "DeepSeek": _DEEPSEEK,
    "V3.2": {**_DEEPSEEK, "model_type": "deepseek_v32", "index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048},
    "gpt-oss": {
        **_COMMON, "model_type": "gpt_oss", "num_key_value_heads": 1, "num_experts": 16, "num_experts_per_tok": 4,
        "sliding_window": 20,
    },
    "Qwen3.5": _QWEN_HYBRID,
    "Flash-Next": {
        **_QWEN_HYBRID, "model_type": "qwen4_exp", "output_gate_type": "sigmoid", "hc_lowrank": 64,
        "indexer_n_heads": 4, "indexer_head_dim": 128, "indexer_budget": 512, "indexer_compress_ratio": 4,
        "ple_layer_ids": [1], "ngram_vocab_size_base": 100, "eos_token_id": 0,
    },
    "GLM-5.3": {
        **_DEEPSEEK, **_INDEXER, "model_type": "glm5_next", "num_attention_heads": 4, "qk_rope_head_dim": 0,
        "index_kpool": 4, "layer_types": ["linear_attention", "full_attention"], "linear_num_heads": 2,
        "linear_head_dim": 128, "linear_conv_kernel_dim": 4,
    },
    "V4": {
        **_COMMON, **_INDEXER, "model_type": "deepseek_v4", "num_attention_heads": 4, "num_key_value_heads": 1,
        "q_lora_rank": 256, "o_groups": 2, "o_lora_rank": 128, "compress_ratios": [4, 128], "num_hash_layers": 1,
        "n_routed_experts": 16, "routed_scaling_factor": 1, "sliding_window": 20,
    },
}  # fmt: skip
