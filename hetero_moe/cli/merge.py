"""`hetero-moe merge`. The flags' second names are KTransformers'."""

from pathlib import Path
from typing import Annotated

from typer import Option

from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.cli import common
from hetero_moe.convert import merge as merging
from hetero_moe.convert.writer import Destination
from hetero_moe.progress import progress


def merge(
    safetensors: Annotated[Path, Option("--safetensors", "--safetensor-path", help="A W8A8 checkpoint.")],
    gguf: Annotated[
        Path, Option("--gguf", "--gguf-path", help="The same model as a GGUF: a file, a shard or a folder.")
    ],
    output: Annotated[Path, Option("--output", "--output-path", help="A new or empty folder, or an unfinished one.")],
    overwrite: common.Overwrite = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Check the inputs and print the size, writing nothing.")] = False,
) -> None:
    """Join a GGUF's routed experts with the rest of a W8A8 checkpoint."""
    plan = merging.plan_merge(open_checkpoint(safetensors, to_merge=True), open_checkpoint(gguf, to_merge=True))
    if dry_run:
        result = merging.check_values(plan).result
        size = result.nbytes + sum(tensor.nbytes for tensor in result.mtp.values())
        print(f"The inputs are one model. {output} would take {size / 1e9:.2f} GB.")
        return
    with progress("merging") as report:
        merging.merge(plan, Destination(output, report, overwrite))
    print(f"Merged. Serve it with: hetero-moe serve --model {output}")
