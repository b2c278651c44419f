"""Some families' configs say one thing in several ways: as their makers' code reads it, and as transformers writes it.
Each function here gives such a config under the keys that our blocks read, and prefers what transformers prefers."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from hetero_moe.models.keys import Count, CountOrZero, Keys

Config = Mapping[str, Any]

V4_LAYER_TYPES = {0: "sliding_attention", 4: "compressed_sparse_attention", 128: "heavily_compressed_attention"}


class _LinearAttention(Keys, frozen=True):
    head_dim: Any = None
    num_heads: Any = None
    short_conv_kernel_size: Any = None
    gate_lower_bound: Any = None
    safe_gate: bool = True
    full_attn_layers: tuple[int, ...] | None = None  # they count from 1


class _Hybrid(Keys, frozen=True):
    num_hidden_layers: Count
    layer_types: tuple[str, ...] | None = None
    linear_attn_config: _LinearAttention | None = None


def indexed_as_full(config: Config) -> Config:
    """Where every layer with full attention has an indexer, both names are in use."""
    kinds = _Hybrid.model_validate(config).layer_types
    return {**config, "layer_types": kinds and [each.replace("indexed_", "full_") for each in kinds]}


def _with_linear_sizes(config: Config, nested: _LinearAttention) -> dict[str, Any]:
    names = {"head_dim": "head_dim", "num_heads": "num_heads", "conv_kernel_dim": "short_conv_kernel_size"}
    stated = {f"linear_{ours}": getattr(nested, theirs) for ours, theirs in names.items()}
    return {**config, **{key: value for key, value in stated.items() if value is not None}}


def kimi_linear(config: Config) -> Config:
    keys = _Hybrid.model_validate(config)
    nested, layers = keys.linear_attn_config or _LinearAttention(), range(keys.num_hidden_layers)
    full = layers[4::4] if nested.full_attn_layers is None else [each - 1 for each in nested.full_attn_layers]
    kinds = keys.layer_types or ["full_attention" if layer in full else "linear_attention" for layer in layers]
    return _with_linear_sizes(config, nested) | {"layer_types": kinds}


def glm5_next(config: Config) -> Config:
    config = indexed_as_full(config)
    if not (nested := _Hybrid.model_validate(config).linear_attn_config):
        return config
    is_nested = "gate_lower_bound" in nested.model_fields_set
    bound = nested.gate_lower_bound if is_nested else config["linear_lower_bound"]
    return _with_linear_sizes(config, nested) | {
        "linear_lower_bound": -5 if bound is None and nested.safe_gate else bound
    }


class _V4(Keys, frozen=True):
    num_hidden_layers: Count
    head_dim: Count
    compress_ratios: tuple[Literal[0, 4, 128], ...] | None = None
    layer_types: tuple[str, ...] | None = None
    compress_rates: dict[str, int] | None = None
    compress_rate_csa: int | None = None
    compress_rate_hca: int | None = None
    num_hash_layers: CountOrZero | None = None
    mlp_layer_types: tuple[Literal["hash_moe", "moe"], ...] | None = None
    qk_rope_head_dim: Count | None = None
    partial_rotary_factor: float | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None


class _V4WindowRope(Keys, frozen=True):
    rope_type: Literal["default"] = "default"
    rope_theta: float
    partial_rotary_factor: float = Field(1, gt=0)


def deepseek_v4(config: Config) -> Config:
    keys = _V4.model_validate(config)
    layers = range(keys.num_hidden_layers)
    ratios = keys.compress_ratios or [4 if layer > 2 and layer % 2 else 128 for layer in layers]
    rates = {V4_LAYER_TYPES[4]: keys.compress_rate_csa, V4_LAYER_TYPES[128]: keys.compress_rate_hca}
    hash_layers = list(range(3 if keys.num_hash_layers is None else keys.num_hash_layers))
    if keys.mlp_layer_types:
        hash_layers = [layer for layer, kind in enumerate(keys.mlp_layer_types) if kind == "hash_moe"]
    own = {
        "layer_types": keys.layer_types or [V4_LAYER_TYPES[ratio] for ratio in ratios],
        "compress_rates": (keys.compress_rates or {}) | {kind: rate for kind, rate in rates.items() if rate},
        "hash_layers": [layer for layer in hash_layers if layer in layers],
    }
    return {**config, **own, **_v4_rope(config, keys)}


def _v4_rope(config: Config, keys: _V4) -> dict[str, Any]:
    """The makers give YaRN's settings and two thetas. transformers writes a set of settings for each kind of layer."""
    rope = keys.rope_scaling or keys.rope_parameters or {}
    if isinstance(rope.get("main"), dict) and isinstance(rope.get("compress"), dict):
        window, rope = _V4WindowRope.model_validate(rope["main"]), rope["compress"]
        if window.partial_rotary_factor != rope.get("partial_rotary_factor", 1):
            raise ValueError("rope_parameters has two values of partial_rotary_factor")
        theta, share = window.rope_theta, window.partial_rotary_factor
    else:
        theta = config["rope_theta"]
        share = keys.partial_rotary_factor or (keys.qk_rope_head_dim or keys.head_dim / 8) / keys.head_dim
        rope = {key: value for key, value in rope.items() if key not in ("main", "compress")}
        rope = {"attention_factor": 1, **rope, "rope_theta": config["compress_rope_theta"]}
    rope = {**rope, "partial_rotary_factor": share}
    return {"window_rope_theta": theta, "rope_parameters": rope, "rope_scaling": None}
