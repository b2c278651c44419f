"""A checkpoint that does not exist yet, from a config alone: what merging or quantizing that model would give."""

from pathlib import Path
from typing import NoReturn

from hetero_moe.checkpoints.checkpoint import Checkpoint, Kind
from hetero_moe.checkpoints.manifest import MANIFEST
from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.convert.hubs import locate
from hetero_moe.convert.quantize import expert_type
from hetero_moe.errors import read_json_object
from hetero_moe.weights.config import ModelConfig
from hetero_moe.weights.hf_config import parse_config, read_config
from hetero_moe.weights.layout import Module, Role, modules
from hetero_moe.weights.quantizers import to_w8a8
from hetero_moe.weights.tensor import Tensor
from hetero_moe.weights.weight import Weight


def _no_rows(start: int, stop: int) -> NoReturn:
    raise AssertionError("an estimate has no values")


def _weight(module: Module, layers: int) -> Weight:
    fits_blocks = module.shape[-1] % 32 == 0
    type = expert_type(module, layers) if module.role is Role.EXPERTS and fits_blocks else "BF16"
    main = Tensor(type, module.shape, module.name, _no_rows)
    tensors = to_w8a8(main) if module.role is Role.LINEAR and fits_blocks else {"weight": main}
    bias = {"bias": Tensor("BF16", module.shape[:1], module.name, _no_rows)} if module.needs_bias else {}
    return Weight(module, tensors | bias)


def estimated(config: ModelConfig, path: Path) -> Checkpoint:
    weights = {module.name: _weight(module, config.num_hidden_layers) for module in modules(config)}
    return Checkpoint(Kind.MERGED, path, [], config, weights, {})


def open_or_estimate(model: str, quantizes: bool) -> Checkpoint:
    """The weights as `serve` would load them. Of a model on the hub, only the config is fetched."""
    path = locate(model, ["config.json"])
    if path.suffix == ".json" and path.name != MANIFEST and not path.name.endswith(".index.json"):
        return estimated(parse_config(read_json_object(path), path), path)
    if path.is_dir() and not any(path.glob("*.safetensors")) and not any(path.rglob("*.gguf")):
        return estimated(read_config(path), path)
    checkpoint = open_checkpoint(path)
    return estimated(checkpoint.config, path) if quantizes and checkpoint.kind.is_float else checkpoint
