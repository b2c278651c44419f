"""The base of everything that is read from a model's config, and the types of its keys."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

LONGEST_CONTEXT = 1 << 26

Size = Annotated[int, Field(gt=0, lt=LONGEST_CONTEXT)]
Count = Annotated[int, Field(gt=0, le=4096)]
CountOrZero = Annotated[int, Field(ge=0, le=4096)]
Width = Annotated[int, Field(gt=0, lt=1 << 20, multiple_of=16)]  # whole tiles
WidthOrZero = Annotated[int, Field(ge=0, lt=1 << 20, multiple_of=16)]  # 0 where the model has no such part
Factor = Annotated[float, Field(ge=1e-30, le=1e30)]  # it and its reciprocal fit a float32
# What an indexer's kernels take.
IndexHeads = Annotated[int, Field(gt=0, le=64)]
IndexWidth = Annotated[int, Field(gt=0, le=256, multiple_of=16)]
IndexGroup = Literal[1, 2, 4, 8]


class Keys(BaseModel, frozen=True, allow_inf_nan=False):
    """Takes its own fields from a config. They are named as in config.json, so that a message points at the file."""
