"""How many tokens to draft in each step, and from which source: as many as give the most tokens a second.

A draft never changes a reply. Each token is sampled as usual from the model's own logits; where it equals the draft,
the step already holds the logits for the next one.
"""

import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from hetero_moe.cache.sequence import Sequence
from hetero_moe.devices.step import MAX_DRAFTS, PAGE_SIZE
from hetero_moe.engine.runner import Runner
from hetero_moe.engine.scheduler import Chunk
from hetero_moe.engine.speculation.estimates import AcceptanceRates, DraftCosts
from hetero_moe.engine.speculation.mtp import MtpDrafter
from hetero_moe.engine.speculation.ngram import NgramLookup
from hetero_moe.options import Speculation
from hetero_moe.weights.tensor import Floats

VERIFIED_ROWS = 16  # a decode step may have at least so many tokens, drafts included
_DEEPEST_MTP = 3
_MTP_PRIOR = 0.7
_LEAST_CHANCE = 0.2  # a less likely draft is not even considered
_LEAST_GAIN = 1.03  # drafts must promise this much, since the estimates are noisy


class _Kind(NamedTuple):
    """Drafts that share an acceptance rate."""

    source: str
    level: int  # for MTP the depth, and for n-grams a class of the match's length


def _ngram_kind(match_length: int) -> _Kind:
    """Lengths from 4 on are classed by powers of two."""
    return _Kind("ngram", match_length if match_length < 4 else min(match_length, 64).bit_length() + 1)


@dataclass
class _Drafting:
    """One request's part in speculation."""

    max_length: int
    rates: AcceptanceRates
    lookup: NgramLookup | None
    source: str = ""  # of its drafts in this step

    def chances(self, drafts: Iterable[tuple[_Kind, float]]) -> list[float]:
        """For each draft, given by its kind and its prior: the chance that it and all before it are accepted."""
        chances, chance = [], 1.0
        for kind, prior in drafts:
            chance *= self.rates.of(kind, prior)
            if chance <= _LEAST_CHANCE:
                break
            chances.append(chance)
        return chances


