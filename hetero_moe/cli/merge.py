"""`hetero-moe merge`. The flags' second names are KTransformers'."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Option

from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.cli import common
from hetero_moe.cli.flags import with_flags
from hetero_moe.convert import merge as merging
from hetero_moe.convert.writer import Destination
from hetero_moe.host.folders import require_room
from hetero_moe.hubs.model import HubModel
from hetero_moe.hubs.names import hub_name
from hetero_moe.logs import quietly
from hetero_moe.options import HubOptions
from hetero_moe.progress import progress


@with_flags
def merge(
    safetensors: Annotated[
        str, Option("--safetensors", "--safetensor-path", help="A W8A8 checkpoint: a folder or a hub id.")
    ],
    gguf: Annotated[
        str, Option("--gguf", "--gguf-path", help="The same model as a GGUF: a file, a folder or owner/repo:Q4_K_M.")
    ],
    output: Annotated[Path, Option("--output", "--output-path", help="A new or empty folder, or an unfinished one.")],
    hub: HubOptions,
    overwrite: common.Overwrite = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Check the inputs and print the size, writing nothing.")] = False,
) -> None:
    """Join a GGUF's routed experts with the rest of a W8A8 checkpoint."""
    paths = _fetched({"safetensors": safetensors, "gguf": gguf}, hub, None if dry_run else output)
    plan = _plan(paths)
    if dry_run:
        result = merging.check_values(plan).result
        size = result.nbytes + sum(tensor.nbytes for tensor in result.mtp.values())
        print(f"The inputs are one model. {output} would take {size / 1e9:.2f} GB.")
        return
    with progress("merging") as report:
        merging.merge(plan, Destination(output, report, overwrite))
    print(f"Merged. Serve it with: hetero-moe serve --model {output}")


def _fetched(inputs: dict[str, str], options: HubOptions, output: Path | None) -> list[Path]:
    """Before any download, the headers must show one model that can be merged, and the disks must have room."""
    names = {kind: name for kind, model in inputs.items() if (name := hub_name(model))}
    remote = {kind: HubModel(name, options, wants_gguf=kind == "gguf") for kind, name in names.items()}
    paths = {kind: Path(model).expanduser() for kind, model in inputs.items()}
    if remote:
        with ExitStack() as stack:
            for model in remote.values():
                stack.enter_context(model.named_in_errors())
            headers = paths | {kind: model.describe() for kind, model in remote.items()}
            with quietly():
                merged_bytes = _plan(headers.values()).result.nbytes
        needs = [(model.folder, model.lacking_bytes) for model in remote.values()]
        if output and not output.exists():
            needs.append((output, merged_bytes))
        require_room(needs, "this merge")
    return list((paths | {kind: model.fetch() for kind, model in remote.items()}).values())


def _plan(paths: Iterable[Path]) -> merging.MergePlan:
    return merging.plan_merge(*(open_checkpoint(path, to_merge=True) for path in paths))
