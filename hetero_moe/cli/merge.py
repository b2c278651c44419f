"""`hetero-moe merge`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from hetero_moe.cli import common
from hetero_moe.weights import merge as merging
from hetero_moe.weights.sources import open_checkpoint


def merge(
    safetensors: Annotated[Path, Option(help="A W8A8 checkpoint in msModelSlim's layout.")],
    gguf: Annotated[Path, Option(help="The same model as a GGUF: a file, one shard, or their folder.")],
    output: Annotated[Path, Option(help="A new or empty folder, or an unfinished one to resume.")],
) -> None:
    """Join a GGUF's routed experts with the rest of a W8A8 checkpoint."""
    dense, experts = open_checkpoint(safetensors), open_checkpoint(gguf)
    with common.progress("merging") as report:
        merging.merge(dense, experts, output, report)
    print(f"Merged. Serve it with: hetero-moe serve --model {output}")
