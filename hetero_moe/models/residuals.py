"""How a layer's two blocks read the residual stream and add to it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

from hetero_moe.devices.ops import Norm, Ops, T
from hetero_moe.models.keys import Factor, Keys, Width
from hetero_moe.models.layers.block import BlockForward
from hetero_moe.models.loader import Batch, Loader
from hetero_moe.models.norms import norm_param
from hetero_moe.weights.params import Param


@dataclass(frozen=True)
class Stream(Generic[T]):
    """The residual stream, whose value is `residual + pending`.

    The last block's output is left pending, because devices fuse its addition with the norm that follows.
    """

    residual: T
    pending: T | None = None

    def normed(self, norm: Norm[T]) -> tuple[T, T]:
        """Returns the norm of the stream's value, and that value."""
        if self.pending is None:
            return norm(self.residual), self.residual
        return norm.after_adding(self.pending, self.residual)

    def value(self, ops: Ops[T]) -> T:
        return self.residual if self.pending is None else ops.add(self.pending, self.residual)


# Runs a layer on the stream. Given row numbers, it may drop all other rows once its caches are written.
LayerForward = Callable[[Stream[T], Batch[T], T | None], Stream[T]]


@dataclass(frozen=True)
class BuiltBlock(Generic[T]):
    forward: BlockForward[T]
    input_readers: tuple[str, ...]


class PreNorm(Keys, frozen=True):
    """One stream. Each block reads an RMS norm of it, and its output is added back."""

    hidden_size: Width
    rms_norm_eps: Factor = 1e-6
    residual_multiplier: Factor = 1
    norms_add_one: bool = False

    def mixer_norm(self) -> Param:
        return norm_param("attn_norm", self.hidden_size, "input_layernorm", self.norms_add_one)

    def ffn_norm(self) -> Param:
        hf_name, alias = "post_attention_layernorm", "post_attention_norm"
        return norm_param("ffn_norm", self.hidden_size, hf_name, self.norms_add_one, alias)

    def build(self, load: Loader[T], mixer: BuiltBlock[T], ffn: BuiltBlock[T]) -> LayerForward[T]:
        ops = load.ops
        mixer_norm = load.norm("attn_norm", self.rms_norm_eps, mixer.input_readers)
        ffn_norm = load.norm("ffn_norm", self.rms_norm_eps, ffn.input_readers)

        def summed(output: T) -> T:
            return ops.scaled(load.collectives.all_reduce(output), self.residual_multiplier)

        def forward(stream: Stream[T], batch: Batch[T], wanted_rows: T | None) -> Stream[T]:
            x, residual = stream.normed(mixer_norm)
            x = mixer.forward(x, residual, batch)
            if batch.only_fills_caches:
                return stream
            if wanted_rows is not None:
                x = ops.take_rows(x, wanted_rows)
                residual = ops.take_rows(residual, wanted_rows)
            x, residual = ffn_norm.after_adding(summed(x), residual)
            return Stream(residual, summed(ffn.forward(x, residual, batch)))

        return forward
