"""What goes into the engine and what comes out. These also cross the pipe between the two processes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from hetero_moe.devices.options import DeviceOptions


@dataclass(frozen=True)
class EngineConfig:
    model: Path
    device: DeviceOptions = field(default_factory=DeviceOptions)
    max_model_len: int | None = None
    max_num_seqs: int = 16
    max_num_batched_tokens: int = 512
    kv_cache_tokens: int | None = None
    profile: frozenset[str] = frozenset()  # of "prefill" and "decode"


@dataclass(frozen=True)
class Sampling:
    max_tokens: int | None = None  # None: until the context is full
    temperature: float = 1
    top_p: float = 1
    top_k: int = 0  # 0: no limit
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop_tokens: frozenset[int] = frozenset()
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one
    prompt_logprobs: bool = False


@dataclass(frozen=True)
class Request:
    id: int
    prompt: list[int]
    sampling: Sampling


@dataclass(frozen=True)
class Cancel:
    id: int


@dataclass(frozen=True)
class Logprobs:
    """Of the model's own distribution, before bias, temperature and truncation."""

    chosen: float
    top: list[tuple[int, float]]


Finish = Literal["stop", "length"]


@dataclass(frozen=True)
class Output:
    id: int
    token: int | None  # None if max_tokens is 0
    finish: Finish | None = None
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] | None = None  # with the first output: one for each prompt token but the first


@dataclass(frozen=True)
class Failure:
    id: int | None  # None: the engine could not start, or cannot go on
    message: str


@dataclass(frozen=True)
class Limits:
    """What a request must respect. The engine's process sends this once it is ready."""

    vocab_size: int
    max_model_len: int

    def problem(self, prompt: list[int], sampling: Sampling) -> str | None:
        if not prompt:
            return "the prompt is empty"
        if len(prompt) + (sampling.max_tokens != 0) > self.max_model_len:
            return (
                f"the prompt has {len(prompt)} tokens, which leaves no room for a reply "
                f"in this server's context of {self.max_model_len} tokens"
            )
        for name, tokens in (("the prompt", prompt), ("logit_bias", sampling.logit_bias)):
            for token in (min(tokens, default=0), max(tokens, default=0)):
                if not 0 <= token < self.vocab_size:
                    return f"{name} has the token id {token}, but the model's ids run from 0 to {self.vocab_size - 1}"
        return None
