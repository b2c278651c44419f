"""Opening a device by name. Asking for one never yields another."""

import logging
import os
from dataclasses import replace
from typing import Any

from hetero_moe import _kernels
from hetero_moe.devices.ascend import diagnosis
from hetero_moe.devices.cpu import CpuDevice
from hetero_moe.devices.cuda import diagnosis as cuda
from hetero_moe.devices.faults import explained
from hetero_moe.devices.interface import Device
from hetero_moe.devices.options import PLAIN_OPS, DeviceOptions
from hetero_moe.devices.packages import installed
from hetero_moe.errors import InputError
from hetero_moe.host.threads import start_kernels
from hetero_moe.placement.rules import Rules

log = logging.getLogger(__name__)


def check_device(options: DeviceOptions) -> None:
    """What can be said at once, before a download or the slow import of torch."""
    if options.name not in ("auto", "cpu", "npu", "cuda"):
        raise InputError(f"--device {options.name}: the devices are auto, cpu, npu and cuda")
    if unknown := options.plain_ops - set(PLAIN_OPS):
        raise InputError(f"--plain-ops {min(unknown)}: the ops are {', '.join(PLAIN_OPS)}")
    if options.name == "cuda" and options.plain_ops:
        raise InputError("--plain-ops replaces Ascend's fused ops, and has no meaning on --device cuda")
    if options.name in ("npu", "cuda") and (faults := _npu_faults(options) if options.name == "npu" else cuda.faults()):
        raise InputError(f"--device {options.name}: {faults[0]}")


def _npu_faults(options: DeviceOptions) -> list[str]:
    if not (version := installed("torch-npu")):
        return [diagnosis.NO_TORCH_NPU]
    faults = diagnosis.pairing_faults(installed("torch"), version)
    return faults + ([] if options.enforce_eager else diagnosis.environment_faults())


def _start_kernels(options: DeviceOptions, beside_card: bool) -> _kernels.Context:
    return start_kernels(options.threads, options.isa, options.numa_nodes, beside_card, options.parallel)


def _open_npu(options: DeviceOptions) -> Device[Any]:
    if faults := _npu_faults(options):
        raise InputError(faults[0])
    if options.parallel.tensor > 1:
        os.environ.setdefault("HCCL_OP_EXPANSION_MODE", "AIV")  # collectives then take no streams from the graphs
    try:
        from hetero_moe.devices.ascend.device import AscendDevice
        from hetero_moe.devices.ascend.runtime import npu
        from hetero_moe.devices.card.runtime import require_cards

        require_cards(npu, "NPU", len(options.parallel.on_this_host))  # before any thread is moved for them
        return AscendDevice(_start_kernels(options, beside_card=True), options)
    except (ImportError, OSError, RuntimeError) as error:
        raise InputError(explained(error)) from None


def _open_cuda(options: DeviceOptions) -> Device[Any]:
    try:
        from hetero_moe.devices.card.runtime import require_cards
        from hetero_moe.devices.cuda import runtime
        from hetero_moe.devices.cuda.device import CudaDevice

        require_cards(runtime.cuda, "GPU", len(options.parallel.on_this_host))
        return CudaDevice(_start_kernels(options, beside_card=True), options)
    except (ImportError, OSError, RuntimeError) as error:
        raise InputError(f"the GPU cannot be used: {explained(error)}") from None


def open_device(options: DeviceOptions, own_rules: Rules | None = None) -> Device[Any]:
    """`own_rules` are the program's, not the user's: they apply if there is a card, and ask for none."""
    wants_card = bool(options.rules and options.rules.names_an_accelerator)
    if options.name == "auto" and cuda.cards() and not diagnosis.cards():
        if wants_card:
            options = replace(options, name="cuda")
        else:
            log.info("there is an NVIDIA card here; --device cuda uses it")
    check_device(options)
    if options.name == "cuda":
        return _open_cuda(replace(options, rules=options.rules or own_rules))
    if options.name == "npu" or (options.name == "auto" and (diagnosis.cards() or installed("torch-npu"))):
        try:
            return _open_npu(replace(options, rules=options.rules or own_rules))
        except InputError as error:
            if options.name == "npu" or diagnosis.cards():
                raise InputError(f"the NPU cannot be used: {error}; --device cpu runs without it") from None
            log.warning("torch_npu is installed but there is no card, so the CPU will do everything: %s", error)
    if options.name == "auto" and options.rules and wants_card:
        raise InputError(f"{options.rules.path} puts modules on a card, and there is none; --device cpu runs without")
    if options.device_experts not in (0, "auto"):
        raise InputError(f"--device-experts {options.device_experts} needs a card, and the device is the CPU")
    if options.device_experts:
        log.info("--device-experts auto has no effect without a card")
    if options.dtype != "auto":
        log.info("--dtype %s has no effect on the CPU device, which computes in float32", options.dtype)
    return CpuDevice(_start_kernels(options, beside_card=False), options)
