"""The engine: add and cancel requests, and call `step` to schedule, run and sample."""

import logging
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from hetero_moe.cache.manager import CacheManager
from hetero_moe.cache.paged import PagedGroup
from hetero_moe.cache.sequence import Priority, Sequence
from hetero_moe.cache.states import StateGroup
from hetero_moe.engine.messages import Failure, Finish, Logprobs, Output, Request, Sampling
from hetero_moe.engine.meter import Meter
from hetero_moe.engine.sampling.grammar import GrammarCompiler, GrammarError
from hetero_moe.engine.sampling.sampler import Sampler, logprobs_of
from hetero_moe.engine.scheduler import Chunk, Scheduler
from hetero_moe.engine.speculation.speculator import Speculator
from hetero_moe.engine.worker import Worker
from hetero_moe.planning.cost import StepCost
from hetero_moe.weights.tensor import Floats

log = logging.getLogger(__name__)

_NOT_FINITE = (
    "the model's output is NaN or infinite: a value has overflowed the 16-bit KV cache, or a weight is damaged"
)


@dataclass
class _Generation:
    """A request's sampling: from the logits of its sequence to its outputs."""

    sequence: Sequence
    sampling: Sampling
    sampler: Sampler
    max_length: int  # prompt included
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    has_output: bool = False

    def score_prompt(self, chunk: Chunk, logits: Floats) -> None:
        """After a preemption, positions that were scored before come round again, and are skipped."""
        tokens, alternatives = self.sequence.tokens, self.sampling.prompt_logprobs or 0
        for at in range(max(chunk.start, len(self.prompt_logprobs)), min(chunk.stop, len(tokens) - 1)):
            self.prompt_logprobs.append(logprobs_of(logits[at - chunk.start], tokens[at + 1], alternatives))

    def next_output(self, logits: Floats) -> Output:
        """Samples one token from its row of logits, and appends it to the sequence."""
        sequence, sampling = self.sequence, self.sampling
        prompt_logprobs = self.prompt_logprobs if sequence.wants_all_logits else None
        cached = 0 if self.has_output else sequence.reused
        sequence.wants_all_logits, self.has_output = False, True
        if len(sequence.tokens) == self.max_length:  # max_tokens is 0
            return Output(sequence.id, None, "length", None, prompt_logprobs, cached)
        token = self.sampler.sample(logits)
        sequence.tokens.append(token)
        logprobs = None if sampling.logprobs is None else logprobs_of(logits, token, sampling.logprobs)
        return Output(sequence.id, token, self._finish(token), logprobs, prompt_logprobs, cached)

    def _finish(self, token: int) -> Finish | None:
        if token in self.sampling.stop_tokens:
            return "stop"
        return "length" if len(self.sequence.tokens) == self.max_length else None


def _cache_manager(worker: Worker) -> CacheManager:
    options, plan, store = worker.config.options, worker.plan, worker.store
    paged = PagedGroup(plan.pages, options.enable_prefix_caching, store.of("page") if store else None)
    if not worker.runner.has_states:
        return CacheManager(paged)
    return CacheManager(paged, StateGroup(options.max_num_seqs, plan.snapshots, store.of("state") if store else None))


