"""Who runs in the next step, and who holds which pages. Integers and lists only."""

import bisect
import itertools
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

from hetero_moe.cache.pool import PagePool, Rank, page_key, pages_for, salt_key
from hetero_moe.devices.interface import PAGE_SIZE

# Each scored prompt token needs a row of logits as wide as the vocabulary, so a step takes only so many.
MAX_SCORED_TOKENS = 128
_LEAST_SHARED_TOKENS = 16  # however slow the machine
_LOOKAHEAD = 32  # into the queue
_RESTORED_PAGES = 16  # in one step, for which the other sequences wait


class Store(Protocol):
    """Where full pages go beyond the pool."""

    def has(self, key: bytes) -> bool: ...

    def keep(self, key: bytes, page: int) -> None: ...

    def restore(self, key: bytes, page: int) -> str | None:
        """The tier that it came from, if it came."""


@dataclass(eq=False)
class Sequence:
    id: int
    tokens: list[int]  # the prompt, then what has been sampled
    wants_all_logits: bool = False
    computed: int = 0  # how many of the tokens are in the cache
    pages: list[int] = field(default_factory=list)
    arrival: int = 0
    reused: int = 0  # how many of the computed tokens came from the prefix cache
    rank: Rank = Rank.ONE_OFF  # that its pages will have
    salt: str = ""
    _keys: list[bytes] = field(default_factory=list)

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    def key(self, page: int) -> bytes:
        while (at := len(self._keys)) <= page:
            tokens = self.tokens[at * PAGE_SIZE : (at + 1) * PAGE_SIZE]
            self._keys.append(page_key(self._keys[-1] if at else salt_key(self.salt), tokens))
        return self._keys[page]


@dataclass(frozen=True)
class Chunk:
    """Tokens `start` to `stop` of a sequence."""

    sequence: Sequence
    start: int
    stop: int
    drafts: list[int] = field(default_factory=list)  # guesses at the tokens that follow, which have logits too

    @property
    def is_decode(self) -> bool:
        return self.start + 1 == self.stop == len(self.sequence.tokens) and not self.sequence.wants_all_logits

    @property
    def logit_rows(self) -> int:
        """How many of its last tokens need logits."""
        return self.stop - self.start if self.sequence.wants_all_logits else int(self.stop == len(self.sequence.tokens))


