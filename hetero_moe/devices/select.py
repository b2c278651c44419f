"""Opening a device by name. Asking for one never yields another."""

import logging
import os
from typing import Any

from hetero_moe import _kernels
from hetero_moe.devices.ascend import diagnosis as ascend
from hetero_moe.devices.ascend.traits import ASCEND
from hetero_moe.devices.card.traits import Card
from hetero_moe.devices.cpu.device import CpuDevice
from hetero_moe.devices.cuda import diagnosis as cuda
from hetero_moe.devices.cuda.traits import CUDA
from hetero_moe.devices.device import Device
from hetero_moe.devices.faults import explained
from hetero_moe.devices.packages import installed
from hetero_moe.errors import InputError
from hetero_moe.host.threads import start_kernels
from hetero_moe.options import DeviceOptions
from hetero_moe.placement.parallel import ALONE, Parallel
from hetero_moe.placement.rules import Rules

log = logging.getLogger(__name__)

CARDS = {"npu": ASCEND, "cuda": CUDA}


def check_device(options: DeviceOptions) -> None:
    """Refuses what can be refused at once, before a download or the slow import of torch."""
    if options.device in ("npu", "cuda"):
        faults = _npu_faults(options) if options.device == "npu" else cuda.faults()
        if faults:
            raise InputError(f"--device {options.device}: {faults[0]}")


def expected_card(options: DeviceOptions, rules: Rules | None) -> Card | None:
    """The kind of card that the options call for, told without opening it."""
    if options.device != "auto":
        return CARDS.get(options.device)
    if ascend.cards():
        return ASCEND
    is_asked_for = rules is not None and rules.names_an_accelerator
    return CUDA if is_asked_for or (cuda.cards() and not cuda.faults()) else None


def open_device(options: DeviceOptions, parallel: Parallel = ALONE, rules: Rules | None = None) -> Device[Any]:
    if options.device == "auto" and cuda.cards() and not ascend.cards():
        try:
            return open_device(options.model_copy(update={"device": "cuda"}), parallel)
        except InputError as error:
            if (rules and rules.names_an_accelerator) or parallel.size > 1:
                raise
            log.warning("the NVIDIA card here will be idle, and the CPU will do everything: %s", error)
    check_device(options)
    if options.device == "cuda":
        return _open_cuda(options, parallel)
    if options.device != "cpu" and (npu := _try_npu(options, parallel)):
        return npu
    if options.device == "auto" and rules and rules.names_an_accelerator:
        raise InputError(f"{rules.path} puts modules on a card, and there is none; --device cpu runs without")
    if options.dtype != "auto":
        log.info("--dtype %s has no effect on the CPU device, which computes in float32", options.dtype)
    return CpuDevice(_start_kernels(options, parallel, beside_card=False))


def _npu_faults(options: DeviceOptions) -> list[str]:
    if not (version := installed("torch-npu")):
        return [ascend.NO_TORCH_NPU]
    faults = ascend.pairing_faults(installed("torch"), version)
    return faults + ascend.environment_faults() if options.captures_graphs else faults


def _start_kernels(options: DeviceOptions, parallel: Parallel, beside_card: bool) -> _kernels.Context:
    return start_kernels(options.threads, options.isa, options.numa_nodes, beside_card, parallel)


def _try_npu(options: DeviceOptions, parallel: Parallel) -> Device[Any] | None:
    """None if no NPU was asked for, and there is none."""
    is_expected = options.device == "npu" or ascend.cards()
    if not is_expected and not installed("torch-npu"):
        return None
    try:
        return _open_npu(options, parallel)
    except InputError as error:
        if is_expected:
            raise InputError(f"the NPU cannot be used: {error}; --device cpu runs without it") from None
        log.warning("torch_npu is installed but there is no card, so the CPU will do everything: %s", error)
        return None


def _open_npu(options: DeviceOptions, parallel: Parallel) -> Device[Any]:
    if faults := _npu_faults(options):
        raise InputError(faults[0])
    if parallel.tensor > 1 and "HCCL_OP_EXPANSION_MODE" not in os.environ:
        log.info("setting HCCL_OP_EXPANSION_MODE=AIV, so that collectives take no streams from the graphs")
        os.environ["HCCL_OP_EXPANSION_MODE"] = "AIV"
    # Prefill's temporaries change size with every chunk, which would fragment the card's memory.
    os.environ.setdefault("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True")
    try:
        from hetero_moe.devices.ascend.device import AscendDevice
        from hetero_moe.devices.ascend.runtime import npu
        from hetero_moe.devices.card.runtime import require_cards

        require_cards(npu, "NPU", len(parallel.on_this_host))  # before any thread is moved for them
        return AscendDevice(_start_kernels(options, parallel, beside_card=True), options, parallel.card)
    except (ImportError, OSError, RuntimeError) as error:
        raise InputError(explained(error)) from None


def _open_cuda(options: DeviceOptions, parallel: Parallel) -> Device[Any]:
    try:
        from hetero_moe.devices.card.runtime import require_cards
        from hetero_moe.devices.cuda import runtime
        from hetero_moe.devices.cuda.device import CudaDevice

        require_cards(runtime.cuda, "GPU", len(parallel.on_this_host))
        return CudaDevice(_start_kernels(options, parallel, beside_card=True), options, parallel.card)
    except (ImportError, OSError, RuntimeError) as error:
        raise InputError(f"the GPU cannot be used: {explained(error)}") from None
