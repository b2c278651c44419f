"""Which device to open, and how."""

from dataclasses import dataclass
from typing import Literal

from hetero_moe.placement.rules import Rules

# The groups of vendor ops that --plain-ops can replace with plain torch.
PLAIN_OPS = ("matmul", "norm", "rotary", "swiglu", "routing", "attention", "latent-cache")


@dataclass(frozen=True)
class DeviceOptions:
    name: str = "auto"
    threads: int | None = None
    isa: str | None = None
    numa_nodes: frozenset[int] | None = None
    dtype: Literal["auto", "bfloat16", "float16"] = "auto"
    rules: Rules | None = None
    enforce_eager: bool = False
    memory_utilization: float = 0.9
    watchdog_timeout: float = 300
    plain_ops: frozenset[str] = frozenset()
