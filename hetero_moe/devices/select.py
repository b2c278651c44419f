"""Opening a device by name."""

from typing import Any

from hetero_moe.devices.cpu import CpuDevice
from hetero_moe.devices.interface import Device
from hetero_moe.errors import InputError
from hetero_moe.placement.host import start_kernels


def check_device(name: str) -> None:
    if name not in ("auto", "cpu"):
        raise InputError(f"--device {name}: this release has only the cpu device")


def open_device(name: str, threads: int | None, isa: str | None) -> Device[Any]:
    check_device(name)
    return CpuDevice(start_kernels(threads, isa))
