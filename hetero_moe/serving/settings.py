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
from hetero_moe.options import TextOptions
from hetero_moe.weights.formats.gguf_file import read_gguf

MAX_CHOICES = 128  # `n`, times the prompts of a request
_MAX_BIASES = 32768
# These shape the response, or say who asks, so only a request can set them.
_WITHOUT_DEFAULT = {"n", "prompt_logprobs", "cache_salt"}
# transformers' names in generation_config.json, where they are not ours.
_THEIR_NAMES = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "stop_strings": "stop"}
# In a GGUF's general.sampling
_GGUF_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_GGUF_NAMES |= {name: name for name in ("top_p", "top_k", "min_p")}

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
    """Where a field is not given, the server's or the model's default applies."""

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
        return self.model_copy(update=defaults.stated() | self.stated())

    def stated(self) -> dict[str, Any]:
        """Returns the fields that a server or a model can give defaults for, as far as they are given."""
        return {name: getattr(self, name) for name in _WITH_DEFAULT if name in self.model_fields_set}


_WITH_DEFAULT = [name for name in Settings.model_fields if name not in _WITHOUT_DEFAULT]


def server_defaults(options: TextOptions, model: Path) -> Settings:
    """From the flags, then from --override-generation-config, and then from the model's files."""
    flags = options.model_dump(include=set(_WITH_DEFAULT) - {"seed", "thinking_budget"})  # --seed seeds the seeds
    flags |= {"max_tokens": options.max_new_tokens}
    flags |= {"thinking_budget": options.thinking_budget} if options.thinking_budget >= 0 else {}
    overrides = dict(options.override_generation_config)
    if overrides.pop("do_sample", True) is False:
        overrides["temperature"] = 0
    if unknown := overrides.keys() - {*_WITH_DEFAULT, *_THEIR_NAMES}:
        raise InputError(f"--override-generation-config: {min(unknown)} is none of {', '.join(_WITH_DEFAULT)}")
    overridden = _defaults_in(overrides, "--override-generation-config").with_defaults(model_defaults(model))
    return Settings.model_validate(flags).with_defaults(overridden)


def model_defaults(path: Path) -> Settings:
    """What the model's makers recommend. `path` is a checkpoint's folder or a GGUF."""
    if path.is_dir():
        path /= "generation_config.json"
        found = read_json_object(path) if path.exists() else {}
    else:
        metadata = read_gguf(path).metadata
        found = {name: metadata.get(f"general.sampling.{key}") for key, name in _GGUF_NAMES.items()}
    return _defaults_in(found, path)


def _defaults_in(config: dict[str, Any], source: object) -> Settings:
    renamed = {ours: config[theirs] for theirs, ours in _THEIR_NAMES.items() if theirs in config} | config
    try:
        return Settings.model_validate({name: renamed.get(name) for name in _WITH_DEFAULT})
    except ValidationError as error:
        raise InputError(f"{source}: {first_problem(error)}") from None
