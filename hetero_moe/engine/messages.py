"""What goes into the engine and what comes out. These also cross the pipe between the two processes."""

import struct
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from hetero_moe.cache.sequence import Media
from hetero_moe.checkpoints.vision import VisionSettings
from hetero_moe.engine.pacing import Pace
from hetero_moe.errors import InputError, TooLongError
from hetero_moe.hubs.servable import Servable
from hetero_moe.options import EngineOptions
from hetero_moe.placement.parallel import ALONE, Parallel

_ID_AND_LOGPROB = struct.Struct("if")


@dataclass(frozen=True)
class EngineConfig:
    model: Servable
    options: EngineOptions
    parallel: Parallel = ALONE  # which rank this process is
    pace: Pace | None = None  # for a server, whose replies are read as they come


@dataclass(frozen=True)
class ThinkingBudget:
    tokens: int
    is_open: bool  # the prompt has begun the reasoning
    opening: bytes
    endings: tuple[bytes, ...]  # the model ends its reasoning with any of these
    closing: tuple[int, ...]  # the tokens with which we end it


@dataclass(frozen=True)
class Sampling:
    max_tokens: int | None = None  # None: until the context is full
    min_tokens: int = 0
    temperature: float = 1
    top_p: float = 1
    top_k: int = 0  # 0: no limit
    min_p: float = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop_tokens: frozenset[int] = frozenset()
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one
    prompt_logprobs: int | None = None  # the same, for the prompt's tokens
    grammar: str | None = None  # in llguidance's Lark
    banned: tuple[tuple[int, ...], ...] = ()  # runs of tokens that the reply may not hold
    allowed: tuple[int, ...] | None = None  # the only tokens that it may hold
    turn_tokens: frozenset[int] = frozenset()  # those that end a message, so that the prompt's can be found
    thinking: ThinkingBudget | None = None
    cache_salt: str = ""  # a request shares cached prefixes only with those of the same salt


@dataclass(frozen=True)
class Vocabulary:
    """What grammars need of the tokenizer. The engine must be given it before any request that has one."""

    tokens: list[bytes]
    hidden: frozenset[int]  # control tokens, which no grammar can ask for
    stop_tokens: frozenset[int]
    tokenizer_json: str


@dataclass(frozen=True)
class PromptImage:
    place: Media
    file: bytes  # it is decoded again only if the engine lacks its features
    size: tuple[int, int]  # the width and height to which it is scaled

    @property
    def tokens(self) -> int:
        return self.place.stop - self.place.start


@dataclass(frozen=True)
class Request:
    id: int
    prompt: list[int]
    sampling: Sampling
    is_streamed: bool = False
    images: Sequence[PromptImage] = ()

    @property
    def media(self) -> tuple[Media, ...]:
        return tuple(image.place for image in self.images)


@dataclass(frozen=True)
class Cancel:
    id: int


@dataclass(frozen=True, slots=True)
class Logprobs:
    """Of the model's own distribution, before bias, temperature and truncation."""

    chosen: float
    rank: int  # of the chosen token, from 1
    packed_top: bytes  # a server may hold millions of these pairs, and as objects they take 16 times the memory

    @classmethod
    def of(cls, chosen: float, rank: int, top: list[tuple[int, float]]) -> "Logprobs":
        return cls(chosen, rank, b"".join(_ID_AND_LOGPROB.pack(*pair) for pair in top))

    @property
    def top(self) -> list[tuple[int, float]]:
        """The likeliest tokens, in order."""
        return list(_ID_AND_LOGPROB.iter_unpack(self.packed_top))


Finish = Literal["stop", "length"]


@dataclass(frozen=True)
class Output:
    id: int
    token: int | None  # None if max_tokens is 0
    finish: Finish | None = None
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] | None = None  # with the first output: one for each prompt token but the first
    cached: int = 0  # with the first output: the prompt's tokens that came from the prefix cache


@dataclass(frozen=True)
class Scores:
    """Some of the `prompt_logprobs` of an output that is to come."""

    id: int
    scores: list[Logprobs]


@dataclass(frozen=True)
class Loading:
    done: int  # bytes
    total: int


@dataclass(frozen=True)
class Failure:
    id: int | None  # None: the engine could not start, or cannot go on
    message: str
    status: int = 500  # 400 if the request was at fault


@dataclass(frozen=True)
class Limits:
    """What a request must respect. The engine's process sends this once it is ready."""

    vocab_size: int
    max_model_len: int
    vision: VisionSettings | None = None

    def check(self, prompt: list[int], sampling: Sampling) -> None:
        if not prompt:
            raise InputError("the prompt is empty")
        if len(prompt) + (sampling.max_tokens != 0) > self.max_model_len:
            raise TooLongError(
                f"the prompt is too long: {len(prompt)} tokens leave no room for a reply "
                f"in the context of {self.max_model_len} tokens"
            )
        self.check_ids("the prompt", prompt)
        self.check_ids("logit_bias", sampling.logit_bias)
        self.check_ids("stop_token_ids", sampling.stop_tokens)
        self.check_ids("allowed_token_ids", sampling.allowed or ())
        self.check_ids("bad_words", [run[-1] for run in sampling.banned])

    def check_ids(self, name: str, tokens: Collection[int]) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocab_size:
                raise InputError(
                    f"{name} has the token id {token}, but the model's ids run from 0 to {self.vocab_size - 1}"
                )
