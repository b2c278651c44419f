"""`hetero-moe download`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.cli.flags import with_flags
from hetero_moe.errors import InputError
from hetero_moe.hubs.model import HubModel
from hetero_moe.hubs.names import hub_name
from hetero_moe.options import HubOptions


@with_flags
def download(
    model: Annotated[str, Argument(help="A hub id: owner/repo, owner/repo:Q4_K_M or owner/repo/file.gguf.")],
    hub: HubOptions,
    language_model_only: Annotated[bool, Option("--language-model-only", help="Leave a GGUF's mmproj out.")] = False,
) -> None:
    """Fetch a model from its hub, and print its path. It need not fit this machine's memory."""
    if not (name := hub_name(model)):
        reason = "is already a path here" if Path(model).expanduser().exists() else "is no hub id, such as owner/repo"
        raise InputError(f"{model} {reason}")
    remote = HubModel(name, hub, wants_vision=not language_model_only)
    with remote.named_in_errors():
        open_checkpoint(remote.describe(), to_merge=True)  # what we could not use is refused before the download
    print(remote.fetch())
