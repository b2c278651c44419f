"""Drafts from the model's own multi-token prediction (MTP) layer."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hetero_moe.cache.sequence import Sequence
from hetero_moe.devices.step import PAGE_SIZE
from hetero_moe.engine.runner import Runner
from hetero_moe.engine.scheduler import Chunk
from hetero_moe.engine.steps import Run
from hetero_moe.weights.tensor import Floats

_MOST_GUESSED_ROWS = 4  # of one sequence; with more, storing them first is quicker than running the whole layer


class _Guess(NamedTuple):
    token: int
    state: Floats  # the layer's output, from which it guesses the token after


@dataclass
class _Backlog:
    """The model's final states at a sequence's latest positions."""

    start: int
    states: Floats  # [positions, hidden size]
    stored: int  # the layer has stored the keys and values of the positions before this one

    @property
    def stop(self) -> int:
        return self.start + len(self.states)


class MtpDrafter:
    """The layer has a KV cache of its own in the same pages, so it must see every position: each with the model's state
    there, and the token after it.

    It runs in full only in steps that may draft. Other steps leave their states in a backlog, whose keys and values are
    stored in one go when a page is full, since other sequences may then read it.
    """

    def __init__(self, runner: Runner[Any], max_pages: int) -> None:
        self._runner, self._max_pages = runner, max_pages
        self._backlogs: dict[Sequence, _Backlog] = {}
        self._guesses: dict[Sequence, _Guess] = {}  # at each decoding sequence's next token

    def first_draft(self, sequence: Sequence) -> int | None:
        return self._guesses[sequence].token if sequence in self._guesses else None

    def forget(self, sequence: Sequence) -> None:
        self._backlogs.pop(sequence, None)

    def note_states(self, chunks: list[Chunk], states: Floats) -> None:
        """Call it once the step has been committed."""
        filled_pages: dict[Sequence, int] = {}
        for chunk in chunks:
            sequence, own = chunk.sequence, states[: max(0, chunk.sequence.computed - chunk.start)]
            states = states[chunk.size :]
            backlog = self._backlogs.get(sequence)
            if backlog is None or backlog.stop != chunk.start:  # it is new, or was preempted, or has had a cache hit
                backlog = self._backlogs[sequence] = _Backlog(chunk.start, own[:0], chunk.start)
            backlog.states = np.concatenate([backlog.states, own])
            if backlog.stop // PAGE_SIZE > chunk.start // PAGE_SIZE:
                filled_pages[sequence] = backlog.stop
        self._store(filled_pages)

    def guess(self, sequences: list[Sequence]) -> None:
        """Makes the first draft of each of these decoding sequences, and forgets all earlier guesses."""
        backlogs = {each: self._backlogs[each] for each in sequences if each in self._backlogs}
        backlogs = {each: own for each, own in backlogs.items() if own.start < own.stop == each.computed}
        pages = sum(len(own.states) * len(each.pages) for each, own in backlogs.items())  # each row counts its own
        most_rows = _MOST_GUESSED_ROWS if pages <= self._max_pages else 1
        self._store({each: own.stop - 1 for each, own in backlogs.items() if len(own.states) > most_rows})
        backlogs = {each: self._backlogs[each] for each in backlogs}
        self._guesses = {}
        if not backlogs:
            return
        runs = [_run(each, own.start, own.stop, is_decode=True) for each, own in backlogs.items()]
        tokens, states = self._runner.predict(runs, np.concatenate([own.states for own in backlogs.values()]))
        last_row = -1
        for sequence, backlog in backlogs.items():
            last_row += len(backlog.states)
            self._guesses[sequence] = _Guess(tokens[last_row], states[last_row])
            self._backlogs[sequence] = _Backlog(backlog.stop, backlog.states[:0], backlog.stop)

    def _store(self, stops: dict[Sequence, int]) -> None:
        """Stores each backlog up to that position. Its last state stays, since a guess starts from it."""
        runs, states = [], []
        for sequence, stop in stops.items():
            backlog = self._backlogs[sequence]
            if backlog.stored < stop:
                runs.append(_run(sequence, backlog.stored, stop))
                states.append(backlog.states[backlog.stored - backlog.start : stop - backlog.start])
            self._backlogs[sequence] = _Backlog(backlog.stop - 1, backlog.states[-1:].copy(), stop)
        if runs:
            self._runner.fill_mtp_cache(runs, np.concatenate(states))

    def draft(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Each draft after the first takes one more pass of the layer, on its own last guess."""
        drafts = {sequence: [self._guesses[sequence].token] for sequence in counts}
        states = {sequence: self._guesses[sequence].state for sequence in counts}
        while unfinished := [sequence for sequence, count in counts.items() if len(drafts[sequence]) < count]:
            runs = [Run(drafts[each][-1:], each.computed + len(drafts[each]) - 1, each.pages) for each in unfinished]
            tokens, new_states = self._runner.predict(runs, np.stack([states[each] for each in unfinished]))
            for sequence, token, state in zip(unfinished, tokens, new_states, strict=True):
                drafts[sequence].append(token)
                states[sequence] = state
        return drafts


def _run(sequence: Sequence, start: int, stop: int, is_decode: bool = False) -> Run:
    following = sequence.tokens[start + 1 : stop + 1]
    following += [0] * (stop - start - len(following))  # with max_tokens 0, no token follows the prompt
    return Run(following, start, sequence.pages, len(following) if is_decode else 0, is_decode)
