"""Speculation against plain decoding, and what writing KV pages costs, on a real model.

python tools/speculation_speed.py [MODEL]

Two engines share one copy of the weights and take turns, so that both meet the same noise.
"""

import inspect
import statistics
import sys
import tempfile
import textwrap
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

from transformers import AutoTokenizer

from hetero_moe.engine.engine import Engine
from hetero_moe.engine.messages import EngineConfig, Request, Sampling
from hetero_moe.engine.worker import Worker, start_worker
from hetero_moe.hubs.obtain import obtain
from hetero_moe.options import EngineOptions, Speculation

ROUNDS = 5
SOURCE = "".join(inspect.getsourcelines(textwrap.TextWrapper._munge_whitespace)[0]) + inspect.getsource(textwrap.indent)
EDIT = f"Rename the variable `text` to `passage` in this code. Reply with all of the code.\n\n```python\n{SOURCE}```"
PROSE = [
    "Write a story about a lighthouse keeper who finds a letter.",
    "Explain why the sky is blue, and then why sunsets are red.",
    "What should I see on a week's trip to Portugal?",
    "Argue for and against a four-day working week.",
]
CASES = {
    "copy and edit": [EDIT],
    "prose": PROSE[:1],
    "prose, 4 requests": PROSE,
    "2 edits, 2 prose": [EDIT, f"Please: {EDIT}", *PROSE[:2]],
}


def twin(worker: Worker, half: int, speculation: Speculation, stores: bool) -> Engine:
    """An engine that takes one half of the worker's pages."""
    config = replace(worker.config, options=worker.config.options.model_copy(update={"speculation": speculation}))
    engine = Engine(replace(worker, config=config, store=worker.store if stores else None))
    pages = worker.plan.pages // 2
    engine.cache.paged.pool._blank = list(range(half * pages, (half + 1) * pages))
    return engine


def ratio(engines: list[Engine], prompts: list[list[int]], sampling: Sampling, turn: int) -> float:
    """The first one's decode time over the second one's. Whichever is behind takes the next `turn` steps."""
    seconds, outputs = Counter(), {engine: [] for engine in engines}
    for engine in engines:
        for id, prompt in enumerate(prompts):
            engine.add(Request(id, prompt, sampling))
        while len({each.id for each in outputs[engine]}) < len(prompts):
            outputs[engine] += engine.step()
    while busy := [engine for engine in engines if not engine.is_idle]:
        engine, start = min(busy, key=lambda each: len(outputs[each])), time.perf_counter()
        for _ in range(turn):
            outputs[engine] += [] if engine.is_idle else engine.step()
        seconds[engine] += time.perf_counter() - start
    plain, other = ([each.token for each in sorted(outputs[engine], key=lambda each: each.id)] for engine in engines)
    assert plain == other, "the replies differ"
    return seconds[engines[0]] / seconds[engines[1]]


def main(model: str, folder: str) -> None:
    options = EngineOptions(max_model_len=4096, kv_cache_dir=Path(folder))
    served = obtain(model, options)
    worker = start_worker(EngineConfig(served, options))
    tokenizer = AutoTokenizer.from_pretrained(served.path)
    stops = frozenset([tokenizer.eos_token_id])

    def compare(name: str, engines: list[Engine], texts: list[str], tokens: int, turn: int) -> None:
        ratios = []
        for seed in range(ROUNDS):
            chats = [[{"role": "user", "content": f"Task {seed}. {each}"}] for each in texts]
            prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
            sampling = Sampling(tokens, temperature=0.7 * (seed % 2), seed=seed, stop_tokens=stops)
            ratios.append(ratio(engines, prompts, sampling, turn))
        listing = ", ".join(f"{each:.2f}" for each in ratios)
        print(f"{name:20} {statistics.median(ratios):.2f}x  ({listing})", flush=True)

    plain, fast = twin(worker, 0, "off", False), twin(worker, 1, "auto", False)
    for name, texts in CASES.items():
        compare(name, [plain, fast], texts, 300, 4)
    compare("writing pages", [plain, twin(worker, 1, "off", True)], PROSE[:1], 600, 24)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        main(sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct", scratch)
