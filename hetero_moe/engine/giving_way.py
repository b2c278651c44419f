"""A streamed step sends every expert to the card, which at 671B takes a quarter of a minute whatever its length. So
that a short request need not wait for it, the step is abandoned between two layers, and its tokens run again later."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hetero_moe.devices.device import AbandonedStepError
from hetero_moe.engine.runner import Runner
from hetero_moe.engine.scheduler import Chunk

_LONGEST_WAIT_S = 3.0


@contextmanager
def giving_way(runner: Runner[Any], chunks: list[Chunk], is_awaited: Callable[[], bool]) -> Iterator[None]:
    """Around one streamed step. Pages need no repair if it is abandoned, since they will be written again; but
    recurrent states are overwritten in place, and are put back."""
    experts, start = runner.model.experts, time.perf_counter()
    slots = [chunk.sequence.state.own for chunk in chunks] if runner.has_states else []
    states = {slot: runner.read_cache("state", slot) for slot in slots}

    def consider(share_done: float) -> None:
        remaining = (time.perf_counter() - start) * (1 / share_done - 1) if share_done else 0
        if remaining > _LONGEST_WAIT_S and is_awaited():
            raise AbandonedStepError

    usual, experts.on_streamed_layer = experts.on_streamed_layer, consider
    try:
        yield
    except AbandonedStepError:
        for slot, parts in states.items():
            runner.write_cache("state", slot, parts)
        raise
    finally:
        experts.on_streamed_layer = usual
