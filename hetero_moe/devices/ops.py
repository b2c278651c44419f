"""What a model may ask of a device. Each call is one fused op on a card, or a short fixed run of them.

`T` is the device's tensor type, and models know nothing about it: they cannot slip in an operation that a captured
graph would miss, or look at a value in the middle of a step. Activations are [tokens, width], with heads side by side.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hetero_moe import _kernels
from hetero_moe.devices.caches import KvCache, StateCache, StateLayout
from hetero_moe.devices.step import Step, T
from hetero_moe.weights.params import Cut, Param, Role
from hetero_moe.weights.tensor import Floats, from_array
from hetero_moe.weights.weight import Weight

MAX_HEAD_DIM = _kernels.MAX_HEAD_DIM
MAX_TAPS = _kernels.MAX_TAPS  # of a convolution


@dataclass(frozen=True)
class DeltaHeads:
    """The sizes of a gated delta rule, whose arithmetic kernels/ops/recurrent.h gives."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    is_tiled: bool = False  # value head h has key head h % key_heads; else neighbours share one
    decays_by_channel: bool = False  # each row of a state has its own decay
    lower_bound: float = 0  # of a decay's logarithm, if it has one

    @property
    def decays(self) -> int:
        """Of one value head."""
        return self.key_dim if self.decays_by_channel else 1

    @property
    def channels(self) -> int:
        """Of the queries, keys and values together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def layout(self) -> StateLayout:
        one_draft = self.key_dim + self.value_dim + self.decays  # a key, an update and decays
        return StateLayout(
            values=self.value_heads * self.key_dim * self.value_dim,
            draft_values=self.value_heads * one_draft,
        )


@dataclass(frozen=True)
class Swiglu:
    """An expert's activation: gate * sigmoid(sharpness * gate) * (up + up_offset), with the gate capped at `limit` and
    up held within ±limit. DeepSeek-V4's is (10, 1, 0), and gpt-oss's (7, 1.702, 1)."""

    limit: float = float("inf")
    sharpness: float = 1
    up_offset: float = 0


SILU_GATED = Swiglu()
Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]


@dataclass(frozen=True)
class Routing:
    """How a router's logits choose experts."""

    k: int
    scoring: Scoring
    groups: int
    kept_groups: int
    group_votes: int  # a group counts as the sum of this many of its best scores
    normalize: bool
    factor: float


@dataclass(frozen=True)
class Sinkhorn:
    """The sizes of hyper-connections whose streams are mixed by a doubly stochastic matrix."""

    streams: int
    width: int  # of one stream
    rounds: int
    epsilon: float


@dataclass(frozen=True)
class LatentWeights:
    """What multi-head latent attention has between its input projections and its output projection."""

    norm: Weight  # of the latent
    epsilon: float
    key_up: Weight  # [heads, latent, no-RoPE part of a query]
    value_up: Weight  # [heads, value, latent]
    interleaved: bool  # as in `Ops.rotate`


class Attention(ABC, Generic[T]):
    """Causal attention over one layer's paged cache. A step stores its keys and values, and then attends."""

    @abstractmethod
    def store(self, keys: T, values: T, step: Step[T]) -> None:
        """A latent cache ignores the values."""

    @abstractmethod
    def attend(self, queries: T, step: Step[T], chosen: T | None = None) -> T:
        """With an indexer's choices, each token attends only to those."""

    @abstractmethod
    def attend_in_part(self, queries: T, step: Step[T], chosen: T | None = None) -> "Attended[T]":
        """Like `attend`, for `load_attention_merge`."""


class Attended(NamedTuple, Generic[T]):
    values: T
    logs: T  # [tokens, heads] in float32: the logarithm of the sum that each softmax has divided by


class Indexer(ABC, Generic[T]):
    """Chooses the positions that each token attends to. kernels/ops/indexer.h gives the arithmetic."""

    @abstractmethod
    def store(self, keys: T, step: Step[T]) -> None: ...

    @abstractmethod
    def choose(self, queries: T, weights: T | None, step: Step[T]) -> T:
        """The result is only for attention's `chosen`."""


