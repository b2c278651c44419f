"""GGUF metadata as a model's spec."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from hetero_moe.errors import InputError, UnsupportedError
from hetero_moe.models.families import FAMILIES, build_spec
from hetero_moe.models.hf_config import NO_OVERRIDES, Overrides, overridden_values
from hetero_moe.models.spec import ModelSpec
from hetero_moe.models.spellings import V4_LAYER_TYPES
from hetero_moe.weights.formats.gguf_file import Gguf

log = logging.getLogger(__name__)

# Keys, after the architecture's prefix, and their names in config.json.
_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attention.head_count": "num_attention_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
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
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "kda.head_dim": "linear_head_dim",
    "kda.gate_lower_bound": "linear_lower_bound",
    "attention.output_group_count": "o_groups",
    "attention.output_lora_rank": "o_lora_rank",
    "hyper_connection.count": "hc_mult",
    "hyper_connection.low_rank": "hc_lowrank",
    "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters",
    "hyper_connection.epsilon": "hc_eps",
    "ple.ngram_size": "ngram_size",
    "ple.heads_per_ngram": "heads_per_ngram",
    "ple.conv_kernel": "ple_conv_kernel_size",
    "ple.eos_token_id": "eos_token_id",
}
# Those that may be a list, with a value for each layer.
_BY_LAYER = ("feed_forward_length", "expert_feed_forward_length", "expert_used_count", "attention.head_count")
_ROPE_KEYS = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
# Keys that llama.cpp obeys and we do not, and the value of each that asks for nothing.
_NEUTRAL = {
    "attention.causal": True,
    "attention.temperature_scale": 0,
    "attention.indexer.kpool_select_tail": True,
    "hyper_connection.single_pass": False,
    "rope.scaling.alpha": 0,
    "rope.scaling.yarn_ext_factor": 1,
}
# Older converters dropped DeepSeek's expert groups. The releases that have any are told apart by their experts.
_RELEASED_GROUPS = {("deepseek_v2", 160): (8, 3), ("deepseek_v3", 256): (8, 4)}
_SOFTMAX, _SIGMOID, _SQRT_SOFTPLUS = 1, 2, 4  # values of expert_gating_func


class _Metadata:
    """The keys under the architecture's prefix."""

    def __init__(self, gguf: Gguf) -> None:
        self.origin, self.tensors, self._values = gguf.files[0].path, gguf.tensors, gguf.metadata
        architecture = gguf.metadata.get("general.architecture")
        if not isinstance(architecture, str) or architecture not in _ARCHITECTURES:
            supported = ", ".join(_ARCHITECTURES)
            raise UnsupportedError(
                f"{self.origin}: the architecture {architecture!r} is not supported ({supported} are)"
            )
        self.architecture = architecture

    def get(self, key: str) -> Any:
        return self._values.get(f"{self.architecture}.{key}")

    def number(self, key: str) -> Any:
        if not isinstance(value := self.get(key), int | float | None):
            raise InputError(f"{self.origin}: {self.architecture}.{key} is not a single number")
        return value

    def numbers(self, key: str) -> list[Any]:
        """Of a key that may have one for each layer."""
        values = [] if (value := self.get(key)) is None else value if isinstance(value, list) else [value]
        if not all(isinstance(each, int | float) for each in values):
            raise InputError(f"{self.origin}: {self.architecture}.{key} is not a list of numbers")
        return values

    def shared_number(self, key: str) -> Any:
        """The one that all layers have, where it is not 0."""
        if len(values := set(self.numbers(key)) - {0}) > 1:
            raise UnsupportedError(f"{self.origin}: {self.architecture}.{key} differs between layers")
        return min(values, default=None)

    def require(self, key: str, *allowed: object) -> None:
        if (value := self.get(key)) not in (None, *allowed):
            raise UnsupportedError(f"{self.origin}: {self.architecture}.{key} is {value!r}, which is not supported")


