"""The config, hardware and rule files that come with the package."""

import logging
from pathlib import Path

from hetero_moe import _kernels
from hetero_moe.errors import InputError

log = logging.getLogger(__name__)

SHIPPED = Path(_kernels.__file__).parent  # they are installed beside it, in an editable install too


def given_or_shipped(path: Path, folder: str) -> Path:
    """The file, or else the one of that name in our `folder`. A path into another folder is never taken for ours."""
    if path.exists() or path.parent not in (Path(), Path(folder)):
        return path
    shipped = {each.stem: each for each in sorted((SHIPPED / folder).glob("*.yaml"))}
    if not (found := shipped.get(path.name.removesuffix(".yaml"))):
        raise InputError(f"{path}: no such file, nor one of ours ({', '.join(shipped)})")
    if path.parent != Path():  # a bare name is the way to ask for ours
        log.info("using the file that we ship, %s", found)
    return found
