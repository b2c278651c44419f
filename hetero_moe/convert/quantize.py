"""From a float checkpoint to a merged folder or a plain W8A8 checkpoint."""

import logging
import re
from dataclasses import replace

from hetero_moe import _kernels
from hetero_moe.checkpoints.checkpoint import Checkpoint, Kind
from hetero_moe.checkpoints.huggingface import take_inventory
from hetero_moe.convert.writer import Contents, Destination, as_json, lay_out, write_folder, write_merged
from hetero_moe.errors import InputError
from hetero_moe.models.spec import ModelSpec
from hetero_moe.weights.formats import safetensors_file
from hetero_moe.weights.params import Role
from hetero_moe.weights.quantizers import to_blocks, to_w8a8
from hetero_moe.weights.tensor import FLOAT_TYPES, Tensor
from hetero_moe.weights.weight import Weight

log = logging.getLogger(__name__)

# Raise its number when the same checkpoint would quantize to other bytes. Unfinished work then starts again, and the
# copies that `serve` keeps are replaced.
RECIPE = "quantize 1"
_NUMBER = re.compile(r"\.(\d+|\{\})\.")  # of a layer or an expert, within a name


def expert_types(spec: ModelSpec) -> dict[str, str]:
    """The Q4_K_M mix, so that a model takes the memory that people plan for: six bits for about half of the down
    projections (the first and last eighth of the layers, and every third between), and four for the rest."""
    types, count = {}, spec.num_hidden_layers
    for layer in spec.layers:
        if not (routed := layer.routed_params()):
            continue
        depth = layer.index - count // 8
        is_sensitive = depth < 0 or layer.index >= 7 * count // 8 or depth % 3 == 2
        for param in (routed.gate, routed.up, routed.down):
            k_quant = "Q6_K" if is_sensitive and param is routed.down else "Q4_K"
            types[param.name] = "Q8_0" if param.shape[-1] % 256 else k_quant
    return types


def _fits_blocks(tensor: Tensor) -> bool:
    if tensor.type in FLOAT_TYPES and tensor.cols % 32:
        log.warning("%s stays float: its rows are not a multiple of 32", tensor.origin)
    return tensor.type in FLOAT_TYPES and tensor.cols % 32 == 0


def quantize_merged(source: Checkpoint, context: _kernels.Context, destination: Destination) -> None:
    """Float experts become K-quants and other float projections W8A8. What is quantized already stays as it is."""
    if not source.kind.is_float and source.kind not in (Kind.INT4, Kind.W4A8):
        raise InputError(f"{source.path} is {source.kind}; quantize takes a float, FP8, INT4 or W4A8 checkpoint")
    weights, types = dict(source.weights), expert_types(source.spec)
    for name, weight in source.weights.items():
        if weight.param.role is Role.EXPERTS and _fits_blocks(weight.main):
            blocks = to_blocks(context, weight.main, types[name])
            weights[name] = Weight(weight.param, {**weight.tensors, "weight": blocks})
        elif weight.param.role is Role.LINEAR and _fits_blocks(weight.main):
            weights[name] = Weight(weight.param, {**weight.tensors, **to_w8a8(weight.main)})
    if wide := sum(weight.main.type == "Q8_0" for weight in weights.values()):
        log.warning("%d expert tensors have rows that are not a multiple of 256, so they become Q8_0", wide)
    write_merged(replace(source, weights=weights), [source], RECIPE, destination)


def _projection_names(spec: ModelSpec) -> set[str]:
    """The name on Hugging Face, without the numbers of layers and experts."""
    params = [param for param in (*spec.params(), *spec.mtp_params()) if param.role in (Role.LINEAR, Role.EXPERTS)]
    names = [param.hf_name for param in params] + [param.hf_fused.name for param in params if param.hf_fused]
    return {_NUMBER.sub(".", name) for name in names}


def quantize_w8a8(source: Checkpoint, destination: Destination) -> None:
    """Every projection, the experts' too, in msModelSlim's layout and under Hugging Face's names."""
    if not source.kind.is_float:
        raise InputError(f"{source.path} is {source.kind}; --format w8a8 takes a float or FP8 checkpoint")
    tensors, description = {}, {"version": "1.0.0", "model_quant_type": "W8A8_DYNAMIC"}
    _, inventory = take_inventory(source.path, safetensors_file.read_files(source.files))
    projections = _projection_names(source.spec)
    for module, parts in inventory.modules.items():
        is_projection = _NUMBER.sub(".", module) in projections
        quantized = to_w8a8(parts["weight"]) if is_projection and _fits_blocks(parts["weight"]) else {}
        for suffix, tensor in (parts | quantized).items():
            name = module if module in inventory.unsuffixed and not quantized else f"{module}.{suffix}"
            tensors[name], description[name] = tensor, "W8A8_DYNAMIC" if suffix in quantized else "FLOAT"
    shards, small_files = lay_out("quant_model_weights", tensors, source.side_files)
    small_files["quant_model_description.json"] = as_json(description)
    write_folder(Contents("hetero-moe-w8a8", shards, small_files, [source], RECIPE), destination)
