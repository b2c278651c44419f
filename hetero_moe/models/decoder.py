"""The decoder: embedding, layers of attention and routed experts, and the output head."""

from collections.abc import Callable
from typing import Generic

import numpy as np

from hetero_moe.devices.interface import PAGE_SIZE, Device, Step, T
from hetero_moe.weights.checkpoint import Checkpoint
from hetero_moe.weights.config import ModelConfig
from hetero_moe.weights.weight import Weight

Weights = Callable[[str], Weight]  # one layer's, by name


def page_bytes(config: ModelConfig) -> int:
    """One page of 16-bit keys and values, through all layers."""
    return config.num_hidden_layers * PAGE_SIZE * 2 * config.num_key_value_heads * config.head_dim * 2


class Attention(Generic[T]):
    def __init__(self, device: Device[T], config: ModelConfig, weights: Weights, pages: int) -> None:
        self.device = device
        self.q, self.k, self.v, self.out = (device.load_linear(weights(f"attn_{x}")) for x in ("q", "k", "v", "output"))
        self.attend = device.new_attention(
            pages, config.num_key_value_heads, config.head_dim, config.attention_multiplier
        )

    def __call__(self, x: T, angles: T, step: Step[T]) -> T:
        queries, keys = self.device.rotary(self.q(x), angles), self.device.rotary(self.k(x), angles)
        return self.out(self.attend(queries, keys, self.v(x), step))


class Moe(Generic[T]):
    def __init__(self, device: Device[T], config: ModelConfig, weights: Weights) -> None:
        self.device, self.k = device, config.num_experts_per_tok
        self.router = device.load_linear(weights("ffn_gate_inp"))
        self.experts = device.load_experts(*(weights(f"ffn_{x}_exps") for x in ("gate", "up", "down")))

    def __call__(self, x: T) -> T:
        wait = self.experts.submit(x, *self.device.route(self.router(x), self.k))
        return wait()


class Layer(Generic[T]):
    def __init__(self, device: Device[T], checkpoint: Checkpoint, index: int, pages: int) -> None:
        def weights(name: str) -> Weight:
            return checkpoint.weights[f"blk.{index}.{name}"]

        config = checkpoint.config
        self.attention_norm = device.load_norm(weights("attn_norm"), config.rms_norm_eps)
        self.attention = Attention(device, config, weights, pages)
        self.mlp_norm = device.load_norm(weights("ffn_norm"), config.rms_norm_eps)
        self.mlp = Moe(device, config, weights)


class Decoder(Generic[T]):
    def __init__(self, device: Device[T], checkpoint: Checkpoint, pages: int) -> None:
        self.device = device
        self.config = config = checkpoint.config
        self.embed = device.load_embedding(checkpoint.weights["token_embd"])
        frequencies = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
        self.angles = device.load_rotary(frequencies.astype(np.float32))
        self.layers = [Layer(device, checkpoint, index, pages) for index in range(config.num_hidden_layers)]
        self.norm = device.load_norm(checkpoint.weights["output_norm"], config.rms_norm_eps)
        self.head = device.load_linear(checkpoint.head)

    def __call__(self, step: Step[T]) -> T:
        """Returns [len(step.logit_rows), vocabulary]."""
        config, layers = self.config, self.layers
        angles = self.angles(step.positions)
        residual = self._times(self.embed(step.tokens), config.embedding_multiplier)
        x = layers[0].attention_norm(residual)
        # Devices fuse each residual sum with the norm that follows it, which may be the next layer's.
        next_norms = [layer.attention_norm for layer in layers[1:]] + [self.norm]
        for layer, next_norm in zip(layers, next_norms, strict=True):
            x = layer.attention(x, angles, step)
            if layer is layers[-1]:  # the cache is written; the other rows have no further use
                x, residual = (self.device.take_rows(each, step.logit_rows) for each in (x, residual))
            x, residual = layer.mlp_norm.after_adding(self._times(x, config.residual_multiplier), residual)
            x, residual = next_norm.after_adding(self._times(layer.mlp(x), config.residual_multiplier), residual)
        return self._times(self.head(x), 1 / config.logits_scaling)

    def _times(self, x: T, factor: float) -> T:
        return x if factor == 1 else self.device.scale(x, factor)
