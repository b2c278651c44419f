"""`hetero-moe merge`. The flags' second names are KTransformers'."""

from pathlib import Path
from typing import Annotated

from typer import Option

from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.cli import common
from hetero_moe.cli.flags import with_flags
from hetero_moe.convert import merge as merging
from hetero_moe.convert.writer import Destination
from hetero_moe.errors import InputError
from hetero_moe.host.folders import require_room
from hetero_moe.hubs.model import HubModel, named_in_errors
from hetero_moe.hubs.names import hub_name
from hetero_moe.models.hf_config import read_config
from hetero_moe.models.spec import ModelSpec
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
    plan = merging.plan_merge(*(open_checkpoint(path, to_merge=True) for path in paths))
    if dry_run:
        result = merging.check_values(plan).result
        size = result.nbytes + sum(tensor.nbytes for tensor in result.mtp.values())
        print(f"The inputs are one model. {output} would take {size / 1e9:.2f} GB.")
        return
    with progress("merging") as report:
        merging.merge(plan, Destination(output, report, overwrite))
    print(f"Merged. Serve it with: hetero-moe serve --model {output}")


def _fetched(inputs: dict[str, str], options: HubOptions, output: Path | None) -> list[Path]:
    """Before any download: both are models that we run, they have one depth and width, and the disks have room."""
    names = {kind: name for kind, model in inputs.items() if (name := hub_name(model))}
    remote = {kind: HubModel(name, options, wants_gguf=kind == "gguf") for kind, name in names.items()}
    paths = {kind: Path(model).expanduser() for kind, model in inputs.items()}
    if remote:
        paths |= {kind: model.describe() for kind, model in remote.items()}
        specs = [_spec(inputs[kind], path) for kind, path in paths.items()]
        if len({(spec.num_hidden_layers, spec.hidden_size) for spec in specs}) > 1:
            raise InputError(f"{' and '.join(inputs.values())} are not one model: their layers or widths differ")
        needs = [(model.folder, model.lacking_bytes) for model in remote.values()]
        if output and not output.exists() and "gguf" in remote:  # the result is about the GGUF's size
            needs.append((output, remote["gguf"].nbytes))
        require_room(needs, "this merge")
    return list((paths | {kind: model.fetch() for kind, model in remote.items()}).values())


def _spec(model: str, path: Path) -> ModelSpec:
    with named_in_errors(model, path):
        return read_config(path.parent) if path.name == "config.json" else open_checkpoint(path, to_merge=True).spec