def spec_from_gguf(gguf: Gguf, overrides: Overrides = NO_OVERRIDES) -> ModelSpec:
    """What the file leaves out is as llama.cpp's loader has it."""
    keys, tensors = _Metadata(gguf), gguf.tensors
    for key, neutral in _NEUTRAL.items():
        keys.require(key, neutral)
    if folded := [key for key in gguf.metadata if key.startswith("prism.hadamard")]:
        raise UnsupportedError(f"{keys.origin}: {folded[0]} says that the weights are rotated, which is not supported")
    model_type, adjust = _ARCHITECTURES[keys.architecture]
    raw = {name: (keys.shared_number if key in _BY_LAYER else keys.number)(key) for key, name in _KEYS.items()}
    raw["num_nextn_predict_layers"] = _mtp_layer_count(keys)
    raw |= {
        "model_type": model_type,
        "num_key_value_heads": keys.shared_number("attention.head_count_kv"),
        "num_hidden_layers": (keys.number("block_count") or 0) - raw["num_nextn_predict_layers"],
        "vocab_size": tensors["token_embd.weight"].shape[0] if "token_embd.weight" in tensors else None,
        "tie_word_embeddings": "output.weight" not in tensors,
        "routed_scaling_factor": raw["routed_scaling_factor"] or None,
        "rope_parameters": _rope(keys),
    }
    if adjust:
        adjust(keys, raw)
    stated = {name: value for name, value in raw.items() if value is not None}
    family = FAMILIES[raw["model_type"]]
    spec = build_spec({**family.fixed, **overridden_values(stated, overrides, family)}, keys.origin)
    keys.require("rope.dimension_count", *[block.rotary.dim for block in spec.blocks() if block.rotary] or [0])
    return spec


def _mtp_layer_count(keys: _Metadata) -> Any:
    """`block_count` includes the MTP layers, even in a file that leaves their blocks out. But some files declare such a
    layer and do not count it. Their last block is then there, and has none of an MTP layer's own tensors."""
    declared = keys.number("nextn_predict_layers") or 0
    prefix = f"blk.{(keys.number('block_count') or 0) - declared}."
    names = [name for name in keys.tensors if name.startswith(prefix)]
    if declared and names and not any(name.startswith(f"{prefix}nextn.") for name in names):
        log.info("%s declares an MTP layer and stores none, so all its blocks are ordinary layers", keys.origin)
        return 0
    return declared


def _rope(keys: _Metadata) -> dict[str, Any]:
    rope = {name: keys.number(key) for key, name in _ROPE_KEYS.items()}
    rope["original_max_position_embeddings"] = rope["original_max_position_embeddings"] or keys.number("context_length")
    factor = keys.number("rope.scaling.factor") or keys.number("rope.scale_linear")
    scaling = keys.get("rope.scaling.type") or ("linear" if factor else "none")
    if scaling != "none":
        rope |= {"rope_type": scaling, "factor": factor or None}
    rope["mrope_section"] = keys.numbers("rope.dimension_sections")[:3] or None
    rope["attn_factor"] = keys.number("rope.scaling.attn_factor") or 1
    # The converter writes both attention_factor, the whole gain, and attn_factor, which multiplies it, to one key.
    # YaRN's gain is never below 1, so a value that is must be the second.
    if scaling == "yarn" and (gain := keys.number("rope.scaling.yarn_attn_factor")):
        rope["attn_factor" if gain < 1 else "attention_factor"] = gain * rope["attn_factor"]
    if (divisors := keys.tensors.get("rope_freqs.weight")) and divisors.type == "F32" and divisors.nbytes < 1 << 16:
        rope["divisors"] = divisors.floats().tolist()
    return rope


def _latent_sizes(keys: _Metadata, raw: dict[str, Any]) -> None:
    # Newer files describe the absorbed form, and keep the heads' real sizes under *_mla.
    rope_dim = keys.number("rope.dimension_count") or 0
    key_dim = keys.number("attention.key_length_mla") or raw["head_dim"] or 0
    raw["qk_rope_head_dim"], raw["qk_nope_head_dim"] = rope_dim, key_dim - rope_dim
    raw["v_head_dim"] = keys.number("attention.value_length_mla") or keys.number("attention.value_length")


def _deepseek(keys: _Metadata, raw: dict[str, Any]) -> None:
    _latent_sizes(keys, raw)
    raw["rope_interleave"] = True
    strength = 10 * (keys.number("rope.scaling.yarn_log_multiplier") or 0)
    raw["rope_parameters"] |= {"mscale": strength, "mscale_all_dim": strength}
    # The bias gives V3 away even where the converter, finding no scoring_func, left the gating out.
    keys.require("expert_gating_func", 0, _SOFTMAX, _SIGMOID)
    if keys.get("expert_gating_func") == _SIGMOID or any(name.endswith("exp_probs_b.bias") for name in keys.tensors):
        raw["model_type"] = "deepseek_v3"
    else:
        raw["topk_method"] = "group_limited_greedy"
    if raw["n_group"] is None and (released := _RELEASED_GROUPS.get((raw["model_type"], raw["num_experts"]))):
        groups, kept = raw["n_group"], raw["topk_group"] = released
        log.warning("%s records no expert groups; routing among %d of %d, as DeepSeek does", keys.origin, kept, groups)


