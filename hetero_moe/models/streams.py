"""Hyper-connections: a token has several residual streams, side by side in its row.

A block still reads and writes one hidden vector. Each token works out for itself how its streams make that input, and
how much of the output goes to each.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

import numpy as np
from pydantic import Field

from hetero_moe.devices.ops import Sinkhorn
from hetero_moe.devices.step import T
from hetero_moe.models.keys import Count, Factor, Width
from hetero_moe.models.loader import Batch, Loader
from hetero_moe.models.norms import norm_param
from hetero_moe.models.residuals import BuiltBlock, LayerForward, PreNorm, Residual, Stream
from hetero_moe.weights.params import Cut, Fused, Param, Role
from hetero_moe.weights.tensor import Floats

# From the streams to a block's input, what that is the norm of, and the weights with which its output joins them.
Read = Callable[[T], tuple[T, T, list[T]]]

_MOST_STREAMS = 8


class _Streams(Residual, frozen=True):
    @abstractmethod
    def _build_read(self, load: Loader[T], place: str, readers: tuple[str, ...]) -> Read[T]:
        """`place` is "attn" or "ffn". The weights are the output's for each stream; and then, if the streams are mixed
        with each other, that matrix."""

    def build(self, load: Loader[T], mixer: BuiltBlock[T], ffn: BuiltBlock[T]) -> LayerForward[T]:
        ops = load.ops
        read_for_mixer = self._build_read(load, "attn", mixer.input_readers)
        read_for_ffn = self._build_read(load, "ffn", ffn.input_readers)

        def written(output: T, streams: T, shares: T, mixing: T | None = None) -> T:
            return ops.write_streams(load.collectives.all_reduce(output), streams, shares, mixing)

        def forward(stream: Stream[T], batch: Batch[T], wanted_rows: T | None) -> Stream[T]:
            streams = stream.value(ops)
            x, unnormed, weights = read_for_mixer(streams)
            x = mixer.forward(x, unnormed, batch)
            if batch.only_fills_caches:
                return stream
            streams = written(x, streams, *weights)
            if wanted_rows is not None:
                streams = ops.take_rows(streams, wanted_rows)
            x, unnormed, weights = read_for_ffn(streams)
            return Stream(written(ffn.forward(x, unnormed, batch), streams, *weights))

        return forward


class GatedStreams(_Streams, frozen=True):
    """Qwen's. Each stream is normed, and gated value by value through a bottleneck. A block reads their mean."""

    feeds_blocks_a_norm: ClassVar[bool] = False
    launches: ClassVar[int] = 17

    hc_count: int = Field(ge=2, le=_MOST_STREAMS)
    hc_lowrank: Width

    @property
    def streams(self) -> int:
        return self.hc_count

    def mixer_params(self) -> list[Param]:
        return self._block_params("hc_attn", "attn_hyper_connection")

    def ffn_params(self) -> list[Param]:
        return self._block_params("hc_ffn", "mlp_hyper_connection")

    def final_params(self, of_mtp: bool = False) -> list[Param]:
        return self._gate_params(self._final_name(of_mtp), ("" if of_mtp else "model.") + "hyper_connection_mixer")

    @staticmethod
    def _final_name(of_mtp: bool) -> str:
        return "nextn.hc_head" if of_mtp else "output_hc"

    def _gate_params(self, name: str, module: str) -> list[Param]:
        rank, width = self.hc_lowrank, self.width
        return [
            norm_param(f"{name}_norm", width, f"{module}.hc_norm", self.norms_add_one),
            Param(f"{name}_down", Role.LINEAR, (rank, width), Cut.REPLICATED, f"{module}.input_mix_weight_down"),
            Param(f"{name}_up", Role.LINEAR, (width, rank), Cut.REPLICATED, f"{module}.input_mix_weight_up"),
        ]

    def _block_params(self, name: str, module: str) -> list[Param]:
        (norm, down, up), rank, count = self._gate_params(name, module), self.hc_lowrank, self.streams
        shape, hf_name = (count, self.width), f"{module}.block_inject_weight"
        inject = Param(f"{name}_inject", Role.FLOAT_LINEAR, shape, Cut.REPLICATED, hf_name)

        def fused(param: Param, first: int) -> Param:
            return replace(param, gguf_fused=(Fused.run(f"{name}_down_inject", first, param.shape[0], rank + count),))

        return [norm, fused(down, 0), up, fused(inject, rank)]

    def _build_gate(self, load: Loader[T], name: str, *others: str) -> Callable[[T], tuple[T, list[T]]]:
        """From the streams to their gated mean, and the other projections of their norms."""
        ops, hidden = load.ops, self.hidden_size
        norm = load.grouped_norm(f"{name}_norm", hidden, self.rms_norm_eps)
        project, widen = load.projections(f"{name}_down", *others), load.linear(f"{name}_up")

        def gate(streams: T) -> tuple[T, list[T]]:
            normed = norm(streams)
            narrow, *rest = project(normed)
            gates = widen(ops.scaled_silu(narrow, 1 / self.streams))
            return ops.gated_mean(normed, gates, hidden), rest

        return gate

    def _build_read(self, load: Loader[T], place: str, readers: tuple[str, ...]) -> Read[T]:
        ops, gate = load.ops, self._build_gate(load, f"hc_{place}", f"hc_{place}_inject")

        def read(streams: T) -> tuple[T, T, list[T]]:
            x, (logits,) = gate(streams)
            return x, x, [ops.scaled_sigmoid(logits, 2, factor=1 / self.streams)]

        return read

    def build_final(self, load: Loader[T], of_mtp: bool = False) -> Callable[[Stream[T]], T]:
        ops, gate = load.ops, self._build_gate(load, self._final_name(of_mtp))
        return lambda stream: gate(stream.value(ops))[0]