class Scheduler:
    """First come, first served, over one pool of pages.

    A sequence starts once its whole prompt fits, and takes further pages as it grows. When none is left, the youngest
    gives up its own and is recomputed later. So the oldest always finishes, provided that it fits the pool alone.
    """

    def __init__(
        self, pages: int, max_sequences: int, max_tokens: int, caches_prefixes: bool = True, store: Store | None = None
    ) -> None:
        assert max_tokens >= max_sequences
        self.max_sequences, self.max_tokens, self._caches = max_sequences, max_tokens, caches_prefixes
        self.pool = PagePool(pages)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions, self._store = 0, store
        self.hits = dict.fromkeys(("device", "host", "disk"), 0)  # tokens
        self.shared_tokens = max_tokens  # the most prompt tokens in a step that several sequences share
        self.long_steps = range(0)  # the lengths at which a step is worth streaming
        self.step_pages = sys.maxsize  # the most in a step, with a shared page counted for each of its holders
        self._arrivals = itertools.count()
        self._fresh: list[tuple[bytes, int]] = []  # pages that have just been filled

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        if self._store:
            for at in reversed(range(sequence.computed // PAGE_SIZE)):  # so that a prefix ages from its end
                self._store.keep(sequence.key(at), sequence.pages[at])
        self.pool.release_all(sequence.pages, sequence.rank)
        sequence.pages, sequence.computed, sequence.reused = [], 0, 0

    def schedule(self) -> list[Chunk]:
        """Every decoding sequence gets its token, and prompts share the rest. Call `complete` for each chunk run.
        There may be none, while pages come back from the store."""
        for sequence in list(self.running):
            while sequence.pages and not self._reserve(sequence):
                youngest = self.running[-1]
                self.remove(youngest)
                bisect.insort(self.waiting, youngest, key=lambda each: each.arrival)
                self.preemptions += 1
        self._admit()

        ready: list[Sequence] = []
        begun: set[bytes] = set()
        turns_to_restore = iter(range(_RESTORED_PAGES))
        for sequence in self.running:
            if self._store and self._is_restoring(sequence, self._store, turns_to_restore):
                continue
            if pages := self._shareable(sequence):
                if (key := sequence.key(pages[0])) in begun:
                    continue  # a twin is computing this page, as with `n` or a batch under one system prompt
                begun.add(key)
            ready.append(sequence)
        del ready[bisect.bisect(list(itertools.accumulate(len(each.pages) for each in ready)), self.step_pages) :]
        decoding, prompts = [each for each in ready if each.remaining == 1], [e for e in ready if e.remaining > 1]
        budget = self.max_tokens if len(ready) == 1 else min(self.max_tokens, self.shared_tokens + len(decoding))
        # A streamed step takes seconds whatever its length, so it is as long as can be, and holds up no reply.
        if (
            not decoding
            and (longest := min(sum(e.remaining for e in prompts if not e.wants_all_logits), self.long_steps.stop - 1))
            in self.long_steps
        ):
            budget = max(budget, longest)
        # The shortest first, so that none waits for a longer one; but the oldest keeps a quarter, and cannot starve.
        counts = dict.fromkeys(decoding, 1)
        budget, scored = budget - len(decoding), MAX_SCORED_TOKENS
        turns = [(each, budget // 4) for each in prompts[:1]]
        for sequence, most in [*turns, *((each, budget) for each in sorted(prompts, key=lambda e: e.remaining))]:
            count = min(sequence.remaining - counts.get(sequence, 0), most, budget)
            if sequence.wants_all_logits:
                count = min(count, scored)
                scored -= count
            counts[sequence] = counts.get(sequence, 0) + count
            budget -= count
        return [Chunk(each, each.computed, each.computed + count) for each, count in counts.items() if count]

    def pace(self, chunks: list[Chunk], overrun: float) -> None:
        """Learns how many prompt tokens fit in a shared step, from one that took `overrun` times the time allowed.
        More tokens cost less each, so a short step says only that at least so many fit."""
        tokens = sum(chunk.stop - chunk.start for chunk in chunks if chunk.stop - chunk.start > 1)
        if tokens and tokens not in self.long_steps:
            fitting = max(_LEAST_SHARED_TOKENS, int(tokens / overrun))
            self.shared_tokens = fitting if overrun > 1 else max(fitting, self.shared_tokens)

    def _admit(self) -> None:
        """In order of arrival, but later ones may pass the first for as long as it is only its elders that block it."""
        for sequence in list(itertools.islice(self.waiting, self.max_sequences + _LOOKAHEAD)):
            if len(self.running) == self.max_sequences:
                return
            if sequence is not (first := self.waiting[0]) and self._is_kept_out_by_younger(first):
                return
            if not self._would_clog(sequence, self.running) and self._reserve(sequence):
                self.waiting.remove(sequence)
                bisect.insort(self.running, sequence, key=lambda each: each.arrival)

    def _is_kept_out_by_younger(self, sequence: Sequence) -> bool:
        elders = [each for each in self.running if each.arrival < sequence.arrival]
        room = self.pool.size - len({page for each in elders for page in each.pages})
        return not self._would_clog(sequence, elders) and pages_for(len(sequence.tokens)) <= room

    def _would_clog(self, sequence: Sequence, running: list[Sequence]) -> bool:
        """Long prompts take turns anyway, so a second gains nothing from the last seat, which a short one could use."""
        if len(running) < self.max_sequences - 1 or all(each.remaining <= self.max_tokens for each in running):
            return False
        return sequence.remaining - PAGE_SIZE * len(self._hits(sequence)) > self.max_tokens

    def complete(self, chunk: Chunk) -> None:
        sequence = chunk.sequence
        sequence.computed = chunk.stop
        if self._caches:
            for page in range(chunk.start // PAGE_SIZE, chunk.stop // PAGE_SIZE):
                self.pool.publish(sequence.pages[page], sequence.key(page))
                self._fresh.append((sequence.key(page), sequence.pages[page]))

    def store_completed(self) -> None:
        """Once all of the step's work on their pages is done."""
        if self._store:
            for key, page in self._fresh:
                self._store.keep(key, page)
        self._fresh.clear()

    def _is_restoring(self, sequence: Sequence, store: Store, turns: Iterator[int]) -> bool:
        """Brings back what pages it may. Returns whether more will come."""
        for at in self._shareable(sequence):
            if self.pool.find(key := sequence.key(at)) is not None:
                return True  # from the pool, at the next step
            if not store.has(key):
                break
            if next(turns, None) is None:
                return True
            if not (tier := store.restore(key, sequence.pages[at])):
                break
            self.pool.publish(sequence.pages[at], key)
            self._skip_page(sequence, at, tier)
        return False

    def _skip_page(self, sequence: Sequence, at: int, tier: str) -> None:
        tokens = (at + 1) * PAGE_SIZE - sequence.computed
        sequence.reused += tokens
        sequence.computed += tokens
        self.hits[tier] += tokens
        if 2 * sequence.reused > len(sequence.tokens):  # a conversation that goes on
            sequence.rank = Rank.REUSED

    def _shareable(self, sequence: Sequence) -> range:
        """Its unfinished pages that the cache could supply. Logits are not cached, so the last token always runs."""
        if not self._caches or sequence.wants_all_logits:
            return range(0)
        return range(sequence.computed // PAGE_SIZE, (len(sequence.tokens) - 1) // PAGE_SIZE)

    def _hits(self, sequence: Sequence) -> dict[int, int]:
        """The cached pages that it could go on with, by their places in it."""
        hits = {}
        for at in self._shareable(sequence):
            if (page := self.pool.find(sequence.key(at))) is None:
                break
            hits[at] = page
        return hits

    def _reserve(self, sequence: Sequence) -> bool:
        """Gives it a page for every token, from the cache where it can; or changes nothing and returns False."""
        pool, own, hits = self.pool, sequence.pages, self._hits(sequence)
        needed = pages_for(len(sequence.tokens)) - len(own)
        if needed - sum(pool.is_held(page) for at, page in hits.items() if at >= len(own)) > pool.available:
            return False
        for at, page in hits.items():
            pool.share(page)
            if at < len(own):
                pool.release(own[at])
            own[at : at + 1] = [page]
            self._skip_page(sequence, at, "device")
        own += [pool.take() for _ in range(pages_for(len(sequence.tokens)) - len(own))]
        return True