class Engine:
    def __init__(self, worker: Worker, grammars: Callable[[], GrammarCompiler] | None = None) -> None:
        """`grammars` is called for each request that has one. The engine closes the worker's ranks and store."""
        options, plan = worker.config.options, worker.plan
        self.worker, self.runner, self.limits = worker, worker.runner, worker.limits
        self._grammars = grammars
        for resource in (worker.ranks, worker.store):
            if resource:
                weakref.finalize(self, resource.close)
        self.cache = _cache_manager(worker)
        self.scheduler = Scheduler(self.cache, worker.step_limits)
        self.speculator = Speculator(options.speculation, self.runner, worker.step_limits.max_pages)
        log.info("speculation: %s", " and ".join(self.speculator.sources) or "off")
        self.cost = StepCost(plan.critical_path, plan.hot_experts)
        self.meter = Meter(worker.device, self.cost, options.profiled_phases, options.show_expert_use)
        self._generations: dict[int, _Generation] = {}

    @property
    def is_idle(self) -> bool:
        return not self._generations

    def add(self, request: Request) -> None:
        sampling = request.sampling
        self.limits.check(request.prompt, sampling)
        max_length = self.limits.max_model_len
        if sampling.max_tokens is not None:
            max_length = min(max_length, len(request.prompt) + sampling.max_tokens)
        sequence = Sequence(
            request.id,
            list(request.prompt),
            wants_all_logits=sampling.prompt_logprobs is not None,
            priority=Priority.STREAMED if request.is_streamed else Priority.ONE_OFF,
            salt=sampling.cache_salt,
            message_ends=tuple(at + 1 for at, token in enumerate(request.prompt) if token in sampling.turn_tokens),
        )
        grammar = None
        if sampling.grammar:
            assert self._grammars, "this engine was made without a vocabulary"
            grammar = self._grammars().compile(sampling.grammar)
        sampler = Sampler(sampling, request.prompt, grammar)
        self._generations[request.id] = _Generation(sequence, sampling, sampler, max_length)
        self.scheduler.add(sequence)
        self.speculator.add(sequence, max_length)

    def cancel(self, id: int) -> None:
        """Does nothing if the request has already ended."""
        if generation := self._generations.pop(id, None):
            self.scheduler.remove(generation.sequence)
            self.speculator.remove(generation.sequence)
            self.cache.save()
            if self.is_idle:
                self.meter.report()

    def step(self) -> list[Output | Failure]:
        """Each request's results are in order, one a token. Call it only while the engine is not idle."""
        self.scheduler.admit()
        restoring = self.cache.restore(self.scheduler.running)
        if not (chunks := self.scheduler.schedule(held_back=restoring)):
            return []
        results = self._run(chunks)
        self.cache.save()
        for result in results:
            if isinstance(result, Failure) or result.finish:
                assert result.id is not None
                self.cancel(result.id)
        return results

    def _run(self, chunks: list[Chunk]) -> list[Output | Failure]:
        start, clocks = time.perf_counter(), self.meter.clocks()
        chunks = self.speculator.add_drafts(chunks)
        for chunk in chunks:
            self.cache.prepare(chunk.sequence, chunk.stop)
        logits, states = self.runner.run(chunks)
        results: list[Output | Failure] = []
        for chunk in chunks:
            rows = chunk.logit_rows
            results += self._advance(chunk, logits[:rows])
            logits = logits[rows:]
        self.speculator.note_states(chunks, states)

        seconds = time.perf_counter() - start
        self.meter.record(chunks, clocks)
        self.speculator.record_time(chunks, seconds)
        self.scheduler.record_time(chunks, seconds)
        return results

    def _advance(self, chunk: Chunk, logits: Floats) -> list[Output | Failure]:
        """Samples from the chunk's logits, and commits the tokens that stand. A fault here fails no other request."""
        sequence = chunk.sequence
        results: list[Output | Failure] = []
        try:
            self._sample(chunk, logits, results)
        except GrammarError as error:
            results.append(Failure(sequence.id, str(error), 400))
        except Exception:
            log.exception("sampling failed")
            results.append(Failure(sequence.id, "sampling failed; see the server's log"))
        if not any(isinstance(result, Failure) for result in results):
            accepted_drafts = max(0, len(results) - 1)
            self.cache.commit(sequence, chunk.stop + accepted_drafts)
        return results

    def _sample(self, chunk: Chunk, logits: Floats, results: list[Output | Failure]) -> None:
        """Each token is sampled as usual. Where it equals the draft, the step already holds the next one's logits."""
        sequence = chunk.sequence
        generation = self._generations[sequence.id]
        undrafted = len(logits) - len(chunk.drafts)
        if not np.isfinite(logits[:undrafted]).all():
            results.append(Failure(sequence.id, _NOT_FINITE))
            return
        if sequence.wants_all_logits:
            generation.score_prompt(chunk, logits)
        if chunk.stop < len(sequence.tokens):
            return  # more of the prompt is to come
        for depth, row in enumerate(logits[undrafted - 1 :]):
            if depth and not np.isfinite(row).all():
                results.append(Failure(sequence.id, _NOT_FINITE))
                return
            results.append(output := generation.next_output(row))
            if output.token is not None:
                self.speculator.observe(chunk, depth)
            if output.finish or depth == len(chunk.drafts) or output.token != chunk.drafts[depth]:
                return
