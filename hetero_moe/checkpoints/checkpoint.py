"""A model on disk, whatever its format: a config and lazy weights under our names."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path

from hetero_moe.errors import InputError
from hetero_moe.placement.parallel import ALONE, Parallel
from hetero_moe.release import build_id
from hetero_moe.weights.config import ModelConfig
from hetero_moe.weights.files import SideFiles, SourceFile
from hetero_moe.weights.layout import Role
from hetero_moe.weights.tensor import FLOAT_TYPES, Parts, Tensor
from hetero_moe.weights.weight import Weight

_LAYER = re.compile(r"(?:blk|model\.layers)\.([0-9]{1,6})\.")


class Kind(StrEnum):
    MERGED = "a merged folder"
    KTRANSFORMERS = "a folder merged by KTransformers"
    GGUF = "a GGUF"
    W8A8 = "a W8A8 checkpoint"
    W4A8 = "a W4A8 checkpoint"
    INT4 = "a compressed-tensors INT4 checkpoint"
    FP8 = "an FP8 checkpoint"
    FLOAT = "a float checkpoint"

    @property
    def is_float(self) -> bool:
        return self in (Kind.FLOAT, Kind.FP8)

    @property
    def has_hf_names(self) -> bool:
        return self not in (Kind.MERGED, Kind.KTRANSFORMERS, Kind.GGUF)


@dataclass(frozen=True)
class Checkpoint:
    kind: Kind
    path: Path  # the folder, or a GGUF's first file
    files: list[SourceFile]  # those that hold the weights
    config: ModelConfig
    weights: Mapping[str, Weight]
    mtp: Mapping[str, Tensor]  # the multi-token prediction layers, under their stored names; see mtp.py
    parallel: Parallel = ALONE  # whose share this is
    side_files: SideFiles = field(default_factory=SideFiles)

    @property
    def layers(self) -> list[int]:
        return sorted({weight.module.layer for weight in self.weights.values() if weight.module.layer is not None})

    @property
    def head(self) -> Weight:
        return self.weights.get("output") or self.weights["token_embd"]

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights.values())

    @property
    def is_quantized(self) -> bool:
        return any(weight.main.type not in FLOAT_TYPES for weight in self.weights.values())

    @property
    def is_rotated(self) -> bool:
        return "experts_in" in self.weights or (self.path / "optional/quarot.safetensors").exists()

    @property
    def runs_mtp(self) -> bool:
        return self.config.num_hidden_layers in self.layers

    def with_own_head(self, main: Tensor | None = None) -> "Checkpoint":
        """The head apart from the embedding, even if they are tied; and perhaps in another type."""
        module = replace(self.head.module, name="output", role=Role.HEAD, hf_name="lm_head")
        head = Weight(module, {**self.head.tensors, "weight": main or self.head.main})
        return replace(self, weights={**self.weights, "output": head})

    @property
    def all_files(self) -> list[SourceFile]:
        return [*self.files, *self.side_files]

    def confirm(self) -> None:
        """Call it after reading, and before anything that was read is used. It raises if a file has been changed
        meanwhile, or is damaged."""
        for file in self.all_files:
            file.confirm()

    def identity(self) -> list[object]:
        """The key for caches of what this build makes of these weights."""
        files = [file.fingerprint() for file in (*self.files, *self.side_files.export)]
        return [build_id(), self.config.model_dump(mode="json"), files]


def layer_of(name: str) -> int | None:
    return int(match[1]) if (match := _LAYER.match(name)) else None


class Inventory:
    """A checkpoint's tensors by module. Hands them out, and knows which nobody took."""

    def __init__(self, origin: Path, tensors: Mapping[str, Tensor]) -> None:
        self.origin = origin
        self._taken: set[str] = set()
        modules: dict[str, Parts] = defaultdict(dict)
        for name, tensor in tensors.items():
            module, _, suffix = name.rpartition(".")
            modules[module][suffix] = tensor
        self.modules = dict(modules)

    def __contains__(self, module: str) -> bool:
        return "weight" in self.modules.get(module, ())

    def take(self, module: str) -> Parts:
        if module not in self:
            raise InputError(f"{self.origin}: tensor {module}.weight is missing")
        self._taken.add(module)
        return self.modules[module]

    def take_all(self, wanted: Callable[[str], object]) -> dict[str, Tensor]:
        """The tensors of those modules, not yet taken, whose names are wanted."""
        names = [name for name in self.modules if name not in self._taken and wanted(name)]
        self._taken.update(names)
        return {f"{name}.{suffix}": tensor for name in names for suffix, tensor in self.modules[name].items()}

    def finish(self, kind: Kind, files: list[SourceFile], config: ModelConfig, weights: list[Weight]) -> Checkpoint:
        """A tensor that we do not use might change the model's answers, so it is as much an error as a missing one."""
        trailing = range(config.num_hidden_layers, config.num_hidden_layers + config.num_nextn_predict_layers)
        mtp = self.take_all(lambda name: layer_of(name) in trailing)
        for tensor in self.take_all(lambda _: True).values():
            raise InputError(f"{tensor.origin} is not part of this architecture")
        return Checkpoint(kind, self.origin, files, config, {each.module.name: each for each in weights}, mtp)
