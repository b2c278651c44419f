"""From runs of tokens to the flat arrays that a device takes."""

from typing import NamedTuple, Self

import numpy as np

from hetero_moe.devices.ops import PAGE_SIZE, HostStep, Step
from hetero_moe.engine.scheduler import Chunk
from hetero_moe.weights.tensor import Floats


class Run(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: list[int]
    start: int  # the first one's position
    pages: list[int]
    logit_rows: int = 1  # how many of the last ones need logits
    is_decode: bool = False  # it is one token and its drafts

    @classmethod
    def of(cls, chunk: Chunk) -> Self:
        tokens = [*chunk.sequence.tokens[chunk.start : chunk.stop], *chunk.drafts]
        return cls(tokens, chunk.start, chunk.sequence.pages, chunk.logit_rows, chunk.is_decode)


def build_step(runs: list[Run], hidden: Floats | None = None) -> HostStep:
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    logit_rows: list[int] = []
    query_starts = [0]
    lengths: list[int] = []
    page_lists: list[list[int]] = []
    for run in runs:
        places = range(run.start, run.start + len(run.tokens))
        # In decode each token has a row of its own in attention's tables. The step's shapes then depend only on its
        # number of tokens, and the graph of that size serves it however the drafts are spread.
        for part in [range(at, at + 1) for at in places] if run.is_decode else [places]:
            query_starts.append(query_starts[-1] + len(part))
            lengths.append(part.stop)
            page_lists.append(run.pages)
        tokens += run.tokens
        positions += places
        slots += [run.pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in places]
        logit_rows += range(len(tokens) - run.logit_rows, len(tokens))

    pages = np.zeros((len(page_lists), max(map(len, page_lists))), np.int32)
    for row, own in enumerate(page_lists):
        pages[row, : len(own)] = own
    return Step(
        tokens=np.array(tokens, np.int32),
        positions=np.array(positions, np.int32),
        slots=np.array(slots, np.int32),
        query_starts=np.array(query_starts, np.int32),
        lengths=np.array(lengths, np.int32),
        pages=pages,
        logit_rows=np.array(logit_rows or [0], np.int32),  # vendor ops refuse empty tensors
        hidden=hidden,
    )
