"""The types that a config's quantization_config declares, for planning without the weights."""

import re
from dataclasses import dataclass
from fnmatch import translate
from pathlib import Path

from pydantic import BaseModel, ValidationError

from hetero_moe.checkpoints.huggingface import quantization_config
from hetero_moe.errors import InputError, UnsupportedError, first_problem, read_json_object
from hetero_moe.models.family import Family
from hetero_moe.models.hf_config import language_model
from hetero_moe.weights.params import Param, Role
from hetero_moe.weights.quantizers import FP8_HELD_AS


@dataclass(frozen=True)
class DeclaredTypes:
    type: str | None = None  # of the quantized layers; None for a float or FP8 checkpoint
    left_float: re.Pattern[str] | None = None  # matches the names of the layers that are not quantized
    is_fp8: bool = False  # the projections are FP8, and only the experts are of `type`
    table_type: str = "BF16"

    @property
    def float_bytes(self) -> int:
        """For each value of a float or FP8 checkpoint."""
        return 1 if self.is_fp8 else 2

    def of(self, param: Param) -> str:
        """The type in which a parameter would be served."""
        if param.role is Role.TABLE:
            return self.table_type
        if self.left_float and self.left_float.match(param.hf_name.format(0)):
            return "BF16"
        if self.is_fp8 and (param.role is Role.LINEAR or param.fp8_in_releases):
            return FP8_HELD_AS
        return self.type if self.type and param.role in (Role.LINEAR, Role.EXPERTS) else "BF16"


class _Weights(BaseModel):
    num_bits: int = 8
    type: str = "int"
    group_size: int | None = None  # None or -1 for whole rows
    symmetric: bool = True

    def our_type(self) -> str | None:
        """As weights/formats/quantized/ would load them."""
        group = self.group_size if self.group_size and self.group_size > 0 else 256
        if self.type == "float" and self.num_bits == 8:
            return None
        if self.type == "float":
            return "NVFP4" if group == 16 else "MXFP4"
        if self.symmetric and self.num_bits == 4:
            return "I4_32_BF16" if group % 256 else "I4_256"
        return f"Z{self.num_bits}_{32 if group % 128 else 128}"


class _Group(BaseModel):
    weights: _Weights = _Weights()


class _Declaration(BaseModel):
    quant_method: str | None = None
    quant_algo: str | None = None  # ModelOpt's
    config_groups: dict[str, _Group] = {}  # compressed-tensors' and ModelOpt's
    quantized_layers: dict[str, "_Declaration"] = {}  # ModelOpt's, for MIXED_PRECISION
    bits: int = 4  # this and the next are GPTQ's, AWQ's and AutoRound's
    group_size: int | None = None
    ignore: list[str] | None = None
    exclude_modules: list[str] | None = None
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None


def read_declared_types(config: Path, family: Family) -> DeclaredTypes:
    if not (raw := quantization_config(config)):
        return DeclaredTypes()
    try:
        declaration = _Declaration.model_validate(raw)
        names = declaration.ignore or declaration.exclude_modules or declaration.modules_to_not_convert
        names = names or declaration.ignored_layers
        left_float = re.compile("|".join(map(_as_regex, names))) if names else None
    except ValidationError as error:
        raise InputError(f"{config}: quantization_config.{first_problem(error)}") from None
    except re.error as error:
        raise InputError(f"{config}: quantization_config has a bad pattern ({error})") from None
    type = _type(declaration, config)
    if not type and (expert_type := family.expert_type({**raw, **language_model(read_json_object(config))})):
        return DeclaredTypes(expert_type, left_float, is_fp8=True, table_type="F8_E4M3")
    return DeclaredTypes(type, left_float) if type else DeclaredTypes(is_fp8=True)


def _type(declaration: _Declaration, config: Path) -> str | None:
    method = (declaration.quant_algo or declaration.quant_method or "").lower()
    if "fp4" in method:  # such as MXFP4, NVFP4 and W4A16_NVFP4
        return "MXFP4" if "mxfp4" in method else "NVFP4"
    if "fp8" in method and "w4" not in method:
        return None
    if method == "mixed_precision" and not declaration.config_groups:
        return next(filter(None, (_type(layer, config) for layer in declaration.quantized_layers.values())), None)
    if method.endswith(("gptq", "awq", "auto-round")):
        weights = _Weights(num_bits=declaration.bits, group_size=declaration.group_size, symmetric=False)
    elif groups := declaration.config_groups.values():
        weights = min((group.weights for group in groups), key=lambda each: each.num_bits)  # the experts have fewest
    else:
        raise UnsupportedError(f"{config}: the quantization method {method!r} is not supported")
    if weights.num_bits not in (4, 8):
        raise UnsupportedError(f"{config} declares {weights.num_bits} bits a weight; 4 and 8 are supported")
    return weights.our_type()


def _as_regex(name: str) -> str:
    """A name is a regex after `re:`. Otherwise it is some whole parts of a module's path, perhaps with wildcards."""
    if name.startswith("re:"):
        return f"(?:{name.removeprefix('re:')})"
    name = name.replace("language_model.", "")
    return "|".join(translate(f"{before}{name}{after}") for before in ("", "*.") for after in ("", ".*"))
