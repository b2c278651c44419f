"""A hardware file: a machine that is described, and not measured."""

import difflib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError, field_validator

from hetero_moe.errors import InputError, ListedError, read_yaml
from hetero_moe.planning.machine import USUAL_CARD_GB_S, USUAL_DISK_GB_S, Machine, Node
from hetero_moe.shipped import given_or_shipped

log = logging.getLogger(__name__)


class Hardware(BaseModel, extra="forbid", allow_inf_nan=False):
    version: Literal["1"] = Field(default="1", description="the file's format, which is 1")
    memory_gb: float = Field(gt=0, lt=1e9, description="the host's free memory in GB, as a plain number")
    read_gb_s: float = Field(
        gt=0, description="the memory's bandwidth in GB/s: channels x MT/s x 0.008, so 90 for two of DDR5-5600"
    )
    threads: int = Field(default=64, ge=1, le=8192, description="the physical cores that the server may use")
    numa_nodes: int = Field(default=1, ge=1, le=1024, description="the NUMA nodes that share the memory and the cores")
    int8_gmac_s: float | None = Field(
        default=None, gt=0, description="the CPU's int8 rate, which sets its prefill: about 250 a core with VNNI"
    )
    disk_read_gb_s: float = Field(
        default=USUAL_DISK_GB_S, gt=0, description="the disk's rate in GB/s, for a model that is larger than memory"
    )
    card: Literal["npu", "cuda"] = Field(default="npu", description="the kind of card: cuda for NVIDIA, npu for Ascend")
    card_memory_gb: float | None = Field(default=None, gt=0, lt=1e9, description="one card's free memory in GB")
    card_read_gb_s: float = Field(
        default=USUAL_CARD_GB_S, gt=0, description="the bandwidth of the card's memory in GB/s"
    )

    _as_text = field_validator("version", "card", mode="before")(lambda value: str(value).lower())

    def machine(self) -> Machine:
        memory = int(1e9 * self.memory_gb)
        count = self.numa_nodes
        card = int(1e9 * (self.card_memory_gb or 0))
        nodes = {node: Node(1 / count, memory // count) for node in range(count) if count > 1}
        return Machine(memory, nodes, (card, card) if card else None, self.threads)


def read_hardware(path: Path) -> Hardware:
    """A file, or the name of one that we ship."""
    path = given_or_shipped(path, "configs/hardware")
    if not isinstance(typed := read_yaml(path) or {}, dict):
        raise InputError(f"{path}: expected lines of the form `name: value`")
    fields = {str(key).replace("-", "_"): value for key, value in typed.items()}
    if faults := [*_bad_values(fields), *_contradictions(fields, list(map(str, typed)))]:
        keys = [f"{name:16}{field.description}" for name, field in Hardware.model_fields.items()]
        raise ListedError(f"{path} does not describe a machine:", [*faults, "", "The keys are:", *keys])
    if fields.get("card_memory_gb") and "card" not in fields:  # as the first release's files were written
        log.warning("%s does not say what its card is, so it is taken to be Ascend's; `card: cuda` is a GPU", path)
    return Hardware.model_validate(fields)


def _bad_values(fields: Mapping[str, Any]) -> Iterator[str]:
    try:
        Hardware.model_validate(fields)
    except ValidationError as error:
        for problem in error.errors():
            key = str(problem["loc"][0])
            if problem["type"] == "missing":
                yield f"{key} is missing"
            elif problem["type"] == "extra_forbidden":
                near = difflib.get_close_matches(key, Hardware.model_fields, 1)
                yield f"{key} is not a key" + (f"; did you mean {near[0]}?" if near else "")
            else:
                complaint = problem["msg"].removeprefix("Input ").partition(", unable")[0]
                yield f"{key} is {fields[key] or 'empty'}, and {complaint}"


def _contradictions(fields: Mapping[str, Any], typed_keys: list[str]) -> Iterator[str]:
    for key in typed_keys:
        if "-" in key and key.replace("-", "_") in typed_keys:
            yield f"{key} appears twice"
    about_card = [key for key in ("card", "card_read_gb_s") if key in fields]
    if about_card and fields.get("card_memory_gb") is None:
        yield f"card_memory_gb is missing; for a machine with no card, remove {' and '.join(about_card)}"
    nodes = str(fields.get("numa_nodes"))
    threads = str(fields.get("threads"))
    if nodes.isdecimal() and threads.isdecimal() and float(nodes) > float(threads):
        yield f"numa_nodes is {nodes}, but each needs a thread, and threads is {threads}"