def _deepseek_v32(keys: _Metadata, raw: dict[str, Any]) -> None:
    _deepseek(keys, raw)
    raw["model_type"] = "deepseek_v32"


def _indexer_types(keys: _Metadata, raw: dict[str, Any]) -> None:
    raw["indexer_types"] = ["full" if each else "shared" for each in keys.numbers("attention.indexer.types")]


def _glm_dsa(keys: _Metadata, raw: dict[str, Any]) -> None:
    raw["n_group"] = raw["n_group"] or 1
    _deepseek(keys, raw)
    raw["model_type"] = "glm_moe_dsa"
    _indexer_types(keys, raw)
    if (raw["max_position_embeddings"] or 0) >= 1 << 20:  # an early file of GLM-5.2, which its context gives away
        raw |= {"index_topk_freq": 4, "index_skip_topk_offset": 3}


def _gpt_oss(keys: _Metadata, raw: dict[str, Any]) -> None:
    keys.require("attention.sliding_window_pattern", 2)
    keys.require("rope.freq_base_swa", raw["rope_parameters"]["rope_theta"])
    raw |= {name: FAMILIES["gpt_oss"].defaults[name] for name in ("attention_bias", "swiglu_limit", "swiglu_alpha")}
    raw["sliding_window"] = keys.number("attention.sliding_window")
    raw["rope_parameters"]["truncate"] = bool(raw["rope_parameters"]["truncate"])  # early files do not record it


def _partial_rotary(keys: _Metadata, raw: dict[str, Any]) -> None:
    if (rotated := keys.number("rope.dimension_count")) and raw["head_dim"]:
        raw["rope_parameters"]["partial_rotary_factor"] = rotated / raw["head_dim"]


def _glm4_moe(keys: _Metadata, raw: dict[str, Any]) -> None:
    keys.require("expert_gating_func", 0, _SIGMOID)
    raw["use_qk_norm"] = "blk.0.attn_q_norm.weight" in keys.tensors
    _partial_rotary(keys, raw)


def _minimax_m2(keys: _Metadata, raw: dict[str, Any]) -> None:
    keys.require("expert_gating_func", 0, _SIGMOID)
    _partial_rotary(keys, raw)


def _qwen2_moe(keys: _Metadata, raw: dict[str, Any]) -> None:
    if (whole := raw["intermediate_size"]) and raw["num_experts_per_tok"]:
        raw["moe_intermediate_size"] = raw["moe_intermediate_size"] or whole // raw["num_experts_per_tok"]
        raw["shared_expert_intermediate_size"] = raw["shared_expert_intermediate_size"] or whole


def _qwen3_moe(keys: _Metadata, raw: dict[str, Any]) -> None:
    raw["norm_topk_prob"] = True


def _qwen3_next(keys: _Metadata, raw: dict[str, Any]) -> None:
    raw["norm_topk_prob"] = True
    _partial_rotary(keys, raw)
    if (values := keys.number("ssm.inner_size")) and raw["linear_num_value_heads"]:
        raw["linear_value_head_dim"] = values / raw["linear_num_value_heads"]
    if (is_linear := keys.get("attention.recurrent_layers")) is not None:
        kinds = np.where(np.ravel(is_linear), "linear_attention", "full_attention")
        raw["layer_types"] = kinds[: max(0, int(raw["num_hidden_layers"]))].tolist()


def _qwen3_5(keys: _Metadata, raw: dict[str, Any]) -> None:
    _qwen3_next(keys, raw)
    raw["tiles_value_heads"] = True


def _flash_next(keys: _Metadata, raw: dict[str, Any]) -> None:
    _qwen3_5(keys, raw)
    if not any(keys.numbers("attention.compress_ratios")):
        raise InputError(f"{keys.origin}: attention.compress_ratios gives no layer its indexer; convert it again")
    raw |= {
        "output_gate_type": "sigmoid",
        "hc_count": raw["hc_mult"],
        "indexer_n_heads": raw["index_n_heads"],
        "indexer_head_dim": raw["index_head_dim"],
        "indexer_budget": raw["index_topk"],
        "indexer_compress_ratio": keys.shared_number("attention.compress_ratios"),
        "ple_layer_ids": [layer + 1 for layer in keys.numbers("ple.layers")],
    }
    if table := keys.tensors.get("per_layer_token_embd.weight"):
        heads = ((raw["ngram_size"] or 0) - 1) * (raw["heads_per_ngram"] or 0)
        raw |= {"table_rows": table.rows, "ple_embed_dim": heads * table.cols}


