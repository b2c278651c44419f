"""The pool of KV pages, and the prefix cache over it. Integers and lists only."""

from collections import OrderedDict

from hetero_moe.cache.sequence import Priority

# A page of each priority may lie idle this many times longer than one of the priority below. So a chat UI's requests
# for titles and tags evict each other rather than the conversation, and an abandoned conversation still goes in time.
_LIFETIME_RATIO = 8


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
        self._priorities = [Priority.ONE_OFF] * pages
        # Idle pages and when they fell idle, oldest first, for each priority.
        self._idle: list[OrderedDict[int, int]] = [OrderedDict() for _ in Priority]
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
        self._holders[page], self._priorities[page] = 1, Priority.ONE_OFF
        return page

    def share(self, page: int) -> None:
        self._idle[self._priorities[page]].pop(page, None)
        self._priorities[page] = Priority.REUSED
        self._holders[page] += 1

    def publish(self, page: int, key: bytes) -> None:
        """Offers a full page to other sequences."""
        if key not in self._by_key:
            self._by_key[key], self._key_of[page] = page, key

    def release(self, page: int, priority: Priority = Priority.ONE_OFF) -> None:
        self._priorities[page] = max(priority, self._priorities[page])
        self._holders[page] -= 1
        if self._holders[page]:
            return
        if page in self._key_of:
            self._idle[self._priorities[page]][page] = self._clock
        else:
            self._blank.append(page)

    def release_all(self, pages: list[int], priority: Priority) -> None:
        for page in reversed(pages):  # so that a prefix is evicted from its end
            self.release(page, priority)
        if pages:
            self._clock += 1

    def _evict(self) -> int:
        def weighted_age(priority: Priority) -> float:
            """Of the page of this priority that has been idle longest."""
            idle_since = next(iter(self._idle[priority].values()), None)
            return 0 if idle_since is None else (self._clock + 1 - idle_since) / _LIFETIME_RATIO**priority.value

        page, _ = self._idle[max(Priority, key=weighted_age)].popitem(last=False)
        del self._by_key[self._key_of.pop(page)]
        return page
