"""What the engine tells a device about one step: its tokens, and where their keys, values and states are kept."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

from numpy.typing import NDArray

from hetero_moe import _kernels

T = TypeVar("T")  # a device's tensor type

PAGE_SIZE = _kernels.PAGE_SIZE  # tokens
MAX_DECODE_QUERIES = 16  # tokens in one of a decode step's sequences, which is the most that Ascend's MLA op takes
MAX_DRAFTS = _kernels.MAX_DRAFTS  # of one sequence in a step, for a model with recurrent states
POSITION_LAGS = 8  # the longest group of index keys
ZERO_STATE, NO_STATE = -1, -2  # in place of a slot


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def first_window_page(position: int, window: int) -> int:
    """The index of the first page that a token at that position reads."""
    return max(0, position + 1 - window) // PAGE_SIZE


class Segment(NamedTuple):
    """Rows of a step that carry one recurrent state forward. A sequence has several if the step takes snapshots.

    Drafts never change a slot. They go on from a copy, and leave in the log what it takes to apply them later. The
    sequence's next segment then replays those that were accepted, and the rest are simply never read.

    So that a decode step has one entry for each row, a draft's row repeats its segment with no tokens and no target.
    """

    first_row: int
    tokens: int  # that are certain
    drafts: int  # the rows after those
    source: int  # the slot that has the state before them, or ZERO_STATE
    target: int  # the slot that gets the state after the certain tokens
    log: int
    replays: int  # how many logged drafts to apply first


_NOT_ARRAYS = ("source", "is_windowed", "greedy_among", "is_streamed")


@dataclass(frozen=True)
class Step(Generic[T]):
    """A flat batch of tokens from several sequences. Arrays of numbers and places are int32, and others float32.

    A decode step is padded with empty sequences until it has as many as tokens. Its shapes then depend only on that
    number, and the graph of that size serves it however the drafts are spread.
    """

    tokens: T  # [tokens]
    positions: T  # [tokens]
    slots: T  # [tokens]: page * PAGE_SIZE + offset, where each token's key and value go
    query_starts: T  # [sequences + 1]: sequence s has the tokens from query_starts[s] to query_starts[s + 1]
    lengths: T  # [sequences], these tokens included
    pages: T  # [sequences, pages]
    logit_rows: T  # [at least 1]: the tokens whose logits are wanted
    segments: T | None = None  # [segments, the fields of `Segment`], for a model with recurrent states
    hidden: T | None = None  # [tokens, width]: their states, from the previous stage or for the MTP layer
    # For a model with a table on disk: each token's last few, itself first and -1 before the start, and their rows.
    ngrams: T | None = None
    looked_up: T | None = None
    # If a token stands for part of an image, a row for each token: (1, 0) for text or (0, 1) for an image, then its
    # features in place of an embedding, then what is added after each of the first layers.
    images: T | None = None
    # In and just after an image whose positions have three axes: [3 * POSITION_LAGS, tokens]. Row 3 * lag + axis has
    # the position of the token `lag` before, plus `lag`.
    axes: T | None = None
    # For a model whose windows free their pages. Each sequence's table starts at the first page that it still holds,
    # and its length counts from there.
    window_slots: T | None = None
    window_lengths: T | None = None
    window_pages: T | None = None

    source: "HostStep | None" = None  # on a card: the step on the host that it is a copy of
    is_windowed: bool = False  # it is another step's `windowed`
    greedy_among: int = 0  # if set, a card returns no logits, but each row's best token of the first so many, or NaN
    is_streamed: bool = (
        False  # the scheduler has made it long, so that each expert crosses the bus or is read only once
    )

    def arrays(self) -> dict[str, T]:
        names = [each.name for each in fields(self) if each.name not in _NOT_ARRAYS]
        return {name: array for name in names if (array := getattr(self, name)) is not None}

    @cached_property
    def windowed(self) -> "Step[T]":
        """The step as the windows' caches see it."""
        slots = self.window_slots
        lengths = self.window_lengths
        pages = self.window_pages
        assert slots is not None and lengths is not None and pages is not None
        source = self.source and self.source.windowed
        return replace(self, slots=slots, lengths=lengths, pages=pages, source=source, is_windowed=True)

    @property
    def on_host(self) -> "HostStep":
        """For a card's ops that take lengths as host values. Under capture, it is the example."""
        assert self.source
        return self.source


HostStep = Step[NDArray[Any]]