def _kimi_linear(keys: _Metadata, raw: dict[str, Any]) -> None:
    """A layer with no KV heads is KDA."""
    keys.require("expert_gating_func", _SIGMOID)
    _latent_sizes(keys, raw)
    kv_heads = keys.numbers("attention.head_count_kv")[: max(0, int(raw["num_hidden_layers"]))]
    raw["layer_types"] = ["full_attention" if each else "linear_attention" for each in kv_heads]
    raw["linear_num_heads"], raw["rope_parameters"] = raw["num_attention_heads"], None
    raw["linear_head_dim"] = raw["linear_head_dim"] or raw["linear_key_head_dim"]  # as early files have it
    raw["norm_topk_prob"] = raw["norm_topk_prob"] is not False


def _glm5_next(keys: _Metadata, raw: dict[str, Any]) -> None:
    _kimi_linear(keys, raw)
    _indexer_types(keys, raw)
    _swiglu_limit(keys, raw)
    raw["first_k_dense_replace"] = raw["first_k_dense_replace"] or 0
    raw["index_kpool"] = keys.number("attention.indexer.kpool") or keys.number("attention.indexer.block_size")


def _swiglu_limit(keys: _Metadata, raw: dict[str, Any]) -> None:
    raw["swiglu_limit"] = keys.shared_number("swiglu_clamp_exp")
    if keys.shared_number("swiglu_clamp_shexp") not in (None, raw["swiglu_limit"]):
        raise UnsupportedError(f"{keys.origin}: swiglu_clamp_exp and swiglu_clamp_shexp differ")


def _deepseek_v4(keys: _Metadata, raw: dict[str, Any]) -> None:
    keys.require("expert_gating_func", _SQRT_SOFTPLUS)
    _partial_rotary(keys, raw)
    _swiglu_limit(keys, raw)
    rope, hash_layers = raw["rope_parameters"], min(keys.number("hash_layer_count") or 0, raw["num_hidden_layers"])
    raw |= {
        "scoring_func": "sqrtsoftplus",
        "sliding_window": keys.number("attention.sliding_window"),
        "layer_types": [V4_LAYER_TYPES.get(ratio, ratio) for ratio in keys.numbers("attention.compress_ratios")],
        "hash_layers": range(int(hash_layers)),
        "window_rope_theta": rope["rope_theta"],
    }
    rope |= {"rope_theta": keys.number("attention.compress_rope_freq_base"), "attention_factor": 1}


def _llama(keys: _Metadata, raw: dict[str, Any]) -> None:
    if raw["num_experts"]:
        raw["model_type"] = "mixtral"


# Each architecture's family, and what adds to the keys that all architectures share.
_ARCHITECTURES: dict[str, tuple[str, Callable[[_Metadata, dict[str, Any]], None] | None]] = {
    "deepseek2": ("deepseek_v2", _deepseek),
    "deepseek32": ("deepseek_v32", _deepseek_v32),
    "glm-dsa": ("glm_moe_dsa", _glm_dsa),
    "deepseek4": ("deepseek_v4", _deepseek_v4),
    "glm5-next": ("glm5_next", _glm5_next),
    "glm5next": ("glm5_next", _glm5_next),
    "kimi-linear": ("kimi_linear", _kimi_linear),
    "qwen4exp": ("qwen4_exp", _flash_next),
    "gpt-oss": ("gpt_oss", _gpt_oss),
    "glm4moe": ("glm4_moe", _glm4_moe),
    "minimax-m2": ("minimax_m2", _minimax_m2),
    "qwen2": ("qwen2", None),
    "qwen2moe": ("qwen2_moe", _qwen2_moe),
    "qwen3": ("qwen3", None),
    "qwen3moe": ("qwen3_moe", _qwen3_moe),
    "qwen3vl": ("qwen3", None),
    "qwen3vlmoe": ("qwen3_moe", _qwen3_moe),
    "qwen3next": ("qwen3_next", _qwen3_next),
    "qwen35": ("qwen3_5", _qwen3_5),
    "qwen35moe": ("qwen3_5_moe", _qwen3_5),
    "llama": ("llama", _llama),
    "granitemoe": ("granitemoe", None),
}
