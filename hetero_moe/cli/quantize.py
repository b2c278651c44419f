"""`hetero-moe quantize`"""

from pathlib import Path
from typing import Annotated, Literal, get_args

from typer import Argument, Option

from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.cli import common
from hetero_moe.cli.flags import with_flags
from hetero_moe.convert.quantize import check_source, made_type, quantize_merged, quantize_w8a8
from hetero_moe.convert.writer import Destination
from hetero_moe.errors import InputError
from hetero_moe.host.threads import start_kernels
from hetero_moe.hubs.model import described, locate
from hetero_moe.options import HubOptions, MadeType, ThreadOptions
from hetero_moe.progress import progress


@with_flags
def quantize(
    model: Annotated[str, Argument(help="A float, FP8 or 4-bit checkpoint: a folder or a hub id.")],
    output: Annotated[Path, Option(help="A new or empty folder, or an unfinished one to resume.")],
    options: ThreadOptions,
    hub: HubOptions,
    format: Annotated[
        Literal["merged", "w8a8"], Option(help="merged: 4-bit experts, ready to serve. w8a8: msModelSlim's layout.")
    ] = "merged",
    expert_type: Annotated[
        str | None,
        Option(help=f"The routed experts' type: {', '.join(get_args(MadeType))}. The first is the default."),
    ] = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Quantize a float checkpoint."""
    if expert_type and format == "w8a8":
        raise InputError("--expert-type is for --format merged; in w8a8 the experts are int8")
    wanted = made_type(expert_type) if expert_type else None
    with described(model, hub) as path:  # so that a hub's model is refused before the download
        check_source(open_checkpoint(path), format, wanted)
    source = open_checkpoint(locate(model, hub))
    context = start_kernels(options.threads)
    with progress("quantizing") as report:
        destination = Destination(output, report, overwrite)
        if format == "w8a8":
            quantize_w8a8(source, destination, context.threads)
        else:
            quantize_merged(source, context, destination, wanted)
    print(f"Quantized. Serve it with: hetero-moe serve --model {output}")