class SinkhornStreams(_Streams, frozen=True):
    """DeepSeek's manifold-constrained hyper-connections (mHC). A block reads the norm of a weighted sum of the streams.
    Meanwhile they are mixed by a matrix whose rows and columns add up to 1, so that depth cannot blow them up."""

    launches: ClassVar[int] = 10

    hc_mult: int = Field(ge=2, le=_MOST_STREAMS)
    hc_sinkhorn_iters: Count
    hc_eps: Factor
    ends_in_mean: bool = False  # as GLM does, whose MTP layer then has one stream

    @property
    def streams(self) -> int:
        return self.hc_mult

    def of_mtp_layer(self) -> Residual:
        return PreNorm.model_validate(dict(self)) if self.ends_in_mean else self

    @property
    def _part_widths(self) -> list[int]:
        """Of a block's logits: for its input, for its output, and for the mixing."""
        return [self.streams, self.streams, self.streams**2]

    def mixer_params(self) -> list[Param]:
        return super().mixer_params() + self._logit_params("hc_attn", "hc_attn", self._part_widths)

    def ffn_params(self) -> list[Param]:
        return super().ffn_params() + self._logit_params("hc_ffn", "hc_ffn", self._part_widths)

    def final_params(self, of_mtp: bool = False) -> list[Param]:
        names = ("nextn.hc_head", "hc_head") if of_mtp else ("output_hc", "model.hc_head")
        return super().final_params(of_mtp) + ([] if self.ends_in_mean else self._logit_params(*names, [self.streams]))

    def _logit_params(self, name: str, hf_name: str, widths: list[int]) -> list[Param]:
        """A matrix, a bias, and a scale for each part. The matrix is held in float32, as a router's is."""
        shapes = {"fn": (sum(widths), self.width), "base": (sum(widths),), "scale": (len(widths),)}
        return [
            Param(
                f"{name}_{part}",
                Role.ROUTER if part == "fn" else Role.VECTOR,
                shape,
                Cut.REPLICATED,
                f"{hf_name}_{part}",
            )
            for part, shape in shapes.items()
        ]

    def _build_logits(self, load: Loader[T], name: str) -> Callable[[T], T]:
        """They have yet to be adjusted."""
        norm = load.ops.load_bare_norm(self.width, self.rms_norm_eps, [load[f"{name}_fn"]])
        project = load.linear(f"{name}_fn")
        return lambda streams: project(norm(streams))

    @staticmethod
    def _factors_and_biases(load: Loader[T], name: str, widths: list[int]) -> tuple[Floats, Floats]:
        return np.repeat(load[f"{name}_scale"].main.floats(), widths), load[f"{name}_base"].main.floats()

    def _build_read(self, load: Loader[T], place: str, readers: tuple[str, ...]) -> Read[T]:
        name = f"hc_{place}"
        rule = Sinkhorn(self.streams, self.hidden_size, self.hc_sinkhorn_iters, self.hc_eps)
        logits_of = self._build_logits(load, name)
        mix = load.ops.load_sinkhorn_read(rule, *self._factors_and_biases(load, name, self._part_widths))
        norm = load.norm(f"{place}_norm", self.rms_norm_eps, readers)

        def read(streams: T) -> tuple[T, T, list[T]]:
            x, shares, mixing = mix(logits_of(streams), streams)
            return norm(x), x, [shares, mixing]

        return read

    def _build_final_weights(self, load: Loader[T], name: str) -> Callable[[T], T]:
        ops = load.ops
        logits_of = self._build_logits(load, name)
        adjust = ops.load_affine(*self._factors_and_biases(load, name, [self.streams]))
        return lambda streams: ops.scaled_sigmoid(adjust(logits_of(streams)), 1, self.hc_eps)

    def build_final(self, load: Loader[T], of_mtp: bool = False) -> Callable[[Stream[T]], T]:
        ops = load.ops
        finish = super().build_final(load, of_mtp)
        name = "nextn.hc_head" if of_mtp else "output_hc"
        weights_of = None if self.ends_in_mean else self._build_final_weights(load, name)

        def final(stream: Stream[T]) -> T:
            streams = stream.value(ops)
            weights = weights_of(streams) if weights_of else None
            return finish(Stream(ops.mix_streams(streams, weights, self.hidden_size)))

        return final
