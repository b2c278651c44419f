"""The bodies of OpenAI requests. Null means absent, and unknown fields are ignored."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, StrictInt, field_validator, model_validator

from hetero_moe.engine.messages import Sampling

Alternatives = Annotated[int, Field(ge=0, le=20)]

# Known fields that we do not implement, with the values that ask for nothing. Ignoring any other value would give an
# answer that looks right and is not what was asked for.
_UNSUPPORTED: dict[str, list[Any]] = {
    "n": [1],
    "best_of": [1],
    "presence_penalty": [0],
    "frequency_penalty": [0],
    "repetition_penalty": [1],
    "min_p": [0],
    "suffix": [""],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}],
}


class _Body(BaseModel, allow_inf_nan=False):
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        return (
            {name: value for name, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )


class StreamOptions(_Body):
    include_usage: bool = False


class Generation(_Body):
    max_tokens: NonNegativeInt | None = None
    temperature: float = Field(1, ge=0, le=100)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    seed: int | None = None
    stop: list[Annotated[str, Field(max_length=1024)]] = Field([], max_length=64)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _supported(cls, fields: Any) -> Any:
        for name, neutral in _UNSUPPORTED.items():
            if isinstance(fields, dict) and fields.get(name) not in (None, *neutral):
                raise ValueError(f"{name}: this server does not support it yet")
        return fields

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def sampling(self, stop_tokens: frozenset[int], logprobs: int | None, prompt_logprobs: bool = False) -> Sampling:
        return Sampling(
            max_tokens=self.max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=max(self.top_k, 0),
            seed=self.seed,
            logit_bias=self.logit_bias,
            stop_tokens=frozenset() if self.ignore_eos else stop_tokens,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
        )


class Completion(Generation):
    prompt: str | Annotated[list[StrictInt], Field(fail_fast=True)]
    logprobs: Alternatives | None = None
    echo: bool = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _single(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise ValueError("send one prompt a request")
            return prompt[0]
        return prompt


class Message(_Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("only text parts are supported")
        return "\n".join(part["text"] for part in content)

    def for_template(self) -> dict[str, Any]:
        return {"role": "system" if self.role == "developer" else self.role, "content": self.content}


class Chat(Generation):
    messages: list[Message] = Field(min_length=1, max_length=16384, fail_fast=True)
    max_completion_tokens: NonNegativeInt | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @model_validator(mode="after")
    def _settle(self) -> "Chat":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        return self
