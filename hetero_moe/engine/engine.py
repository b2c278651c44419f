"""The engine: add and cancel requests, and call `step` to schedule, run and sample."""

import logging
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from hetero_moe.cache.pool import Rank
from hetero_moe.devices.interface import PAGE_SIZE
from hetero_moe.engine.messages import (
    EngineConfig,
    Failure,
    Finish,
    Logprobs,
    Output,
    Request,
    Sampling,
    Vocabulary,
)
from hetero_moe.engine.meter import Meter
from hetero_moe.engine.sampling.grammar import GrammarError, Guides
from hetero_moe.engine.sampling.sampler import Sampler, logprobs_of
from hetero_moe.engine.scheduler import Chunk, Scheduler, Sequence
from hetero_moe.engine.speculation.speculator import Speculator
from hetero_moe.engine.worker import Worker
from hetero_moe.planning.ceilings import Cost
from hetero_moe.progress import Progress
from hetero_moe.weights.tensor import Floats

log = logging.getLogger(__name__)

_NOT_FINITE = (
    "the model's output is NaN or infinite: a value has overflowed the 16-bit KV cache, or a weight is damaged"
)


@dataclass
class _Active:
    sequence: Sequence
    sampling: Sampling
    sampler: Sampler
    end: int  # the most tokens that it may reach, prompt included
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    has_output: bool = False


class Engine:
    def __init__(
        self, config: EngineConfig, progress: Progress | None = None, on_fault: Callable[[str], None] | None = None
    ) -> None:
        """`on_fault` is told, on another thread, when another rank has failed."""
        self.worker = worker = Worker(config, progress, on_fault)
        self.device, self.runner, self.plan = worker.device, worker.runner, worker.plan
        self.limits = worker.limits
        if worker.ranks:
            weakref.finalize(self, worker.ranks.close)
        if worker.store:
            weakref.finalize(self, worker.store.close)
        self.scheduler = Scheduler(
            self.plan.pages, config.max_num_seqs, config.max_num_batched_tokens, config.prefix_caching, worker.store
        )
        self.scheduler.long_steps, self.scheduler.step_pages = worker.long_steps, worker.step_pages
        self.speculator = Speculator(config.speculation, self.runner, worker.step_pages)
        log.info("speculation: %s", " and ".join(self.speculator.sources) or "off")
        if config.step_seconds:
            self.scheduler.shared_tokens = PAGE_SIZE  # until a step has been timed
        self.cost = Cost(self.plan.in_turn, self.plan.hot_experts)
        self.shows_routing, self._step_seconds = config.shows_routing, config.step_seconds
        self.meter = Meter(self.device, self.cost, config.profile, self.shows_routing)
        self._active: dict[int, _Active] = {}

    @property
    def is_idle(self) -> bool:
        return not self._active

    def learn(self, vocabulary: Vocabulary) -> None:
        self._guides = Guides(vocabulary)

    def add(self, request: Request) -> None:
        sampling = request.sampling
        self.limits.check(request.prompt, sampling)
        end = self.limits.max_model_len
        if sampling.max_tokens is not None:
            end = min(end, len(request.prompt) + sampling.max_tokens)
        sequence = Sequence(
            request.id,
            list(request.prompt),
            wants_all_logits=sampling.prompt_logprobs is not None,
            rank=Rank.STREAMED if request.is_streamed else Rank.ONE_OFF,
            salt=sampling.cache_salt,
        )
        guide = self._guides.new(sampling.grammar) if sampling.grammar else None
        self._active[request.id] = _Active(sequence, sampling, Sampler(sampling, request.prompt, guide), end)
        self.scheduler.add(sequence)
        self.speculator.add(sequence, end)

    def cancel(self, id: int) -> None:
        """Does nothing if the request has already ended."""
        if active := self._active.pop(id, None):
            self.scheduler.remove(active.sequence)
            self.speculator.remove(active.sequence)
            if self.is_idle:
                self.meter.report()

    def step(self) -> list[Output | Failure]:
        """Each request's results are in order, one a token. Call it only while the engine is not idle."""
        if not (chunks := self.scheduler.schedule()):
            return []
        start = time.perf_counter()
        results: list[Output | Failure] = []
        with self.meter.step(chunks):
            self.speculator.propose(chunks)
            logits = self.runner.run(chunks)
            for chunk in chunks:
                count = chunk.logit_rows + len(chunk.drafts)
                results += self._advance_alone(chunk, logits[:count])
                logits = logits[count:]
            self.speculator.catch_up(chunks)
        seconds = time.perf_counter() - start
        self.speculator.note_time(chunks, seconds)
        if self._step_seconds:
            self.scheduler.pace(chunks, seconds / self._step_seconds)
        self.scheduler.store_completed()
        for result in results:
            if isinstance(result, Failure) or result.finish:
                assert result.id is not None
                self.cancel(result.id)
        return results

    def _advance_alone(self, chunk: Chunk, logits: Floats) -> Iterator[Output | Failure]:
        """Whatever goes wrong here has touched no other request."""
        sequence, verified = chunk.sequence, chunk
        try:
            for depth, draft in enumerate([*chunk.drafts, None]):
                count = verified.logit_rows
                result, logits = self._advance(verified, logits[:count]), logits[count:]
                if result:
                    yield result
                if not isinstance(result, Output) or result.token is None:
                    return
                self.speculator.observe(chunk, depth)
                if result.finish or result.token != draft:
                    return
                verified = Chunk(sequence, verified.stop, verified.stop + 1)
        except GrammarError as error:
            yield Failure(sequence.id, str(error), 400)
        except Exception:
            log.exception("sampling failed")
            yield Failure(sequence.id, "sampling failed; see the server's log")

    def _advance(self, chunk: Chunk, logits: Floats) -> Output | Failure | None:
        sequence = chunk.sequence
        active, tokens = self._active[sequence.id], sequence.tokens
        sampling = active.sampling
        if not np.isfinite(logits).all():
            return Failure(sequence.id, _NOT_FINITE)
        self.scheduler.complete(chunk)
        if sequence.wants_all_logits:
            # After a preemption, the rows that were scored before come round again.
            for at in range(max(chunk.start, len(active.prompt_logprobs)), min(chunk.stop, len(tokens) - 1)):
                scores = logprobs_of(logits[at - chunk.start], tokens[at + 1], sampling.prompt_logprobs or 0)
                active.prompt_logprobs.append(scores)
        if chunk.stop < len(tokens):
            return None
        prompt_logprobs = active.prompt_logprobs if sequence.wants_all_logits else None
        cached = 0 if active.has_output else sequence.reused
        sequence.wants_all_logits, active.has_output = False, True
        if len(tokens) == active.end:
            return Output(sequence.id, None, "length", None, prompt_logprobs, cached)
        token = active.sampler.sample(logits[-1])
        tokens.append(token)
        finish: Finish | None = (
            "stop" if token in sampling.stop_tokens else "length" if len(tokens) == active.end else None
        )
        logprobs = None if sampling.logprobs is None else logprobs_of(logits[-1], token, sampling.logprobs)
        return Output(sequence.id, token, finish, logprobs, prompt_logprobs, cached)
