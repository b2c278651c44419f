"""Runs the fuzzers of tests/fuzzing.py on fresh seeds, and prints each distinct fault once.

python -m tools.fuzz [SECONDS]
"""

import logging
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.convert.quantize import quantize_w8a8
from hetero_moe.convert.writer import Destination
from tests import builders, fuzzing
from tests.dialects import FORMATS
from tests.gguf_builder import save_gguf
from tests.running import run_merge


def main(folder: Path, seconds: float) -> int:
    targets = [(fuzzing.reply, family) for family in FORMATS]
    for family in ("granitemoe", "deepseek_v3", "qwen2_moe", "glm4_moe"):
        floats = builders.save_model(folder / family, family)
        gguf = save_gguf(floats, folder / f"{family}.gguf")
        quantize_w8a8(open_checkpoint(floats), Destination(w8a8 := folder / f"{family}-w8a8"))
        folders = floats, w8a8, run_merge(w8a8, gguf, folder / f"{family}-merged")
        targets += [(fuzzer, gguf) for fuzzer in (fuzzing.gguf_bytes, fuzzing.gguf_values)]
        targets += [(fuzzer, each) for fuzzer in (fuzzing.safetensors_header, fuzzing.json_files) for each in folders]
    cases, faults, end = Counter(), set(), time.monotonic() + seconds
    while time.monotonic() < end:
        fuzzer, subject = min(targets, key=lambda target: (cases[target[0].__name__], random.random()))
        cases[fuzzer.__name__] += 1
        try:
            fuzzing.run(fuzzer, subject, [random.getrandbits(32)])
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            if (place.filename, place.lineno, type(error)) not in faults:
                faults.add((place.filename, place.lineno, type(error)))
                traceback.print_exception(error, limit=-3)
    print(f"{len(faults)} faults in {dict(cases)}")
    return len(faults)


if __name__ == "__main__":
    logging.getLogger("hetero_moe").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch), float(sys.argv[1]) if len(sys.argv) > 1 else 300) > 0)
