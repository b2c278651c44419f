"""The request that every protocol maps onto, and its reply as a stream of pieces."""

from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from starlette.concurrency import run_in_threadpool

from hetero_moe.engine.client import EngineClient
from hetero_moe.engine.messages import Finish, Limits, Logprobs, Sampling
from hetero_moe.errors import InputError
from hetero_moe.text.stream import TextStream
from hetero_moe.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    sampling: Sampling
    stops: Sequence[str] = ()
    echo: bool = False
    lead: bytes = b""  # the tokenizer's own opening of the text (the echo, if there is one), which is not shown


@dataclass(frozen=True)
class ScoredToken:
    id: int
    offset: int  # in characters, from the start of the reply's text
    logprobs: Logprobs | None  # None for a prompt's first token


@dataclass
class Piece:
    text: str = ""
    tokens: list[ScoredToken] = field(default_factory=list)  # only if logprobs were asked for
    finish: Finish | None = None
    generated: int = 0  # tokens so far


async def whole(pieces: AsyncGenerator[Piece]) -> Piece:
    parts = [piece async for piece in pieces]
    tokens = [token for part in parts for token in part.tokens]
    return Piece("".join(part.text for part in parts), tokens, parts[-1].finish, parts[-1].generated)


@dataclass(frozen=True)
class Service:
    name: str
    tokenizer: Tokenizer
    engine: EngineClient
    limits: Limits
    max_new_tokens: int | None = None  # the default and the ceiling of a reply's length

    async def tokenize(self, texts: Iterable[str], encode: Callable[[], list[int]]) -> list[int]:
        """Runs `encode` off the event loop, unless its `texts` could not fit the context in any tokenization."""
        characters = sum(map(len, texts))
        if characters > self.limits.max_model_len * self.tokenizer.longest_token:
            raise InputError(
                f"the prompt has {characters} characters, far more than this server's context "
                f"of {self.limits.max_model_len} tokens"
            )
        return await run_in_threadpool(encode)

    def start(self, job: Job) -> AsyncGenerator[Piece]:
        """Refuses a bad job now, before any reply has begun. The work starts when the first piece is awaited."""
        if problem := self.limits.problem(job.prompt, job.sampling):
            raise InputError(problem)
        caps = [cap for cap in (job.sampling.max_tokens, self.max_new_tokens) if cap is not None]
        return self._pieces(replace(job, sampling=replace(job.sampling, max_tokens=min(caps, default=None))))

    async def _pieces(self, job: Job) -> AsyncGenerator[Piece]:
        stream, generated, echoed = TextStream(job.stops, b"" if job.echo else job.lead), 0, 0
        async with aclosing(self.engine.generate(job.prompt, job.sampling)) as outputs:
            async for output in outputs:
                piece = self._echo(job, output.prompt_logprobs) if job.echo and not generated else Piece()
                echoed += len(piece.text)
                data = b""
                if output.token is not None:
                    generated += 1
                    if output.finish != "stop" and not self.tokenizer.is_control(output.token):
                        data = self.tokenizer.bytes_of(output.token)
                    if output.logprobs:
                        piece.tokens.append(ScoredToken(output.token, echoed + stream.length, output.logprobs))
                piece.text += stream.push(data, final=output.finish is not None)
                piece.finish, piece.generated = "stop" if stream.stopped else output.finish, generated
                if piece.text or piece.tokens or piece.finish:
                    yield piece
                if piece.finish:
                    return

    def _echo(self, job: Job, logprobs: list[Logprobs] | None) -> Piece:
        prompt, stream, texts, tokens = job.prompt, TextStream(lead=job.lead), [], []
        for at, token in enumerate(prompt):
            if logprobs is not None:
                tokens.append(ScoredToken(token, stream.length, logprobs[at - 1] if at else None))
            texts.append(stream.push(self.tokenizer.bytes_of(token), final=at == len(prompt) - 1))
        return Piece("".join(texts), tokens)
