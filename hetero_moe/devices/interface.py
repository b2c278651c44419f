"""What a model may ask of a device. Each call is one fused op on a card, or a short fixed run of them.

`T` is the device's tensor type, and models know nothing about it: they cannot slip in an operation that a captured
graph would miss, or look at a value in the middle of a step. Activations are [tokens, width], with heads side by side.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from numpy.typing import NDArray

from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.devices.footprint import PAGE_SIZE as PAGE_SIZE
from hetero_moe.devices.footprint import Footprint
from hetero_moe.experts.host import ExpertEngine
from hetero_moe.weights.tensor import Bytes, Floats
from hetero_moe.weights.weight import Weight

if TYPE_CHECKING:
    from hetero_moe.devices.group import Group

T = TypeVar("T")


@dataclass(frozen=True)
class Step(Generic[T]):
    """A flat batch of tokens from several sequences. All but the last are int32."""

    tokens: T  # [tokens]
    positions: T  # [tokens]
    slots: T  # [tokens]: page * PAGE_SIZE + offset, where each token's key and value go
    query_starts: T  # [sequences + 1]: sequence s has the tokens from query_starts[s] to query_starts[s + 1]
    lengths: T  # [sequences], these tokens included
    pages: T  # [sequences, pages]
    logit_rows: T  # [at least 1]: the tokens whose logits are wanted
    hidden: T | None = None  # [tokens, hidden size]: their states, from the previous stage or for the predictor

    def arrays(self) -> dict[str, T]:
        return {name: each for name, each in vars(self).items() if each is not None}


HostStep = Step[NDArray[Any]]
Forward = Callable[[Step[T]], list[T]]
Replay = Callable[[HostStep], list[Floats]]


@dataclass(frozen=True)
class Routing:
    k: int
    sigmoid: bool  # else softmax
    groups: int
    kept_groups: int
    group_votes: int  # a group counts as the sum of this many of its best scores
    normalize: bool
    factor: float


@dataclass(frozen=True)
class Latent:
    norm: Weight
    epsilon: float
    key_up: Weight  # [heads, latent, plain part of a query]
    value_up: Weight  # [heads, value, latent]
    rotary_dim: int
    interleaved: bool  # neighbours turn together


class Norm(ABC, Generic[T]):
    @abstractmethod
    def __call__(self, x: T) -> T:
        """RMS norm, plus the norm's bias if it has one. A norm as wide as a head treats each head apart."""

    @abstractmethod
    def after_adding(self, x: T, residual: T) -> tuple[T, T]:
        """Returns the norm of x + residual, and that sum."""


class Experts(ABC, Generic[T]):
    @abstractmethod
    def submit(self, x: T, ids: T, weights: T) -> Callable[[], T]:
        """Hands tokens to the routed experts. The result waits for their sum; call it before the next submit."""


