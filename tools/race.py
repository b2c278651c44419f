"""hetero-moe against llama.cpp's server, on one GGUF.

python -m tools.race LLAMA_SERVER GGUF [--cases prefill-512 decode-1] [--rounds 5]

The servers take turns, so that both meet the same noise. Prompts are fresh random tokens, so no prefix cache helps.
Build llama.cpp for this CPU: packaged builds may lack its vector instructions, and be several times slower.
"""

import argparse
import os
import random
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from hetero_moe.cli.remote import Remote, TimedReply
from tests.running import serving
from tools.llama_server import llama_server

CONTEXT = 8192
# Tokens that are single ASCII letters in the vocabularies used. Random weights would otherwise end a reply early, or
# write half a character, which a server holds back.
LETTERS = range(83, 109)


class Case(NamedTuple):
    requests: int  # at once
    prompt_tokens: int
    output_tokens: int  # with one, the prefill is timed; with more, the decode


CASES = {
    "prefill-512": Case(1, 512, 1),
    "decode-1": Case(1, 16, 128),
    "decode-4": Case(4, 16, 128),
    "prefill-4096": Case(1, 4096, 1),
    "decode-1-at-4096": Case(1, 4096, 128),
}


def complete(server: Remote, case: Case) -> TimedReply:
    prompt = random.choices(range(52, 110), k=case.prompt_tokens)
    reply = server.time_completion(prompt, case.output_tokens, logit_bias=dict.fromkeys(LETTERS, 100))
    assert (reply.prompt_tokens, reply.output_tokens) == case[1:], f"it did other work: {reply}"
    return reply


def tokens_per_second(server: Remote, case: Case) -> float:
    with ThreadPoolExecutor(case.requests) as pool:
        times = list(pool.map(lambda _: complete(server, case), range(case.requests)))
    if case.output_tokens == 1:
        return case.prompt_tokens / (times[0].end - times[0].sent)
    seconds = max(each.end for each in times) - statistics.mean(each.first_token for each in times)
    return case.requests * (case.output_tokens - 1) / seconds


def race(servers: list[Remote], name: str, rounds: int) -> None:
    rates = [[tokens_per_second(server, CASES[name]) for server in servers] for _ in range(rounds)]
    ours, theirs = map(statistics.median, zip(*rates, strict=True))
    ratios = [first / second for first, second in rates]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{name:18}{ours:7.1f} against {theirs:.1f} tokens/s: {statistics.median(ratios):.2f} ({spread})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("llama_server", type=Path)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES)[:3])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    threads = len(os.sched_getaffinity(0))
    our_flags = "--speculation", "off", "--max-model-len", CONTEXT
    their_flags = "-t", threads, "-c", CONTEXT, "-np", 4, "--kv-unified", "--cache-ram", 0
    with (
        tempfile.NamedTemporaryFile() as log,
        serving(arguments.gguf, Path(log.name), *our_flags) as ours,
        llama_server(arguments.llama_server, arguments.gguf, *their_flags) as their_url,
    ):
        servers = [Remote(ours.url, None), Remote(their_url, None)]
        for server in servers:  # to warm it up
            tokens_per_second(server, CASES["decode-1"])
        for name in arguments.cases:
            race(servers, name, arguments.rounds)


if __name__ == "__main__":
    main()
