"""Which layers of a hybrid model have full attention, and which a recurrent state."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

from pydantic import model_validator

from hetero_moe.models.keys import Count, Keys
from hetero_moe.models.layers.block import Block


class _LayerTypes(Keys, frozen=True):
    """The keys that say which layers have full attention. An MTP layer always has."""

    num_hidden_layers: Count
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] = ()
    full_attention_interval: Count = 4

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.layer_types) not in (0, self.num_hidden_layers):
            raise ValueError("layer_types does not have num_hidden_layers entries")
        if all(map(self.is_linear, range(self.num_hidden_layers))):
            raise ValueError("layer_types, full_attention_interval and num_hidden_layers give no layer full attention")
        return self

    def is_linear(self, layer: int) -> bool:
        if layer >= self.num_hidden_layers:
            return False
        if self.layer_types:
            return self.layer_types[layer] == "linear_attention"
        return (layer + 1) % self.full_attention_interval > 0


def hybrid(linear: type[Block], full: type[Block]) -> Callable[[Mapping[str, Any], int], Block]:
    def read(config: Mapping[str, Any], layer: int) -> Block:
        kind = linear if _LayerTypes.model_validate(config).is_linear(layer) else full
        return kind.read(config, layer)

    return read
