"""hetero-moe against the best of other servers, on one GGUF.

python -m tools.race MODEL --peer 'llama-server -m {model} --port {port} -t {threads} -c {context} --cache-ram 0' ...

MODEL is a GGUF, or the name of a slice, which is then written to --folder. A peer is any command that serves OpenAI's
completions and /health. Give one --peer for each set of flags that may be its best: in each case, the fastest counts.
Build llama.cpp for this CPU: packaged builds may lack its vector instructions, and be several times slower.

The servers take turns, so that all meet the same noise. Prompts are fresh random tokens, so no prefix cache helps.
"""

import argparse
import os
import random
import shlex
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from hetero_moe.cli.remote import Remote, TimedReply
from tests.running import serving
from tools.llama_server import peer_server
from tools.slices import SLICES, write_slice

# Tokens that are single ASCII letters in the vocabularies used. Random weights would otherwise end a reply early, or
# write half a character, which a server holds back.
LETTERS = range(83, 109)
_SPARE_TOKENS = 256  # of context, for each request


class Case(NamedTuple):
    requests: int  # at once
    prompt_tokens: int
    output_tokens: int
    rates: tuple[str, ...]  # those that it times


CASES = {
    "prefill-512": Case(1, 512, 1, ("prefill",)),
    **{f"decode-{requests}": Case(requests, 16, 128, ("decode",)) for requests in (1, 4, 16, 64)},
    **{f"long-{tokens}": Case(1, tokens, 64, ("prefill", "decode")) for tokens in (4096, 8192, 16384)},
}


def complete(server: Remote, case: Case) -> TimedReply:
    prompt = random.choices(range(52, 110), k=case.prompt_tokens)
    reply = server.time_completion(prompt, case.output_tokens, logit_bias=dict.fromkeys(LETTERS, 100))
    assert (reply.prompt_tokens, reply.output_tokens) == case[1:3], f"it did other work: {reply}"
    return reply


def tokens_per_second(server: Remote, case: Case) -> dict[str, float]:
    with ThreadPoolExecutor(case.requests) as pool:
        times = list(pool.map(lambda _: complete(server, case), range(case.requests)))
    prefill_seconds = times[0].first_token - times[0].sent
    decode_seconds = max(each.end for each in times) - statistics.mean(each.first_token for each in times)
    return {
        "prefill": case.prompt_tokens / prefill_seconds,
        "decode": case.requests * (case.output_tokens - 1) / decode_seconds,
    }


def race(ours: Remote, peers: list[Remote], name: str, rounds: int) -> None:
    case = CASES[name]
    results = [[tokens_per_second(server, case) for server in (ours, *peers)] for _ in range(rounds)]
    for rate in case.rates:
        own, *theirs = ([result[rate] for result in by_round] for by_round in zip(*results, strict=True))
        best = max(theirs, key=statistics.median)
        ratios = [first / second for first, second in zip(own, best, strict=True)]
        against = ", ".join(f"{statistics.median(each):.1f}" for each in theirs)
        summary = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name:12} {rate:8}{statistics.median(own):7.1f} against {against} tokens/s: {summary}", flush=True)


def model_path(model: str, folder: Path) -> Path:
    if model not in SLICES:
        return Path(model)
    if not (path := folder / f"{model}.gguf").exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_slice(model, path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help=f"a GGUF, or one of {', '.join(SLICES)}")
    parser.add_argument("--peer", action="append", required=True, help="a command")
    parser.add_argument("--ours", default="", help="more flags for our server, such as --ours='--kv-cache-dtype int8'")
    parser.add_argument("--folder", type=Path, default=Path("build/slices"))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES)[:3])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    model = model_path(arguments.model, arguments.folder)
    cases = [CASES[name] for name in arguments.cases]
    requests = max(case.requests for case in cases)
    # Some servers give each request an equal share of it.
    context = requests * (_SPARE_TOKENS + max(case.prompt_tokens + case.output_tokens for case in cases))
    fields = {"model": model, "threads": len(os.sched_getaffinity(0)), "context": context, "requests": requests}
    our_flags = "--speculation", "off", "--max-model-len", context, "--max-num-seqs", requests
    with ExitStack() as running:
        logs = Path(running.enter_context(tempfile.TemporaryDirectory()))
        server = running.enter_context(serving(model, logs / "ours", *our_flags, *shlex.split(arguments.ours)))
        ours = Remote(server.url, None)
        peers = []
        for number, command in enumerate(arguments.peer):
            peer = peer_server(shlex.split(command), model.with_suffix(f".{number}.log"), **fields)
            peers.append(Remote(running.enter_context(peer), None))
        for each in (ours, *peers):  # to warm it up
            tokens_per_second(each, CASES["decode-1"])
        for name in arguments.cases:
            race(ours, peers, name, arguments.rounds)


if __name__ == "__main__":
    main()
