"""The pool of KV pages, and the prefix cache over it. Integers and lists only."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from enum import IntEnum

from hetero_moe.devices.interface import PAGE_SIZE

# A page of each rank may lie idle this many times longer than one of the rank below. So a chat UI's requests for titles
# and tags evict each other rather than the conversation, and an abandoned conversation still goes in time.
_PATIENCE = 8


class Rank(IntEnum):
    """How likely a page is to be wanted again."""

    ONE_OFF = 0
    STREAMED = 1  # somebody is reading along, and will probably answer
    REUSED = 2


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def salt_key(salt: str) -> bytes:
    """What comes before a sequence's first page. Another hash than the pages', so that no salt can stand for a page."""
    return hashlib.blake2s(salt.encode(errors="surrogatepass")).digest()


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page by all the text up to its end. Cryptographic, so that no client can forge another's prefix."""
    return hashlib.sha256(previous + array("i", tokens).tobytes()).digest()


class PagePool:
    """A page is blank, held by sequences, or idle: held by none, but kept under its key until the room is needed.

    Only full pages have keys, and nobody writes to a full page, so sharing needs no copying.
    """

    def __init__(self, pages: int) -> None:
        self.size = pages
        self._blank = list(reversed(range(pages)))  # a stack: reusing warm pages keeps untouched ones unmapped
        self._holders = [0] * pages
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._ranks = [Rank.ONE_OFF] * pages
        # Idle pages and when they fell idle, oldest first, for each rank.
        self._idle: list[OrderedDict[int, int]] = [OrderedDict() for _ in Rank]
        self._clock = 0  # ticks as sequences end

    @property
    def idle(self) -> int:
        return sum(map(len, self._idle))

    @property
    def available(self) -> int:
        return len(self._blank) + self.idle

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def is_held(self, page: int) -> bool:
        return self._holders[page] > 0

    def take(self) -> int:
        """A page to write to. One must be available."""
        page = self._blank.pop() if self._blank else self._evict()
        self._holders[page], self._ranks[page] = 1, Rank.ONE_OFF
        return page

    def share(self, page: int) -> None:
        self._idle[self._ranks[page]].pop(page, None)
        self._ranks[page] = Rank.REUSED
        self._holders[page] += 1

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._by_key:
            self._by_key[key], self._key_of[page] = page, key

    def release(self, page: int, rank: Rank = Rank.ONE_OFF) -> None:
        self._ranks[page] = max(rank, self._ranks[page])
        self._holders[page] -= 1
        if self._holders[page]:
            return
        if page in self._key_of:
            self._idle[self._ranks[page]][page] = self._clock
        else:
            self._blank.append(page)

    def release_all(self, pages: list[int], rank: Rank) -> None:
        for page in reversed(pages):  # so that a prefix is evicted from its end
            self.release(page, rank)
        self._clock += bool(pages)

    def _evict(self) -> int:
        ages = [self._clock + 1 - next(iter(each.values())) if each else 0 for each in self._idle]
        page, _ = self._idle[max(Rank, key=lambda rank: ages[rank] / _PATIENCE**rank)].popitem(last=False)
        del self._by_key[self._key_of.pop(page)]
        return page
