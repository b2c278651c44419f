"""The scheduler in simulated time."""

import random
from dataclasses import dataclass, field
from itertools import pairwise

import pytest

from hetero_moe.cache.manager import CacheManager
from hetero_moe.cache.paged import PagedGroup
from hetero_moe.cache.sequence import Sequence
from hetero_moe.engine.pacing import Pace
from hetero_moe.engine.scheduler import Scheduler, StepLimits


def kunpeng(tokens, attended):
    """DeepSeek-R1 on two Kunpeng 920s at 307 GB/s and 10 TMAC/s, with attention on an Atlas 300I A2."""
    experts = max(394 * (1 - (31 / 32) ** tokens) / 307, tokens * 20.4 / 10_000)
    return experts + 0.02 + 2e-4 * tokens + 5e-8 * attended


def kunpeng_without_a_card(tokens, attended):
    reading = (17 + 394 * (1 - (31 / 32) ** tokens)) / 307
    return reading + tokens * 37 / 10_000 + attended * 8.5e-3 / 3_000


def granite_on_two_cores(tokens, attended):
    return (0.1 + 0.7 * (1 - 0.75**tokens)) / 35 + tokens * 2e-3 + attended * 1e-6


MACHINES = [kunpeng, kunpeng_without_a_card, granite_on_two_cores]


@dataclass(eq=False)
class Client:
    arrival: float
    prompt: int
    reply: int
    times: list = field(default_factory=list)  # of its tokens

    @property
    def wait(self):
        return self.times[0] - self.arrival

    def gaps(self, start, stop):
        return [late - early for early, late in pairwise(self.times) if start <= early and late <= stop]


def simulate(machine, clients, until=None, share=0.7, step_tokens=512, noise=0.15):
    """Runs until the client `until` has its first token, or else until all are done."""
    rng, now, live = random.Random(0), 0, {}
    scheduler = Scheduler(CacheManager(PagedGroup(9999, False)), StepLimits(16, step_tokens, pace=Pace(share)))
    coming = sorted(clients, key=lambda client: -client.arrival)
    while (coming or live) and not (until and until.times):
        now = now if live else max(now, coming[-1].arrival)
        while coming and coming[-1].arrival <= now:
            scheduler.add(sequence := Sequence(len(coming), [0] * coming[-1].prompt))
            live[sequence] = coming.pop()
        scheduler.admit()
        chunks = scheduler.schedule()
        attended = sum(chunk.size * (chunk.start + chunk.stop) / 2 for chunk in chunks)
        seconds = machine(sum(chunk.size for chunk in chunks), attended) * rng.uniform(1 - noise, 1 + noise)
        now += seconds
        scheduler.record_time(chunks, seconds)
        for chunk in chunks:
            sequence, client = chunk.sequence, live[chunk.sequence]
            scheduler.cache.commit(sequence, chunk.stop)
            if not sequence.remaining:
                sequence.tokens.append(0)
                client.times.append(now)
            if len(client.times) == client.reply:
                scheduler.remove(sequence)
                del live[sequence]


def alone(machine, prompt, **options):
    simulate(machine, [client := Client(0, prompt, 1)], **options)
    return client.wait


def beside_replies(machine, prompt, replies, **options):
    """Returns the share of its speed that the prompt keeps, and the gaps in one reply meanwhile."""
    readers, client = [Client(0, 20, 10**6) for _ in range(replies)], Client(5, prompt, 1)
    simulate(machine, [*readers, client], until=client, **options)
    return alone(machine, prompt, **options) / client.wait, readers[0].gaps(client.arrival, client.times[0])


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(("prompt", "replies", "step_tokens"), [(8000, 1, 512), (8000, 8, 512), (30_000, 2, 4096)])
def test_beside_replies_a_prompt_keeps_most_of_its_speed(machine, prompt, replies, step_tokens):
    kept, _ = beside_replies(machine, prompt, replies, step_tokens=step_tokens)
    assert 0.6 <= kept < 0.85


def test_a_prompt_of_128k_beside_a_chat():
    kept, gaps = beside_replies(kunpeng, 131_072, 1)
    assert kept >= 0.6
    assert len(gaps) / sum(gaps) > 2  # tokens a second. With one token for each chunk it would be under 0.6
    assert max(gaps) < 0.9 * kunpeng(512, 512 * 131_072)


def test_where_the_fixed_cost_is_small_a_reply_waits_about_a_second():
    _, gaps = beside_replies(granite_on_two_cores, 16_000, 1, step_tokens=4096)
    assert max(gaps) < 2 and sum(gap for gap in gaps if gap > 0.7) > 0.5 * sum(gaps)


def test_the_flag_moves_the_balance():
    (low, many), (high, few) = (beside_replies(kunpeng, 16_000, 1, share=share) for share in (0.3, 1))
    assert 0.25 < low < 0.4 and high > 0.9
    assert len(many) / sum(many) > 8 * len(few) / sum(few)


@pytest.mark.parametrize("machine", MACHINES)
def test_prompts_alone_do_not_throttle_each_other(machine):
    simulate(machine, clients := [Client(0, 6000, 1) for _ in range(3)], noise=0)
    assert max(client.wait for client in clients) < 1.02 * 3 * alone(machine, 6000, noise=0)


@pytest.mark.parametrize("replies", [0, 3])
def test_a_short_request_waits_for_one_step_of_a_long_one_and_no_more(replies):
    shorts = [Client(30 + 17.3 * number, 60, 5) for number in range(8)]
    others = [Client(5, 131_072, 1), *(Client(0, 20, 10**6) for _ in range(replies))]
    simulate(kunpeng, [*others, *shorts], until=shorts[-1], noise=0)
    assert max(client.wait for client in shorts) < 2 * kunpeng(512, 512 * 50_000)


def test_chats_and_agents_together():
    """A chat every 40 s and an agent's turn every 60 s keep the box about two thirds busy."""
    rng = random.Random(1)
    chats = [Client(rng.uniform(0, 1200), rng.randint(20, 300), rng.randint(50, 300)) for _ in range(30)]
    turns = [Client(rng.uniform(0, 1200), rng.randint(1000, 6000), rng.randint(50, 200)) for _ in range(20)]
    simulate(kunpeng, chats + turns)
    assert max(client.wait for client in chats) < 8
    assert sum(alone(kunpeng, turn.prompt) for turn in turns) > 0.45 * sum(turn.wait for turn in turns)
    assert max(gap for client in chats for gap in client.gaps(0, 1e9)) < 2.5
