"""Many clients, disconnects and bad requests against one real server, for a long time.

    python -m tools.soak [--minutes 20] [--clients 64] [--expert-share 0.1] [--family deepseek_v3 | MODEL]
    python -m tools.soak --swap [--minutes 20] [--clients 64]

Without a model it builds a small random one, which gets through the most requests. The pool is small, so that eviction
and preemption never stop. It passes if every finished reply equals its solo run, every page is free at the end, memory
is flat, and /health always answered within half a second. With --expert-share, memory holds only that share of the
experts, while the solo runs have all of them.

With --swap, the server has two small models and a third that cannot be loaded. The load comes in bursts, after each of
which the server falls asleep. It passes if no request is lost, and the ended engines leave nothing behind.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from hetero_moe.checkpoints.sources import open_checkpoint
from tests import builders, fuzzing
from tests.dialects import LIKE_QWEN, NOTE
from tests.gguf_builder import save_gguf
from tests.running import Server, serving, wait_for

Case = tuple[str, dict]
_VARYING = {"id", "call_id", "created", "created_at", "usage"}
_FLAGS = ["--max-model-len", 4096, "--kv-cache-tokens", 5120, "--state-snapshots", 24]
_SWAPPED_FAMILIES = ("deepseek_v3", "qwen3_moe")
_SHOWN = tuple(f"hetero_moe_{name}" for name in ("preemptions_t", "cached_tokens_t", "output_tokens_t", "experts_held"))
_LARGE = [
    {"prompt": [5] * 1_000_000},
    {"prompt": "", "extra": [{}] * 500_000},
    {"messages": [], "tools": [1] * 1_000_000},
    {"prompt": "<" * 30_000_000},
    {"messages": [{"role": "user", "content": "<|end|>"}] * 16_000},
]


def make_case(rng: random.Random) -> Case:
    """Prompts share their openings, as conversations do."""
    words = builders.CORPUS.split()
    opening = " ".join(random.Random(rng.randrange(6)).choices(words, k=rng.choice([0, 150, 400])))
    text = f"{opening} {' '.join(rng.choices(words, k=rng.randint(1, 100)))}"
    most = rng.choice([1, 20, 200])
    messages = [{"role": "user", "content": text}]
    body = {"seed": rng.getrandbits(32), "temperature": rng.choice([0, 1]), "max_tokens": most, "top_p": 0.9}
    tools = {"tools": [{"function": {"name": "note", "parameters": NOTE}}], "tool_choice": "required"}
    route, more = rng.choice(
        [
            ("completions", {"prompt": text, "n": 3, "stop": "dog"}),
            ("completions", {"prompt": text, "echo": True, "logprobs": 2}),
            ("chat/completions", {"messages": messages, "logprobs": True, "frequency_penalty": 0.5}),
            ("chat/completions", {"messages": messages, "response_format": {"type": "json_object"}}),
            ("chat/completions", {"messages": messages, **tools}),
            ("messages", {"messages": messages}),
            ("responses", {"input": text, "max_output_tokens": most}),
        ]
    )
    return f"/v1/{route}", body | more | {"stream": route != "responses" and rng.random() < 0.6}


def gist(text: str) -> object:
    """A reply without its ids and counts. Each of a stream's choices keeps its own order."""

    def clean(fields: dict) -> dict:
        return {name: value for name, value in fields.items() if name not in _VARYING}

    if text.startswith("{"):
        return json.loads(text, object_hook=clean)
    events = [json.loads(line[6:], object_hook=clean) for line in text.split("\n") if line.startswith("data: {")]
    events = [each for each in events if each.get("type") != "ping"]
    return sorted(events, key=lambda each: each["choices"][0]["index"] if "choices" in each else 0)


async def ask_large(http: httpx.AsyncClient, body: dict, seen: Counter) -> None:
    reply = await http.post("/v1/completions" if "prompt" in body else "/v1/messages", json=body)
    seen["large, refused" if reply.is_client_error else "FAULT: a large request"] += 1


