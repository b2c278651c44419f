"""Where guesses at the next tokens come from: the text so far, and the model's MTP layer."""

from typing import Any

import numpy as np

from hetero_moe.engine.runner import Runner, Span
from hetero_moe.engine.scheduler import Chunk, Sequence
from hetero_moe.weights.tensor import Floats

_LONGEST_SEARCH = 16  # tokens; a match that is followed grows past it
_ANCHOR = 8  # a match this long is where the reply has been copying from


class Lookup:
    """Follows a growing text, and knows the longest earlier run of tokens that ends as it does."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens, self._array, self._seen = tokens, np.empty(0, np.int32), 0
        self.length = 0  # of that run
        self._next = self._anchor = 0  # the place after it, and after the last long one

    def follow(self) -> None:
        """Call it after each new token."""
        tokens, count = self._tokens, len(self._tokens)
        if count > len(self._array):
            self._array = np.resize(self._array, 2 * count)
        self._array[self._seen : count], self._seen = tokens[self._seen :], count
        if self.length and tokens[self._next] == tokens[-1]:
            self.length, self._next = self.length + 1, self._next + 1
        else:
            self._search()
        if self.length >= _ANCHOR:
            self._anchor = self._next

    def draft(self, count: int) -> list[int]:
        """What came after the run. At the text's end, the draft goes on copying itself."""
        ahead = self._tokens[self._next : self._next + count]
        return [ahead[at % len(ahead)] for at in range(count)]

    def _search(self) -> None:
        text, self.length = self._array[: self._seen], 0
        places = np.flatnonzero(text[:-1] == text[-1]) + 1
        while len(places) and self.length < _LONGEST_SEARCH:
            # After an edit, copying mostly goes on near where it stopped. Otherwise the latest is the likeliest.
            at = min(int(places.searchsorted(self._anchor)), len(places) - 1) if self._anchor else -1
            self.length, self._next = self.length + 1, int(places[at])
            places = places[places > self.length]
            places = places[text[places - self.length - 1] == text[-self.length - 1]]


class Predictions:
    """The MTP layer has a cache of its own in the same pages, so it must see every position."""

    def __init__(self, runner: Runner[Any]) -> None:
        self._runner = runner
        self._first: dict[Sequence, tuple[int, Floats]] = {}  # the guess at each one's next token, and its state

    def first(self, sequence: Sequence) -> int | None:
        return self._first[sequence][0] if sequence in self._first else None

    def catch_up(self, chunks: list[Chunk]) -> None:
        """After a step and its sampling: runs the positions that the step has kept."""
        spans, lasts, row = [], {}, 0
        rows: list[int] = []
        for chunk in chunks:
            own, start = chunk.sequence, chunk.start
            if own.computed > start:
                following = [*own.tokens[start + 1 : own.computed + 1], 0][: own.computed - start]
                pieces = [[token] for token in following] if chunk.drafts else [following]
                spans += [Span(piece, at, own.pages) for at, piece in enumerate(pieces, start)]
                rows += range(row, row + len(following))
                lasts[own] = len(spans) - 1
            row += chunk.stop - start + len(chunk.drafts)
        self._first = {}
        if spans:
            tokens, states = self._runner.predict(spans, self._runner.states[rows])
            self._first = {own: (tokens[at], states[at]) for own, at in lasts.items() if own.remaining == 1}

    def draft(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Each token after the first takes one more pass of the layer, on its own last guess."""
        drafts = {own: [self._first[own][0]] for own in counts}
        states = {own: self._first[own][1] for own in counts}
        while going := [own for own, count in counts.items() if len(drafts[own]) < count]:
            spans = [Span(drafts[own][-1:], own.computed + len(drafts[own]) - 1, own.pages) for own in going]
            tokens, new_states = self._runner.predict(spans, np.stack([states[own] for own in going]))
            for own, token, state in zip(going, tokens, new_states, strict=True):
                drafts[own].append(token)
                states[own] = state
        return drafts
