"""A checkpoint that does not exist yet, from a config alone: what merging or quantizing that model would give."""

from pathlib import Path
from typing import NoReturn

from hetero_moe.checkpoints.checkpoint import Checkpoint, Kind
from hetero_moe.checkpoints.manifest import MANIFEST
from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.convert.hubs import locate
from hetero_moe.convert.quantize import expert_types
from hetero_moe.errors import read_json_object
from hetero_moe.models.hf_config import parse_config, read_config
from hetero_moe.models.spec import ModelSpec
from hetero_moe.weights.params import Param, Role
from hetero_moe.weights.quantizers import to_w8a8
from hetero_moe.weights.tensor import Tensor
from hetero_moe.weights.weight import Weight, named_tensors


def _no_rows(start: int, stop: int) -> NoReturn:
    raise AssertionError("an estimate has no values")


def _weight(param: Param, expert_type: str | None) -> Weight:
    fits_blocks = param.shape[-1] % 32 == 0
    main = Tensor(expert_type if expert_type and fits_blocks else "BF16", param.shape, param.name, _no_rows)
    tensors = to_w8a8(main) if param.role is Role.LINEAR and fits_blocks else {"weight": main}
    if param.needs_bias:
        tensors["bias"] = Tensor("BF16", param.shape[:1], param.name, _no_rows)
    return Weight(param, tensors)


def estimated(spec: ModelSpec, path: Path, has_mtp: bool = True) -> Checkpoint:
    """Unless `has_mtp` is False, the files are taken to have the MTP layer that the config tells of."""
    types = expert_types(spec)
    weights = {param.name: _weight(param, types.get(param.name)) for param in spec.params()}
    mtp = [_weight(param, types.get(param.name)) for param in spec.mtp_params() if has_mtp]
    return Checkpoint(Kind.MERGED, path, [], spec, weights, named_tensors(mtp))


def open_or_estimate(model: str, quantizes: bool) -> Checkpoint:
    """The weights as `serve` would load them. Of a model on the hub, only the config is fetched."""
    path = locate(model, ["config.json"])
    if path.suffix == ".json" and path.name != MANIFEST and not path.name.endswith(".index.json"):
        return estimated(parse_config(read_json_object(path), path), path)
    if path.is_dir() and not any(path.glob("*.safetensors")) and not any(path.rglob("*.gguf")):
        return estimated(read_config(path), path)
    checkpoint = open_checkpoint(path)
    if quantizes and checkpoint.kind.is_float:
        return estimated(checkpoint.spec, path, has_mtp=bool(checkpoint.mtp))
    return checkpoint
