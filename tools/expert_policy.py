"""The store's hit rates on a real model's routing, beside other policies' and the optimum.

python -m tools.expert_policy [MODEL]

The model runs on the CPU, and its routing is then replayed step by step. Only decode's reads are counted.
"""

import heapq
import sys
from collections import OrderedDict, defaultdict

import numpy as np
from transformers import AutoTokenizer

from hetero_moe import _kernels
from hetero_moe.engine.engine import Engine
from hetero_moe.engine.messages import EngineConfig, Request, Sampling
from hetero_moe.engine.worker import start_worker
from hetero_moe.experts.moves import MoveBudget, admit_best
from hetero_moe.hubs.obtain import obtain
from hetero_moe.options import EngineOptions

PROMPTS = [
    "Write a story about a lighthouse keeper who finds a letter.",
    "Write a Python class for an LRU cache, with tests.",
    "Solve step by step: what is the sum of all multiples of 3 or 7 below 500?",
    "请用中文详细介绍长江的地理和历史。",
    "List twenty cities as JSON, with country, population and coordinates.",
    "Erkläre ausführlich auf Deutsch, wie eine Wärmepumpe funktioniert.",
    "Draft the termination clauses of a software licence agreement.",
    "Write SQL that creates a shop's tables and finds each month's best customer.",
    "Explain how mRNA vaccines train the immune system.",
    "Escribe una receta detallada de paella.",
]
FIRST_TOKENS = 64  # of a reply, which show how warm a cache is

Reply = np.ndarray  # [steps, layers, experts]: how many tokens chose each expert. The first step is the prompt.


def routing(model: str) -> tuple[list[Reply], int]:
    """Also returns how many experts of a layer a token chooses."""
    options = EngineOptions(max_model_len=2048, speculation="off")
    served = obtain(model, options)
    engine = Engine(start_worker(EngineConfig(served, options)))
    tokenizer = AutoTokenizer.from_pretrained(served.path)
    layers = engine.runner.model.experts.layers.values()
    replies = []
    for text in PROMPTS:
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        sampling = Sampling(500, temperature=0.7, seed=0, stop_tokens=frozenset([tokenizer.eos_token_id]))
        engine.add(Request(0, prompt["input_ids"], sampling))
        totals = [[layer.uses() for layer in layers]]
        while not engine.is_idle:
            engine.step()
            totals.append([layer.uses() for layer in layers])
        replies.append(np.diff(totals, axis=0))
    return replies, engine.worker.plan.checkpoint.experts[0].param.active_experts


def reads_of(replies: list[Reply]) -> list[tuple[int, bool]]:
    """In order: each read's key, and whether it is decode's."""
    steps = [(step, number > 0) for reply in replies for number, step in enumerate(reply)]
    return [(key, is_decode) for step, is_decode in steps for key in np.flatnonzero(step).tolist()]


def memory_hits(replies: list[Reply], slots: int, k: int) -> int:
    """Host memory may keep any expert that a step has had to read."""
    ranking = _kernels.Ranking(replies[0][0].size)
    tier = _kernels.Tier(ranking, slots)
    hits = 0
    for reply in replies:
        for number, step in enumerate(reply):
            ranking.begin_step(step[0].sum() // k)
            for layer, counts in enumerate(step):
                first_key = layer * len(counts)
                ranking.add(first_key, counts.tolist())
                chosen = (first_key + np.flatnonzero(counts)).tolist()
                missed = [key for key in chosen if tier.slot_of(key) < 0]
                hits += len(chosen) - len(missed) if number else 0
                for key in missed:
                    tier.admit(key)
    return hits


def card_hits(replies: list[Reply], slots: int, k: int) -> tuple[list[np.ndarray], int]:
    """A card's moves are made between steps. Returns each reply's hit rate at each token, and the moves."""
    layers, experts = replies[0].shape[1:]
    ranking = _kernels.Ranking(layers * experts)
    tier = _kernels.Tier(ranking, slots)
    budget = MoveBudget(token_bytes=layers * k)  # an expert counts as one byte
    rates = []
    moves = 0
    for reply in replies:
        hits = []
        for step in reply:
            tokens = step[0].sum() // k
            if budget.is_due:
                moves += len(list(admit_best(tier, ranking, np.arange(step.size), int(budget.bytes))))
                budget.reset()
            budget.earn(tokens)
            ranking.begin_step(tokens)
            ranking.add(0, step.ravel().tolist())
            hits.append(np.isin(np.flatnonzero(step), tier.holders()).sum())
        rates.append(np.array(hits[1:]) / (layers * k))
    return rates, moves


def lru_hits(replies: list[Reply], slots: int, keys_a_list: int) -> int:
    """Each run of so many keys has a list of its own, with an equal share of the slots."""
    room = slots * keys_a_list // replies[0][0].size
    lists = defaultdict(OrderedDict)
    hits = 0
    for key, is_decode in reads_of(replies):
        recent = lists[key // keys_a_list]
        hits += recent.pop(key, False) and is_decode
        recent[key] = True
        if len(recent) > room:
            recent.popitem(last=False)
    return hits


def fixed_hits(replies: list[Reply], slots: int) -> int:
    """Each reply gets the experts that the other replies used most."""
    uses = np.array([reply[1:].sum(0).ravel() for reply in replies])
    return sum(own[np.argsort(own - uses.sum(0))[:slots]].sum() for own in uses)


def optimal_hits(replies: list[Reply], slots: int) -> int:
    """Belady's rule, which knows the future: drop the expert that decode will want last."""
    reads = reads_of(replies)
    next_use = {}
    next_uses = []
    for time, (key, is_decode) in reversed(list(enumerate(reads))):
        next_uses.append(next_use.get(key, len(reads)))
        if is_decode:
            next_use[key] = time
    held = {}  # each key's next use
    latest_first = []
    hits = 0
    for (key, is_decode), time in zip(reads, reversed(next_uses), strict=True):
        hits += is_decode and key in held
        held[key] = time
        heapq.heappush(latest_first, (-time, key))
        while len(held) > slots:
            negated_time, candidate = heapq.heappop(latest_first)
            if held.get(candidate) == -negated_time:  # the heap also has outdated entries
                del held[candidate]
    return hits


def main(model: str) -> None:
    replies, k = routing(model)
    layers, experts = replies[0].shape[1:]
    reads = sum(reply[1:].sum() for reply in replies)
    print(f"{reads // layers // k} decoded tokens, each with {k} of {experts} experts")
    for share in (0.1, 0.25, 0.5):
        slots = round(share * experts) * layers
        hits = {
            "ours in host memory": memory_hits(replies, slots, k),
            "one LRU": lru_hits(replies, slots, layers * experts),
            "an LRU for each layer": lru_hits(replies, slots, experts),
            "the most used": fixed_hits(replies, slots),
            "the optimum": optimal_hits(replies, slots),
        }
        print(f"{slots // layers} a layer:", ", ".join(f"{name} {count / reads:.1%}" for name, count in hits.items()))
        rates, moves = card_hits(replies, slots, k)
        from_empty = [card_hits([reply], slots, k)[0][0][:FIRST_TOKENS].mean() for reply in replies]
        when_warm = [rate[:FIRST_TOKENS].mean() for rate in rates[1:]]
        print(
            f"  on a card: {np.concatenate(rates).mean():.1%}, with {1000 * moves / reads:.1f} moves for 1,000 reads. "
            f"A reply's first {FIRST_TOKENS} tokens: {np.mean(when_warm):.1%}, or {np.mean(from_empty):.1%} from empty"
        )


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct")
