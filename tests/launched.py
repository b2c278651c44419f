"""Running a function on every rank of a real torchrun."""

import os
import pickle
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from hetero_moe import LLM, SamplingParams
from hetero_moe.convert.servable import Servable
from hetero_moe.devices.options import DeviceOptions
from hetero_moe.engine.messages import EngineConfig
from hetero_moe.engine.worker import Worker
from hetero_moe.logs import start_logging
from hetero_moe.placement.parallel import parallel_options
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


def steps(path, sizes, **options):
    """`sizes` are the tensor size, the pipeline size, and whether experts are spread."""
    device = DeviceOptions(parallel=parallel_options(*sizes), streamed_prefill_tokens=0, **options)
    worker = Worker(EngineConfig(Servable(path), device, max_model_len=256, max_num_seqs=3, speculation="off"))
    if device.parallel.rank:
        logits = worker.runner.obey()
    else:
        logits = [worker.runner.run(chunks).copy() for chunks in mixed_steps()]
        worker.runner.dismiss()
    worker.ranks.close()
    return logits


def drafted(path, folder, sizes):
    parallel = parallel_options(*sizes)
    if not parallel.rank:
        return drafted_and_stored(path, folder, parallel=parallel)
    for _ in range(2):
        worker = Worker(EngineConfig(Servable(path), DeviceOptions(parallel=parallel), kv_cache_dir=folder, **DRAFTING))
        worker.runner.obey()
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