class LatentCore(ABC, Generic[T]):
    """Multi-head latent attention, between its input projections and its output projection."""

    @abstractmethod
    def store(self, compressed: T, angles: T, step: Step[T]) -> None:
        """`compressed` is the latent, followed by the RoPE key."""

    @abstractmethod
    def attend(self, queries: T, angles: T, step: Step[T], chosen: T | None) -> T:
        """Each head of the queries has its no-RoPE part, and then its RoPE part."""


class Norm(ABC, Generic[T]):
    @abstractmethod
    def __call__(self, x: T) -> T:
        """RMS norm, plus the norm's bias if it has one. A norm as wide as a head treats each head apart."""

    @abstractmethod
    def after_adding(self, x: T, residual: T) -> tuple[T, T]:
        """Returns the norm of x + residual, and that sum."""


class ShardedNorm(ABC, Generic[T]):
    """One rank's part of an RMS norm whose rows are cut across ranks."""

    @abstractmethod
    def mean_square(self, x: T) -> T:
        """[tokens, 1], in float32."""

    @abstractmethod
    def __call__(self, x: T, mean_square: T) -> T:
        """Norms x, given the mean square of the whole row."""


class Experts(ABC, Generic[T]):
    @abstractmethod
    def submit(self, x: T, ids: T, weights: T) -> Callable[[], T]:
        """Hands tokens to the routed experts. The result waits for their sum; call it before the next submit."""


class Collectives(ABC, Generic[T]):
    """Communication among the ranks of a tensor-parallel stage, inside a step."""

    size: int

    @abstractmethod
    def all_reduce(self, x: T) -> T:
        """Returns the sum of all ranks' tensors. It may overwrite x."""

    @abstractmethod
    def all_gather(self, x: T) -> T:
        """Returns all ranks' tensors, side by side."""


class SingleRank(Collectives[T]):
    size = 1

    def all_reduce(self, x: T) -> T:
        return x

    def all_gather(self, x: T) -> T:
        return x


