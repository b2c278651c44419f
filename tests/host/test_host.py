import errno
import os
from pathlib import Path

import pytest

from hetero_moe import _kernels
from hetero_moe.errors import InputError
from hetero_moe.host import threads as placing
from hetero_moe.host.threads import Threads, plan_threads, start_kernels
from hetero_moe.host.topology import Host

SMT = {f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}
V1, V2 = {"proc/self/cgroup": "3:cpu,cpuacct:/job\n2:memory:/job"}, {"proc/self/cgroup": "0::/pod/job"}


def host_with(root, files, allowed=range(8)):
    for name, text in {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 5000 kB", **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return Host(frozenset(allowed), root)


@pytest.mark.parametrize(
    ("files", "allowed", "threads", "expected"),
    [
        (SMT, range(8), None, [0, 1, 2, 3]),
        (SMT, [1, 5, 6], None, [1, 6]),
        (SMT, [1, 5, 6], 3, [1, 6, 5]),
        (SMT, [1, 5, 6], 100, [1, 6, 5]),
        ({}, [2, 3], None, [2, 3]),
        (
            V2 | {"sys/fs/cgroup/pod/cpu.max": "250000 100000", "sys/fs/cgroup/pod/job/cpu.max": "max 100000"},
            range(8),
            None,
            [0, 1],
        ),
        (
            V1
            | {
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100",
            },
            range(8),
            None,
            [0],
        ),
    ],
)
def test_threads_go_on_allowed_physical_cores(tmp_path, files, allowed, threads, expected):
    assert plan_threads(host_with(tmp_path, files, allowed), threads, None, False).nodes == {0: sorted(expected)}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (V2 | {"sys/fs/cgroup/pod/memory.max": "max"}, 5000 * 1024),
        (V2 | {"sys/fs/cgroup/pod/memory.max": "9000", "sys/fs/cgroup/pod/memory.stat": "anon 1000\nfile 7000"}, 8000),
        (V2 | {"sys/fs/cgroup/pod/memory.max": "9000", "sys/fs/cgroup/pod/memory.stat": "anon 1000\nshmem 500"}, 7500),
        (V1 | {"sys/fs/cgroup/memory/job/memory.limit_in_bytes": "4096"}, 4096),
    ],
)
def test_available_memory_honours_cgroups(tmp_path, files, expected):
    assert host_with(tmp_path, files).available_bytes() == expected


def test_an_instruction_set_is_never_swapped_for_another():
    with pytest.raises(InputError, match="--isa amx: this CPU runs"):
        start_kernels(isa="amx")


def machine(nodes, cores, smt=False, without_memory=()):
    """sysfs for so many nodes of so many cores. Siblings are numbered after all cores, and node pairs are near."""
    base, total = "sys/devices/system/node", nodes * cores
    with_memory = ",".join(str(node) for node in range(nodes) if node not in without_memory)
    files = {f"{base}/online": f"0-{nodes - 1}", f"{base}/has_memory": with_memory}
    for node in range(nodes):
        starts = [node * cores, total + node * cores][: 1 + smt]
        files[f"{base}/node{node}/cpulist"] = ",".join(f"{start}-{start + cores - 1}" for start in starts)
        distances = (10 if other == node else 12 if other // 2 == node // 2 else 32 for other in range(nodes))
        files[f"{base}/node{node}/distance"] = " ".join(map(str, distances))
    for cpu in range(2 * total * smt):
        files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % total},{cpu % total + total}"
    return files


def pci(address, vendor, kind, node):
    fields = {"vendor": vendor, "class": kind, "numa_node": str(node)}
    return {f"sys/bus/pci/devices/0000:{address}:00.0/{name}": text for name, text in fields.items()}


def counts(plan):
    return {node: len(cpus) for node, cpus in plan.nodes.items()}


def test_a_four_node_kunpeng_with_cards(tmp_path, monkeypatch):
    files = machine(4, 32) | pci("01", "0x19e5", "0x020000", 1)  # a network card of the same maker
    host = host_with(
        tmp_path, files | pci("81", "0x19e5", "0x120000", 2) | pci("c1", "0x19e5", "0x120000", 3), range(128)
    )
    plan = plan_threads(host, None, None, True)
    assert list(counts(plan).items()) == [(2, 31), (0, 31), (1, 31), (3, 31)] and plan.spare == [31, 63, 95, 127]
    assert all(cpu // 32 == node for node, cpus in plan.nodes.items() for cpu in cpus)
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "1")
    plan = plan_threads(host, 100, None, True)
    assert next(iter(plan.nodes)) == 3 and set(counts(plan).values()) == {25}


def test_an_eight_node_epyc_with_smt(tmp_path):
    host = host_with(tmp_path, machine(8, 16, smt=True), range(256))
    plan = plan_threads(host, None, None, False)
    assert list(counts(plan).values()) == [16] * 6 + [15] * 2 and max(map(max, plan.nodes.values())) < 128
    assert counts(plan_threads(host, 136, None, False)) == dict.fromkeys(range(8), 17)
    assert counts(plan_threads(host, None, frozenset({4, 5}), False)) == {4: 15, 5: 15}
    assert counts(plan_threads(Host(frozenset(range(12, 20)), tmp_path), None, None, False)) == {0: 4, 1: 4}  # taskset
    quota = V2 | {"sys/fs/cgroup/pod/cpu.max": "800000 100000"}
    assert counts(plan_threads(host_with(tmp_path, quota, range(256)), None, None, False)) == dict.fromkeys(range(8), 1)


def test_cores_without_memory_work_for_the_nearest_node(tmp_path):
    host = host_with(tmp_path, machine(4, 2, without_memory=[2]))
    assert plan_threads(host, None, None, False).nodes == {0: [0, 1], 1: [2, 3], 3: [4, 5, 6, 7]}
    with pytest.raises(InputError, match=r"node 2 has no CPU or no memory for us \(usable: 0, 1, 3\)"):
        plan_threads(host, None, frozenset({2}), False)
    confined = host_with(tmp_path, {"proc/self/status": "Name:\tx\nMems_allowed_list:\t0,3"})  # a cpuset
    assert counts(plan_threads(confined, None, None, False)) == {0: 4, 3: 4}


def test_weights_are_bound_to_their_node():
    node = min(Host.current().cpus_by_node())
    if _kernels.binding_error(node):
        pytest.skip("this system does not let memory be bound")
    matrix = _kernels.Matrix(start_kernels(numa_nodes=frozenset({node})), "F32", 1, 16, 16)
    assert matrix and f" bind:{node}" in Path("/proc/self/numa_maps").read_text()


def test_denied_binding_is_one_warning(monkeypatch, caplog):
    cpu = min(os.sched_getaffinity(0))
    monkeypatch.setattr(placing, "plan_threads", lambda *_: Threads({0: [cpu], 1: [cpu]}, [], binds=True))
    monkeypatch.setattr(_kernels, "binding_error", lambda node: errno.EPERM)
    assert start_kernels().nodes == 2 and caplog.text.count("cannot be bound") == 1


def test_hand_off_buffers_are_allocated_from_the_cards_node(tmp_path, monkeypatch):
    host, moves = host_with(tmp_path, machine(4, 2) | pci("81", "0x19e5", "0x120000", 2)), []
    monkeypatch.setattr(Host, "current", lambda: host)
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: moves.append(sorted(cpus)))
    with placing.near_card():
        assert moves == [[4, 5]]
    assert moves[1:] == [list(range(8))]
