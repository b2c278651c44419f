"""Options and steps that several commands share."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bar

from hetero_moe.devices.options import PLAIN_OPS
from hetero_moe.errors import InputError
from hetero_moe.placement.host import parse_list
from hetero_moe.placement.threads import start_kernels
from hetero_moe.weights.output import Destination, Progress
from hetero_moe.weights.quantize import cache_folder, is_finished, quantize_merged
from hetero_moe.weights.sources import locate, open_checkpoint

log = logging.getLogger(__name__)

_MODEL_HELP = "A merged folder, a GGUF, a folder of safetensors, or a hub id."
ModelArgument = Annotated[
    str | None, typer.Argument(metavar="[MODEL]", help="The same as --model.", show_default=False)
]
Model = Annotated[str | None, typer.Option("--model", "--gguf-path", help=_MODEL_HELP)]
Quantization = Annotated[
    Literal["auto", "none", "ascend"],
    typer.Option(help="auto: quantize a float checkpoint once, into a cache. none: run it as it is. ascend: as auto."),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a model that the output folder already holds.")]
Device = Annotated[str, typer.Option(help="auto, cpu or npu. auto takes an NPU if there is one.")]
Dtype = Annotated[
    Literal["auto", "bfloat16", "float16", "half"], typer.Option(help="Activations on an NPU. auto is bfloat16.")
]
PlainOps = Annotated[
    str, typer.Option(help=f"Replace an NPU's fused ops with plain ones; any of {','.join(PLAIN_OPS)}.")
]
RuleFile = Annotated[
    Path | None,
    typer.Option("--rules", "--optimize-config-path", help="Placement rules: ours or KTransformers'."),
]
Threads = Annotated[
    int | None,
    typer.Option(
        "--threads", "--cpu-infer", min=1, help="Kernel threads. Default: one for each allowed physical core."
    ),
]
Isa = Annotated[str | None, typer.Option(help="An instruction set; `doctor` lists them. Default: the fastest.")]
NumaNodes = Annotated[str | None, typer.Option(help="The nodes for threads and weights, such as 0-1,4. Default: all.")]


def dtype_of(name: str) -> Literal["auto", "bfloat16", "float16"]:
    return "auto" if name == "auto" else "bfloat16" if name == "bfloat16" else "float16"


def nodes_in(listing: str | None) -> frozenset[int] | None:
    if listing is None:
        return None
    if not re.fullmatch(r"( *\d{1,4}(-\d{1,4})? *(,|$))+", listing) or not (nodes := parse_list(listing)):
        raise InputError(f"--numa-nodes {listing}: expected a list such as 0-1,4")
    return frozenset(nodes)


def names_in(listing: str) -> frozenset[str]:
    return frozenset(listing.replace(",", " ").split())


def one_model(argument: str | None, option: str | None) -> str:
    if not (model := argument or option) or (argument and option):
        raise InputError("name the model once: as MODEL or with --model")
    return model


@contextmanager
def progress(label: str) -> Iterator[Progress]:
    """A bar on a terminal; in a log file, a line for each tenth."""
    if sys.stderr.isatty():
        columns = TextColumn(label), BarColumn(), DownloadColumn(), TimeRemainingColumn()
        with Bar(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(label, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
        return
    reported = 0

    def report(done: int, total: int) -> None:
        nonlocal reported
        if (tenths := 10 * done // total) > reported:
            reported = tenths
            log.info("%s: %d%% of %.2f GB", label, 10 * tenths, total / 1e9)

    yield report


def servable(model: str, quantization: str, threads: int | None) -> Path:
    """The path that the engine should load, after downloading and quantizing if need be."""
    checkpoint = open_checkpoint(locate(model))
    if quantization == "none" and not checkpoint.kind.is_float:
        raise InputError(f"--quantization none needs a float checkpoint, but {checkpoint.path} is {checkpoint.kind}")
    if quantization == "none" or not checkpoint.kind.is_float:
        return checkpoint.path
    folder = cache_folder(checkpoint, model_name(model))
    if is_finished(folder):
        log.info("using the quantized copy in %s", folder)
        return folder
    log.info("quantizing %s once, into %s", model, folder)
    with progress("quantizing") as report:
        quantize_merged(checkpoint, start_kernels(threads), Destination(folder, report))
    return folder


def model_name(model: str) -> str:
    """A hub id as it is; a path without its folders."""
    path = Path(model).expanduser()
    return path.absolute().name.removesuffix(".gguf") if path.exists() else model