class Speculator:
    def __init__(self, speculation: Speculation, runner: Runner[Any], max_pages: int = sys.maxsize) -> None:
        self._uses_ngrams = speculation in ("auto", "ngram")
        self._mtp = MtpDrafter(runner, max_pages) if runner.runs_mtp else None
        self._max_rows, self._max_pages = runner.graphs or VERIFIED_ROWS, max_pages
        self._has_states = runner.has_states
        self._rates = AcceptanceRates()  # over all requests
        self.costs = DraftCosts()
        self._requests: dict[Sequence, _Drafting] = {}
        self._batch: tuple[int, ...] = ()  # the requests of the step under way, if it is all decode
        self.sources = [name for name, is_used in (("ngram", self._uses_ngrams), ("mtp", self._mtp)) if is_used]
        self.drafted = dict.fromkeys(self.sources, 0)
        self.accepted = dict.fromkeys(self.sources, 0)

    def add(self, sequence: Sequence, max_length: int) -> None:
        lookup = NgramLookup(sequence.tokens) if self._uses_ngrams else None
        self._requests[sequence] = _Drafting(max_length, AcceptanceRates(self._rates), lookup)

    def remove(self, sequence: Sequence) -> None:
        del self._requests[sequence]
        if self._mtp:
            self._mtp.forget(sequence)

    def add_drafts(self, chunks: list[Chunk]) -> list[Chunk]:
        is_decode = all(chunk.is_decode for chunk in chunks)
        sequences = [chunk.sequence for chunk in chunks]
        self._batch = tuple(sequence.id for sequence in sequences) if is_decode else ()
        room = self._room(sequences) if self.sources and is_decode else 0
        if self._mtp:
            self._mtp.guess(sequences if room else [])
        if not room or self.costs.needs_baseline(self._batch):
            return chunks
        drafts = self._draft(self._choose_counts(sequences, room))
        return [replace(chunk, drafts=tuple(drafts.get(chunk.sequence, ()))) for chunk in chunks]

    def observe(self, chunk: Chunk, depth: int) -> None:
        """Call it after each sampled token, of which `depth` came before it in this step.

        A source's first guess has been made anyway, so it is checked even when it was not drafted. A source that
        has fallen out of use thus comes back when it would pay."""
        request, token = self._requests[chunk.sequence], chunk.sequence.tokens[-1]
        if lookup := request.lookup:
            if lookup.length:
                request.rates.record(_ngram_kind(lookup.length), lookup.draft(1) == [token])
            lookup.follow()
        if depth == 0 and self._mtp and (guess := self._mtp.first_draft(chunk.sequence)) is not None:
            request.rates.record(_Kind("mtp", 0), guess == token)
        if depth < len(chunk.drafts):
            is_accepted = chunk.drafts[depth] == token
            self.accepted[request.source] += is_accepted
            if depth > 0 and request.source == "mtp":
                request.rates.record(_Kind("mtp", depth), is_accepted)

    def note_states(self, chunks: list[Chunk], states: Floats | None) -> None:
        if self._mtp and states is not None:
            self._mtp.note_states(chunks, states)

    def record_time(self, chunks: list[Chunk], seconds: float, disk_seconds: float = 0) -> None:
        if self._batch:
            drafts = sum(len(chunk.drafts) for chunk in chunks)
            self.costs.record(self._batch, len(chunks), drafts, seconds, disk_seconds)

    def _room(self, sequences: list[Sequence]) -> int:
        """For how many drafts in all."""
        pages = [len(sequence.pages) for sequence in sequences]
        return max(0, min(self._max_rows - len(sequences), (self._max_pages - sum(pages)) // max(pages)))

    def _choose_counts(self, sequences: list[Sequence], room: int) -> Counter[Sequence]:
        """Takes the likeliest drafts of all sequences, as many as give the highest expected rate."""
        offers = [(chance, sequence) for sequence in sequences for chance in self._chances(sequence, room)]
        offers = sorted(offers, key=lambda offer: -offer[0])[:room]
        best_count, best_rate = 0, _LEAST_GAIN * len(sequences)
        expected_tokens = float(len(sequences))
        for count, cost in enumerate(self.costs.estimates(len(sequences), len(offers)), 1):
            expected_tokens += offers[count - 1][0]
            if (rate := expected_tokens / (1 + cost)) > best_rate:
                best_count, best_rate = count, rate
        return Counter(sequence for _, sequence in offers[:best_count])

    def _chances(self, sequence: Sequence, room: int) -> list[float]:
        """Chooses the sequence's better source, and returns the chances of its drafts."""
        request, length = self._requests[sequence], len(sequence.tokens)
        room = min(room, request.max_length - length - 1, PAGE_SIZE * len(sequence.pages) - length)
        if self._has_states:  # a page's last token is never a draft, so that a snapshot can be taken after it
            room = min(room, MAX_DRAFTS, PAGE_SIZE * len(sequence.pages) - length - 1)
        by_source: dict[str, list[float]] = {"": []}
        if request.lookup and (matched := request.lookup.length):
            lengths = range(matched, matched + room)
            by_source["ngram"] = request.chances((_ngram_kind(each), each / (each + 4)) for each in lengths)
        if self._mtp and self._mtp.first_draft(sequence) is not None:
            depths = range(min(room, _DEEPEST_MTP))
            by_source["mtp"] = request.chances((_Kind("mtp", depth), _MTP_PRIOR) for depth in depths)
        request.source = max(by_source, key=lambda source: sum(by_source[source]))
        return by_source[request.source]

    def _draft(self, counts: Counter[Sequence]) -> dict[Sequence, list[int]]:
        from_mtp = {each: count for each, count in counts.items() if self._requests[each].source == "mtp"}
        drafts = self._mtp.draft(from_mtp) if self._mtp else {}
        for sequence, count in counts.items():
            request = self._requests[sequence]
            self.drafted[request.source] += count
            if request.lookup and request.source == "ngram":
                drafts[sequence] = request.lookup.draft(count)
        return drafts
