"""Each device's KL divergence from a float model on the CPU. The cards are the tests' stand-ins.

python -m tools.device_quality FLOAT_FOLDER MODEL...

CUDA's takes by far the longest, since its kernels are interpreted.
"""

import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from hetero_moe.bench import quality
from hetero_moe.cli.remote import sample_text
from hetero_moe.text.tokenizers.tokenizer import load_tokenizer
from hetero_moe.weights.tensor import Floats
from tests.running import engine_for, other_process
from tests.standin import build, cuda, scenarios

CHUNKS = 2
CHUNK_TOKENS = 512


def scores(model: Path, device: str, chunks: list[list[int]]) -> list[Floats]:
    worker = engine_for(model, device=device, max_model_len=CHUNK_TOKENS, max_num_seqs=1, enforce_eager=True).worker
    return [quality.score(worker, chunk) for chunk in chunks]


def start_cuda() -> int:
    """The interpreter's time goes by the number of blocks, so these are far larger than on a card."""
    pid = cuda.install()
    mock.patch.multiple("hetero_moe.devices.cuda.linear", _PREFILL_ROWS=512, _PREFILL_BYTES=1024).start()
    return pid


def main() -> None:
    source, *models = map(Path, sys.argv[1:])
    tokens = load_tokenizer(source).encode(sample_text())
    chunks = np.reshape(tokens[: CHUNKS * CHUNK_TOKENS], (CHUNKS, CHUNK_TOKENS)).tolist()
    expected = scores(source, "cpu", chunks)
    with tempfile.TemporaryDirectory() as scratch:
        env = os.environ | build.build(Path(scratch))
        processes = {
            "cpu": other_process(os.getpid),
            "npu": other_process(scenarios.start, env["PYTHONPATH"], env=env),
            "cuda": other_process(start_cuda, timeout_s=None),
        }
        for device, process in processes.items():
            with process as call:
                for model in models:
                    tally = quality.Tally()
                    found = call(scores, model, device, chunks)
                    for chunk, own, reference in zip(chunks, found, expected, strict=True):
                        tally.add(chunk, own, reference)
                    print(f"{device:5} {model.name}: {dict(tally.rows())['KL divergence']}", flush=True)


if __name__ == "__main__":
    main()
