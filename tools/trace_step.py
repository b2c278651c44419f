"""The launches and bytes of one decode step and of one long prefill, at a model's real size, with no card.

    python -m tools.trace_step CONFIG --device npu|cuda [--no-triton] [--by-op]

CONFIG is a config.json, a model's folder, or a name in tests/released_sizes.py. The step runs on the tests' stand-in,
which `make test` sets up. Hot experts are left out.
"""

import argparse
import os
import tempfile
from pathlib import Path

from tests.released_sizes import SIZES, save_config
from tests.running import other_process
from tests.standin import build, cuda, scenarios, tracing

PREFILL_TOKENS = 8192


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("--device", choices=["npu", "cuda"], required=True)
    parser.add_argument("--no-triton", action="store_true", help="as on an NPU without triton-ascend")
    parser.add_argument("--by-op", action="store_true", help="list each op's launches")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        path = save_config(Path(scratch), arguments.config) if arguments.config in SIZES else Path(arguments.config)
        if arguments.device == "cuda":
            process = other_process(cuda.install)
        else:
            env = os.environ | build.build(Path(scratch))
            process = other_process(scenarios.start, env["PYTHONPATH"], not arguments.no_triton, env=env)
        with process as call:
            cases = [(1, PREFILL_TOKENS + 1), (PREFILL_TOKENS, PREFILL_TOKENS)]
            traces, slow_routes = call(tracing.trace, arguments.device, path, cases)
    for title, trace in zip(["One decode step", f"A prefill of {PREFILL_TOKENS} tokens"], traces, strict=True):
        print(title)
        print(f"launches: {trace.launches.total()}")
        print(f"flags or callbacks: {trace.signals}")
        print(f"bytes: {trace.bytes / 1e9:.2f} GB, without the caches")
        if arguments.by_op:
            print(", ".join(f"{name} {count}" for name, count in trace.launches.most_common()))
        print()
    for route in slow_routes:
        print(f"slower route: {route}")


if __name__ == "__main__":
    main()
