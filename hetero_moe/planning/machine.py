"""The memory that a plan must fit into: this machine's, or that of hardware described in a file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, PositiveFloat, ValidationError, field_validator

from hetero_moe.errors import InputError, first_problem, read_yaml
from hetero_moe.host.threads import Threads
from hetero_moe.host.topology import Host
from hetero_moe.placement.rules import SHIPPED

USUAL_CARD_GB_S = 800  # its memory's bandwidth, where no description gives it
USUAL_DISK_GB_S = 5  # likewise: an NVMe drive
_DESCRIPTIONS = SHIPPED.with_name("configs") / "hardware"


@dataclass(frozen=True)
class Node:
    share: float  # of every matrix, as of the threads
    available: int


@dataclass(frozen=True)
class Machine:
    available: int  # on the host, within a container's limit
    nodes: dict[int, Node]  # those that weights are bound to, if any are
    card: tuple[int, int] | None  # its free bytes, and all its bytes
    threads: int
    is_contained: bool = False  # a cgroup, and not the host, sets `available`


def this_machine(host: Host, threads: Threads, card: tuple[int, int] | None, more: int = 0) -> Machine:
    """`more` bytes of the weights are in memory that the host does not count as available."""
    available = host.available_bytes()
    shares = threads.shares if threads.binds else {}
    nodes = {node: Node(share, host.node_available_bytes(node) + int(share * more)) for node, share in shares.items()}
    is_contained = any(limit - used <= available for limit, used in host.memory_limits())
    return Machine(available + more, nodes, card, len(threads.cpus), is_contained)


class Hardware(BaseModel, extra="forbid", allow_inf_nan=False):
    version: Literal["1"] = "1"
    threads: int = Field(default=64, ge=1, le=8192)
    numa_nodes: int = Field(default=1, ge=1, le=1024)
    memory_gb: float = Field(gt=0, lt=1e9)
    read_gb_s: PositiveFloat
    disk_read_gb_s: PositiveFloat = USUAL_DISK_GB_S
    int8_gmac_s: PositiveFloat | None = None
    card: Literal["npu", "cuda"] = "npu"  # unless --device says
    card_memory_gb: float | None = Field(default=None, gt=0, lt=1e9)
    card_read_gb_s: PositiveFloat = USUAL_CARD_GB_S

    _as_text = field_validator("version", mode="before")(lambda version: str(version))

    def machine(self) -> Machine:
        memory, count = int(1e9 * self.memory_gb), self.numa_nodes
        card = int(1e9 * (self.card_memory_gb or 0))
        nodes = {node: Node(1 / count, memory // count) for node in range(count) if count > 1}
        return Machine(memory, nodes, (card, card) if card else None, self.threads)


def read_hardware(path: Path) -> Hardware:
    """A file, or the name of one that we ship."""
    if not path.exists():
        shipped = {each.stem: each for each in sorted(_DESCRIPTIONS.glob("*.yaml"))}
        if path.stem not in shipped:
            raise InputError(f"{path}: no such file, nor one of ours ({', '.join(shipped)})")
        path = shipped[path.stem]
    if not isinstance(fields := read_yaml(path), dict):
        raise InputError(f"{path}: expected lines of the form `name: value`")
    try:
        return Hardware.model_validate({str(key).replace("-", "_"): value for key, value in fields.items()})
    except ValidationError as error:
        raise InputError(f"{path}: {first_problem(error)}") from None
