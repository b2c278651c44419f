"""hetero-moe against other servers, on a machine that has too little memory left for the model.

python -m tools.disk_race deep 5 --peer 'llama-server -m {model} --port {port} -t {threads} -c {context} -np 1' ...

The model and the peers are as in tools.race. This process holds all of the machine's memory but so many gigabytes, so
the servers run one after the other. Run nothing else meanwhile.
"""

import argparse
import mmap
import os
import shlex
import statistics
from contextlib import AbstractContextManager
from pathlib import Path

import psutil

from hetero_moe.cli.remote import Remote
from hetero_moe.weights.files import drop_from_page_cache
from tests.running import serving
from tools.llama_server import peer_server
from tools.race import Case, complete, model_path, tokens_per_second

CONTEXT = 2048
ROUNDS = 3
SAMPLED = {"temperature": 1}  # a random model's greedy reply repeats itself, and so uses few experts
DECODE = Case(1, 1, 48, ("decode",), SAMPLED)
PREFILL = Case(1, 1024, 1, ("prefill",))


def bytes_read() -> int:
    counters = psutil.disk_io_counters()
    assert counters, "this machine shows no disks"
    return int(counters.read_bytes)


def report(name: str, url: str) -> None:
    server = Remote(url, None)
    complete(server, DECODE)
    read_before = bytes_read()
    decode = statistics.median(tokens_per_second(server, DECODE)["decode"] for _ in range(ROUNDS))
    megabytes = (bytes_read() - read_before) / (ROUNDS * DECODE.output_tokens) / 1e6
    prefill = statistics.median(tokens_per_second(server, PREFILL)["prefill"] for _ in range(ROUNDS))
    print(f"{name}: decode {decode:.1f}, reading {megabytes:.0f} MB a token; prefill {prefill:.0f}", flush=True)


def report_ours(name: str, model: Path) -> None:
    drop_from_page_cache(model)
    flags = "--speculation", "off", "--max-model-len", CONTEXT, "--max-num-seqs", 1
    with serving(model, model.with_suffix(".log"), *flags) as server:
        report(name, server.url)


def report_peer(command: str, model: Path) -> None:
    drop_from_page_cache(model)
    fields = {"model": model, "threads": len(os.sched_getaffinity(0)), "context": CONTEXT}
    with peer_server(shlex.split(command), model.with_suffix(".peer.log"), **fields) as url:
        report(command, url)


def holding_all_but(gigabytes: float) -> AbstractContextManager[mmap.mmap]:
    size = psutil.virtual_memory().available - int(gigabytes * 1e9)
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("gigabytes", type=float)
    parser.add_argument("--peer", action="append", default=[], help="a command")
    parser.add_argument("--folder", type=Path, default=Path("build/slices"))
    arguments = parser.parse_args()
    model = model_path(arguments.model, arguments.folder)
    report_ours("ours, with all of the memory", model)
    with holding_all_but(arguments.gigabytes):
        report_ours("ours", model)
        for command in arguments.peer:
            report_peer(command, model)


if __name__ == "__main__":
    main()
