"""Turns the scheduler's chunks into a step, and runs it: a replayed graph for decode, a fresh one otherwise."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np

from hetero_moe.cache.pool import pages_for
from hetero_moe.devices.interface import PAGE_SIZE, Device, Forward, HostStep, Step, T
from hetero_moe.engine.scheduler import Chunk
from hetero_moe.models.decoder import Decoder
from hetero_moe.weights.tensor import Bytes, Floats

if TYPE_CHECKING:
    from hetero_moe.engine.distributed.ranks import Ranks

A = TypeVar("A")
R = TypeVar("R")


class Span(NamedTuple):
    """What a device takes for one sequence."""

    tokens: list[int]
    start: int
    pages: list[int]
    logit_rows: int = 1  # its last ones


def spans_of(chunks: Iterable[Chunk]) -> Iterator[Span]:
    """Each draft is a span of its own on the same pages, so a step that verifies is an ordinary decode step."""
    for chunk in chunks:
        tokens, pages = chunk.sequence.tokens, chunk.sequence.pages
        yield Span(tokens[chunk.start : chunk.stop], chunk.start, pages, chunk.logit_rows)
        yield from (Span([token], at, pages) for at, token in enumerate(chunk.drafts, chunk.stop))


def build_step(spans: list[Span], hidden: Floats | None = None) -> HostStep:
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    logit_rows: list[int] = []
    starts = [0]
    pages = np.zeros((len(spans), max(len(span.pages) for span in spans)), np.int32)
    for row, span in enumerate(spans):
        places = range(span.start, span.start + len(span.tokens))
        tokens += span.tokens
        positions += places
        slots += [span.pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in places]
        logit_rows += range(len(tokens) - span.logit_rows, len(tokens))
        starts.append(len(tokens))
        pages[row, : len(span.pages)] = span.pages
    return Step(
        tokens=np.array(tokens, np.int32),
        positions=np.array(positions, np.int32),
        slots=np.array(slots, np.int32),
        query_starts=np.array(starts, np.int32),
        lengths=np.array([span.start + len(span.tokens) for span in spans], np.int32),
        pages=pages,
        logit_rows=np.array(logit_rows or [0], np.int32),  # vendor ops refuse empty tensors
        hidden=hidden,
    )


class _Graphs:
    """One for each batch size, so that no step computes padding."""

    def __init__(self, device: Device[T], forward: Forward[T], count: int, example: Callable[[int], HostStep]) -> None:
        self._eager = partial(device.run, forward)
        # The largest first: the others fit in its memory.
        self._graphs = {size: device.capture(forward, example(size)) for size in range(count, 0, -1)}
        if not count:  # meet a device's faults now, not at the first request
            self._eager(example(1))

    def __call__(self, step: HostStep) -> list[Floats]:
        is_decode = len(step.tokens) == len(step.lengths) == len(step.logit_rows)
        return self._graphs.get(len(step.tokens) * is_decode, self._eager)(step)


class Runner(Generic[T]):
    """With several ranks, rank 0 gives the orders and the others `obey`."""

    def __init__(
        self, device: Device[T], model: Decoder[T], graphs: int, max_model_len: int, ranks: "Ranks | None" = None
    ) -> None:
        self._device, self._model, self._ranks, self.graphs = device, model, ranks, graphs
        self.states: Floats  # if it predicts: of each token in the last `run`

        def example(with_states: bool, size: int) -> HostStep:
            states = np.zeros((size, model.config.hidden_size), np.float32) if with_states else None
            return build_step(
                [Span([0], row % PAGE_SIZE, [0] * pages_for(max_model_len)) for row in range(size)], states
            )

        self._main = _Graphs(device, model, graphs, partial(example, model.parallel.stage > 0))
        self._predictor = model.predictor and _Graphs(device, model.predict, graphs, partial(example, True))

    @property
    def predicts(self) -> bool:
        return bool(self._predictor)

    def run(self, chunks: list[Chunk]) -> Floats:
        """The logits of each chunk's `logit_rows` and drafts, in order. They are valid until the next call."""
        logits, *states = self._everywhere(self._run, build_step(list(spans_of(chunks))))
        if states:
            (self.states,) = states
        return logits[:, : self._model.config.vocab_size]

    def predict(self, spans: list[Span], states: Floats) -> tuple[list[int], Floats]:
        """The MTP layer's likeliest token for each logit row, and the state that goes with it."""
        logits, states = self._everywhere(self._predict, build_step(spans, states))
        return logits[:, : self._model.config.vocab_size].argmax(1).tolist(), states.copy()

    def read_page(self, page: int) -> list[Bytes]:
        """One part for each rank that holds something of its own."""
        return self._everywhere(self._read_page, page)

    def write_page(self, page: int, parts: list[Bytes]) -> None:
        self._everywhere(self._write_page, (page, parts))

    def dismiss(self, result: object = None) -> None:
        """Ends the others' `obey`."""
        if self._ranks:
            with self._ranks.together():
                self._ranks.group.broadcast((None, result))

    def obey(self) -> Any:
        """Returns what rank 0 gives to `dismiss`."""
        assert self._ranks
        while True:
            with self._ranks.together():
                method, argument = self._ranks.group.broadcast()
            if method is None:
                return argument
            with self._ranks.step():
                getattr(self, method)(argument)

    def _everywhere(self, method: Callable[[A], R], argument: A) -> R:
        if not self._ranks:
            return method(argument)
        with self._ranks.step():
            self._ranks.group.broadcast((method.__name__, argument))
            return method(argument)

    def _run(self, step: HostStep) -> list[Floats]:
        device, model = self._device, self._model
        device.between_steps()
        if model.parallel.stage:
            step = replace(step, hidden=device.group.take_over(len(step.tokens), model.config.hidden_size))
        results = self._main(step)
        if not model.parallel.is_last_stage:
            device.group.pass_on(results[0])
        return results

    def _predict(self, step: HostStep) -> list[Floats]:
        return self._predictor(step) if self._predictor else []

    @property
    def _twins(self) -> int:
        """How many ranks in a row hold the same cache."""
        return self._model.parallel.tensor if self._model.config.kv_lora_rank else 1

    def _read_page(self, page: int) -> list[Bytes]:
        if not self._ranks:
            return [self._device.read_page(page)]
        own = None if self._model.parallel.rank % self._twins else self._device.read_page(page)
        return self._ranks.group.collect(own)[:: self._twins]

    def _write_page(self, order: tuple[int, list[Bytes]]) -> None:
        page, parts = order
        self._device.write_page(page, parts[self._model.parallel.rank // self._twins])
