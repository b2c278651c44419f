"""From a float checkpoint to a merged folder or a plain W8A8 checkpoint, and the cache that `serve` keeps of them."""

import json
import logging
import os
from collections import defaultdict
from pathlib import Path

import xxhash

from hetero_moe import _kernels
from hetero_moe.errors import InputError
from hetero_moe.weights import safetensors_file
from hetero_moe.weights.checkpoint import Checkpoint, Kind
from hetero_moe.weights.convert import to_blocks, to_w8a8
from hetero_moe.weights.layout import Module, Role
from hetero_moe.weights.merged import MANIFEST, write_merged
from hetero_moe.weights.output import JOURNAL, Progress, writing
from hetero_moe.weights.tensor import Tensor
from hetero_moe.weights.weight import Weight

log = logging.getLogger(__name__)

# Raise it when the same checkpoint would quantize to other bytes, so that resumed work is never a mixture.
_RECIPE = 1


def _expert_type(module: Module, layers: int) -> str:
    """The Q4_K_M mix, so that a model takes the memory that people plan for: six bits for about half of the down
    projections (the first and last eighth of the layers, and every third between), four for the rest."""
    if module.shape[-1] % 256:
        return "Q8_0"
    assert module.layer is not None
    depth = module.layer - layers // 8
    sensitive = depth < 0 or module.layer >= 7 * layers // 8 or depth % 3 == 2
    return "Q6_K" if sensitive and module.name.endswith("ffn_down_exps") else "Q4_K"


def _check_source(source: Checkpoint) -> None:
    if source.kind is not Kind.FLOAT:
        raise InputError(f"{source.path} is {source.kind}; only a float checkpoint can be quantized")
    for weight in source.weights.values():
        if weight.module.role in (Role.LINEAR, Role.EXPERTS) and weight.main.cols % 32:
            raise InputError(f"{weight.main.origin}: rows of {weight.main.cols} cannot be quantized in blocks of 32")


def quantize_merged(source: Checkpoint, folder: Path, context: _kernels.Context, progress: Progress) -> None:
    """Experts in K-quants and the other projections in W8A8. Embedding, head, norms and routers stay float."""
    _check_source(source)
    weights = []
    for weight in source.weights.values():
        tensors = dict(weight.tensors)
        if weight.module.role is Role.EXPERTS:
            type = _expert_type(weight.module, source.config.num_hidden_layers)
            tensors["weight"] = to_blocks(context, weight.main, type)
        elif weight.module.role is Role.LINEAR:
            tensors |= to_w8a8(weight.main)
        weights.append(Weight(weight.module, tensors))
    if wide := [weight for weight in weights if weight.main.type == "Q8_0"]:
        log.warning("%d expert tensors have rows that are not a multiple of 256, so they become Q8_0", len(wide))
    write_merged(folder, weights, [source], ["quantize", _RECIPE], progress)


def quantize_w8a8(source: Checkpoint, folder: Path, progress: Progress) -> None:
    """Every projection, the experts' too, in msModelSlim's layout and under the checkpoint's own names."""
    _check_source(source)
    modules = {weight.module.hf_name: weight.module for weight in source.weights.values()}
    shards: dict[int | None, dict[str, Tensor]] = defaultdict(dict)
    description = {"version": "1.0.0", "model_quant_type": "W8A8_DYNAMIC"}
    for name, tensor in safetensors_file.read_files(source.files).items():
        stem, _, suffix = name.rpartition(".")
        module = modules.get(stem)
        quantized = module is not None and module.role in (Role.LINEAR, Role.EXPERTS) and suffix == "weight"
        for key, each in (to_w8a8(tensor) if quantized else {suffix: tensor}).items():
            shards[module.layer if module else None][f"{stem}.{key}"] = each
            description[f"{stem}.{key}"] = "W8A8_DYNAMIC" if quantized else "FLOAT"
    with writing(folder, ["w8a8", _RECIPE, source.fingerprint()], [source.path]) as output:
        output.write_model("quant_model_weights", list(shards.values()), source.path, progress)
        output.write_json("quant_model_description.json", description)


def cache_folder(source: Checkpoint, name: str) -> Path:
    """Where `serve` keeps this float checkpoint's merged folder."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hetero-moe"
    key = xxhash.xxh3_64_hexdigest(json.dumps(source.fingerprint()).encode())
    return Path(os.environ.get("HETERO_MOE_CACHE") or home).expanduser() / f"{Path(name).name}-{key}"


def is_finished(folder: Path) -> bool:
    return (folder / MANIFEST).exists() and not (folder / JOURNAL).exists()
