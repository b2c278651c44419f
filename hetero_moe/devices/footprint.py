"""The memory that a model takes on a device, worked out from its headers."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.weights.config import ModelConfig
from hetero_moe.weights.weight import Weight

PAGE_SIZE = 128  # legal in every mode of Ascend's attention op
_PROCESS_BYTES = 400 << 20  # both interpreters, the tokenizer, and the buffers of loading
_LOGIT_ROWS = 256


class Offload(NamedTuple):
    """What it takes for a card to help with the CPU's experts."""

    hot_bytes: int  # on the card, for one expert of each layer
    stream_bytes: int  # on the card, for streamed experts to land in
    ring_bytes: int  # on the host, for both
    token_bytes: int  # on the card, for each token of a step


@dataclass(frozen=True)
class Footprint:
    config: ModelConfig
    hosted: list[Weight]  # in host memory, and run by the CPU
    host_working: int  # at the peak of the largest step
    page_bytes: int
    longest_context: int
    card_weights: int = 0  # if there are any, the KV cache and attention are on the card too
    card_working: int = 0
    offload: Offload | None = None

    @property
    def host_weights(self) -> int:
        return sum(weight.nbytes for weight in self.hosted)


def together(ranks: list[Footprint]) -> Footprint:
    """Of the ranks on one host, which share its memory and have a card each: the most that any card needs."""
    pages = [each.page_bytes for each in ranks]
    offloads = [each.offload for each in ranks if each.offload]
    return replace(
        ranks[0],
        hosted=[weight for each in ranks for weight in each.hosted],
        host_working=sum(each.host_working for each in ranks),
        page_bytes=max(pages) if ranks[0].card_weights else sum(pages),
        card_weights=max(each.card_weights for each in ranks),
        card_working=max(each.card_working for each in ranks),
        offload=Offload(*map(max, zip(*offloads, strict=True))) if offloads else None,
    )


def page_bytes(checkpoint: Checkpoint, head_dim: int) -> int:
    """One page of the 16-bit cache, through all layers. `head_dim` is that of the heads as they are cached."""
    config = checkpoint.config
    width = config.kv_lora_rank + config.qk_rope_head_dim or 2 * config.num_key_value_heads * head_dim
    return len(checkpoint.layers) * PAGE_SIZE * width * 2


def host_working_bytes(config: ModelConfig, step_tokens: int, does_all: bool) -> int:
    """Activations are float32, in buffers of a power of two, and matmuls keep an int8 copy of their input."""
    floats = 2 * config.num_experts_per_tok * config.expert_size + 6 * config.hidden_size
    if does_all:
        head = config.kv_lora_rank + config.qk_rope_head_dim or config.head_dim
        floats += 5 * config.intermediate_size + 6 * config.num_attention_heads * head
    return _PROCESS_BYTES + 4 * (step_tokens * floats + _LOGIT_ROWS * config.vocab_size)


def cpu_footprint(checkpoint: Checkpoint, step_tokens: int) -> Footprint:
    config = checkpoint.config
    working = host_working_bytes(config, step_tokens, does_all=True)
    page = page_bytes(checkpoint, config.head_dim)
    return Footprint(config, list(checkpoint.weights.values()), working, page, config.context_length)
