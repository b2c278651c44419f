"""A folder merged by KTransformers as a checkpoint: GGUF's names, and each stack of experts as flat bytes."""

import re
from collections.abc import Mapping
from pathlib import Path

from hetero_moe.checkpoints.checkpoint import Checkpoint, Inventory, Kind
from hetero_moe.checkpoints.gguf import our_name
from hetero_moe.errors import InputError
from hetero_moe.weights.config import ModelConfig
from hetero_moe.weights.files import SourceFile
from hetero_moe.weights.formats.gguf_file import TYPE_NAMES
from hetero_moe.weights.layout import Module, Role, modules
from hetero_moe.weights.tensor import Parts, Tensor, reinterpreted
from hetero_moe.weights.weight import Weight

# Its scripts let the scales of the experts that they dropped leak through, and rotary tables.
_JUNK = re.compile(r"^blk\.\d+\.\d+\.ffn_|\.experts\.\d+\.|_exps\.weight_(scale|offset)|rotary_emb")


def open_ktransformers(
    folder: Path, files: list[SourceFile], tensors: Mapping[str, Tensor], config: ModelConfig
) -> Checkpoint:
    inventory = Inventory(
        folder, {our_name(name): tensor for name, tensor in tensors.items() if not _JUNK.search(name)}
    )
    config = config.with_stored_head("output" in inventory)
    weights = []
    for module in modules(config):
        parts = inventory.take(module.name)
        weights.append(Weight(module, _experts(module, parts) if module.role is Role.EXPERTS else parts))
    return inventory.finish(Kind.KTRANSFORMERS, files, config, weights)


def _experts(module: Module, parts: Parts) -> Parts:
    flat, marker = parts["weight"], parts.get("ggml_type")
    if marker and (marker.type, marker.nbytes) != ("I64", 8):
        raise InputError(f"{marker.origin} is not one 64-bit integer")
    code = marker.values().item() if marker else 0  # its scripts omit a 0
    if code not in TYPE_NAMES:
        raise InputError(f"{flat.origin} has the unknown GGML type {code}")
    tensor = reinterpreted(flat, TYPE_NAMES[code], module.shape)
    if tensor.nbytes != flat.nbytes:
        raise InputError(
            f"{flat.origin} has {flat.nbytes} bytes, but {module.shape} in {tensor.type} takes {tensor.nbytes}"
        )
    return {"weight": tensor}
