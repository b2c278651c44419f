"""The supported architectures, one row each: its blocks, and which keys of config.json it reads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hetero_moe.errors import InputError, first_problem
from hetero_moe.models import spellings
from hetero_moe.models.layers.block import Block
from hetero_moe.models.layers.compressed import CompressedAttention
from hetero_moe.models.layers.gated_delta import GatedDeltaNet
from hetero_moe.models.layers.gqa import GroupedQueryAttention
from hetero_moe.models.layers.hybrids import hybrid
from hetero_moe.models.layers.kimi_delta import KimiDeltaAttention
from hetero_moe.models.layers.mla import LatentAttention
from hetero_moe.models.layers.moe import Moe, MoeNames, read_moe_or_mlp
from hetero_moe.models.layers.ngrams import read_ngram_table
from hetero_moe.models.layers.sparse_gqa import SparseGroupedAttention
from hetero_moe.models.layers.sparse_mla import PooledSparseLatentAttention, SparseLatentAttention
from hetero_moe.models.residuals import PreNorm, Residual
from hetero_moe.models.spec import Layer, ModelKeys, ModelSpec
from hetero_moe.models.streams import GatedStreams, SinkhornStreams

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
    residual: type[Residual] = PreNorm
    prelude: Callable[[Config, int], Block | None] = lambda config, layer: None
    synonyms: Mapping[str, str] = field(default_factory=dict)  # its own names for keys, and ours
    respell: Callable[[Config], Config] = lambda config: config  # see spellings.py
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
_POSITION_AXES = {"mrope_section": (11, 11, 10)}
_DELTA_OR_GQA = hybrid(GatedDeltaNet, GroupedQueryAttention)

_KDA = ("layer_types", "mlp_layer_types", "linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim")
_NO_ROPE = {"has_no_rope": True, "rope_interleave": True, "rope_parameters": {"original_max_position_embeddings": 1}}
_SINKHORN = {"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6}
_FLASH_NEXT = (
    "indexer_n_heads", "indexer_kv_heads", "indexer_head_dim", "indexer_budget", "indexer_compress_ratio", "hc_count",
    "hc_lowrank", "ple_layer_ids", "ple_embed_dim", "ple_conv_kernel_size", "ngram_size", "heads_per_ngram",
    "ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by", "eos_token_id",
)  # fmt: skip
_V4 = (
    "moe_intermediate_size", "scoring_func", "routed_scaling_factor", "swiglu_limit", "mlp_bias", "hash_layers",
    "q_lora_rank", "o_groups", "o_lora_rank", "sliding_window", "layer_types", "compress_rates",
    "partial_rotary_factor", "window_rope_theta", "dspark_block_size",
)  # fmt: skip


def _without(keys: tuple[str, ...], unread: str) -> tuple[str, ...]:
    return tuple(key for key in keys if key != unread)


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
    "deepseek_v4": Family(
        CompressedAttention.read,
        keys=(*_without(_GQA, "intermediate_size"), *_MOE, *_INDEXER, *_SINKHORN, *_V4),
        fixed={
            "use_sliding_window": True,
            "topk_method": "noaux_tc",
            "norm_topk_prob": True,
            "n_shared_experts": 1,
            "moe_names": replace(_DEEPSEEK_NAMES, projections=_MIXTRAL_NAMES.projections),
        },
        defaults={
            **_SINKHORN,
            "head_dim": 512,
            "o_groups": 8,
            "o_lora_rank": 1024,
            "sliding_window": 128,
            "scoring_func": "sqrtsoftplus",
            "swiglu_limit": 10,
            "rope_theta": 10000,
            "compress_rope_theta": 160000,
            "num_nextn_predict_layers": 1,
        },
        ffn=Moe.read,
        residual=SinkhornStreams,
        synonyms={"intermediate_size": "moe_intermediate_size"},
        respell=spellings.deepseek_v4,
    ),
    "glm5_next": Family(
        hybrid(KimiDeltaAttention, PooledSparseLatentAttention),
        keys=(
            *_MLA,
            *_GROUPED_MOE,
            *_KDA,
            *_INDEXER,
            *_SHARED_INDEXERS,
            *_SINKHORN,
            "norm_topk_prob",
            "swiglu_limit",
            "linear_lower_bound",
            "index_kpool",
            "index_kpool_always_select_tail",
        ),
        fixed={**_DEEPSEEK_V3.fixed, **_NO_ROPE, "first_k_dense_replace": 3, "ends_in_mean": True},
        defaults={**_SINKHORN, "norm_topk_prob": True, "swiglu_limit": 10, "linear_lower_bound": -5},
        residual=SinkhornStreams,
        respell=spellings.glm5_next,
        transformers_type="glm5_next_text",
    ),
    "kimi_linear": Family(
        hybrid(KimiDeltaAttention, LatentAttention),
        keys=(*_MLA, *_DEEPSEEK_MOE, *_KDA, "norm_topk_prob"),
        fixed={
            **_SIGMOID_ROUTING,
            **_NO_ROPE,
            "moe_names": replace(
                _MIXTRAL_NAMES,
                bias="block_sparse_moe.gate.e_score_correction_bias",
                shared="block_sparse_moe.shared_experts",
            ),
        },
        defaults={"norm_topk_prob": True, "first_k_dense_replace": 1},
        synonyms={
            "model_max_length": "max_position_embeddings",
            "moe_renormalize": "norm_topk_prob",
            "num_expert_group": "n_group",
            "num_experts_per_token": "num_experts_per_tok",
            "num_shared_experts": "n_shared_experts",
        },
        respell=spellings.kimi_linear,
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
        _DELTA_OR_GQA,
        keys=(*_HYBRID, *_QWEN_MOE, "shared_expert_intermediate_size"),
        fixed={**_QWEN_HYBRID, **_QWEN_SHARED_EXPERT, "groups_inputs_by_key_head": True},
        defaults={**_HYBRID_DEFAULTS, "norm_topk_prob": True, "num_nextn_predict_layers": 1},  # no key tells of MTP
    ),
    "qwen3_5": Family(
        _DELTA_OR_GQA,
        keys=_HYBRID,
        fixed=_QWEN_HYBRID,
        defaults=_HYBRID_DEFAULTS | _POSITION_AXES,
        transformers_type="qwen3_5_text",
    ),
    "qwen3_5_moe": Family(
        _DELTA_OR_GQA,
        keys=(
            *_without(_HYBRID, "intermediate_size"),
            *_MOE,
            "moe_intermediate_size",
            "shared_expert_intermediate_size",
        ),
        fixed={**_QWEN_HYBRID, **_QWEN_SHARED_EXPERT, "norm_topk_prob": True},
        defaults=_HYBRID_DEFAULTS | _POSITION_AXES,
        transformers_type="qwen3_5_moe_text",
    ),
    "qwen4_exp": Family(
        hybrid(GatedDeltaNet, SparseGroupedAttention),
        keys=(
            *_without(_HYBRID, "intermediate_size"),
            *_MOE,
            *_FLASH_NEXT,
            "moe_intermediate_size",
            "shared_expert_intermediate_size",
            "norm_topk_prob",
        ),
        fixed={**_QWEN_HYBRID, **_QWEN_SHARED_EXPERT, "may_have_sigmoid_gate": True},
        defaults={
            "head_dim": 256,
            "norm_topk_prob": True,
            **_POSITION_AXES,
            "hc_count": 4,
            "hc_lowrank": 320,
            "num_nextn_predict_layers": 1,
        },
        residual=GatedStreams,
        prelude=read_ngram_table,
        respell=spellings.indexed_as_full,
        transformers_type="qwen4_exp_text",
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


def transformers_type(model_type: str) -> str:
    return FAMILIES[model_type].transformers_type or model_type


def build_spec(config: Config, origin: Path) -> ModelSpec:
    """From keys under our names, with `model_type` and `rope_parameters` among them. None counts as absent."""
    config = _without_nones({**config, "rope_parameters": _without_nones(config["rope_parameters"])})
    family = FAMILIES[config["model_type"]]
    try:
        keys = ModelKeys.model_validate(config)
        residual = family.residual.model_validate(config)

        def layer(index: int) -> Layer:
            own = residual if index < keys.num_hidden_layers else residual.of_mtp_layer()
            return Layer(
                index, family.mixer(config, index), family.ffn(config, index), own, family.prelude(config, index)
            )

        layers = tuple(map(layer, range(keys.num_hidden_layers)))
        mtp_layer = layer(keys.num_hidden_layers) if keys.num_nextn_predict_layers else None
    except ValidationError as error:
        raise InputError(f"{origin}: {first_problem(error)}") from None
    blocks = {block for each in layers for block in each.blocks()}
    return ModelSpec(
        **dict(keys),
        layers=layers,
        mtp_layer=mtp_layer,
        residual=residual,
        lookback=max(block.lookback for block in blocks),
        has_states=any(block.states() for block in blocks),
        freed_window=max((each.window for block in blocks for each in block.caches() if each.frees_pages), default=0),
        has_replicated_pages=all(layout.is_replicated for block in blocks for layout in block.caches()),
    )


def _without_nones(config: Config) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}
