"""A model's sizes and constants, from `config.json` or from GGUF metadata."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, PositiveFloat, ValidationError, model_validator

from hetero_moe.errors import InputError, first_problem

Size = Annotated[int, Field(gt=0, lt=1 << 24)]
Count = Annotated[int, Field(gt=0, le=4096)]

ARCHITECTURES = ("granitemoe",)

# GGUF keys, after the architecture's prefix, and their names in config.json.
_GGUF_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
}


class ModelConfig(BaseModel, frozen=True, allow_inf_nan=False):
    """Fields have their names in config.json, so that a message about one points at the file."""

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count
    head_dim: Count
    num_local_experts: Count
    num_experts_per_tok: Count
    max_position_embeddings: Size
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    rope_type: Literal["default", "none"] = "default"
    rope_theta: PositiveFloat = 10000
    attention_bias: bool = False
    tie_word_embeddings: bool = False
    attention_multiplier: PositiveFloat = 1
    embedding_multiplier: PositiveFloat = 1
    residual_multiplier: PositiveFloat = 1
    logits_scaling: PositiveFloat = 1

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        if self.num_experts_per_tok > self.num_local_experts:
            raise ValueError("num_experts_per_tok is more than the number of experts")
        for name in ("head_dim", "hidden_size", "intermediate_size"):
            if getattr(self, name) % 16:
                raise ValueError(f"{name} is {getattr(self, name)}; the kernels need a multiple of 16")
        return self


def parse_config(raw: Mapping[str, Any], origin: Path) -> ModelConfig:
    if (architecture := raw.get("model_type")) not in ARCHITECTURES:
        raise InputError(
            f"{origin}: the architecture {architecture!r} is not supported ({', '.join(ARCHITECTURES)} is)"
        )
    values = {key: value for key, value in raw.items() if value is not None}
    for key in ("rope_scaling", "rope_parameters"):  # before and since transformers 5
        if isinstance(rope := values.get(key), dict):
            values |= {"rope_type": rope.get("type", "default"), **rope}
    heads, hidden = values.get("num_attention_heads"), values.get("hidden_size")
    if isinstance(heads, int) and isinstance(hidden, int) and heads > 0:
        values = {"num_key_value_heads": heads, "head_dim": hidden // heads, **values}
    try:
        return ModelConfig.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{origin}: {first_problem(error)}") from None


def config_from_gguf(metadata: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], origin: Path) -> ModelConfig:
    architecture = metadata.get("general.architecture")
    raw = {name: metadata.get(f"{architecture}.{key}") for key, name in _GGUF_KEYS.items()}
    raw["model_type"] = architecture
    raw["vocab_size"] = shapes.get("token_embd.weight", (None,))[0]
    raw["tie_word_embeddings"] = "output.weight" not in shapes
    return parse_config(raw, origin)
