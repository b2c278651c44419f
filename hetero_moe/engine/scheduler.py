"""Who runs in the next step, and who holds which pages. Integers and lists only."""

from collections import deque
from dataclasses import dataclass, field

from hetero_moe.devices.interface import PAGE_SIZE

# Each scored prompt token needs a row of logits as wide as the vocabulary, so a step takes only so many.
MAX_SCORED_TOKENS = 128


@dataclass(eq=False)
class Sequence:
    id: int
    tokens: list[int]  # the prompt, then what has been sampled
    wants_all_logits: bool = False
    computed: int = 0  # how many of the tokens are in the cache
    pages: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Chunk:
    """Tokens `start` to `stop` of a sequence."""

    sequence: Sequence
    start: int
    stop: int

    @property
    def logit_rows(self) -> int:
        """How many of its last tokens need logits."""
        return self.stop - self.start if self.sequence.wants_all_logits else int(self.stop == len(self.sequence.tokens))


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class Scheduler:
    """First come, first served, over one pool of pages.

    A sequence starts once its whole prompt fits, and takes further pages as it grows. When none is free, the youngest
    gives up its own and is recomputed later. So the oldest always finishes, provided that it fits the pool alone.
    """

    def __init__(self, pages: int, max_sequences: int, max_tokens: int) -> None:
        assert max_tokens >= max_sequences
        self.max_sequences, self.max_tokens = max_sequences, max_tokens
        self.free_pages = list(reversed(range(pages)))  # a stack: reusing warm pages keeps untouched ones unmapped
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.free_pages += reversed(sequence.pages)
        sequence.pages, sequence.computed = [], 0

    def schedule(self) -> list[Chunk]:
        """Every decoding sequence gets its token, and prompts share the rest. The caller advances `computed`."""
        for sequence in list(self.running):
            while sequence.pages and not self._reserve(sequence):
                youngest = self.running[-1]
                self.remove(youngest)
                self.waiting.appendleft(youngest)
                self.preemptions += 1
        while self.waiting and len(self.running) < self.max_sequences and self._reserve(self.waiting[0]):
            self.running.append(self.waiting.popleft())

        chunks, budget, scored = [], self.max_tokens, MAX_SCORED_TOKENS
        for sequence in sorted(self.running, key=lambda each: len(each.tokens) - each.computed > 1):
            count = min(len(sequence.tokens) - sequence.computed, budget)
            if sequence.wants_all_logits:
                count = min(count, scored)
                scored -= count
            if count:
                budget -= count
                chunks.append(Chunk(sequence, sequence.computed, sequence.computed + count))
        return chunks

    def _reserve(self, sequence: Sequence) -> bool:
        needed = pages_for(len(sequence.tokens)) - len(sequence.pages)
        if needed > len(self.free_pages):
            return False
        sequence.pages += [self.free_pages.pop() for _ in range(needed)]
        return True
