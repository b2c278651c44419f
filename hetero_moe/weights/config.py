"""A model's sizes and constants. One config describes every family."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from hetero_moe.errors import InputError, first_problem
from hetero_moe.weights.families import FAMILIES, Family

_LONGEST = 1 << 26

Size = Annotated[int, Field(gt=0, lt=_LONGEST)]
Factor = Annotated[float, Field(ge=1e-30, le=1e30)]  # it and its reciprocal fit a float32
Count = Annotated[int, Field(gt=0, le=4096)]
Width = Annotated[int, Field(ge=0, lt=1 << 20, multiple_of=16)]  # whole tiles; 0 where the model has no such part
Some = Annotated[int, Field(ge=0, le=4096)]


class Rope(BaseModel, frozen=True, allow_inf_nan=False):
    rope_type: Literal["default", "linear", "yarn", "llama3"] = "default"
    rope_theta: float = Field(10000, gt=1, le=1e30)
    partial_rotary_factor: float = Field(1, gt=0, le=1)
    factor: Factor = 1
    original_max_position_embeddings: Size
    beta_fast: Factor = 32
    beta_slow: Factor = 1
    mscale: float = Field(0, ge=0, le=100)
    mscale_all_dim: float = Field(0, ge=0, le=100)
    attention_factor: Factor | None = None  # YaRN's gain, in place of the one that `factor` implies
    attn_factor: Factor = 1  # multiplies the gain
    truncate: bool = True
    low_freq_factor: Factor = 1
    high_freq_factor: Factor = 4
    divisors: tuple[Factor, ...] = ()  # how a GGUF stores llama3 scaling: one for each frequency


class ModelConfig(BaseModel, frozen=True, allow_inf_nan=False):
    """Fields have their names in config.json, so that a message about one points at the file."""

    model_type: str
    vocab_size: Size
    hidden_size: Annotated[Width, Field(gt=0)]
    num_hidden_layers: Count
    num_nextn_predict_layers: Some = 0
    max_position_embeddings: Size
    rms_norm_eps: Factor = 1e-6
    tie_word_embeddings: bool = False
    embedding_multiplier: Factor = 1
    residual_multiplier: Factor = 1
    logits_scaling: Factor = 1

    num_attention_heads: Count
    num_key_value_heads: Count
    head_dim: Count
    attention_bias: bool = False
    attention_multiplier: Factor | None = None
    use_qk_norm: bool = False
    use_sliding_window: bool = False
    sliding_window: int = 0
    rope_parameters: Rope

    # Multi-head latent attention, if kv_lora_rank is set.
    kv_lora_rank: Width = 0
    q_lora_rank: Width = 0
    qk_nope_head_dim: Width = 0
    qk_rope_head_dim: Width = 0
    v_head_dim: Width = 0
    rope_interleave: bool = False

    hidden_act: Literal["silu"] = "silu"
    intermediate_size: Width = 0
    mlp_bias: bool = False

    num_experts: Some = 0
    num_experts_per_tok: Some = 0
    moe_intermediate_size: Width = 0
    n_shared_experts: Some = 0
    shared_expert_intermediate_size: Width = 0
    gated_shared_expert: bool = False
    first_k_dense_replace: Some = 0
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[int, ...] = ()
    scoring_func: Literal["softmax", "sigmoid"] = "softmax"
    topk_method: Literal["greedy", "group_limited_greedy", "noaux_tc"] = "greedy"
    n_group: Count = 1
    topk_group: Count = 1
    norm_topk_prob: bool = False
    routed_scaling_factor: Factor = 1

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def context_length(self) -> int:
        length, rope = self.max_position_embeddings, self.rope_parameters
        if rope.rope_type == "yarn":  # Qwen's way to a long context leaves max_position_embeddings as it was
            length = max(length, min(int(rope.factor * rope.original_max_position_embeddings), _LONGEST))
        # We have no sliding window. Up to its length a model with one gives the same answers without it.
        has_window = self.use_sliding_window and self.sliding_window > 0
        return min(length, self.sliding_window) if has_window else length

    @property
    def rotary_dim(self) -> int:
        return self.qk_rope_head_dim or int(self.head_dim * self.rope_parameters.partial_rotary_factor)

    @property
    def expert_size(self) -> int:
        return self.moe_intermediate_size or self.intermediate_size

    @property
    def shared_size(self) -> int:
        return self.shared_expert_intermediate_size or self.n_shared_experts * self.expert_size

    @property
    def groups(self) -> tuple[int, int]:
        """How many groups the experts form, and how many of them a token may use."""
        return (1, 1) if self.topk_method == "greedy" else (self.n_group, self.topk_group)

    def with_stored_head(self, is_stored: bool) -> Self:
        """A fine-tune can train the head and leave the config saying that it is tied. The stored head then counts."""
        return self.model_copy(update={"tie_word_embeddings": False}) if is_stored else self

    def has_experts(self, layer: int) -> bool:
        dense = layer < self.first_k_dense_replace or layer in self.mlp_only_layers
        return self.num_experts > 0 and not dense and (layer + 1) % self.decoder_sparse_step == 0

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.model_type.startswith(("deepseek", "kimi")):
            if not (self.kv_lora_rank and self.qk_nope_head_dim and self.qk_rope_head_dim and self.v_head_dim):
                raise ValueError("kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim and v_head_dim must all be set")
        elif self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        elif self.head_dim % 16:
            raise ValueError(f"head_dim is {self.head_dim}; the kernels need a multiple of 16")
        if (self.kv_lora_rank + self.qk_rope_head_dim or self.head_dim) > 1024:
            raise ValueError("the kernels take attention heads of up to 1024 values")
        if (
            self.rotary_dim % 2
            or len(self.rope_parameters.divisors) not in (0, self.rotary_dim // 2)
            or not self.rotary_dim
        ):
            raise ValueError(f"the rotary embedding cannot have {self.rotary_dim} dimensions")
        if self.rope_parameters.low_freq_factor >= self.rope_parameters.high_freq_factor:
            raise ValueError("low_freq_factor must be below high_freq_factor")
        groups, kept = self.groups
        size, rest = divmod(self.num_experts, groups)
        if self.num_experts and (rest or kept > groups or size < 2 or not 0 < self.num_experts_per_tok <= kept * size):
            raise ValueError("num_experts_per_tok, n_group and topk_group do not fit the number of experts")
        return self


def _present(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def validated(values: Mapping[str, Any], origin: Path) -> ModelConfig:
    """A value of None takes the field's default. The heads' number and size follow from the other sizes."""
    values = _present(values)
    values["rope_parameters"] = _present(values["rope_parameters"])
    heads, hidden = values.get("num_attention_heads"), values.get("hidden_size")
    if isinstance(heads, int) and isinstance(hidden, int) and heads > 0:
        values = {"num_key_value_heads": heads, "head_dim": hidden // heads, **values}
    try:
        return ModelConfig.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{origin}: {first_problem(error)}") from None
