"""`hetero-moe merge` against `cp`, on 11 GB: three of DeepSeek-V3's layers with half of its experts, all zeros.

python -m tools.merge_speed EMPTY_DIR     (needs 50 GB there)

Both start with nothing in the page cache and end with everything on disk. `cp` copies the merged folder.
"""

import argparse
import os
import shutil
import subprocess
import time
from pathlib import Path

import psutil

from hetero_moe.weights.files import drop_from_page_cache
from hetero_moe.weights.tensor import CHUNK_BYTES
from tests.full_size import save_sparse
from tests.running import COMMAND


def fill_holes(path: Path) -> None:
    """So that reading it takes the disk's time."""
    with path.open("r+b", buffering=0) as file:
        for at in range(0, path.stat().st_size, CHUNK_BYTES):
            os.pwrite(file.fileno(), os.pread(file.fileno(), CHUNK_BYTES, at), at)


def measure(work: Path, *command: object) -> tuple[float, float]:
    """Seconds, and the peak of resident memory in MB."""
    os.sync()
    for path in filter(Path.is_file, work.rglob("*")):
        drop_from_page_cache(path)
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([*map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.02)
    if process.returncode:
        raise SystemExit(f"failed: {' '.join(map(str, command))}")
    os.sync()
    return time.perf_counter() - start, peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    work = parser.parse_args().work
    work.mkdir(parents=True, exist_ok=True)
    dense, gguf = save_sparse(work, "DeepSeek-V3", num_hidden_layers=3, first_k_dense_replace=1, n_routed_experts=128)
    for path in (gguf, *dense.glob("*.safetensors")):
        fill_holes(path)
    print(f"start-up alone: {measure(work, COMMAND, '--version')[1]:.0f} MB")
    merged, copy = work / "merged", work / "copy"
    for _ in range(3):
        merging, peak = measure(work, COMMAND, "merge", "--safetensors", dense, "--gguf", gguf, "--output", merged)
        copying, _ = measure(work, "cp", "-r", "--sparse=never", "--reflink=never", merged, copy)
        size = sum(path.stat().st_size for path in merged.iterdir()) / 1e9
        print(f"{size:.1f} GB: merge {merging:.1f} s in {peak:.0f} MB, cp {copying:.1f} s, {copying / merging:.2f}x")
        shutil.rmtree(merged)
        shutil.rmtree(copy)


if __name__ == "__main__":
    main()
