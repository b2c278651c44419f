import pytest

from hetero_moe.errors import InputError
from hetero_moe.placement.host import Host, start_kernels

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
    assert host_with(tmp_path, files, allowed).choose_cpus(threads) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (V2 | {"sys/fs/cgroup/pod/memory.max": "max"}, 5000 * 1024),
        (V2 | {"sys/fs/cgroup/pod/memory.max": "9000", "sys/fs/cgroup/pod/memory.stat": "anon 1000\nfile 7000"}, 8000),
        (V1 | {"sys/fs/cgroup/memory/job/memory.limit_in_bytes": "4096"}, 4096),
    ],
)
def test_available_memory_honours_cgroups(tmp_path, files, expected):
    assert host_with(tmp_path, files).available_bytes() == expected


def test_an_instruction_set_is_never_swapped_for_another():
    with pytest.raises(InputError, match="--isa amx: this CPU runs"):
        start_kernels(isa="amx")
