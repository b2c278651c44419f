"""Which device to open, and how."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hetero_moe.errors import InputError
from hetero_moe.host.topology import parse_list
from hetero_moe.placement.parallel import ALONE, Parallel
from hetero_moe.placement.rules import Rules, read_rules

# The groups of vendor ops that --plain-ops can replace with plain torch.
PLAIN_OPS = ("matmul", "norm", "rotary", "swiglu", "routing", "attention", "latent-cache")

Dtype = Literal["auto", "bfloat16", "float16", "half"]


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
    parallel: Parallel = ALONE
    device_experts: int | Literal["auto"] = 0  # of each layer
    streamed_prefill_tokens: int = 8192  # in a step, at most

    @property
    def patience_s(self) -> float:
        """How long the engine, or one of its ranks, may give no sign of getting on."""
        return min(max(self.watchdog_timeout, 2), 30)


def expert_count(text: int | str) -> int | Literal["auto"]:
    if text != "auto" and not re.fullmatch(r"[0-9]{1,6}", str(text)):
        raise InputError(f"--device-experts {text}: expected a number for each layer, or auto")
    return "auto" if text == "auto" else int(text)


def device_options(
    device: str,
    dtype: Dtype = "auto",
    rules: Path | None = None,
    threads: int | None = None,
    isa: str | None = None,
    numa_nodes: str | None = None,
) -> DeviceOptions:
    """From these as the user writes them."""
    nodes = None
    if numa_nodes is not None:
        is_list = re.fullmatch(r"( *\d{1,4}(-\d{1,4})? *(,|$))+", numa_nodes)
        if not is_list or not (nodes := frozenset(parse_list(numa_nodes))):
            raise InputError(f"--numa-nodes {numa_nodes}: expected a list such as 0-1,4")
    placement = read_rules(rules) if rules else None
    return DeviceOptions(
        device.removesuffix(":0"), threads, isa, nodes, "float16" if dtype == "half" else dtype, placement
    )
