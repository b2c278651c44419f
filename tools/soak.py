"""Many clients, disconnects and bad requests against one real server, for a long time.

    python -m tools.soak [--minutes 20] [--clients 64] [--expert-share 0.1] [--family deepseek_v3 | MODEL]

Without a model it builds a small random one, which gets through the most requests. The pool is small, so that eviction
and preemption never stop. It passes if every finished reply equals its solo run, every page is free at the end, memory
is flat, and /health always answered within half a second. With --expert-share, memory holds only that share of the
experts, while the solo runs have all of them.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx
import psutil

from hetero_moe.checkpoints.sources import open_checkpoint
from tests import builders, fuzzing
from tests.dialects import LIKE_QWEN, NOTE
from tests.gguf_builder import save_gguf
from tests.running import serving

Case = tuple[str, dict]
_VARYING = {"id", "call_id", "created", "created_at", "usage"}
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
    most, messages = rng.choice([1, 20, 200]), [{"role": "user", "content": text}]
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


async def client(
    url: str, rng: random.Random, cases: list[Case], solo: list[object], end: float, seen: Counter
) -> None:
    async with httpx.AsyncClient(base_url=url, timeout=600, verify=False) as http:
        while time.monotonic() < end:
            route, body = cases[number := rng.randrange(len(cases))]
            chance = rng.random()
            if chance < 0.002:
                large = rng.choice(_LARGE)
                reply = await http.post("/v1/completions" if "prompt" in large else "/v1/messages", json=large)
                seen["large, refused" if reply.is_client_error else "FAULT: a large request"] += 1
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
    delays, sizes, end = [], [], time.monotonic() + seconds
    with httpx.Client(base_url=url, timeout=60) as http:
        while (start := time.monotonic()) < end:
            http.get("/health").raise_for_status()
            delays.append(time.monotonic() - start)
            sizes.append(sum(psutil.Process(pid).memory_info().rss for pid in pids))
            time.sleep(0.1)
    return delays, sizes


def main(folder: Path) -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--family", default="deepseek_v3")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--expert-share", type=float)
    options, flags = parser.parse_args(), ["--max-model-len", 4096, "--kv-cache-tokens", 5120]
    flags += ["--state-snapshots", 24]
    if not options.model:
        options.model = save_gguf(builders.save_model(folder / "float", options.family), folder / "small.gguf")
        (folder / "chat.jinja").write_text(LIKE_QWEN)
        flags += ["--chat-template", folder / "chat.jinja"]
    cases, seen, seconds = [make_case(random.Random(seed)) for seed in range(200)], Counter(), 60 * options.minutes

    with serving(options.model, folder / "solo.log", *flags, "--no-enable-prefix-caching") as server:
        solo = [
            gist(httpx.post(server.url + route, json=body, timeout=600).raise_for_status().text)
            for route, body in cases
        ]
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
        status, metrics = httpx.get(f"{server.url}/status").json(), httpx.get(f"{server.url}/metrics").text

    quarters = [statistics.median(sizes[at * len(sizes) // 4 : (at + 1) * len(sizes) // 4]) / 1e6 for at in range(4)]
    print(dict(seen), *(line for line in metrics.splitlines() if line.startswith(_SHOWN)), sep="\n")
    checks = {
        "every finished reply equals its solo run": seen["equal"] and not any("FAULT" in each for each in seen),
        f"every page is free: {status['kv_tokens']}": not (status["kv_tokens"]["held"] or status["waiting"]),
        f"memory is flat: {[round(each) for each in quarters]} MB by quarters": quarters[3] < 1.03 * quarters[1],
        f"/health took {max(delays):.3f} s at worst, of {len(delays)}": max(delays) < 0.5,
        "the log has no traceback": "Traceback" not in server.log.read_text(),
        "SIGTERM gave status 0": server.process.returncode == 0,
    }
    for check, holds in checks.items():
        print("ok  " if holds else "FAIL", check)
    return all(checks.values())


_SHOWN = tuple(f"hetero_moe_{name}" for name in ("preemptions_t", "cached_tokens_t", "output_tokens_t", "experts_held"))

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch)))
