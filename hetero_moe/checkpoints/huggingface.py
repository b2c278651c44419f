"""A folder of safetensors under Hugging Face's names as a checkpoint, float or in any dialect that we read."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hetero_moe.checkpoints.checkpoint import Checkpoint, Inventory, Kind
from hetero_moe.errors import InputError, read_json_object
from hetero_moe.weights.config import ModelConfig
from hetero_moe.weights.files import SourceFile
from hetero_moe.weights.formats import quantized_layers
from hetero_moe.weights.layout import PROJECTIONS, Module, Role, modules
from hetero_moe.weights.tensor import Parts, Tensor, gate_or_up, stacked
from hetero_moe.weights.weight import Weight

# Parameters that are stored with no suffix.
BARE_NAMES = (".e_score_correction_bias", ".experts.gate_up_proj", ".experts.down_proj")
# Vision towers; tables that we compute; scales for an 8-bit KV cache, where ours has 16; msModelSlim's duplicates.
_UNNEEDED = re.compile(
    r"""
    ^(model\.)?(vision_tower|mm_projector)\.
    | rotary_emb\.inv_freq$
    | \.fa_[qkv]\. | \.kv_cache_(scale|offset)$ | \.([qkv]|kv|prob)_(scale|zero_point)$
    | norm\.module\.
    """,
    re.VERBOSE,
)


def read_description(folder: Path) -> dict[str, Any]:
    """msModelSlim's list of each tensor's type. Empty for other checkpoints."""
    files = sorted(folder.glob("quant_model_description*.json"))
    return {key: value for file in files for key, value in read_json_object(file).items()}


def _our_name(name: str) -> str:
    return name.removeprefix("language_model.") + (".weight" if name.endswith(BARE_NAMES) else "")


def take_inventory(folder: Path, tensors: Mapping[str, Tensor]) -> tuple[Kind, Inventory]:
    """The language model's modules, each in a type that we run."""
    description = {_our_name(name): type for name, type in read_description(folder).items()}
    inventory = Inventory(
        folder, {_our_name(name): each for name, each in tensors.items() if not _UNNEEDED.search(name)}
    )
    for name, parts in inventory.modules.items():
        inventory.modules[name] = quantized_layers.normalize(parts, description.get(f"{name}.weight"))
    types = {tensor.type for tensor in tensors.values()}
    clues = {
        Kind.W4A8: "W4A8_DYNAMIC" in description.values(),
        Kind.INT4: any(name.endswith(".weight_packed") for name in tensors),
        Kind.W8A8: "I8" in types,
        Kind.FP8: "F8_E4M3" in types,
    }
    return next((kind for kind, seen in clues.items() if seen), Kind.FLOAT), inventory


def open_hf(
    folder: Path, files: list[SourceFile], tensors: Mapping[str, Tensor], config: ModelConfig, to_merge: bool
) -> Checkpoint:
    """msModelSlim can drop the routers' correction biases. With `to_merge` they may be absent: the GGUF has them."""
    kind, inventory = take_inventory(folder, tensors)
    config = config.with_stored_head("lm_head" in inventory)
    weights: list[Weight] = []
    for module in modules(config):
        if module.name.endswith("exp_probs_b") and module.hf_name not in inventory:
            if to_merge:
                continue
            raise InputError(
                f"{folder}: tensor {module.hf_name} is missing; `hetero-moe merge` can take it from a GGUF"
            )
        weights += find_hf(inventory, config, module)
    if kind.is_float:
        _refuse_undeclared_biases(weights)
    return inventory.finish(kind, files, config, weights)


def _refuse_undeclared_biases(weights: list[Weight]) -> None:
    """transformers would ignore them. An exporter that shifts a norm adds biases that no config declares, though."""
    if any(weight.module.role is Role.VECTOR and "bias" in weight.tensors for weight in weights):
        return
    for weight in weights:
        if weight.module.role is Role.LINEAR and "bias" in weight.tensors and not weight.module.needs_bias:
            origin = weight.tensors["bias"].origin
            raise InputError(f"{origin} is not part of the model by its config; see attention_bias and mlp_bias")


def find_hf(inventory: Inventory, config: ModelConfig, module: Module) -> Iterator[Weight]:
    is_experts = module.role is Role.EXPERTS
    yield Weight(module, _experts(inventory, config, module) if is_experts else inventory.take(module.hf_name))


def _experts(inventory: Inventory, config: ModelConfig, module: Module) -> Parts:
    which = PROJECTIONS.index(module.name.split("_")[1])
    fused = f"model.layers.{module.layer}.{config.family.experts}.{config.family.fused[which // 2]}"
    if fused in inventory:
        parts = inventory.take(fused)
        return parts if which == 2 else {suffix: gate_or_up(each, which) for suffix, each in parts.items()}
    experts = [inventory.take(module.hf_name.format(expert)) for expert in range(config.num_experts)]
    for parts in experts:
        if differing := parts.keys() ^ experts[0].keys():
            raise InputError(
                f"{parts['weight'].origin} and the layer's first expert differ in having a {min(differing)}"
            )
    return {suffix: stacked([parts[suffix] for parts in experts]) for suffix in experts[0]}
