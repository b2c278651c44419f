"""Ways to run a model in a test: as bare logits, as an engine, and as a real server."""

import multiprocessing
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

from hetero_moe.cache.sequence import Sequence, StateSlots
from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.convert.merge import merge, plan_merge
from hetero_moe.convert.writer import Destination
from hetero_moe.devices.step import pages_for
from hetero_moe.engine.engine import Engine
from hetero_moe.engine.messages import EngineConfig, Request
from hetero_moe.engine.scheduler import Chunk
from hetero_moe.engine.worker import start_worker
from hetero_moe.hubs.servable import Servable
from hetero_moe.options import EngineOptions

COMMAND = str(Path(sys.executable).with_name("hetero-moe"))


def run_merge(dense, experts, folder, *options, **named):
    plan = plan_merge(open_checkpoint(dense, to_merge=True), open_checkpoint(experts, to_merge=True))
    merge(plan, Destination(folder, *options, **named))
    return folder


def config_for(path, **options):
    defaults = {"max_model_len": 1024, "max_num_seqs": 4, "speculation": "off", "device_experts": 0}
    defaults["streamed_prefill_tokens"] = 0  # which would depend on a clock
    chosen = EngineOptions(**defaults | options)
    return EngineConfig(path if isinstance(path, Servable) else Servable(path), chosen, chosen.own_rank())


def engine_for(path, grammars=None, **options):
    return Engine(start_worker(config_for(path, **options)), grammars)


def drafting(engine):
    """Makes drafts look free, so that no test depends on a clock."""
    engine.speculator.costs.estimates = lambda _, most: [0] * most
    return engine


def with_drafter(path, name="mtp", **options):
    """Its runner and its drafter."""
    engine = engine_for(path, speculation=name, **options)
    return engine.runner, engine.speculator.drafters[name]


def without_ids(outputs):
    return [replace(output, id=0, cached=0) for output in outputs]


def random_tokens(count, seed=0, vocabulary=300):
    return np.random.default_rng(seed).integers(2, vocabulary, count).tolist()


TOKENS = random_tokens(270)  # three pages
CHUNKS = [100, 27, 1, 1, 1, 130, *[1] * 10]  # prefill and decode, both across a page boundary


def placed(id, tokens, pages, wants_all_logits=True):
    """A sequence that has been given its caches by hand."""
    return Sequence(
        id, tokens, wants_all_logits, pages=pages, window_pages=dict(enumerate(pages)), state=StateSlots(id)
    )


def logits_of(engine, tokens, chunks=None):
    """Every position's logits, computed in steps of the given sizes, on pages that are out of order."""
    sequence = placed(0, tokens, list(reversed(range(pages_for(len(tokens))))))
    stops = np.cumsum(chunks or [len(tokens)]).tolist()
    assert stops[-1] == len(tokens)
    spans = zip([0, *stops], stops, strict=False)
    return np.concatenate([engine.runner.run([Chunk(sequence, start, stop)]).logits.copy() for start, stop in spans])


def generate(engine, jobs):
    """Runs (prompt, sampling) pairs together, and returns each one's outputs."""
    outputs = [[] for _ in jobs]
    for id, (prompt, sampling) in enumerate(jobs):
        engine.add(Request(id, prompt, sampling))
    while not engine.is_idle:
        for output in engine.step():
            outputs[output.id].append(output)
    return outputs


@contextmanager
def other_process(start, *arguments, env=None, timeout_s=300):
    """Yields call(function, ...), which runs it in one new process. `start` runs there first, and returns its pid."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, env or {}):
            pid = pool.submit(start, *arguments).result(300)
        try:
            yield lambda function, *arguments, **options: pool.submit(function, *arguments, **options).result(timeout_s)
        finally:
            os.kill(pid, 9)


def run_command(*arguments, **options):
    return subprocess.run([COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)


def assert_one_message(result, *words):
    errors = [line for line in result.stderr.splitlines() if " INFO " not in line]
    assert result.returncode == 1 and len(errors) == 1, result.stderr
    assert errors[0].startswith("error: ") and all(str(word) in errors[0] for word in words), errors


def error_line(result):
    """The message of a command that failed with a card's library loaded, which may write lines of its own."""
    errors = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    assert result.returncode == 1 and len(errors) == 1 and "Traceback" not in result.stderr, result.stderr
    return errors[0]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return result


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    log: Path

    @property
    def client(self):
        import openai  # slow, and most processes that import this module have no use for it

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=120)

    @property
    def engine_process(self):
        (child,) = psutil.Process(self.process.pid).children()
        return child


@contextmanager
def serving(model, log, *flags, env=None, command=(COMMAND,)):
    arguments = [*(["--model", model] if model else []), *flags, "--port", 0]
    with log.open("w") as file:
        process = subprocess.Popen([*command, "serve", *map(str, arguments)], stderr=file, env=env)

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"ready: .* at (http://\S+)/v1", log.read_text())

    try:
        yield Server(process, wait_for(address, 600)[1], log)
    finally:
        process.terminate()
        process.wait(60)


def holding(share, path):
    """The option with which memory holds that share of the model's experts."""
    return {"expert_memory_gb": share * sum(weight.main.nbytes for weight in open_checkpoint(path).experts) / 1e9}
