"""Encoding images in turns with the engine's steps, and keeping their features for later turns."""

import logging
import os
import time
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from hetero_moe import _kernels
from hetero_moe.checkpoints.vision import FEATURE_CACHE_BYTES, NESTED_SHARE, VisionWeights
from hetero_moe.devices.device import Device
from hetero_moe.engine.messages import PromptImage
from hetero_moe.engine.pausable import Pausable
from hetero_moe.errors import InputError, plain_message
from hetero_moe.host.allocator import return_free_memory
from hetero_moe.weights.tensor import Floats

if TYPE_CHECKING:
    from hetero_moe.vision.encoder import Encoder

log = logging.getLogger(__name__)

_TURN_S = 0.15  # that the encoder runs at a time. Other requests then get as long.


@dataclass
class _Begun:
    image: PromptImage
    blocks: int = 0  # of the encoder, that it has passed


class ImageEncoder:
    """The encoder never runs beside a step, so the two never fight for cores or for the card. Only the decoding of an
    image's file does, on one core."""

    def __init__(
        self, vision: VisionWeights, hidden_size: int, device: Device[Any], is_on_card: bool, cpus: list[int]
    ) -> None:
        self.features: OrderedDict[bytes, Floats] = OrderedDict()  # by digest, the longest unused first
        self.turns = 0
        self._row_bytes = vision.settings.row_bytes(hidden_size)
        self._card = device if is_on_card else None
        self._thread = Pausable()
        self._begun: list[_Begun] = []  # each has interrupted the one before it
        self._decoder = ThreadPoolExecutor(1, initializer=os.sched_setaffinity, initargs=(0, cpus))
        self._decoding: dict[bytes, Future[Any]] = {}  # by digest: the next image's inputs
        self._rests_until = 0.0
        self._encoder: Encoder = self._thread.start(lambda: self._load(vision, hidden_size, device.context, cpus))

    @property
    def progress(self) -> list[tuple[float, int]]:
        """For each image that is being encoded: the share that is done, and its tokens."""
        return [(each.blocks / self._encoder.blocks, each.image.tokens) for each in list(self._begun)]

    def keep(self, needs: Iterable[Sequence[PromptImage]]) -> list[PromptImage]:
        """`needs` are the images of each request's next step, the oldest request first. Returns those to encode, for as
        many requests as there is room for. Work on any other image stops, and the longest unused features go."""
        needed: dict[bytes, PromptImage] = {}
        for images in needs:
            more = needed | {image.place.digest: image for image in images}
            if not needed or self._row_bytes * sum(image.tokens for image in more.values()) <= FEATURE_CACHE_BYTES:
                needed = more
        while self._begun and self._begun[-1].image.place.digest not in needed:
            self._thread.abandon()
            self._end_latest()
        for digest in self._decoding.keys() - needed:
            self._decoding.pop(digest).cancel()

        missing = [image for digest, image in needed.items() if digest not in self.features]
        for digest in needed.keys() & self.features:
            self.features.move_to_end(digest)
        excess = sum(each.nbytes for each in self.features.values()) - FEATURE_CACHE_BYTES
        excess += self._row_bytes * sum(image.tokens for image in missing)
        while excess > 0 and self.features and next(iter(self.features)) not in needed:
            excess -= self.features.popitem(last=False)[1].nbytes
        return missing

    def work(self, wanted: Sequence[PromptImage], do_others_wait: bool = False) -> tuple[bytes, str] | None:
        """Takes one turn, if it is due. Returns the digest of an image that has failed, and why."""
        start = time.monotonic()
        if do_others_wait and start < self._rests_until:
            return None
        inputs = self._begin_next(wanted)
        if not self._begun:
            return None
        self.turns += 1
        digest = self._begun[-1].image.place.digest
        try:
            if inputs:
                features = self._thread.start(lambda: self._encoder(inputs.result()), _TURN_S)
            else:
                features = self._thread.resume(_TURN_S)
            if features is not None and not np.isfinite(features).all():
                raise InputError("its features are not finite")
        except Exception as error:
            log.error("an image could not be encoded", exc_info=None if isinstance(error, InputError) else error)
            self._end_latest()
            return digest, plain_message(error)
        self._rests_until = 2 * time.monotonic() - start
        if features is not None:
            self.features[digest] = features
            self._end_latest()
        return None

    def close(self) -> None:
        self._thread.close()
        self._decoder.shutdown(wait=False)

    def _begin_next(self, wanted: Sequence[PromptImage]) -> Future[Any] | None:
        """Images take their turns in order, but a much smaller one interrupts the one under way, so that a screenshot
        need not wait for a photo. Returns the inputs of an image that begins now."""
        most = self._begun[-1].image.tokens * NESTED_SHARE if self._begun else np.inf
        if not (image := next((each for each in wanted if each.tokens <= most), None)):
            return None
        digest = image.place.digest
        if digest not in self._decoding:
            self._decoding = {digest: self._decoder.submit(self._encoder.processor.inputs, image.file, image.size)}
        if not self._decoding[digest].done():
            return None
        self._begun.append(_Begun(image))
        return self._decoding.pop(digest)

    def _end_latest(self) -> None:
        self._begun.pop()
        return_free_memory()

    def _load(self, vision: VisionWeights, hidden_size: int, context: _kernels.Context, cpus: list[int]) -> "Encoder":
        import torch  # these take seconds, which a model without a vision encoder is spared

        from hetero_moe.vision.encoder import Encoder

        if self._card:
            device, dtype = self._card.enter_torch()
            encoder = Encoder(vision, hidden_size, dtype, self._after_block)
            encoder.move_to_card(device)
        else:
            os.sched_setaffinity(0, cpus)  # torch's threads inherit the cores of this one
            torch.set_num_threads(len(cpus))
            encoder = Encoder(vision, hidden_size, "float32", self._after_block)
            encoder.move_to_kernels(context, self._thread.pause_if_due)
        return_free_memory()
        return encoder

    def _after_block(self) -> None:
        self._begun[-1].blocks += 1
        if self._card:
            self._card.synchronize()  # or the turn would count only the launches
        self._thread.pause_if_due()
