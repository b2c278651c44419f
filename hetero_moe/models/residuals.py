"""How a layer's two blocks read the residual stream and add to it. streams.py has the schemes with several."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Generic

from hetero_moe.devices.ops import Norm, Ops
from hetero_moe.devices.step import T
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


class Residual(Keys, ABC, frozen=True):
    """The parameters declared here are those of a scheme that has one RMS norm before each block, and at the end."""

    feeds_blocks_a_norm: ClassVar[bool] = True  # which an exporter may have rescaled
    launches: ClassVar[int] = 2  # in a layer, as `Block.launches` counts them

    hidden_size: Width
    rms_norm_eps: Factor = 1e-6
    norms_add_one: bool = False

    @property
    def streams(self) -> int:
        return 1

    @property
    def width(self) -> int:
        return self.streams * self.hidden_size

    def of_mtp_layer(self) -> "Residual":
        return self

    def mixer_params(self) -> list[Param]:
        """Those before the mixer. In this list and the next two, the first is the norm."""
        return [self._norm("attn_norm", "input_layernorm")]

    def ffn_params(self) -> list[Param]:
        return [self._norm("ffn_norm", "post_attention_layernorm", "post_attention_norm")]

    def final_params(self, of_mtp: bool = False) -> list[Param]:
        """Those before the head."""
        names = ("nextn.shared_head_norm", "shared_head.norm") if of_mtp else ("output_norm", "model.norm")
        return [self._norm(*names)]

    def _norm(self, name: str, hf_name: str, gguf_alias: str | None = None) -> Param:
        return norm_param(name, self.hidden_size, hf_name, self.norms_add_one, gguf_alias)

    @abstractmethod
    def build(self, load: Loader[T], mixer: BuiltBlock[T], ffn: BuiltBlock[T]) -> LayerForward[T]: ...

    def build_final(self, load: Loader[T], of_mtp: bool = False) -> Callable[[Stream[T]], T]:
        """From the last layer's stream to the head's input."""
        norm = load.norm(self.final_params(of_mtp)[0].name, self.rms_norm_eps)
        return lambda stream: stream.normed(norm)[0]


class PreNorm(Residual, frozen=True):
    """One stream. Each block reads an RMS norm of it, and its output is added back."""

    residual_multiplier: Factor = 1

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
