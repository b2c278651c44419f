"""The parameter of an RMS norm."""

from hetero_moe.weights.params import Cut, Param, Role
from hetero_moe.weights.tensor import Tensor, elementwise


def norm_param(name: str, width: int, hf_name: str, adds_one: bool, gguf_alias: str | None = None) -> Param:
    """With `adds_one`, the norm multiplies by 1 + the checkpoint's weight. GGUFs and merged folders hold that sum."""
    from_hf = _plus_one if adds_one else None
    return Param(name, Role.NORM, (width,), Cut.REPLICATED, hf_name, from_hf=from_hf, gguf_alias=gguf_alias)


def _plus_one(weight: Tensor) -> Tensor:
    return elementwise(weight, lambda values: values + 1)
