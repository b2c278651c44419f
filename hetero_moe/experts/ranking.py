"""The experts' ranking between runs, so that a server starts with the hottest of them.

It says something of what was asked, so only its user can read it.
"""

import os
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, NonNegativeFloat

from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.host.folders import (
    cache_home,
    cache_is_writable,
    name_for,
    private_folder,
    private_name,
    read_record,
    write_record,
)


class _Saved(BaseModel, allow_inf_nan=False):
    version: Literal[1] = 1
    scores: list[NonNegativeFloat]  # by key: the share of recent tokens that chose each expert


def ranking_file(part: Checkpoint) -> Path | None:
    """For one rank's share of a model. None if it has no files, or if nothing can be written."""
    if not part.files or not part.experts or not cache_is_writable():
        return None
    experts = [(each.param.name, each.param.first_expert, each.on_host) for each in part.experts]
    name = name_for([(file.path.name, file.stamp.size) for file in part.files], part.path.resolve(), experts)
    return cache_home() / private_name("rankings") / f"{name}.json"


def read_ranking(path: Path, keys: int) -> list[float] | None:
    saved = read_record(path, _Saved) if os.access(path, os.R_OK) else None
    return saved.scores if saved and len(saved.scores) == keys else None


def write_ranking(path: Path, scores: list[float]) -> None:
    private_folder(cache_home(), "rankings", "HETERO_MOE_CACHE")
    write_record(path, _Saved(scores=scores))
