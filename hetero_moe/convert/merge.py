"""Joining a GGUF's routed experts with the rest of a W8A8 checkpoint."""

import logging
from dataclasses import dataclass, replace

from hetero_moe.checkpoints.checkpoint import Checkpoint, Kind
from hetero_moe.convert.pairing import reconcile
from hetero_moe.convert.writer import Destination, write_merged
from hetero_moe.errors import InputError
from hetero_moe.weights.layout import Role, modules

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    dense: Checkpoint
    gguf: Checkpoint
    result: Checkpoint


def plan_merge(dense: Checkpoint, gguf: Checkpoint) -> Plan:
    """From headers alone."""
    if dense.kind is Kind.GGUF and gguf.kind.has_hf_names:
        log.info("the two inputs are the wrong way round, as in KTransformers' guide; swapping them")
        dense, gguf = gguf, dense
    if not dense.kind.has_hf_names:
        raise InputError(f"--safetensors needs a W8A8 checkpoint, but {dense.path} is {dense.kind}")
    if gguf.kind is not Kind.GGUF:
        raise InputError(f"--gguf needs a GGUF, but {gguf.path} is {gguf.kind}")
    # A converter may pad the vocabulary, and none of that comes from the GGUF.
    ours, theirs = ({m.name: m.shape for m in modules(each.config) if m.layer is not None} for each in (dense, gguf))
    for name in {**ours, **theirs}:
        if ours.get(name) != theirs.get(name):
            raise InputError(
                f"{dense.path} and {gguf.path} are not the same model: "
                f"{name} is {ours.get(name, 'absent')} in one and {theirs.get(name, 'absent')} in the other"
            )
    if not any(weight.module.role is Role.EXPERTS for weight in dense.weights.values()):
        raise InputError(
            f"{dense.path} has no routed experts, so there is nothing to merge; serve either input as it is"
        )
    weights = {}
    for module in modules(dense.config):
        from_gguf = module.role is Role.EXPERTS or module.name not in dense.weights
        weights[module.name] = (gguf if from_gguf else dense).weights[module.name]
    if taken := len(weights) - len(dense.weights):
        log.info("%s lacks %d routers' correction biases; taking them from the GGUF", dense.path, taken)
    return Plan(dense, gguf, replace(dense, weights=weights, mtp=dense.mtp or gguf.mtp))


def check_values(plan: Plan) -> Plan:
    """Proves that the inputs are one model, reading a few megabytes a layer, and adds what a transformed one needs."""
    weights = {**plan.result.weights, **reconcile(plan.dense, plan.gguf)}
    return replace(plan, result=replace(plan.result, weights=weights))


def merge(plan: Plan, destination: Destination) -> None:
    write_merged(check_values(plan).result, [plan.dense, plan.gguf], "merge", destination)
