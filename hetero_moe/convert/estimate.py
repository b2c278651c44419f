"""A checkpoint that does not exist yet, from a config alone: what fetching, merging or quantizing would give."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, NoReturn

from hetero_moe.checkpoints.checkpoint import Checkpoint, Kind
from hetero_moe.checkpoints.manifest import MANIFEST
from hetero_moe.checkpoints.sources import open_checkpoint, with_wanted_vision
from hetero_moe.convert.declared_types import DeclaredTypes, read_declared_types
from hetero_moe.convert.quantize import expert_types
from hetero_moe.errors import InputError, read_json_object
from hetero_moe.models.families import FAMILIES
from hetero_moe.models.hf_config import parse_config, read_config
from hetero_moe.models.spec import ModelSpec
from hetero_moe.options import EngineOptions
from hetero_moe.weights.params import Param, Role
from hetero_moe.weights.quantizers import FP8_HELD_AS, to_w8a8
from hetero_moe.weights.tensor import BLOCKS, Tensor
from hetero_moe.weights.weight import Weight, named_tensors


class Estimate(NamedTuple):
    checkpoint: Checkpoint  # as `serve` would load it
    source_bytes: int = 0  # of the float checkpoint that `serve` would first quantize, if there is one


def _no_rows(start: int, stop: int) -> NoReturn:
    raise AssertionError("an estimate has no values")


def _weight(param: Param, type: str) -> Weight:
    if param.role is Role.INTEGERS:
        type = "I64"
    elif type != "BF16" and param.shape[-1] % max(32, BLOCKS[type][0]):
        type = "BF16"
    main = Tensor(type, param.shape, param.name, _no_rows)
    tensors = to_w8a8(main) if type == "I8" else {"weight": main}
    if type == "NVFP4":
        tensors["weight_scale"] = Tensor("F32", (*param.shape[:-1], 1), param.name, _no_rows)
    if param.needs_bias:
        tensors["bias"] = Tensor("BF16", param.bias_shape, param.name, _no_rows)
    return Weight(param, tensors)


def _types(spec: ModelSpec, options: EngineOptions, declared: DeclaredTypes) -> Callable[[Param], str]:
    """--expert-type beats the config, and gives the rest in W8A8, as in a merged folder or msModelSlim's W4A8."""
    if options.quantization == "none":
        return lambda param: "BF16"
    if declared.type and not options.expert_type:
        return declared.of
    experts = expert_types(spec, options.expert_type or "Q4_K_M")

    def quantized_type(param: Param) -> str:
        if declared.is_fp8 and param.fp8_in_releases:
            return FP8_HELD_AS
        return experts.get(param.name, {Role.LINEAR: "I8", Role.TABLE: "Q8_0"}.get(param.role, "BF16"))

    return quantized_type


def estimated_checkpoint(spec: ModelSpec, path: Path, type_of: Callable[[Param], str], has_mtp: bool) -> Checkpoint:
    weights = {param.name: _weight(param, type_of(param)) for param in spec.params()}
    mtp = [_weight(param, type_of(param)) for param in spec.draft_params() if has_mtp]
    return Checkpoint(Kind.MERGED, path, [], spec, weights, named_tensors(mtp))


def bare_config(path: Path) -> Path | None:
    """The config.json that the path names or holds, if it names no weights."""
    if path.suffix.lower() == ".json" and path.name != MANIFEST and not path.name.endswith(".index.json"):
        return path
    if path.is_dir() and not any(path.glob("*.safetensors")) and not any(path.rglob("*.gguf")):
        read_config(path)  # for its message, if there is none
        return path / "config.json"
    return None


def open_or_estimate(path: Path, options: EngineOptions) -> Estimate:
    """The files of a bare config are taken to have the drafter that it tells of."""
    if config := bare_config(path):
        spec = parse_config(read_json_object(config), config, overrides=options.config_overrides)
        declared = read_declared_types(config, FAMILIES[spec.model_type])
        if declared.type and options.quantization == "none":
            raise InputError(f"--quantization none needs a float checkpoint, but {config} declares {declared.type}")
        checkpoint = estimated_checkpoint(spec, path, _types(spec, options, declared), has_mtp=True)
        values = checkpoint.parameter_count + sum(each.rows * each.cols for each in checkpoint.mtp.values())
        is_quantized_here = not declared.type and options.quantization != "none"
        return Estimate(checkpoint, declared.float_bytes * values if is_quantized_here else 0)
    return as_served(open_checkpoint(path, overrides=options.config_overrides), options)


def as_served(source: Checkpoint, options: EngineOptions) -> Estimate:
    """The weights that these options would serve. For a float source, their sizes after quantizing are estimated."""
    checkpoint = with_wanted_vision(source, options)
    spec = checkpoint.spec
    if checkpoint.kind.is_float and options.quantization != "none":
        is_fp8 = any(weight.main.was_fp8 for weight in checkpoint.weights.values() if weight.param.fp8_in_releases)
        types = _types(spec, options, DeclaredTypes(is_fp8=is_fp8))
        estimated = estimated_checkpoint(spec, checkpoint.path, types, has_mtp=bool(checkpoint.mtp))
        return Estimate(replace(estimated, vision=checkpoint.vision), sum(file.stamp.size for file in checkpoint.files))
    return Estimate(with_expert_type(checkpoint, options.expert_type) if options.expert_type else checkpoint)


def with_expert_type(checkpoint: Checkpoint, type: str) -> Checkpoint:
    """What the checkpoint would be with other experts, its MTP layer's included."""
    spec = checkpoint.spec
    types = expert_types(checkpoint.spec, type)
    experts = {each.param.name: _weight(each.param, types[each.param.name]) for each in checkpoint.experts}
    mtp = [_weight(param, types.get(param.name, "BF16")) for param in spec.draft_params() if checkpoint.mtp]
    return replace(checkpoint, files=[], weights={**checkpoint.weights, **experts}, mtp=named_tensors(mtp))