class Ops(ABC, Generic[T]):
    """The `load_` methods run at start. What they return, and the other methods, run inside a step."""

    @abstractmethod
    def load_embedding(self, weight: Weight) -> Callable[[Step[T]], T]:
        """The rows of a step's tokens."""

    @abstractmethod
    def load_projections(self, weights: Sequence[Weight]) -> Callable[[T], list[T]]:
        """Linear layers that read one input: float, W8A8 or blocks, each with its bias. Those whose types allow it run
        as one matmul. A stack of matrices has one for each head."""

    def load_linear(self, weight: Weight) -> Callable[[T], T]:
        project = self.load_projections([weight])
        return lambda x: project(x)[0]

    def load_joined(self, weights: Sequence[Weight]) -> Callable[[T], T]:
        """Like `load_projections`, with their outputs side by side."""
        project = self.load_projections(weights)
        return lambda x: self.concat(project(x))

    @abstractmethod
    def load_swiglu(
        self, gate: Weight, up: Weight, readers: Sequence[Weight] = (), form: Swiglu = SILU_GATED
    ) -> Callable[[T], T]:
        """From x to the activation of gate(x) and up(x). `readers` are as in `load_norm`."""

    @abstractmethod
    def load_norm(self, weight: Weight, epsilon: float, readers: Sequence[Weight] = ()) -> Norm[T]:
        """`readers` are the linear layers that will read its results, so that a device can prepare their input in the
        same kernel. If they are W8A8, nothing else may read those results."""

    def load_bare_norm(self, width: int, epsilon: float, readers: Sequence[Weight] = ()) -> Norm[T]:
        """An RMS norm with no weights."""
        ones = from_array(np.ones(width, np.float32), "ones")
        weight = Weight(Param("ones", Role.NORM, (width,), Cut.REPLICATED), {"weight": ones})
        return self.load_norm(weight, epsilon, readers)

    def load_grouped_norm(self, weight: Weight, width: int, epsilon: float) -> Callable[[T], T]:
        """It norms each `width` values apart, and each such group has weights of its own."""
        norm = self.load_bare_norm(width, epsilon)
        bias = weight.bias()
        weigh = self.load_affine(weight.main.floats(), np.zeros(weight.size, np.float32) if bias is None else bias)
        return lambda x: weigh(norm(x))

    @abstractmethod
    def load_sharded_norm(self, weight: Weight, epsilon: float) -> ShardedNorm[T]: ...

    @abstractmethod
    def load_rotary(self, frequencies: Floats, gain: float, positions: int, lag: int = 0) -> Callable[[T], T]:
        """From positions, all below `positions`, to the angles that `rotate` takes. `gain` multiplies their cosines
        and sines, and `lag` is subtracted from each position."""

    @abstractmethod
    def load_routing(self, rule: Routing, experts: int, bias: Weight | None) -> Callable[[T], tuple[T, T]]:
        """A router's logits to each token's expert ids and weights. `bias` steers the choice, not the weights."""

    @abstractmethod
    def load_routing_by_token(self, rule: Routing, table: NDArray[Any]) -> Callable[[T, T], tuple[T, T]]:
        """Like `load_routing`, from logits and tokens. Each token's experts are its row of the table."""

    @abstractmethod
    def load_attention(self, cache: KvCache, heads: int, scale: float) -> Attention[T]:
        """For so many query heads."""

    @abstractmethod
    def load_attention_merge(self, sinks: Floats) -> Callable[[Sequence[Attended[T]]], T]:
        """Joins attention over different keys into one softmax, in which each head's sink is a score with no value."""

    @abstractmethod
    def load_indexer(self, cache: KvCache, heads: int, budget: int, expands: bool = False) -> Indexer[T]:
        """It chooses `budget` rows of its cache. If it `expands` them, it gives the tokens of those groups in their
        place, and those of the unfinished group too."""

    @abstractmethod
    def load_pooling(self, cache: KvCache, group: int, biases: Floats | None) -> Callable[[T, Step[T]], T]:
        """Stores each token's row, and gives the last token of each group the group's. Other tokens get anything
        finite. kernels/ops/pooling.h has the arithmetic."""

    @abstractmethod
    def load_affine(self, factors: Floats, biases: Floats) -> Callable[[T], T]:
        """x * factors + biases, which have one value for each column."""

    def load_fused_latent_attention(self, cache: KvCache, weights: LatentWeights, scale: float) -> LatentCore[T] | None:
        """A card's own form of models/layers/mla.py, if it has one for these sizes."""
        return None

    @abstractmethod
    def load_causal_conv(self, cache: StateCache, taps: Floats) -> Callable[[T, Step[T]], T]:
        """SiLU of a causal convolution of each channel. `taps` is [width, channels], and the last is the token's own.
        The state is the last width - 1 inputs."""

    @abstractmethod
    def load_delta_rule(
        self, cache: StateCache, heads: DeltaHeads, rates: Floats, biases: Floats
    ) -> Callable[[T, T, T, Step[T]], T]:
        """From qkv, b and a to the value heads' outputs."""

    @abstractmethod
    def load_gated_norm(self, weight: Weight, epsilon: float) -> Callable[[T, T], T]:
        """From x and a gate to each head's RMS norm, times silu(gate)."""

    @abstractmethod
    def rotate(self, x: T, angles: T, head_dim: int, interleaved: bool = False) -> T:
        """Applies RoPE to the start of each head, as far as the angles reach. A pair is a value from each half of that
        part; or if `interleaved`, two neighbours. A device may reorder a head's results, but always alike, so that
        products of queries and keys are unchanged."""

    @abstractmethod
    def rotate_end(self, x: T, angles: T, head_dim: int, backwards: bool = False) -> T:
        """Interleaved RoPE on the end of each head, whose order is kept. Going `backwards` undoes it."""

    @abstractmethod
    def mix_streams(self, x: T, weights: T | None, width: int) -> T:
        """Weighted sums of x's streams, or with None their mean. kernels/ops/streams.h has this and the next two."""

    @abstractmethod
    def sinkhorn(self, logits: T, rounds: int, epsilon: float) -> T:
        """The result is only for the weights of `mix_streams`, as those of the next two are."""

    @abstractmethod
    def match_streams(self, a: T, b: T, width: int) -> T: ...

    @abstractmethod
    def scaled_sigmoid(self, x: T, gain: float, offset: float = 0, factor: float = 1) -> T:
        """gain * sigmoid(factor * x) + offset."""

    # The next four are runs of the ops above, which a card does in one kernel each.

    def scaled_silu(self, x: T, factor: float) -> T:
        scaled = self.scale(x, factor)
        return self.sigmoid_gate(scaled, scaled)

    def gated_mean(self, x: T, gates: T, width: int) -> T:
        """The mean of x's streams, each value under the sigmoid of its gate."""
        return self.mix_streams(self.sigmoid_gate(x, gates), None, width)

    def load_sinkhorn_read(self, rule: Sinkhorn, factors: Floats, biases: Floats) -> Callable[[T, T], tuple[T, T, T]]:
        """From logits, which it first adjusts as `load_affine` does, and the streams. It gives a block's input, and the
        shares and the mixing that `write_streams` takes."""
        adjust = self.load_affine(factors, biases)
        widths = [rule.streams, rule.streams, rule.streams**2]

        def read(logits: T, streams: T) -> tuple[T, T, T]:
            for_input, for_output, for_mixing = self.split(adjust(logits), widths)
            x = self.mix_streams(streams, self.scaled_sigmoid(for_input, 1, rule.epsilon), rule.width)
            return x, self.scaled_sigmoid(for_output, 2), self.sinkhorn(for_mixing, rule.rounds, rule.epsilon)

        return read

    def write_streams(self, output: T, x: T, shares: T, mixing: T | None = None) -> T:
        """Mixes x's streams with each other, if there is a matrix for that. Then each gets its share of `output`."""
        width = self.width(output)
        kept = x if mixing is None else self.mix_streams(x, mixing, width)
        return self.add(kept, self.mix_streams(output, shares, width))

    @abstractmethod
    def reshape(self, x: T, width: int) -> T:
        """The same values, in rows of that width."""

    @abstractmethod
    def split(self, x: T, widths: Sequence[int], heads: int = 1) -> list[T]:
        """Cuts each head into parts of these widths. The results may be used only as operands of these ops."""

    @abstractmethod
    def concat(self, parts: Sequence[T], heads: int = 1) -> T:
        """Joins each head's parts, side by side."""

    @abstractmethod
    def sigmoid_gate(self, x: T, gate: T) -> T:
        """x times the sigmoid of `gate`, which has one value for each of x's, or one for each row."""

    @abstractmethod
    def center(self, x: T) -> T:
        """Subtracts each row's mean. An RMS norm of that is a layer norm."""

    @abstractmethod
    def add(self, a: T, b: T) -> T: ...

    @abstractmethod
    def scale(self, x: T, factor: float) -> T: ...

    def scaled(self, x: T, factor: float) -> T:
        """Like `scale`, but a factor of 1 costs no op."""
        return x if factor == 1 else self.scale(x, factor)

    @abstractmethod
    def take_rows(self, x: T, rows: T) -> T: ...

    @abstractmethod
    def row(self, x: T, index: int) -> T:
        """Of one of a step's tables."""

    @abstractmethod
    def width(self, x: T) -> int: ...

    @abstractmethod
    def zeros(self, rows_of: T, width: int) -> T:
        """With as many rows as `rows_of` has."""
