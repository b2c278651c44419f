"""Drafts from the model's own multi-token prediction (MTP) layer."""

from typing import Any, NamedTuple

import numpy as np

from hetero_moe.cache.sequence import Sequence
from hetero_moe.engine.runner import Runner
from hetero_moe.engine.scheduler import Chunk
from hetero_moe.engine.steps import Run
from hetero_moe.weights.tensor import Floats


class _Guess(NamedTuple):
    token: int
    state: Floats  # the layer's output, from which it guesses the token after


class MtpDrafter:
    """The layer has a KV cache of its own in the same pages, so it must see every position."""

    def __init__(self, runner: Runner[Any]) -> None:
        self._runner = runner
        self._guesses: dict[Sequence, _Guess] = {}  # at each decoding sequence's next token

    def first_draft(self, sequence: Sequence) -> int | None:
        return self._guesses[sequence].token if sequence in self._guesses else None

    def catch_up(self, chunks: list[Chunk], states: Floats) -> None:
        """Runs the layer on the positions that a step has committed, each with its state and the token after it."""
        runs: list[Run] = []
        state_rows: list[int] = []
        last_logit_rows: dict[Sequence, int] = {}
        first_row = logit_rows = 0
        for chunk in chunks:
            sequence = chunk.sequence
            if (count := sequence.computed - chunk.start) > 0:
                following = sequence.tokens[chunk.start + 1 : sequence.computed + 1]
                following += [0] * (count - len(following))  # with max_tokens 0, no token follows the prompt
                is_decode = bool(chunk.drafts)
                runs.append(Run(following, chunk.start, sequence.pages, count if is_decode else 1, is_decode))
                state_rows += range(first_row, first_row + count)
                logit_rows += runs[-1].logit_rows
                last_logit_rows[sequence] = logit_rows - 1
            first_row += chunk.size
        self._guesses = {}
        if runs:
            tokens, new_states = self._runner.predict(runs, states[state_rows])
            for sequence, row in last_logit_rows.items():
                if sequence.remaining == 1:
                    self._guesses[sequence] = _Guess(tokens[row], new_states[row])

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
