"""The supported architectures, one row each: its blocks, and which keys of config.json it reads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hetero_moe.errors import InputError, first_problem
from hetero_moe.models.layers.block import Block
from hetero_moe.models.layers.gated_delta import read_delta_or_attention
from hetero_moe.models.layers.gqa import GroupedQueryAttention
from hetero_moe.models.layers.mla import LatentAttention
from hetero_moe.models.layers.moe import MoeNames, read_moe_or_mlp
from hetero_moe.models.layers.sparse_mla import SparseLatentAttention
from hetero_moe.models.residuals import PreNorm
from hetero_moe.models.spec import Layer, ModelKeys, ModelSpec

Config = Mapping[str, Any]
ReadBlock = Callable[[Config, int], Block]  # from a config and a layer's index


@dataclass(frozen=True)
class Family:
    mixer: ReadBlock
    keys: tuple[str, ...]  # those that transformers applies to it. The blocks see no others.
    fixed: Config = field(default_factory=dict)  # what its code does, whatever the config says
    # transformers' defaults for keys that released configs leave out. Asking it would cost each start some seconds.
    defaults: Config = field(default_factory=dict)
    ffn: ReadBlock = read_moe_or_mlp
    transformers_type: str | None = None  # of its config class there, if that is not the family's name


_COMMON = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_nextn_predict_layers",
    "num_attention_heads", "max_position_embeddings", "rms_norm_eps", "tie_word_embeddings", "hidden_act",
)  # fmt: skip
_GQA = (*_COMMON, "num_key_value_heads", "head_dim")
_MLA = (*_COMMON, "attention_bias", "kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_WINDOW = ("use_sliding_window", "sliding_window")
_LAYERED_WINDOW = (*_WINDOW, "layer_types", "max_window_layers")
_MOE = ("num_experts", "num_experts_per_tok")
_QWEN_MOE = (*_MOE, "moe_intermediate_size", "norm_topk_prob", "decoder_sparse_step", "mlp_only_layers")
_GROUPED_MOE = (*_MOE, "moe_intermediate_size", "n_shared_experts", "n_group", "topk_group", "routed_scaling_factor")
_DEEPSEEK_MOE = (*_GROUPED_MOE, "first_k_dense_replace")
_INDEXER = ("index_n_heads", "index_head_dim", "index_topk")
_SHARED_INDEXERS = ("indexer_types", "index_topk_pattern", "index_topk_freq", "index_skip_topk_offset")
_MULTIPLIERS = ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")

_HYBRID = (
    *_GQA, "attention_bias", "partial_rotary_factor", "layer_types", "full_attention_interval", "output_gate_type",
    "linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim",
    "linear_conv_kernel_dim",
)  # fmt: skip

_DEEPSEEK_NAMES = MoeNames(router_class="MoEGate")
_MIXTRAL_NAMES = MoeNames(
    router="block_sparse_moe.gate", experts="block_sparse_moe.experts", projections=("w1", "w3", "w2")
)
_GRANITE_NAMES = MoeNames(
    router="block_sparse_moe.router.layer", experts="block_sparse_moe", stacks=("input_linear", "output_linear")
)
_SIGMOID_ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}

_DEEPSEEK_V3 = Family(
    LatentAttention.read,
    keys=(*_MLA, *_DEEPSEEK_MOE, "norm_topk_prob", "rope_interleave"),
    fixed={**_SIGMOID_ROUTING, "moe_names": _DEEPSEEK_NAMES},
    defaults={"norm_topk_prob": True, "rope_interleave": True},
)

_DEEPSEEK_V32 = Family(
    SparseLatentAttention.read,
    keys=(*_MLA, *_DEEPSEEK_MOE, "norm_topk_prob", "mlp_layer_types", "layer_types", *_INDEXER),
    fixed={**_DEEPSEEK_V3.fixed, "rope_interleave": True},
    defaults={"norm_topk_prob": True},
)
_GPT_OSS_ROPE = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}

_QWEN_SHARED_EXPERT = {"gated_shared_expert": True, "moe_names": MoeNames(shared="mlp.shared_expert")}
_QWEN_HYBRID = {"use_qk_norm": True, "attn_output_gate": True, "norms_add_one": True}
_HYBRID_DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25}

FAMILIES = {
    "deepseek_v2": Family(
        LatentAttention.read,
        keys=(*_MLA, *_DEEPSEEK_MOE, "topk_method", "mlp_bias"),
        fixed={"rope_interleave": True, "moe_names": _DEEPSEEK_NAMES},
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "kimi_k2": replace(_DEEPSEEK_V3, transformers_type="deepseek_v3"),
    "deepseek_v32": _DEEPSEEK_V32,
    "glm_moe_dsa": replace(
        _DEEPSEEK_V32,
        keys=(*_DEEPSEEK_V32.keys, *_SHARED_INDEXERS),
        fixed={**_DEEPSEEK_V32.fixed, "indexer_rope_interleave": True},
    ),
    "gpt_oss": Family(
        GroupedQueryAttention.read_with_window,
        keys=(*_GQA, *_MOE, "attention_bias", "sliding_window", "layer_types", "swiglu_limit", "swiglu_alpha"),
        fixed={
            "use_sliding_window": True,
            "window_rule": "even",
            "has_sinks": True,
            "norm_topk_prob": True,
            "has_expert_biases": True,
            "swiglu_up_offset": 1,
            "moe_names": MoeNames(router="mlp.router", interleaves_stack=True),
        },
        defaults={
            "attention_bias": True,
            "head_dim": 64,
            "sliding_window": 128,
            "swiglu_limit": 7,
            "swiglu_alpha": 1.702,
            "rope_theta": 150000,
            "rope_parameters": _GPT_OSS_ROPE,
        },
    ),
    "glm4_moe": Family(
        GroupedQueryAttention.read,
        keys=(*_GQA, *_DEEPSEEK_MOE, "norm_topk_prob", "attention_bias", "use_qk_norm", "partial_rotary_factor"),
        fixed={**_SIGMOID_ROUTING, "biases_output": False, "moe_names": _DEEPSEEK_NAMES},
        defaults={"norm_topk_prob": True, "partial_rotary_factor": 0.5},
    ),
    "glm4_moe_lite": Family(
        LatentAttention.read,
        keys=(*_DEEPSEEK_V3.keys, "mlp_layer_types"),
        fixed=_DEEPSEEK_V3.fixed,
        defaults={**_DEEPSEEK_V3.defaults, "first_k_dense_replace": 1},
    ),
    "minimax_m2": Family(
        GroupedQueryAttention.read,
        keys=(*_GQA, *_MOE, "partial_rotary_factor", "rotary_dim"),
        fixed={
            **_SIGMOID_ROUTING,
            "norm_topk_prob": True,
            "use_qk_norm": True,
            "qk_norm_spans_heads": True,
            "moe_names": replace(_MIXTRAL_NAMES, bias="block_sparse_moe.e_score_correction_bias"),
        },
        defaults={"rope_theta": 5e6, "head_dim": 128},
    ),
    "qwen2": Family(
        GroupedQueryAttention.read_with_window,
        keys=(*_GQA, *_LAYERED_WINDOW),
        fixed={"attention_bias": True, "biases_output": False, "window_rule": "late"},
    ),
    "qwen2_moe": Family(
        GroupedQueryAttention.read_with_window,
        keys=(*_GQA, *_LAYERED_WINDOW, *_QWEN_MOE, "attention_bias", "shared_expert_intermediate_size"),
        fixed={**_QWEN_SHARED_EXPERT, "biases_output": False, "window_rule": "early and even"},
        defaults={"attention_bias": True},
    ),
    "qwen3": Family(
        GroupedQueryAttention.read_with_window,
        keys=(*_GQA, *_LAYERED_WINDOW, "attention_bias"),
        fixed={"use_qk_norm": True, "window_rule": "late"},
        defaults={"head_dim": 128},
    ),
    "qwen3_moe": Family(
        GroupedQueryAttention.read_with_window,
        keys=(*_GQA, *_WINDOW, *_QWEN_MOE, "attention_bias"),
        fixed={"use_qk_norm": True},
    ),
    "qwen3_next": Family(
        read_delta_or_attention,
        keys=(*_HYBRID, *_QWEN_MOE, "shared_expert_intermediate_size"),
        fixed={**_QWEN_HYBRID, **_QWEN_SHARED_EXPERT, "groups_inputs_by_key_head": True},
        defaults={**_HYBRID_DEFAULTS, "norm_topk_prob": True, "num_nextn_predict_layers": 1},  # no key tells of MTP
    ),
    "qwen3_5": Family(
        read_delta_or_attention,
        keys=_HYBRID,
        fixed=_QWEN_HYBRID,
        defaults=_HYBRID_DEFAULTS,
        transformers_type="qwen3_5_text",
    ),
    "qwen3_5_moe": Family(
        read_delta_or_attention,
        keys=(*_HYBRID, *_MOE, "moe_intermediate_size", "shared_expert_intermediate_size"),
        fixed={**_QWEN_HYBRID, **_QWEN_SHARED_EXPERT, "norm_topk_prob": True},
        defaults=_HYBRID_DEFAULTS,
        transformers_type="qwen3_5_moe_text",
    ),
    "llama": Family(
        GroupedQueryAttention.read, keys=(*_GQA, "attention_bias", "mlp_bias"), fixed={"gguf_interleaves_rope": True}
    ),
    "mixtral": Family(
        GroupedQueryAttention.read_with_window,
        keys=(*_GQA, *_MOE, "sliding_window"),
        fixed={
            "norm_topk_prob": True,
            "use_sliding_window": True,
            "gguf_interleaves_rope": True,
            "moe_names": _MIXTRAL_NAMES,
        },
        defaults={"rope_theta": 1e6},
    ),
    "granitemoe": Family(
        GroupedQueryAttention.read,
        keys=(*_GQA, *_MOE, *_MULTIPLIERS, "attention_bias"),
        fixed={"norm_topk_prob": True, "gguf_interleaves_rope": True, "moe_names": _GRANITE_NAMES},
        defaults={"attention_multiplier": 1},
    ),
}


def build_spec(config: Config, origin: Path) -> ModelSpec:
    """From keys under our names, with `model_type` and `rope_parameters` among them. None counts as absent."""
    config = _without_nones({**config, "rope_parameters": _without_nones(config["rope_parameters"])})
    family = FAMILIES[config["model_type"]]
    try:
        keys = ModelKeys.model_validate(config)
        residual = PreNorm.model_validate(config)

        def layer(index: int) -> Layer:
            return Layer(index, family.mixer(config, index), family.ffn(config, index), residual)

        layers = tuple(map(layer, range(keys.num_hidden_layers)))
        mtp_layer = layer(keys.num_hidden_layers) if keys.num_nextn_predict_layers else None
    except ValidationError as error:
        raise InputError(f"{origin}: {first_problem(error)}") from None
    blocks = {block for each in layers for block in (each.mixer, each.ffn)}
    return ModelSpec(
        **dict(keys),
        layers=layers,
        mtp_layer=mtp_layer,
        has_states=any(block.states() for block in blocks),
        freed_window=max((each.window for block in blocks for each in block.caches() if each.frees_pages), default=0),
        has_replicated_pages=all(layout.is_replicated for block in blocks for layout in block.caches()),
    )


def _without_nones(config: Config) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}
