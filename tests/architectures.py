"""A small transformers config for each architecture. Heads have their real sizes, which the NPU's ops insist on."""

_COMMON = {
    "vocab_size": 331,  # larger than the tokenizer's, and not a whole number of tiles
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
_YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 32.0, "original_max_position_embeddings": 128}
_LLAMA3 = {**_YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_GROUPED = {
    "n_routed_experts": 16,
    "num_experts_per_tok": 4,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 2,
    "moe_intermediate_size": 256,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
}
_DEEPSEEK = {
    **_GROUPED,
    "num_attention_heads": 2,
    "kv_lora_rank": 512,
    "q_lora_rank": 256,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_parameters": {**_YARN, "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
}
# Budgets and windows are far shorter than the tests' texts, since within them dense attention would pass too.
_SPARSE = {**_DEEPSEEK, "index_n_heads": 16, "index_head_dim": 128, "index_topk": 8}
_QWEN_MOE = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 256}
_V2_YARN = {**_DEEPSEEK["rope_parameters"], "mscale": 0.707, "mscale_all_dim": 0.707}

_HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 256,
    "num_attention_heads": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,  # with 4, tiling the heads would be its own inverse
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
_HYBRID_MOE = {**_HYBRID, **_QWEN_MOE, "shared_expert_intermediate_size": 256}
_KDA = {
    **_DEEPSEEK,
    "num_key_value_heads": 2,
    "n_group": 1,
    "topk_group": 1,
    "layer_types": _HYBRID["layer_types"],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "linear_num_heads": 2,
}
del _KDA["rope_parameters"], _KDA["first_k_dense_replace"], _KDA["n_routed_experts"]

_OWN = {
    "granitemoe": {
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "attention_multiplier": 0.1,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 0.7,
        "rope_theta": 50000.0,
        "tie_word_embeddings": True,
    },
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v2": {
        **_DEEPSEEK,
        "q_lora_rank": None,
        "topk_method": "group_limited_greedy",
        "rope_parameters": _V2_YARN,
    },
    "glm4_moe": {**_GROUPED, "head_dim": 128, "attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": {
        **_DEEPSEEK,
        "num_attention_heads": 6,  # like the release's 20, it is no power of two
        "num_key_value_heads": 6,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "n_group": 1,
        "topk_group": 1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    },
    "deepseek_v32": _SPARSE,
    "glm_moe_dsa": {
        **_SPARSE,
        "indexer_types": ["full", "shared", "full"],
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "n_group": 1,
        "topk_group": 1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    },
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 3, "sliding_window": 20},
    "minimax_m2": {"num_local_experts": 16, "num_experts_per_tok": 4, "head_dim": 128, "rotary_dim": 64},
    "qwen3_moe": {**_QWEN_MOE, "head_dim": 128, "norm_topk_prob": True, "rope_theta": 1e6},
    "qwen2_moe": {**_QWEN_MOE, "num_attention_heads": 2, "shared_expert_intermediate_size": 512},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2, "head_dim": 128},
    "qwen2": {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 128, "rope_parameters": _YARN},
    "qwen3_next": _HYBRID_MOE,
    "qwen3_5": {**_HYBRID, "model_type": "qwen3_5_text"},
    "qwen3_5_moe": {**_HYBRID_MOE, "model_type": "qwen3_5_moe_text"},
    "qwen4_exp": {
        **_HYBRID_MOE,
        "model_type": "qwen4_exp_text",
        "output_gate_type": "sigmoid",
        "hc_lowrank": 64,
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [3],
        "ple_embed_dim": 512,
        "ngram_vocab_size_base": 100,
        "split_ngram_parts": 4,
        "eos_token_id": 14,  # the tests' text has it, so that n-grams start again
    },
    "kimi_linear": {**_KDA, "q_lora_rank": None, "num_experts": 16},
    "glm5_next": {
        **_KDA,
        "model_type": "glm5_next_text",
        "qk_rope_head_dim": 0,
        "n_routed_experts": 16,
        "index_n_heads": 16,
        "index_topk": 16,
        "index_kpool": 4,
        "swiglu_limit": 1.5,
    },
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "q_lora_rank": 256,
        "o_groups": 2,
        "o_lora_rank": 256,
        "index_n_heads": 16,
        "index_topk": 4,
        "sliding_window": 20,
        "compress_ratios": [0, 4, 128],
        "num_hash_layers": 1,
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 256,
        "swiglu_limit": 1.5,
        "rope_parameters": {key: value for key, value in _YARN.items() if key != "rope_theta"},
    },
    "llama": {"head_dim": 128, "rope_parameters": _LLAMA3},
}
SETTINGS = {name: {"model_type": name, **_COMMON, **own} for name, own in _OWN.items()}
