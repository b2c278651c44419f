"""N-gram drafts: where the text repeats itself, guess that it will go on as it did before."""

import numpy as np

_LONGEST_SEARCH = 16  # tokens; a match that is followed grows past it
_ANCHOR_LENGTH = 8  # a match this long is taken to be where the reply copies from


class NgramLookup:
    """Follows a growing text, and knows the longest earlier run of tokens that matches its end."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._array = np.empty(0, np.int32)  # a copy to search in, with room to grow
        self._copied = 0
        self.length = 0  # of the match
        self._next = 0  # the position after the match
        self._anchor = 0  # the position after the last long match

    def follow(self) -> None:
        """Call it after each new token."""
        tokens, count = self._tokens, len(self._tokens)
        if count > len(self._array):
            self._array = np.resize(self._array, 2 * count)
        self._array[self._copied : count] = tokens[self._copied :]
        self._copied = count
        if self.length and tokens[self._next] == tokens[-1]:
            self.length += 1
            self._next += 1
        else:
            self._search()
        if self.length >= _ANCHOR_LENGTH:
            self._anchor = self._next

    def draft(self, count: int) -> list[int]:
        """What came after the match. At the text's end, the draft goes on copying itself."""
        ahead = self._tokens[self._next : self._next + count]
        return [ahead[at % len(ahead)] for at in range(count)]

    def _search(self) -> None:
        """Lengthens the match one token at a time, for as long as any candidate is left."""
        text = self._array[: self._copied]
        candidates = np.flatnonzero(text[:-1] == text[-1]) + 1  # the positions after the matches
        self.length = 0
        while len(candidates) and self.length < _LONGEST_SEARCH:
            self.length += 1
            # After an edit, copying mostly goes on near where it stopped. Otherwise the latest is the likeliest.
            best = min(int(candidates.searchsorted(self._anchor)), len(candidates) - 1) if self._anchor else -1
            self._next = int(candidates[best])
            candidates = candidates[candidates > self.length]
            candidates = candidates[text[candidates - self.length - 1] == text[-self.length - 1]]
