"""A file's tensors, grouped by module and handed out to the parameters that a model declares."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from hetero_moe.checkpoints.checkpoint import Checkpoint, Kind
from hetero_moe.errors import InputError
from hetero_moe.models.spec import ModelSpec
from hetero_moe.weights.files import SourceFile
from hetero_moe.weights.params import Fused, Param
from hetero_moe.weights.tensor import Parts, Tensor, as_column, leading_ranges, rows_of_each, without_unit_axes
from hetero_moe.weights.weight import Weight

_LAYER = re.compile(r"(?:blk|model\.layers)\.([0-9]{1,6})\.")
_SUFFIX = re.compile(
    r"""
    weight(_\w+)? | bias | scale | input_(scale|offset|zero_point|global_scale)
    | deq_scale | (quant|scale)_bias  # msModelSlim's
    | qweight | qzeros | scales | g_idx  # GPTQ's and AWQ's
    | ggml_type  # KTransformers'
    """,
    re.VERBOSE,
)


def layer_of(name: str) -> int | None:
    return int(match[1]) if (match := _LAYER.match(name)) else None


class Inventory:
    """It knows which modules nobody has taken."""

    def __init__(self, origin: Path, tensors: Mapping[str, Tensor]) -> None:
        self.origin = origin
        self.unsuffixed: set[str] = set()  # modules that are one tensor with no suffix, which counts as their weight
        self._taken: set[str] = set()
        modules: dict[str, Parts] = defaultdict(dict)
        for name, tensor in tensors.items():
            module, _, suffix = name.rpartition(".")
            if not _SUFFIX.fullmatch(suffix):
                module, suffix = name, "weight"
                self.unsuffixed.add(name)
            modules[module][suffix] = tensor
        self.modules = dict(modules)

    def __contains__(self, module: str) -> bool:
        return "weight" in self.modules.get(module, ())

    def take(self, module: str) -> Parts:
        if module not in self:
            raise InputError(f"{self.origin}: tensor {module}.weight is missing")
        self._taken.add(module)
        return self.modules[module]

    def take_by_gguf_name(self, param: Param) -> Parts:
        """Under the parameter's own name or its alias. An alias may also name one tensor, with its suffix."""
        if param.name in self or not param.gguf_alias:
            return self.take(param.name)
        module, _, suffix = param.gguf_alias.rpartition(".")
        if self.modules.get(module, {}).keys() == {suffix}:
            self._taken.add(module)
            return {"weight": self.modules[module][suffix]}
        return self.take(param.gguf_alias if param.gguf_alias in self else param.name)

    def take_fused(self, param: Param, fused: Fused) -> Parts:
        """The parameter's rows of each tensor of a larger module."""
        parts = self.take(fused.name)
        if len(param.shape) == 3:
            return {suffix: _rows_of_stack(tensor, fused) for suffix, tensor in parts.items()}
        whole = replace(param, shape=(fused.total, param.shape[1]))
        if param.role.is_vector:
            parts = {**parts, "weight": without_unit_axes(parts["weight"], whole.shape)}
        Weight(whole, parts)  # checks the larger module
        return leading_ranges(parts, fused.rows)

    def take_all(self, wanted: Callable[[str], object]) -> dict[str, Tensor]:
        """The tensors of those modules, not yet taken, whose names are wanted."""
        names = [name for name in self.modules if name not in self._taken and wanted(name)]
        self._taken.update(names)
        return {f"{name}.{suffix}": tensor for name in names for suffix, tensor in self.modules[name].items()}

    def with_stored_head(self, spec: ModelSpec, name: str) -> ModelSpec:
        """A fine-tune can train the head and leave the config saying that it is tied. The stored head then counts."""
        return spec.untied() if name in self else spec

    def finish(self, kind: Kind, files: list[SourceFile], spec: ModelSpec, weights: Iterable[Weight]) -> Checkpoint:
        """A tensor that we do not use might change the model's answers, so it is as much an error as a missing one."""
        by_name = {weight.param.name: weight for weight in weights}
        mtp_layers = range(spec.num_hidden_layers, spec.num_hidden_layers + spec.num_nextn_predict_layers)
        mtp = self.take_all(lambda name: layer_of(name) in mtp_layers)
        # People set the config's count to 0 to do without such a layer.
        undeclared = {layer_of(name) for name in self.modules if name.endswith(".eh_proj")} - {None}
        self.take_all(lambda name: layer_of(name) in undeclared)
        unused = {name for param in spec.unused_params() for name in (param.name, param.hf_name)}
        self.take_all(unused.__contains__)
        for tensor in self.take_all(lambda _: True).values():
            raise InputError(f"{tensor.origin} is not part of this architecture")
        return Checkpoint(kind, self.origin, files, spec, by_name, mtp)


def _rows_of_stack(tensor: Tensor, fused: Fused) -> Tensor:
    (rows,) = fused.rows
    if len(rows) == fused.total:
        return tensor
    if tensor.shape[1:] == (fused.total,):  # a bias
        tensor = replace(as_column(tensor), shape=(*tensor.shape, 1))
    if len(tensor.shape) == 3 and tensor.shape[1] == fused.total and 0 not in tensor.shape:
        return rows_of_each(tensor, rows)
    raise InputError(f"{tensor.origin} has the shape {tensor.shape}, but the model's config implies {fused.total} rows")