class Device(ABC, Generic[T]):
    """The `load_` and `new_` methods run at start. What they return, and the rest, run inside a step."""

    experts: ExpertEngine
    backend: str  # torch.distributed's, for its tensors
    group: "Group"  # once it has joined other ranks
    # Whether the pages of a step's sequences, shared ones counted each time, may not outnumber the pool's.
    limits_step_pages = False
    hosted: Collection[str] = ()  # after `prepare`: the weights that are not for cards

    @abstractmethod
    def describe(self) -> str:
        """For the start-up report."""

    @abstractmethod
    def arithmetic(self) -> list[object]:
        """After `prepare`: all that decides the bytes of a KV page here, besides the weights and the text."""

    def detours(self) -> list[str]:
        """The slower routes that the ops have taken so far, for the same report."""
        return []

    @property
    def most_graphs(self) -> int:
        """The largest decode batch to capture, for what has been loaded."""
        return 1 << 30

    def card_memory(self) -> tuple[int, int] | None:
        """Free, and in all. None for a device whose memory is the host's."""
        return None

    def keep_hot_experts(self, count: int) -> None:
        """Before loading: a card is to hold so many of each layer's CPU experts too, and compute them."""
        return

    def streaming_crossover(self, usual: int, most: int) -> int | None:
        """After loading: measures from how many tokens a step gains by sending the CPU's experts to the card, against
        steps of `usual` tokens without. None if it does not by `most`."""
        return None

    def stream_from(self, tokens: int | None) -> None:
        return

    def between_steps(self) -> None:
        """Upkeep that may change what graphs read, but not where."""
        return

    @abstractmethod
    def expert_seconds(self) -> tuple[float, float]:
        """So far: how long the CPU experts have worked, and how long the device has waited for them."""

    @abstractmethod
    def prepare(self, checkpoint: Checkpoint) -> Checkpoint:
        """The weights in the types that this device will hold. Reads nothing, and logs each conversion."""

    @abstractmethod
    def footprint(self, checkpoint: Checkpoint, step_tokens: int) -> Footprint:
        """Of what `prepare` returned, or of a rank's share of it."""

    @abstractmethod
    def load_embedding(self, weight: Weight) -> Callable[[T], T]:
        """Token ids to rows."""

    @abstractmethod
    def load_linear(self, weight: Weight) -> Callable[[T], T]:
        """Float, W8A8 (static or dynamic) or blocks, with its bias."""

    @abstractmethod
    def load_norm(self, weight: Weight, epsilon: float) -> Norm[T]: ...

    @abstractmethod
    def load_rotary(self, frequencies: Floats, gain: float) -> Callable[[T], T]:
        """Positions to the angles that `rotary` takes, with `gain` on their cosines and sines; called once a step."""

    @abstractmethod
    def load_routing(self, rule: Routing, bias: Weight | None) -> Callable[[T], tuple[T, T]]:
        """A router's logits to each token's expert ids and weights. `bias` steers the choice, not the weights."""

    @abstractmethod
    def load_experts(self, gate: Weight, up: Weight, down: Weight) -> Experts[T]:
        """Given a rank's share of them, the sum leaves out the others."""

    @abstractmethod
    def new_attention(
        self, pages: int, heads: int, kv_heads: int, head_dim: int, scale: float
    ) -> Callable[[T, T, T, Step[T]], T]:
        """One layer's 16-bit paged cache. The result takes queries, keys and values; it stores and attends."""

    @abstractmethod
    def new_latent_attention(self, pages: int, layer: Latent, scale: float) -> Callable[[T, T, T, Step[T]], T]:
        """The same for MLA, caching latents only. The result takes queries (each head's plain part, then its rotary
        one), the latent followed by the rotary key, and the angles. It norms, turns, stores and attends, in the
        absorbed or the expanded form as the device likes."""

    @abstractmethod
    def read_page(self, page: int) -> Bytes:
        """Between steps: a copy of one page of every layer's cache."""

    @abstractmethod
    def write_page(self, page: int, data: Bytes) -> None: ...

    @abstractmethod
    def rotary(self, x: T, angles: T, head_dim: int) -> T:
        """Turns the start of each head, as far as the angles reach: its first half with its second."""

    @abstractmethod
    def swiglu(self, gate: T, up: T) -> T: ...

    @abstractmethod
    def sigmoid_gate(self, x: T, gate: T) -> T:
        """Each row of x times the sigmoid of its one value in `gate`."""

    @abstractmethod
    def add(self, a: T, b: T) -> T: ...

    @abstractmethod
    def scale(self, x: T, factor: float) -> T: ...

    @abstractmethod
    def take_rows(self, x: T, rows: T) -> T: ...

    @abstractmethod
    def join(self, left: T, right: T) -> T:
        """Side by side."""

    @abstractmethod
    def zeros(self, rows_of: T, width: int) -> T: ...

    @abstractmethod
    def all_reduce(self, x: T) -> T:
        """The sum over the stage's ranks. It may overwrite x."""

    @abstractmethod
    def all_gather(self, x: T) -> T:
        """The stage's, side by side."""

    @abstractmethod
    def run(self, forward: Forward[T], step: HostStep) -> list[Floats]:
        """Runs one step of any shape. The results are valid until the next step."""

    @abstractmethod
    def capture(self, forward: Forward[T], example: HostStep) -> Replay:
        """Records `forward` over static buffers, perhaps after running it on the example. The result replays it, like
        `run`, on any decode step that has the example's shapes and a page table no wider."""
