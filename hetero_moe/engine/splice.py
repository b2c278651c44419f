"""Putting images into a step: their features in place of their placeholders' embeddings, and their positions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hetero_moe.cache.sequence import Media
from hetero_moe.devices.step import POSITION_LAGS, HostStep
from hetero_moe.engine.scheduler import Chunk
from hetero_moe.weights.tensor import Floats


def with_images(step: HostStep, chunks: list[Chunk], features: Mapping[bytes, Floats]) -> HostStep:
    if not any(chunk.sequence.media for chunk in chunks):
        return step
    step = replace(step, images=_image_rows(chunks, features))
    if not any(each.grid for chunk in chunks for each in chunk.sequence.media):
        return step
    lags = np.arange(POSITION_LAGS)[:, None]
    own = [_positions(each.sequence.media, each.start + np.arange(each.size) - lags) for each in chunks]
    axes = (np.concatenate(own, -1) + lags).swapaxes(0, 1).reshape(3 * POSITION_LAGS, -1).astype(np.int32)
    # Away from an image all of them are equal, and a captured graph serves the step.
    return replace(step, positions=axes[0].copy(), axes=None if (axes == axes[0]).all() else axes)


def _positions(media: Sequence[Media], indices: NDArray[Any]) -> NDArray[Any]:
    """Time, height and width of the tokens at those indices. An image's share a time and count along its sides. Text
    then goes on after its longer side."""
    axes, skipped = np.stack([indices] * 3), 0
    for each in media:
        if not each.grid:
            continue
        inside, first = (each.start <= indices) & (indices < each.stop), each.start - skipped
        rows, columns = np.divmod(indices[inside] - each.start, each.grid[1])
        axes[:, inside] = first + np.stack([0 * rows, rows, columns])
        saved = each.stop - each.start - max(each.grid)
        axes[:, indices >= each.stop] -= saved
        skipped += saved
    return axes


def _image_rows(chunks: list[Chunk], features: Mapping[bytes, Floats]) -> Floats | None:
    """As `Step.images` has them."""
    rows, first_row = None, 0
    for chunk in chunks:
        for each in chunk.sequence.media:
            if each.start >= chunk.stop or chunk.start >= each.stop:
                continue
            own = features[each.digest]
            if rows is None:
                rows = np.zeros((sum(each.size for each in chunks), 2 + own.shape[1]), np.float32)
                rows[:, 0] = 1
            places = each.start + np.flatnonzero(
                np.equal(chunk.sequence.tokens[each.start : each.stop], each.placeholder)
            )
            is_here = (chunk.start <= places) & (places < chunk.stop)
            here = first_row + places[is_here] - chunk.start
            rows[here, :2], rows[here, 2:] = (0, 1), own[is_here]
        first_row += chunk.size
    return rows