async def client(
    url: str, rng: random.Random, cases: list[Case], solo: list[object], end: float, seen: Counter
) -> None:
    async with httpx.AsyncClient(base_url=url, timeout=600, verify=False) as http:
        while time.monotonic() < end:
            route, body = cases[number := rng.randrange(len(cases))]
            chance = rng.random()
            if chance < 0.002:
                await ask_large(http, rng.choice(_LARGE), seen)
            elif chance < 0.15:
                data = json.dumps(fuzzing.mutated(rng, body))[: rng.choice([None, None, 30])]
                reply = await http.post(
                    route, content=data.replace("{", '{"max_tokens": 9, "max_output_tokens": 9,', 1)
                )
                seen[f"FAULT: {reply.text}" if reply.is_server_error else "mangled"] += 1
            else:
                try:
                    async with asyncio.timeout(rng.expovariate(0.3) if chance < 0.45 else None):
                        reply = await http.post(route, json=body)
                    seen["equal" if gist(reply.text) == solo[number] else f"FAULT: case {number} differs"] += 1
                except TimeoutError:
                    seen["left early"] += 1


def watch(url: str, pids: list[int], seconds: float) -> tuple[list[float], list[int]]:
    """In a process of its own, so that the clients' load does not count as the server's delay."""
    delays = []
    sizes = []
    end = time.monotonic() + seconds
    with httpx.Client(base_url=url, timeout=60) as http:
        while (start := time.monotonic()) < end:
            http.get("/health").raise_for_status()
            delays.append(time.monotonic() - start)
            sizes.append(sum(psutil.Process(pid).memory_info().rss for pid in pids))
            time.sleep(0.1)
    return delays, sizes


def small_model(folder: Path, family: str) -> Path:
    return save_gguf(builders.save_model(folder / f"{family}-float", family), folder / f"{family}.gguf")


def template_flags(folder: Path) -> list:
    (folder / "chat.jinja").write_text(LIKE_QWEN)
    return ["--chat-template", folder / "chat.jinja"]


def solo_runs(model: Path, log: Path, flags: list, cases: list[Case]) -> list[object]:
    with serving(model, log, *flags, "--no-enable-prefix-caching") as server:
        replies = (httpx.post(server.url + route, json=body, timeout=600) for route, body in cases)
        return [gist(reply.raise_for_status().text) for reply in replies]


def replies_check(seen: Counter) -> dict[str, bool]:
    faults = [outcome for outcome in seen if "FAULT" in outcome]
    return {f"every finished reply equals its solo run: {dict(seen)}": seen["equal"] > 0 and not faults}


def ending_checks(server: Server) -> dict[str, bool]:
    return {
        "the log has no traceback": "Traceback" not in server.log.read_text(),
        "SIGTERM gave status 0": server.process.returncode == 0,
    }


def watch_states(url: str, is_done: threading.Event) -> Counter:
    """Counts the states in /status, and each failure of /health."""
    states = Counter()
    with httpx.Client(base_url=url, timeout=60) as http:
        while not is_done.wait(0.05):
            states[http.get("/status").json()["state"]] += 1
            states["unhealthy"] += not http.get("/health").is_success
    return states


