"""The offload policy that goes with a device."""

from typing import Any

from hetero_moe.devices.device import Device
from hetero_moe.experts.cache import ExpertCache
from hetero_moe.experts.host import HostExperts


def experts_for(device: Device[Any], cache: ExpertCache | None = None, hot_experts: int = 0) -> HostExperts[Any]:
    if not device.card:
        return HostExperts(device, cache)
    from hetero_moe.devices.card.device import CardDevice  # these import torch
    from hetero_moe.experts.offload import OffloadedExperts

    assert isinstance(device, CardDevice)
    return OffloadedExperts(device, cache, hot_experts)
