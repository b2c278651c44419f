"""`hetero-moe selftest`"""

import functools
import logging
import platform
import re
from dataclasses import replace
from pathlib import Path

import typer

from hetero_moe import __version__
from hetero_moe.bench.selftest import CHECKS, TOLERANCE, error_of, handoff_seconds
from hetero_moe.bench.synthetic import small_model
from hetero_moe.cli import common
from hetero_moe.devices.cpu import CpuDevice
from hetero_moe.devices.faults import explained
from hetero_moe.devices.options import device_options
from hetero_moe.devices.select import open_device
from hetero_moe.errors import DeviceError
from hetero_moe.host.threads import start_kernels
from hetero_moe.placement.rules import Rule, Rules

# The embedding on the device too, so that only the experts' checks depend on the hand-off.
_RULES = Rules(Path("selftest"), (Rule(1, re.compile(r"embed_tokens|layers\.0\."), None, False, True, True),))


def selftest(
    device: common.Device = "auto",
    dtype: common.Dtype = "auto",
    plain_ops: common.PlainOps = "",
    threads: common.Threads = None,
    isa: common.Isa = None,
) -> None:
    """Check each op of the device, and two small models, against the CPU's scalar kernels."""
    options = replace(device_options(device, dtype, None, threads, isa), plain_ops=common.names_in(plain_ops))
    tested = open_device(options, _RULES)
    logging.getLogger("hetero_moe").setLevel(logging.WARNING)  # loading would talk across the table
    reference = CpuDevice(start_kernels(1, "scalar"))
    model = functools.cache(functools.partial(small_model, context=reference.context))
    print(f"hetero-moe {__version__}, Python {platform.python_version()}, {platform.machine()}\n{tested.describe()}\n")
    print(f"{'check':26} {'error':>7}  result (up to {TOLERANCE:.0%} passes)")
    failures = 0
    for check in CHECKS:
        if (check.hot or check.streams_from) and not tested.card_memory():
            continue
        print(f"{check.name:26}", end=" ", flush=True)  # first, in case the process crashes
        try:
            error, reason = error_of(tested, reference, model(check.model), check), "it differs"
        except (RuntimeError, DeviceError) as fault:
            error, reason = float("nan"), explained(fault)
        ops = check.npu_ops if tested.backend == "hccl" else ""
        print(f"{error:7.2%}  {'ok' if error <= TOLERANCE else f'FAIL: {reason}':4}  {ops}".rstrip(), flush=True)
        failures += not error <= TOLERANCE
    for detour in tested.detours():
        print(f"slower route: {detour}")
    if failures:
        print(f"\n{failures} failed. Start with the first: later checks use earlier ones' ops.")
        raise typer.Exit(1)
    print(f"\nAll passed. One hand-off to the experts costs {1e6 * handoff_seconds(tested, model('Qwen')):.0f} µs.")
