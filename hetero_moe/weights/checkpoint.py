"""A model on disk, whatever its format: a config and lazy weights under our names."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from hetero_moe.errors import InputError
from hetero_moe.weights.config import ModelConfig
from hetero_moe.weights.layout import Module
from hetero_moe.weights.tensor import FLOAT_TYPES, Tensor
from hetero_moe.weights.weight import Weight

Parts = dict[str, Tensor]  # one module's tensors, by suffix


class Kind(StrEnum):
    MERGED = "a merged folder"
    GGUF = "a GGUF"
    W8A8 = "a W8A8 checkpoint"
    FLOAT = "a float checkpoint"


@dataclass(frozen=True)
class Checkpoint:
    kind: Kind
    path: Path  # the folder, or a GGUF's first file
    files: list[Path]  # those that hold the weights
    config: ModelConfig
    weights: Mapping[str, Weight]

    @property
    def head(self) -> Weight:
        return self.weights.get("output") or self.weights["token_embd"]

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights.values())

    @property
    def is_quantized(self) -> bool:
        return any(weight.main.type not in FLOAT_TYPES for weight in self.weights.values())

    def fingerprint(self) -> list[tuple[str, int, int]]:
        """Changes whenever a file of the checkpoint does, and costs no reading."""
        beside = self.path.glob("*") if self.path.is_dir() else ()
        files = sorted({*self.files, *(file for file in beside if file.is_file())})
        return [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]


class Inventory:
    """A checkpoint's tensors by module. Hands them out, and knows which nobody took."""

    def __init__(self, origin: Path, tensors: Mapping[str, Tensor]) -> None:
        self.origin = origin
        self._modules: dict[str, Parts] = defaultdict(dict)
        self._taken: set[str] = set()
        for name, tensor in tensors.items():
            module, _, suffix = name.rpartition(".")
            self._modules[module][suffix] = tensor

    def take(self, module: str) -> Parts:
        if "weight" not in self._modules.get(module, ()):
            raise InputError(f"{self.origin}: tensor {module}.weight is missing")
        self._taken.add(module)
        return self._modules[module]

    def ignore(self, unneeded: Callable[[str], bool]) -> None:
        self._taken.update(filter(unneeded, self._modules))

    def assemble(self, modules: Iterable[Module], find: Callable[[Module], Parts]) -> dict[str, Weight]:
        """A tensor that we do not use might change the model's answers, so it is as much an error as a missing one."""
        weights = {module.name: Weight(module, find(module)) for module in modules}
        for name in sorted(self._modules.keys() - self._taken):
            raise InputError(f"{next(iter(self._modules[name].values())).origin} is not part of this architecture")
        return weights
