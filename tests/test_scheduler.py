import random

import pytest

from hetero_moe.devices.interface import PAGE_SIZE
from hetero_moe.engine.scheduler import MAX_SCORED_TOKENS, Scheduler, Sequence


@pytest.mark.parametrize("seed", range(25))
def test_random_workloads_finish_with_their_own_cache(seed):
    """A fake model writes (sequence, position) into each slot, and must find its whole history there."""
    rng = random.Random(seed)
    pages, most, budget = rng.randint(3, 7), rng.randint(1, 6), rng.choice([6, 50, 512])
    scheduler, slots, ends = Scheduler(pages, most, budget), {}, {}
    arrivals = [Sequence(id, [0] * rng.randint(1, 250), rng.random() < 0.3) for id in range(12)]
    for _ in range(20000):
        if arrivals and (not ends or rng.random() < 0.2):
            scheduler.add(sequence := arrivals.pop())
            ends[sequence] = len(sequence.tokens) + rng.randint(1, 130)
        if rng.random() < 0.003:
            scheduler.remove(sequence := rng.choice(list(ends)))
            del ends[sequence]
        chunks = scheduler.schedule()
        assert bool(chunks) == bool(ends) and len(chunks) <= most
        assert sum(chunk.stop - chunk.start for chunk in chunks) <= budget
        assert sum(chunk.logit_rows for chunk in chunks) <= MAX_SCORED_TOKENS + most
        assert sorted(scheduler.free_pages + [page for each in ends for page in each.pages]) == list(range(pages))
        for chunk in chunks:
            sequence = chunk.sequence
            places = [(sequence.pages[at // PAGE_SIZE], at % PAGE_SIZE) for at in range(chunk.stop)]
            slots.update({places[at]: (sequence.id, at) for at in range(chunk.start, chunk.stop)})
            assert all(slots[place] == (sequence.id, at) for at, place in enumerate(places))
            sequence.computed = chunk.stop
            if chunk.stop == len(sequence.tokens):
                sequence.tokens.append(0)
            if len(sequence.tokens) == ends[sequence]:
                scheduler.remove(sequence)
                del ends[sequence]
        if not arrivals and not ends:
            return
    pytest.fail("some sequence never finished")


def test_a_long_prefill_does_not_stall_a_decode():
    scheduler = Scheduler(pages=20, max_sequences=2, max_tokens=64)
    scheduler.add(Sequence(0, [0] * 1000))
    scheduler.add(Sequence(1, [0]))
    assert {chunk.sequence.id: chunk.stop for chunk in scheduler.schedule()} == {0: 63, 1: 1}
