"""A folder of safetensors under Hugging Face's names as a checkpoint: float, or W8A8 in msModelSlim's layout."""

from pathlib import Path

from hetero_moe.errors import InputError, read_json_object
from hetero_moe.weights import safetensors_file
from hetero_moe.weights.checkpoint import Checkpoint, Inventory, Kind, Parts
from hetero_moe.weights.config import parse_config
from hetero_moe.weights.layout import Module, modules
from hetero_moe.weights.tensor import Tensor, row_range, stacked


def open_hf(folder: Path) -> Checkpoint:
    config = parse_config(read_json_object(folder / "config.json"), folder / "config.json")
    files = safetensors_file.find_files(folder)
    if not files:
        raise InputError(f"{folder} holds no .safetensors files (pickled weights are never opened)")
    tensors = safetensors_file.read_files(files)
    inventory = Inventory(folder, tensors)
    inventory.ignore(lambda name: name.endswith("rotary_emb") or (name == "lm_head" and config.tie_word_embeddings))

    def find(module: Module) -> Parts:
        parts = inventory.take(module.hf_name)
        return parts if module.half is None else {key: _half(each, module.half) for key, each in parts.items()}

    kind = Kind.W8A8 if any(tensor.type == "I8" for tensor in tensors.values()) else Kind.FLOAT
    return Checkpoint(kind, folder, files, config, inventory.assemble(modules(config), find))


def _half(fused: Tensor, which: int) -> Tensor:
    if len(fused.shape) != 3 or fused.shape[1] % 2 or 0 in fused.shape:
        raise InputError(f"{fused.origin} has the shape {fused.shape}, which is not a stack of gate and up rows")
    rows = fused.shape[1] // 2
    return stacked([row_range(fused, (2 * expert + which) * rows, rows) for expert in range(fused.shape[0])])
