"""A folder merged by KTransformers as a checkpoint: GGUF's names, and each stack of experts as flat bytes."""

import re
from collections.abc import Mapping
from pathlib import Path

from hetero_moe.checkpoints.checkpoint import Checkpoint, Kind
from hetero_moe.checkpoints.inventory import Inventory
from hetero_moe.errors import InputError
from hetero_moe.models.spec import ModelSpec
from hetero_moe.weights.files import SourceFile
from hetero_moe.weights.formats.ggml_types import TYPE_NAMES
from hetero_moe.weights.params import Param, Role
from hetero_moe.weights.tensor import Parts, Tensor, reinterpreted
from hetero_moe.weights.weight import Weight

# Its scripts let the scales of the experts that they dropped leak through, and rotary tables.
_JUNK = re.compile(r"^blk\.\d+\.\d+\.ffn_|\.experts\.\d+\.|_exps\.weight_(scale|offset)|rotary_emb")


def open_ktransformers(
    folder: Path, files: list[SourceFile], tensors: Mapping[str, Tensor], spec: ModelSpec
) -> Checkpoint:
    inventory = Inventory(folder, {name: tensor for name, tensor in tensors.items() if not _JUNK.search(name)})
    spec = inventory.with_stored_head(spec, spec.head_param().name)
    weights = []
    for param in spec.params():
        parts = inventory.take_by_gguf_name(param)
        weights.append(Weight(param, _experts(param, parts) if param.role is Role.EXPERTS else parts))
    return inventory.finish(Kind.KTRANSFORMERS, files, spec, weights)


def _experts(param: Param, parts: Parts) -> Parts:
    flat, marker = parts["weight"], parts.get("ggml_type")
    if marker and (marker.type, marker.nbytes) != ("I64", 8):
        raise InputError(f"{marker.origin} is not one 64-bit integer")
    code = marker.values().item() if marker else 0  # its scripts omit a 0
    if code not in TYPE_NAMES:
        raise InputError(f"{flat.origin} has the unknown GGML type {code}")
    tensor = reinterpreted(flat, TYPE_NAMES[code], param.shape)
    if tensor.nbytes != flat.nbytes:
        raise InputError(
            f"{flat.origin} has {flat.nbytes} bytes, but {param.shape} in {tensor.type} takes {tensor.nbytes}"
        )
    return {"weight": tensor}
