"""Ascend's ops where triton-ascend is installed."""

from hetero_moe.devices.ascend.ops import VendorOps
from hetero_moe.devices.card.checks import CheckedOps
from hetero_moe.devices.fused.ops import FusedOps


class AscendOpsWithTriton(CheckedOps, VendorOps, FusedOps):
    has_triton = True
