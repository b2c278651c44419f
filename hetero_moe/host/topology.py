"""The cores and memory that this process may use."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hetero_moe.placement.ranges import parse_ranges

_NODES = "sys/devices/system/node"
# A PCI vendor and class, and the variable that narrows such cards.
_CARDS = ("0x19e5", "0x12", "ASCEND_RT_VISIBLE_DEVICES"), ("0x10de", "0x03", "CUDA_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Host:
    allowed_cpus: frozenset[int]
    root: Path = Path("/")  # where sys/ and proc/ are

    @staticmethod
    def current() -> "Host":
        return Host(frozenset(os.sched_getaffinity(0)))

    def read(self, path: str | Path) -> str:
        """Empty where the kernel or the container does not show the file, which means no such limit."""
        try:
            return (self.root / path).read_text().strip()
        except OSError:
            return ""

    def cgroups(self, controller: str) -> list[Path]:
        """Our cgroup and its ancestors, in either version's tree: any of them may hold the limit."""
        folders = []
        for line in self.read("proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                folders += [Path("sys/fs/cgroup", controllers, each) for each in (own, *own.parents)]
        return folders

    def cpu_quota(self) -> int:
        quotas = [len(self.allowed_cpus)]
        for folder in self.cgroups("cpu"):
            words = " ".join(self.read(folder / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
            match words.split():
                case [quota, period] if quota.isdigit():
                    quotas.append(max(1, int(quota) // int(period)))
        return min(quotas)

    def one_cpu_per_core(self, cpus: list[int]) -> list[int]:
        firsts: dict[str, int] = {}
        for cpu in cpus:
            core = self.read(f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu)
            firsts.setdefault(core, cpu)
        return list(firsts.values())

    def last_level_cache_bytes(self) -> int:
        """Of all the L3 caches that the allowed CPUs have."""
        folders = [f"sys/devices/system/cpu/cpu{cpu}/cache/index3" for cpu in self.allowed_cpus]
        sizes = {self.read(f"{each}/shared_cpu_list"): self.read(f"{each}/size") for each in folders}
        return 1024 * sum(int(size.removesuffix("K") or 0) for size in sizes.values())

    def online_nodes(self) -> list[int]:
        return parse_ranges(self.read(f"{_NODES}/online"))

    def cpus_by_node(self) -> dict[int, list[int]]:
        """The allowed CPUs, each under the nearest node whose memory we may use: its own, unless that has none."""
        online = self.online_nodes()
        allowed = re.search(r"Mems_allowed_list:\s*(\S+)", self.read("proc/self/status"))
        usable = set(parse_ranges(self.read(f"{_NODES}/has_memory")) or online)
        usable &= set(parse_ranges(allowed[1])) if allowed else usable
        nodes: dict[int, list[int]] = {}
        for node in online if usable else ():
            distances = dict(zip(online, map(int, self.read(f"{_NODES}/node{node}/distance").split()), strict=False))
            home = node if node in usable else min(usable, key=lambda other: (distances.get(other, 255), other))
            if cpus := self.allowed_cpus.intersection(parse_ranges(self.read(f"{_NODES}/node{node}/cpulist"))):
                nodes[home] = sorted([*nodes.get(home, ()), *cpus])
        return dict(sorted(nodes.items())) or {0: sorted(self.allowed_cpus)}

    def card_node(self, card: int = 0) -> int | None:
        """The node of one of the visible cards, taking the driver to number cards in the order of the bus."""
        for vendor, kind, variable in _CARDS:
            cards = [
                each
                for each in sorted(self.root.glob("sys/bus/pci/devices/*"))
                if self.read(each / "vendor") == vendor and self.read(each / "class").startswith(kind)
            ]
            if visible := os.environ.get(variable):
                numbers = (int(each) for each in visible.split(",") if each.strip().isdecimal())
                cards = [cards[number] for number in numbers if number < len(cards)]
            if card < len(cards):
                return int(node) if (node := self.read(cards[card] / "numa_node")).isdigit() else None
        return None

    def memory_limits(self) -> Iterator[tuple[int, int]]:
        """Each cgroup's limit, and how much of it is used."""
        for folder in self.cgroups("memory"):
            limit = self.read(folder / "memory.max") or self.read(folder / "memory.limit_in_bytes")
            if limit.isdigit() and int(limit) < 1 << 62:
                used = counters(self.read(folder / "memory.stat"))  # the page cache gives way, so it does not count
                private = used.get("anon", used.get("total_rss", 0))
                yield int(limit), private + used.get("total_shmem", used.get("shmem", 0))  # such as --expert-cache

    def available_bytes(self) -> int:
        free = 1024 * counters(self.read("proc/meminfo"))["MemAvailable:"]
        return min([free, *(limit - used for limit, used in self.memory_limits())])

    def node_available_bytes(self, node: int) -> int:
        sizes = counters(self.read(f"{_NODES}/node{node}/meminfo").replace(f"Node {node} ", ""))
        free = (sizes.get(name, 0) for name in ("MemFree:", "Active(file):", "Inactive(file):", "SReclaimable:"))
        return 1024 * sum(free) if sizes else self.available_bytes()

    def container_limits(self) -> list[str]:
        limits = []
        if self.cpu_quota() < len(self.allowed_cpus):
            limits.append(f"{self.cpu_quota()} CPUs' time")
        if memory_limits := [limit for limit, _ in self.memory_limits()]:
            limits.append(f"{min(memory_limits) / 1e9:.1f} GB of memory")
        return limits

    def swap_bytes(self) -> tuple[int, int]:
        """Returns the size of the swap space, and how much of it is in use."""
        sizes = counters(self.read("proc/meminfo"))
        total, free = (1024 * sizes.get(name, 0) for name in ("SwapTotal:", "SwapFree:"))
        return total, total - free

    def has_huge_pages(self) -> bool:
        setting = self.read("sys/kernel/mm/transparent_hugepage/enabled")
        return "[always]" in setting or "[madvise]" in setting


def counters(text: str) -> dict[str, int]:
    rows = map(str.split, text.splitlines())
    return {words[0]: int(words[1]) for words in rows if len(words) > 1 and words[1].isdigit()}
