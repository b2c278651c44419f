"""The share of a real model's expert reads that hot experts would remove, against a fixed choice.

python tools/hot_experts.py [MODEL]

The model runs on the CPU. Its routing goes, step by step, to the same policy that a card uses.
"""

import sys

import numpy as np
from transformers import AutoTokenizer

from hetero_moe.engine.engine import Engine
from hetero_moe.engine.messages import EngineConfig, Request, Sampling
from hetero_moe.engine.worker import start_worker
from hetero_moe.experts.hot_set import HotSet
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


def routing(model: str) -> tuple[list[np.ndarray], int]:
    """For each reply, [steps, layers, experts] counts, of which the first step is the prompt."""
    options = EngineOptions(max_model_len=2048, speculation="off")
    served = obtain(model, options)
    engine = Engine(start_worker(EngineConfig(served, options)))
    tokenizer = AutoTokenizer.from_pretrained(served.path)
    replies = []
    for text in PROMPTS:
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        sampling = Sampling(500, temperature=0.7, seed=0, stop_tokens=frozenset([tokenizer.eos_token_id]))
        engine.add(Request(0, prompt["input_ids"], sampling))
        totals = [[layer.uses() for layer in engine.runner.model.experts.layers]]
        while not engine.is_idle:
            engine.step()
            totals.append([layer.uses() for layer in engine.runner.model.experts.layers])
        replies.append(np.diff(totals, axis=0))
    return replies, engine.worker.plan.checkpoint.experts[0].param.active_experts


def follow(replies: list[np.ndarray], pools: list[list[int]], slots: int, k: int) -> tuple[int, int]:
    """The decode steps' reads that were of resident experts, and the swaps."""
    uses, found, swaps = np.zeros_like(replies[0][0]), 0, 0
    hot = HotSet(pools, uses.shape[1], slots, k)
    for reply in replies:
        for at, step in enumerate(reply):
            swaps += len(hot.update(uses)) if hot.is_due(uses[0].sum()) else 0
            found += sum(own[list(hot.slots_of(layer))].sum() for layer, own in enumerate(step)) * (at > 0)
            uses += step
    return found, swaps


def main(model: str) -> None:
    replies, k = routing(model)
    counts = np.array([reply[1:].sum(0) for reply in replies])
    (layers, experts), reads = counts.shape[1:], counts.sum()
    print(f"{reads // layers // k} decoded tokens, {k} of {experts} experts")
    for slots in (round(experts * 0.1), round(experts * 0.25)):
        own_slots = [[layer] for layer in range(layers)]
        (found, swaps), (unshared, _) = (
            follow(replies, pools, slots, k) for pools in ([list(range(layers))], own_slots)
        )
        # Each reply gets the experts that the other replies used most.
        fixed = sum(np.take_along_axis(own, (own - counts.sum(0)).argsort(1)[:, :slots], 1).sum() for own in counts)
        print(
            f"{slots} resident: live {found / reads:.1%} (with {swaps / reads:.2%} as many swaps as reads), "
            f"with each layer's slots its own {unshared / reads:.1%}, "
            f"fixed from other text {fixed / reads:.1%}, the first {slots} {counts[..., :slots].sum() / reads:.1%}"
        )


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct")
