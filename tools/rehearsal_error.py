"""How near a rehearsal's rates come to those of the real weights. The two engines take turns.

python -m tools.rehearsal_error MERGED_FOLDER
"""

import statistics
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

from hetero_moe.engine.engine import Engine
from hetero_moe.engine.messages import EngineConfig, Request, Sampling
from hetero_moe.engine.worker import start_worker
from hetero_moe.hubs.servable import Servable
from hetero_moe.options import EngineOptions
from hetero_moe.text.tokenizers.tokenizer import load_tokenizer

CASES = {"prefill-512": (1, 512, 1), "decode-1": (1, 16, 32), "decode-4": (4, 16, 32)}  # requests, prompt, reply
ROUNDS = 7


def seconds(engine: Engine, prompts: list[list[int]], reply: int) -> float:
    """Of the prefill if the reply is one token, and else of the rest."""
    for id, prompt in enumerate(prompts):
        engine.add(Request(id, prompt, Sampling(max_tokens=reply, temperature=0.7, seed=id)))
    if reply > 1:
        engine.step()
    start = time.perf_counter()
    while not engine.is_idle:
        engine.step()
    return time.perf_counter() - start


def main(folder: Path) -> None:
    options = EngineOptions(max_model_len=1024, max_num_seqs=4, speculation="off", enable_prefix_caching=False)
    models = Servable(folder), Servable(folder / "config.json", rehearsal=options)
    real, rehearsed = (Engine(start_worker(EngineConfig(model, options))) for model in models)
    text = load_tokenizer(folder).encode("\n".join(topics.values()))  # real text, for real routing
    for case, (requests, prompt, reply) in CASES.items():
        ratios = []
        for round in range(ROUNDS):
            prompts = [text[2000 * (requests * round + each) :][:prompt] for each in range(requests)]
            ratios.append(seconds(real, prompts, reply) / seconds(rehearsed, prompts, reply))
        print(f"{case:14}{statistics.median(ratios):.2f} of the real rate, from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
