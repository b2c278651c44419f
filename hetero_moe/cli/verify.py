"""`hetero-moe verify`"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from hetero_moe.checkpoints.merged import damaged_files, open_merged
from hetero_moe.errors import InputError
from hetero_moe.progress import progress


def verify(folder: Annotated[Path, Argument(help="A merged folder.")]) -> None:
    """Check every byte of a merged folder against its checksums."""
    with progress("verifying") as report:
        faults = damaged_files(folder, report)
    if faults:
        raise InputError("; ".join(faults))
    open_merged(folder)
    print(f"{folder} is whole.")
