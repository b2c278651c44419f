"""The cache manager: one front for every kind of cache that a model's layers have."""

from collections.abc import Iterable

from hetero_moe.cache.group import Group
from hetero_moe.cache.paged import PagedGroup
from hetero_moe.cache.sequence import Priority, Sequence
from hetero_moe.devices.ops import PAGE_SIZE


class CacheManager:
    """The scheduler reserves and releases, which is only bookkeeping. The engine commits, saves and restores."""

    def __init__(self, paged: PagedGroup, *others: Group) -> None:
        self.paged = paged
        self._groups = (paged, *others)

    def longest_hit(self, sequence: Sequence) -> int:
        """How many of its tokens need no computing: the longest hit that every group has."""
        hit = self._hit_limit(sequence)
        while hit > sequence.computed:
            shortest = min(group.longest_hit(sequence, hit) for group in self._groups)
            if shortest == hit:
                return hit
            hit = shortest  # the other groups may not be able to go on from just there, so all are asked again
        return sequence.computed

    def next_key(self, sequence: Sequence) -> bytes | None:
        """The key of the page that it would compute next, if another sequence could compute that for it."""
        if self._hit_limit(sequence) <= sequence.computed:
            return None
        return sequence.key(sequence.computed // PAGE_SIZE)

    def fits_beside(self, sequence: Sequence, others: Iterable[Sequence]) -> bool:
        """Whether there would be room for it if only those others were running."""
        return self.paged.fits_beside(sequence, others)

    def reserve(self, sequence: Sequence) -> bool:
        """Makes room for all of its tokens and skips those that are cached; or changes nothing and returns False."""
        hit = self.longest_hit(sequence)
        if not all(group.has_room(sequence, hit) for group in self._groups):
            return False
        for group in self._groups:
            group.reserve(sequence, hit)
        if hit > sequence.computed:
            sequence.reused += hit - sequence.computed
            sequence.computed = hit
            if 2 * sequence.reused > len(sequence.tokens):  # a conversation that goes on
                sequence.priority = Priority.REUSED
        return True

    def commit(self, sequence: Sequence, stop: int) -> None:
        """After a step: the sequence's tokens before `stop`, accepted drafts included, are computed."""
        for group in self._groups:
            group.commit(sequence, stop)
        sequence.computed = stop

    def release(self, sequence: Sequence) -> None:
        for group in self._groups:
            group.release(sequence)
        sequence.computed = sequence.reused = 0

    def save(self) -> None:
        """Call it before the next step runs, which may overwrite what has been released."""
        for group in self._groups:
            group.save()

    def restore(self, running: Iterable[Sequence]) -> set[Sequence]:
        """Fetches what the slower tiers have of these sequences. Returns those that should wait for more of it."""
        self.save()  # restoring overwrites released memory too
        limits = {each: limit for each in running if (limit := self._hit_limit(each)) > each.computed}
        waiting = set().union(*(group.restore(limits) for group in self._groups))
        for sequence in limits:
            self.reserve(sequence)  # it has its room already, so this only takes the hit
        return waiting

    def _hit_limit(self, sequence: Sequence) -> int:
        """Logits are not cached, so the last token always runs; and a prompt that is being scored runs whole."""
        if not self.paged.caches_prefixes or sequence.wants_all_logits:
            return 0
        return (len(sequence.tokens) - 1) // PAGE_SIZE * PAGE_SIZE
