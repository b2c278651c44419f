"""Running a function on every rank of a real torchrun."""

import os
import pickle
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from hetero_moe import LLM, SamplingParams
from hetero_moe.engine.worker import start_worker
from hetero_moe.logs import start_logging
from tests.running import config_for
from tests.standin.scenarios import DRAFTING, drafted_and_stored, mixed_steps


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def torchrun(ranks, *arguments):
    place = ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--nproc-per-node", ranks]
    return [sys.executable, "-m", "torch.distributed.run", *map(str, [*place, *arguments])]


def on_ranks(ranks, calls, folder, env=None):
    """`calls` are (function, keywords) by name. Returns each rank's results by name."""
    (folder / "calls").write_bytes(pickle.dumps(calls))
    done = subprocess.run(torchrun(ranks, "-m", __name__, folder), capture_output=True, text=True, timeout=600, env=env)
    assert done.returncode == 0, done.stderr
    return [pickle.loads((folder / f"rank{rank}").read_bytes()) for rank in range(ranks)]


def as_options(sizes):
    """`sizes` are the tensor size, the pipeline size, and whether experts are spread."""
    return dict(zip(("tensor_parallel_size", "pipeline_parallel_size", "enable_expert_parallel"), sizes, strict=True))


def steps(path, sizes, **options):
    worker = start_worker(config_for(path, max_model_len=256, max_num_seqs=3, **as_options(sizes), **options))
    if worker.config.parallel.rank:
        logits = worker.runner.follow()
    else:
        logits = [worker.runner.run(chunks).logits.copy() for chunks in mixed_steps()]
        worker.runner.release_followers()
    worker.ranks.close()
    return logits


def drafted(path, folder, sizes):
    config = config_for(path, kv_cache_dir=folder, **DRAFTING, **as_options(sizes))
    if not config.parallel.rank:
        return drafted_and_stored(path, folder, **as_options(sizes))
    for _ in range(2):
        worker = start_worker(config)
        worker.runner.follow()
        worker.ranks.close()
    return None


def chat(model, text, **options):
    llm = LLM(model, max_model_len=256, max_num_seqs=1, distributed_executor_backend="external_launcher", **options)
    with suppress(ValueError):
        return llm.generate(f"rank {os.environ['RANK']}")  # which would give one rank the answer to another's prompt
    params = SamplingParams(temperature=0, max_tokens=24)
    return llm.chat([{"role": "user", "content": text}], params, use_tqdm=False)[0].outputs[0].text


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    start_logging()
    calls = pickle.loads((folder / "calls").read_bytes())
    results = {name: function(**options) for name, (function, options) in calls.items()}
    (folder / f"rank{os.environ['RANK']}").write_bytes(pickle.dumps(results))
