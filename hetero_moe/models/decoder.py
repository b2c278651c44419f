"""The one decoder that every architecture shares: embedding, layers of attention and feed-forward, output head."""

from collections import Counter
from typing import Generic

from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.devices.interface import Device, Step, T
from hetero_moe.models import rope
from hetero_moe.models.attention import Attention, LatentAttention
from hetero_moe.models.loader import Loader, unchanged
from hetero_moe.models.mlp import Mlp, Moe
from hetero_moe.progress import Progress


class Layer(Generic[T]):
    def __init__(self, load: Loader[T], pages: int) -> None:
        self.attention_norm = load.norm("attn_norm")
        self.attention = LatentAttention(load, pages) if load.config.kv_lora_rank else Attention(load, pages)
        self.mlp_norm = load.norm("ffn_norm")
        self.mlp = Moe(load) if load.config.has_experts(load.layer) else Mlp(load)


class Predictor(Generic[T]):
    """The multi-token prediction layer."""

    def __init__(self, load: Loader[T], layer: Layer[T]) -> None:
        self.layer, self.norm = layer, load.norm("nextn.shared_head_norm")
        self.token_norm, self.state_norm = load.norm("nextn.enorm"), load.norm("nextn.hnorm")
        self.mix = load.linear("nextn.eh_proj")


class Decoder(Generic[T]):
    """Or one rank's share of it, as `checkpoints/sharding.py` cuts it."""

    def __init__(self, device: Device[T], checkpoint: Checkpoint, pages: int, progress: Progress | None = None) -> None:
        self.device, self.config, self.parallel = device, checkpoint.config, checkpoint.parallel
        config, weights, is_cut = self.config, checkpoint.weights, self.parallel.tensor > 1
        self.add_up, self.gather = (device.all_reduce, device.all_gather) if is_cut else (unchanged, unchanged)
        self.table = device.load_embedding(weights["token_embd"]) if "token_embd" in weights else None
        self.angles = device.load_rotary(rope.frequencies(config), rope.rotary_gain(config))
        self.layers: list[Layer[T]] = []
        sizes: Counter[int | None] = Counter()
        for weight in weights.values():
            sizes[weight.module.layer] += weight.nbytes
        done = sizes[None]
        for index in checkpoint.layers:
            self.layers.append(Layer(load := Loader(device, checkpoint, index), pages))
            if progress:
                progress(done := done + sizes[index], sizes.total())
        self.predictor = Predictor(load, self.layers.pop()) if checkpoint.runs_mtp else None
        if self.parallel.is_last_stage:
            self.norm = device.load_norm(weights["output_norm"], config.rms_norm_eps)
            self.head = device.load_linear(checkpoint.head)

    def __call__(self, step: Step[T]) -> list[T]:
        """Logits, [len(step.logit_rows), vocabulary and padding]; and for a predictor every token's final state.
        Before the last stage, only the states."""
        residual = self.embed(step.tokens) if step.hidden is None else step.hidden
        if not self.parallel.is_last_stage:
            return [self.device.add(*self.through(self.layers, residual, step, None))]
        wanted = None if self.predictor else step.logit_rows
        states, _ = self.norm.after_adding(*self.through(self.layers, residual, step, wanted))
        if self.predictor:
            return [self.logits(self.device.take_rows(states, step.logit_rows)), states]
        return [self.logits(states)]

    def predict(self, step: Step[T]) -> list[T]:
        """From each position's state and the token after it: logits for the token after that, and their states."""
        own = self.predictor
        assert own and step.hidden is not None
        both = self.device.join(own.token_norm(self.embed(step.tokens)), own.state_norm(step.hidden))
        states, _ = own.norm.after_adding(*self.through([own.layer], own.mix(both), step, step.logit_rows))
        return [self.logits(states), states]

    def embed(self, tokens: T) -> T:
        rows = self.table(tokens) if self.table else self.device.zeros(tokens, self.config.hidden_size)
        return self._times(self.add_up(rows), self.config.embedding_multiplier)

    def through(self, layers: list[Layer[T]], residual: T, step: Step[T], wanted: T | None) -> tuple[T, T]:
        """Returns two terms of the `wanted` rows, since devices fuse each residual sum with the norm that follows."""
        angles, factor = self.angles(step.positions), self.config.residual_multiplier
        x = layers[0].attention_norm(residual)
        for layer in layers:
            if layer is not layers[0]:
                x, residual = layer.attention_norm.after_adding(x, residual)
            x = layer.attention(x, angles, step)
            if layer is layers[-1] and wanted is not None:  # the cache is written; the other rows have no further use
                x, residual = (self.device.take_rows(each, wanted) for each in (x, residual))
            x, residual = layer.mlp_norm.after_adding(self._times(self.add_up(x), factor), residual)
            x = self._times(self.add_up(layer.mlp(x, residual)), factor)
        return x, residual

    def logits(self, normed: T) -> T:
        return self.gather(self._times(self.head(normed), 1 / self.config.logits_scaling))

    def _times(self, x: T, factor: float) -> T:
        return x if factor == 1 else self.device.scale(x, factor)