def soak_swapping(folder: Path, seconds: float, clients: int, burst_s: float = 10, case_count: int = 40) -> dict:
    """There are two bursts at least."""
    flags = _FLAGS + template_flags(folder)
    models = [small_model(folder, family) for family in _SWAPPED_FAMILIES]
    cases = []
    solo = []
    for model in models:
        made = [make_case(random.Random(seed)) for seed in range(case_count)]
        named = [(route, body | {"model": model.stem}) for route, body in made]
        cases += named
        solo += solo_runs(model, folder / "solo.log", flags, named)
    broken = folder / "broken.gguf"
    broken.write_bytes(models[0].read_bytes()[:-1000])
    rngs = [random.Random(seed) for seed in range(clients)]
    seen = Counter()

    async def ask_broken(url: str) -> None:
        async with httpx.AsyncClient(timeout=600, verify=False) as http:
            reply = await http.post(f"{url}/v1/completions", json={"model": broken.stem, "prompt": "fox"})
        is_refused = reply.status_code == 503 and "could not be loaded" in reply.text
        seen["broken, refused" if is_refused else f"FAULT: {reply.text}"] += 1

    async def ask_all_large(url: str) -> None:
        """Python keeps some of the memory that they needed, so only bursts that all have them can be compared."""
        async with httpx.AsyncClient(base_url=url, timeout=600, verify=False) as http:
            for body in _LARGE:
                await ask_large(http, body, seen)

    async def burst(url: str) -> None:
        end = time.monotonic() + burst_s
        usual = (client(url, rng, cases, solo, end, seen) for rng in rngs)
        await asyncio.gather(ask_broken(url), ask_all_large(url), *usual)

    more_flags = [*flags, "--sleep-idle-seconds", 0.5]
    with serving(None, folder / "log", *models, broken, *more_flags) as server, ThreadPoolExecutor(1) as pool:
        process = psutil.Process(server.process.pid)
        is_done = threading.Event()
        watched = pool.submit(watch_states, server.url, is_done)
        files = []  # these two are the server's own, each time that it has fallen asleep
        sizes_mb = []
        end = time.monotonic() + seconds
        try:
            while time.monotonic() < end or len(files) < 2:
                asyncio.run(burst(server.url))
                wait_for(lambda: httpx.get(f"{server.url}/status").json()["state"] == "asleep")
                wait_for(lambda: not process.children())
                files.append(process.num_fds())
                sizes_mb.append(process.memory_info().rss // 10**6)
        finally:
            is_done.set()
        states = watched.result()
    log = server.log.read_text()
    swaps = log.count(" in place of ")
    sleeps = log.count("sleeping: ")
    return {
        **replies_check(seen),
        f"it swapped {swaps} times, and slept {sleeps} times": swaps > 0 and sleeps >= len(files),
        f"/health never failed: {dict(states)}": states["ready"] > 0 and not states["unhealthy"],
        f"no file stays open: {files}": files[-1] <= files[0] + 2,  # our own polls may hold two
        f"memory is flat: {sizes_mb} MB": sizes_mb[-1] < 1.1 * max(sizes_mb[: (len(sizes_mb) + 1) // 2]),
        **ending_checks(server),
    }


def soak_one_model(folder: Path, options: argparse.Namespace) -> dict[str, bool]:
    flags = list(_FLAGS)
    if not options.model:
        options.model = small_model(folder, options.family)
        flags += template_flags(folder)
    cases = [make_case(random.Random(seed)) for seed in range(200)]
    seen = Counter()
    seconds = 60 * options.minutes
    solo = solo_runs(options.model, folder / "solo.log", flags, cases)
    if options.expert_share:
        expert_bytes = sum(weight.nbytes for weight in open_checkpoint(Path(options.model)).experts)
        flags += ["--expert-memory-gb", options.expert_share * expert_bytes / 1e9]
    with serving(options.model, folder / "log", *flags) as server, multiprocessing.Pool(1) as pool:
        watched = pool.apply_async(watch, (server.url, [server.process.pid, server.engine_process.pid], seconds))
        end = time.monotonic() + seconds

        async def load() -> None:
            rngs = map(random.Random, range(options.clients))
            await asyncio.gather(*(client(server.url, rng, cases, solo, end, seen) for rng in rngs))

        asyncio.run(load())
        delays, sizes = watched.get()
        time.sleep(2)  # for the engine's next report
        status = httpx.get(f"{server.url}/status").json()
        metrics = httpx.get(f"{server.url}/metrics").text

    quarters = [statistics.median(sizes[at * len(sizes) // 4 : (at + 1) * len(sizes) // 4]) / 1e6 for at in range(4)]
    print(*(line for line in metrics.splitlines() if line.startswith(_SHOWN)), sep="\n")
    return {
        **replies_check(seen),
        f"every page is free: {status['kv_tokens']}": not (status["kv_tokens"]["held"] or status["waiting"]),
        f"memory is flat: {[round(each) for each in quarters]} MB by quarters": quarters[3] < 1.03 * quarters[1],
        f"/health took {max(delays):.3f} s at worst, of {len(delays)}": max(delays) < 0.5,
        **ending_checks(server),
    }


def main(folder: Path) -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--family", default="deepseek_v3")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--expert-share", type=float)
    parser.add_argument("--swap", action="store_true")
    options = parser.parse_args()
    if options.swap and (options.model or options.expert_share):
        parser.error("--swap builds its own models, and holds all of their experts")
    if options.swap:
        checks = soak_swapping(folder, 60 * options.minutes, options.clients)
    else:
        checks = soak_one_model(folder, options)
    for check, holds in checks.items():
        print("ok  " if holds else "FAIL", check)
    return all(checks.values())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch)))
