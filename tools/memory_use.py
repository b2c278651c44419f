"""A rehearsal's peak memory beside its plan, at the longest context and with the largest batch.

python -m tools.memory_use CONFIG TOKENS
"""

import argparse
import resource
from pathlib import Path

import numpy as np

from hetero_moe.bench.engine_rates import add_requests
from hetero_moe.engine.engine import Engine
from hetero_moe.engine.messages import EngineConfig
from hetero_moe.engine.worker import start_worker
from hetero_moe.hubs.servable import Servable
from hetero_moe.options import EngineOptions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("tokens", type=int, help="the context, which is also the KV pool")
    arguments = parser.parse_args()
    tokens = arguments.tokens
    options = EngineOptions(max_model_len=tokens, kv_cache_tokens=tokens, enable_prefix_caching=False)
    engine = Engine(start_worker(EngineConfig(Servable(arguments.config, rehearsal=options), options)))
    batch, step = options.max_num_seqs, options.max_num_batched_tokens
    # Requests, their depth, and their prompts.
    for case in [(1, tokens - 4, 2), (batch, 0, step // batch), (1, 0, step // 3)]:
        add_requests(engine, np.random.default_rng(0), *case, output=2)
        while not engine.is_idle:
            engine.step()
    peak, planned = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, engine.worker.plan.host_bytes
    print(f"peak {peak / 1e9:.2f} GB, planned {planned / 1e9:.2f} GB: {peak / planned:.1%}")


if __name__ == "__main__":
    main()
