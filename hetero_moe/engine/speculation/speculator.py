"""How many tokens to guess in each step, and from which source: as many as give the most tokens a second.

A draft never changes a reply. Each token is sampled as usual from the model's own logits; where it equals the draft,
the step already holds the logits for the next one.
"""

import itertools
import operator
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from hetero_moe.checkpoints.mtp import Speculation
from hetero_moe.devices.interface import PAGE_SIZE
from hetero_moe.engine.runner import Runner
from hetero_moe.engine.scheduler import Chunk, Sequence
from hetero_moe.engine.speculation.drafts import Lookup, Predictions
from hetero_moe.engine.speculation.estimates import Odds, Prices

STEP_ROWS = 16  # the least that a step may have, drafts included
_DEEPEST_MTP = 3
_MTP_PRIOR = 0.7
_LONG_SHOT = 0.2  # not worth even the time to weigh it
_MARGIN = 1.03  # a gain that is worth the doubt in its estimate


def _ngram(length: int) -> tuple[tuple[str, int], float]:
    """The kind of a guess that follows a match of this length, and its prior."""
    return ("ngram", length if length < 4 else min(length, 64).bit_length() + 1), length / (length + 4)


@dataclass
class _Request:
    end: int
    odds: Odds
    lookup: Lookup | None
    source: str = ""  # of its drafts in this step


class Speculator:
    def __init__(self, speculation: Speculation, runner: Runner[Any], step_pages: int = sys.maxsize) -> None:
        self._looks_up = speculation in ("auto", "ngram")
        self._predictions = Predictions(runner) if runner.predicts else None
        self._rows, self._step_pages = runner.graphs or STEP_ROWS, step_pages
        self._odds, self.prices = Odds(), Prices()
        self._requests: dict[Sequence, _Request] = {}
        self.sources = ["ngram"] * self._looks_up + ["mtp"] * runner.predicts
        self.drafted, self.accepted = dict.fromkeys(self.sources, 0), dict.fromkeys(self.sources, 0)

    def add(self, sequence: Sequence, end: int) -> None:
        self._requests[sequence] = _Request(end, Odds(self._odds), Lookup(sequence.tokens) if self._looks_up else None)

    def remove(self, sequence: Sequence) -> None:
        del self._requests[sequence]

    def propose(self, chunks: list[Chunk]) -> None:
        """Fills in their drafts."""
        self._batch = tuple(chunk.sequence.id for chunk in chunks) if all(chunk.is_decode for chunk in chunks) else ()
        pages = [len(chunk.sequence.pages) for chunk in chunks]
        room = min(self._rows - len(chunks), (self._step_pages - sum(pages)) // max(pages))
        if not (self.sources and self._batch) or room <= 0 or self.prices.needs_plain_step(self._batch):
            return
        offers = sorted(
            ((chance, at) for at, chunk in enumerate(chunks) for chance in self._chances(chunk.sequence, room)),
            reverse=True,
        )[:room]
        if not offers:
            return
        tokens = list(itertools.accumulate((chance for chance, _ in offers), initial=len(chunks)))
        extras = self.prices.extras(len(chunks), len(offers))
        rates = [_MARGIN * len(chunks), *(each / (1 + extra) for each, extra in zip(tokens[1:], extras, strict=True))]
        taken = [chunks[at].sequence for _, at in offers[: rates.index(max(rates))]]
        counts = {own: taken.count(own) for own in taken}
        by_mtp = {own: count for own, count in counts.items() if self._requests[own].source == "mtp"}
        drafts = self._predictions.draft(by_mtp) if self._predictions else {}
        for chunk in (chunk for chunk in chunks if chunk.sequence in counts):
            request = self._requests[own := chunk.sequence]
            chunk.drafts.extend(
                request.lookup.draft(counts[own]) if request.lookup and own not in drafts else drafts[own]
            )
            self.drafted[request.source] += counts[own]

    def _chances(self, sequence: Sequence, room: int) -> list[float]:
        """That each of its drafts would be reached and be right, from the better source."""
        request, length = self._requests[sequence], len(sequence.tokens)
        room = min(room, request.end - length - 1, PAGE_SIZE * len(sequence.pages) - length)
        kinds: dict[str, Iterable[tuple[tuple[str, int], float]]] = {"": ()}
        if request.lookup and (matched := request.lookup.length):
            kinds["ngram"] = map(_ngram, range(matched, matched + room))
        if self._predictions and self._predictions.first(sequence) is not None:
            kinds["mtp"] = [(("mtp", at), _MTP_PRIOR) for at in range(min(room, _DEEPEST_MTP))]
        chances = {}
        for source, own in kinds.items():
            reached = itertools.accumulate(itertools.starmap(request.odds.of, own), operator.mul)
            chances[source] = list(itertools.takewhile(lambda chance: chance > _LONG_SHOT, reached))
        request.source = max(chances, key=lambda source: sum(chances[source]))
        return chances[request.source]

    def observe(self, chunk: Chunk, depth: int) -> None:
        """After each sampled token, of which `depth` came before it in this step. Guesses that were free to make teach
        as much unverified, so a source that has been dropped comes back when it would pay."""
        request, token = self._requests[chunk.sequence], chunk.sequence.tokens[-1]
        if lookup := request.lookup:
            if lookup.length:
                request.odds.note(_ngram(lookup.length)[0], lookup.draft(1) == [token])
            lookup.follow()
        if depth < len(chunk.drafts):
            self.accepted[request.source] += chunk.drafts[depth] == token
            if depth and request.source == "mtp":
                request.odds.note(("mtp", depth), chunk.drafts[depth] == token)
        if not depth and self._predictions and (guess := self._predictions.first(chunk.sequence)) is not None:
            request.odds.note(("mtp", 0), guess == token)

    def catch_up(self, chunks: list[Chunk]) -> None:
        if self._predictions:
            self._predictions.catch_up(chunks)

    def note_time(self, chunks: list[Chunk], seconds: float) -> None:
        if self._batch:
            self.prices.note(self._batch, len(chunks), sum(len(chunk.drafts) for chunk in chunks), seconds)
