"""From a float checkpoint to a merged folder or a plain W8A8 checkpoint."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, cast, get_args

import numpy as np

from hetero_moe import _kernels
from hetero_moe.checkpoints.checkpoint import Checkpoint, Kind
from hetero_moe.checkpoints.drafts import draft_weights
from hetero_moe.checkpoints.huggingface import take_inventory
from hetero_moe.convert.writer import Contents, Destination, as_json, lay_out, write_folder, write_merged
from hetero_moe.errors import InputError
from hetero_moe.models.spec import ModelSpec
from hetero_moe.options import MadeType
from hetero_moe.weights.formats import safetensors_file
from hetero_moe.weights.params import Role
from hetero_moe.weights.quantizers import FP8_HELD_AS, to_blocks, to_w8a8
from hetero_moe.weights.tensor import BLOCKS, FLOAT_TYPES, Bytes, Tensor
from hetero_moe.weights.weight import Weight, named_tensors

log = logging.getLogger(__name__)

# Raise its number when the same checkpoint would quantize to other bytes of the same types. Unfinished work then starts
# again, and the copies that `serve` keeps are replaced.
RECIPE = "quantize 3"
_OUR_NAMES = {"INT4": "I4_32_BF16", "W4A8": "I4_256", "W8A8": "I8"}  # for checkpoints' types
# For rows that are not a multiple of 256, unless four bits will do.
_IN_BLOCKS_OF_32 = {"Q5_K": "Q5_0", "Q6_K": "Q8_0", "I4_256": "I4_32"}
_NUMBER = re.compile(r"\.(\d+|\{\})\.")  # of a layer or an expert, within a name


def made_type(name: str) -> MadeType:
    """The value of --expert-type, if it is one that we can quantize to."""
    if name.upper() not in get_args(MadeType):
        made = ", ".join(get_args(MadeType))
        raise InputError(f"--expert-type {name}: we quantize only to {made}; fetch a file of that type instead")
    return cast(MadeType, name.upper())


def expert_types(spec: ModelSpec, wanted: str = "Q4_K_M") -> dict[str, str]:
    """Q4_K_M is llama.cpp's mix, so that a model takes the memory that people plan for: six bits for about half of the
    down projections (the first and last eighth of the layers, and every third between), and four for the rest."""
    types = {}
    count = spec.num_hidden_layers
    wanted = _OUR_NAMES.get(wanted, wanted)
    block = BLOCKS["Q4_K" if wanted == "Q4_K_M" else wanted][0]
    for layer in spec.with_draft_model().running_layers:
        if not (routed := layer.routed_params()):
            continue
        depth = layer.index - count // 8
        is_sensitive = depth < 0 or layer.index >= 7 * count // 8 or depth % 3 == 2
        for param in (routed.gate, routed.up, routed.down):
            if param.shape[-1] % block:
                types[param.name] = _IN_BLOCKS_OF_32.get(wanted, "IQ4_NL")
            elif wanted == "Q4_K_M":
                types[param.name] = "Q6_K" if is_sensitive and param is routed.down else "Q4_K"
            else:
                types[param.name] = wanted
    return types


def _fits_blocks(tensor: Tensor) -> bool:
    if tensor.type in FLOAT_TYPES and tensor.cols % 32:
        log.warning("%s stays float: its rows are not a multiple of 32", tensor.origin)
    return tensor.type in FLOAT_TYPES and tensor.cols % 32 == 0


def _block_type(weight: Weight, expert_types: Mapping[str, str]) -> str | None:
    role = weight.param.role
    if role is Role.EXPERTS:
        return expert_types[weight.param.name]
    if role is Role.FLOAT_LINEAR and weight.main.was_fp8:
        return FP8_HELD_AS
    return "Q8_0" if role is Role.TABLE else None


def _quantized(weight: Weight, expert_types: Mapping[str, str], context: _kernels.Context) -> Weight:
    param = weight.param
    if (type := _block_type(weight, expert_types)) and _fits_blocks(weight.main):
        return Weight(param, {**weight.tensors, "weight": to_blocks(context, weight.main, type)})
    if param.role is Role.LINEAR and _fits_blocks(weight.main):
        return Weight(param, {**weight.tensors, **to_w8a8(weight.main)})
    return weight


def quantized_drafter(
    source: Checkpoint, context: _kernels.Context, expert_type: MadeType = "Q4_K_M"
) -> Mapping[str, Tensor]:
    """The MTP layer in the types of any other. One that cannot run is kept as it is, and `serve` will say why."""
    try:
        weights = draft_weights(source)
    except InputError:
        return source.mtp
    types = expert_types(source.spec, expert_type)
    return named_tensors(_quantized(_with_float_experts(weight), types, context) for weight in weights)


def _with_float_experts(weight: Weight) -> Weight:
    if weight.param.role is not Role.EXPERTS or weight.main.type != "I8":
        return weight

    def read(start: int, stop: int) -> Bytes:
        return weight.dequantized(start, stop).view(np.uint8)

    bias = {suffix: tensor for suffix, tensor in weight.tensors.items() if suffix == "bias"}
    return Weight(weight.param, {"weight": replace(weight.main, type="F32", read=read), **bias})


def check_source(source: Checkpoint, format: Literal["merged", "w8a8"], expert_type: MadeType | None = None) -> None:
    """Refuses a checkpoint that cannot be quantized so. It reads no weights."""
    if format == "w8a8" and not source.kind.is_float:
        raise InputError(f"{source.path} is {source.kind}; --format w8a8 takes a float or FP8 checkpoint")
    if not source.kind.has_hf_names or source.kind is Kind.W8A8:
        raise InputError(f"{source.path} is {source.kind}; quantize takes a float, FP8 or 4-bit checkpoint")
    if expert_type and not any(weight.main.type in FLOAT_TYPES for weight in source.experts):
        raise InputError(f"--expert-type needs float or FP8 experts, and {source.path} has none")


def quantize_merged(
    source: Checkpoint, context: _kernels.Context, destination: Destination, expert_type: MadeType | None = None
) -> None:
    """Float experts become K-quants and other float projections W8A8. What is quantized already stays as it is."""
    check_source(source, "merged", expert_type)
    wanted = expert_type or "Q4_K_M"
    types = expert_types(source.spec, wanted)
    weights = {name: _quantized(weight, types, context) for name, weight in source.weights.items()}
    changed = [weights[each.param.name].main for each in source.experts if each.main.type in FLOAT_TYPES]
    if odd := [each.type for each in changed if each.cols % 256 and each.type not in FLOAT_TYPES]:
        log.info("%d expert tensors have rows that are not a multiple of 256, so they become %s", len(odd), odd[0])
    result = replace(source, weights=weights, mtp=quantized_drafter(source, context, wanted))
    write_merged(result, [source], RECIPE, destination, context.threads)


def _projection_names(spec: ModelSpec) -> set[str]:
    """The name on Hugging Face, without the numbers of layers and experts."""
    params = [param for param in (*spec.params(), *spec.draft_params()) if param.role in (Role.LINEAR, Role.EXPERTS)]
    names = [param.hf_name for param in params] + [param.hf_fused.name for param in params if param.hf_fused]
    return {_NUMBER.sub(".", name) for name in names}


def quantize_w8a8(source: Checkpoint, destination: Destination, threads: int = 1) -> None:
    """Every projection, the experts' too, in msModelSlim's layout and under Hugging Face's names."""
    check_source(source, "w8a8")
    tensors = {}
    description = {"version": "1.0.0", "model_quant_type": "W8A8_DYNAMIC"}
    _, inventory = take_inventory(source.path, safetensors_file.read_files(source.files), source.spec)
    projections = _projection_names(source.spec)
    for module, parts in inventory.modules.items():
        is_projection = _NUMBER.sub(".", module) in projections
        quantized = to_w8a8(parts["weight"]) if is_projection and _fits_blocks(parts["weight"]) else {}
        for suffix, tensor in (parts | quantized).items():
            name = module if module in inventory.unsuffixed and not quantized else f"{module}.{suffix}"
            tensors[name] = tensor
            description[name] = "W8A8_DYNAMIC" if suffix in quantized else "FLOAT"
    for name, tensor in source.vision.tensors.items() if source.vision else ():
        tensors[name], description[name] = tensor, "FLOAT"
    shards, small_files = lay_out("quant_model_weights", tensors, source.side_files)
    small_files["quant_model_description.json"] = as_json(description)
    write_folder(Contents("hetero-moe-w8a8", shards, small_files, [source], RECIPE, threads), destination)
