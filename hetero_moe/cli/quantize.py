"""`hetero-moe quantize`"""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.cli import common
from hetero_moe.cli.flags import with_flags
from hetero_moe.convert.hubs import locate
from hetero_moe.convert.quantize import quantize_merged, quantize_w8a8
from hetero_moe.convert.writer import Destination
from hetero_moe.host.threads import start_kernels
from hetero_moe.options import ThreadOptions
from hetero_moe.progress import progress


@with_flags
def quantize(
    model: Annotated[str, Argument(help="A float, FP8, INT4 or W4A8 checkpoint: a folder or a hub id.")],
    output: Annotated[Path, Option(help="A new or empty folder, or an unfinished one to resume.")],
    options: ThreadOptions,
    format: Annotated[
        Literal["merged", "w8a8"], Option(help="merged: 4-bit experts, ready to serve. w8a8: msModelSlim's layout.")
    ] = "merged",
    overwrite: common.Overwrite = False,
) -> None:
    """Quantize a float checkpoint."""
    source = open_checkpoint(locate(model))
    with progress("quantizing") as report:
        destination = Destination(output, report, overwrite)
        if format == "w8a8":
            quantize_w8a8(source, destination)
        else:
            quantize_merged(source, start_kernels(options.threads), destination)
    print(f"Quantized. Serve it with: hetero-moe serve --model {output}")
