"""A scheduler and a cache manager over a model that only hashes, and that checks all that it is given.

Each KV slot and each recurrent state holds a digest of the text up to there. So a step must find its sequence's whole
history in its pages, and exactly the text so far in its state.
"""

from dataclasses import replace

from hetero_moe.cache.manager import CacheManager
from hetero_moe.cache.paged import PagedGroup
from hetero_moe.cache.states import StateGroup
from hetero_moe.cache.windows import WindowGroup
from hetero_moe.devices.step import PAGE_SIZE, ZERO_STATE, Segment
from hetero_moe.engine.scheduler import Scheduler, StepLimits
from hetero_moe.engine.steps import Run, build_step
from hetero_moe.options import EngineOptions
from hetero_moe.planning.sizing import count_window_pages


def digest_after(digest, token):
    return hash((digest, token))


class FakeStore:
    """It loses whatever `loses` says, as a damaged file would. Each read takes one round of the engine."""

    def __init__(self, memory, entries, loses):
        self._memory, self._entries, self._loses = memory, entries, loses
        self._asked, self._ready = set(), set()

    def has(self, key):
        return key in self._entries

    def keep(self, key, page):
        self._entries.setdefault(key, list(self._memory[page]))

    def prefetch(self, keys):
        asked = set(list(keys)[:3])
        self._asked, self._ready = asked, asked & self._asked

    def is_ready(self, key):
        return key in self._ready

    def restore(self, key, page):
        self._ready.remove(key)
        if self._loses():
            del self._entries[key]
            return None
        self._memory[page][:] = self._entries[key]
        return "disk"


class FakeModel:
    def __init__(
        self, pages, sequences, tokens, snapshots=None, caches_prefixes=True, disk=None, loses=bool, window=0, **limits
    ):
        """It has a `window`, or with `snapshots`, recurrent states. `disk` is a pair of dicts that may outlive it."""
        options = EngineOptions(max_num_seqs=sequences, max_num_batched_tokens=tokens)
        window_pages = count_window_pages(options, window, snapshots or 0, may_stream=False)
        self.window, self.window_kv = window, [[None] * PAGE_SIZE for _ in range(window_pages)]
        self.kv = [[None] * PAGE_SIZE for _ in range(pages)]
        self.states = [[None] for _ in range(sequences + (snapshots or 0))]
        self.logs = [[] for _ in range(sequences)]
        stores = (
            [FakeStore(*each, loses) for each in zip((self.kv, self.window_kv or self.states), disk, strict=True)]
            if disk
            else [None] * 2
        )
        states = None if snapshots is None or window else StateGroup(sequences, snapshots, stores[1])
        windows = WindowGroup(window, window_pages, caches_prefixes, stores[1]) if window else None
        self.cache = CacheManager(PagedGroup(pages, caches_prefixes, stores[0]), states, windows)
        self.scheduler = Scheduler(self.cache, StepLimits(sequences, tokens, **limits))
        self._digests = {}

    def schedule(self):
        while True:
            self.scheduler.admit()
            held_back = self.cache.restore(self.scheduler.running)
            if (chunks := self.scheduler.schedule(held_back)) or not held_back:
                return chunks

    def run(self, chunks, draft=lambda chunk: ()):
        """Returns the chunks with their drafts."""
        if all(chunk.is_decode for chunk in chunks):
            chunks = [replace(chunk, drafts=tuple(draft(chunk))) for chunk in chunks]
        for chunk in chunks:
            self.cache.prepare(chunk.sequence, chunk.stop)
        step = build_step([Run.of(chunk, bool(self.cache.states), self.window) for chunk in chunks])
        wanted = [digest for chunk in chunks for digest in self._attend(chunk)]
        if self.cache.states:
            assert self._recur(step) == wanted
        if self.window:
            self._attend_to_windows(step, chunks, wanted)
        return chunks

    def _attend_to_windows(self, step, chunks, digests):
        for slot, digest in zip(step.window_slots.tolist(), digests, strict=True):
            self.window_kv[slot // PAGE_SIZE][slot % PAGE_SIZE] = digest
        for chunk, table, length in zip(chunks, step.window_pages, step.window_lengths, strict=False):
            held = [each for page in table for each in self.window_kv[page]][: length - len(chunk.drafts)]
            seen = min(chunk.stop, chunk.stop - chunk.start + self.window - 1)
            assert held[-seen:] == self._digests[chunk.sequence][: chunk.stop + 1][-seen:]

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        self.cache.save()

    def _attend(self, chunk):
        """Returns the digest after each of the chunk's rows."""
        sequence = chunk.sequence
        history = self._digests.setdefault(sequence, [0])
        for token in sequence.tokens[len(history) - 1 :]:
            history.append(digest_after(history[-1], token))
        digests = history[chunk.start + 1 : chunk.stop + 1]
        for token in chunk.drafts:
            digests.append(digest_after(digests[-1], token))
        for at, digest in enumerate(digests, chunk.start):
            self.kv[sequence.pages[at // PAGE_SIZE]][at % PAGE_SIZE] = digest
        assert [each for page in sequence.pages for each in self.kv[page]][: chunk.stop] == history[1 : chunk.stop + 1]
        return digests

    def _recur(self, step):
        tokens, digests = step.tokens.tolist(), []
        segments = [segment for row in step.segments.tolist() if (segment := Segment(*row)).tokens]
        assert len({each.target for each in segments}) == len(segments)
        for segment in segments:
            state = 0 if segment.source == ZERO_STATE else self.states[segment.source][0]
            for token in self.logs[segment.log][: segment.replays]:
                state = digest_after(state, token)
            rows = tokens[segment.first_row :][: segment.tokens + segment.drafts]
            for token in rows:
                digests.append(state := digest_after(state, token))
            self.states[segment.target][0] = digests[-1 - segment.drafts]
            self.logs[segment.log] = rows[segment.tokens :]
        return digests
