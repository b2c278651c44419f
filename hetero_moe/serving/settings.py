"""How to sample: the fields that HTTP requests and Python's `SamplingParams` share, and the model's own defaults."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    NonNegativeInt,
    ValidationError,
    field_validator,
    model_validator,
)

from hetero_moe.cancellation import stop_if_cancelled
from hetero_moe.errors import InputError, first_problem, read_json_object
from hetero_moe.weights.formats.gguf_file import read_gguf

MAX_CHOICES = 128  # `n`, times the prompts of a request
_MAX_BIASES = 32768
# The names in generation_config.json, and in a GGUF's general.sampling.
_DEFAULTS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"} | {
    name: name for name in ("top_p", "top_k", "min_p")
}

T = TypeVar("T")
# Without fail_fast, a million bad items would be a million errors, made while holding the GIL.
Many = Annotated[list[T], Field(fail_fast=True)]
Few = Annotated[list[T], Field(fail_fast=True, max_length=1024)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stops = Annotated[
    Many[Annotated[str, Field(max_length=1024)]],
    Field(max_length=64),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]


class Body(BaseModel, allow_inf_nan=False):
    """Null means absent, and unknown fields are ignored."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        stop_if_cancelled()
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


class Settings(Body):
    """Where a field is None, the server's or the model's default applies."""

    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    max_tokens: NonNegativeInt | None = None
    min_tokens: NonNegativeInt = 0
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    seed: int | None = None
    stop: Stops = []
    stop_token_ids: Few[int] = []
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: Alternatives | None = None
    bad_words: Few[Annotated[str, Field(pattern=r"\S", max_length=256)]] = []
    allowed_token_ids: Annotated[Many[int], Field(min_length=1)] | None = None
    include_stop_str_in_output: bool = False
    include_reasoning: bool = True
    thinking_budget: int | None = Field(default=None, ge=-1)  # -1: no limit
    cache_salt: str = ""

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few_biases(cls, biases: Any) -> Any:
        if isinstance(biases, dict) and len(biases) > _MAX_BIASES:
            raise ValueError(f"it may have {_MAX_BIASES} entries at most")
        return biases

    def with_defaults(self, defaults: "Settings") -> "Settings":
        unset = [name for name in _DEFAULTS if getattr(self, name) is None]
        return self.model_copy(update={name: getattr(defaults, name) for name in unset})

    def stated(self) -> dict[str, Any]:
        """Returns the fields that a server or a model can give defaults for, as far as they are set."""
        return {name: value for name in _DEFAULTS if (value := getattr(self, name)) is not None}


def model_defaults(path: Path) -> Settings:
    """What the model's makers recommend. `path` is a checkpoint's folder or a GGUF."""
    if path.is_dir():
        path /= "generation_config.json"
        found = read_json_object(path) if path.exists() else {}
    else:
        metadata = read_gguf(path).metadata
        found = {name: metadata.get(f"general.sampling.{key}") for name, key in _DEFAULTS.items()}
    try:
        return Settings.model_validate({name: found.get(name) for name in _DEFAULTS})
    except ValidationError as error:
        raise InputError(f"{path}: {first_problem(error)}") from None
