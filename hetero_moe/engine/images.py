"""Encoding images in turns with the engine's steps, and keeping their features for later turns."""

import logging
import os
import queue
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from hetero_moe.checkpoints.vision import FEATURE_CACHE_BYTES, VisionWeights
from hetero_moe.devices.device import Device
from hetero_moe.errors import InputError, plain_message
from hetero_moe.weights.tensor import Floats

log = logging.getLogger(__name__)

_TURN_S = 0.25  # that the vision encoder runs before replies get a step


class ImageEncoder:
    """The encoder has a thread of its own, only so that it can pause between its blocks. It never runs beside a step,
    so the two never fight for cores or for the card."""

    def __init__(self, vision: VisionWeights, hidden_size: int, card: Device[Any] | None, cpus: list[int]) -> None:
        self.features: OrderedDict[bytes, Floats] = OrderedDict()  # by digest, the longest unused first
        self.turns = 0
        self._card, self._cpus = card, cpus
        self._to_encoder: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()  # None: go on
        self._to_engine: queue.SimpleQueue[Any] = queue.SimpleQueue()  # None: paused
        self._current: bytes | None = None
        self._turn_ends = 0.0
        threading.Thread(target=self._serve, args=(self._to_encoder, self._to_engine), daemon=True).start()
        self._encode: Callable[[bytes], Floats] = self._take_turn(lambda: self._load(vision, hidden_size))

    def work(self, wanted: Mapping[bytes, bytes]) -> tuple[bytes, str] | None:
        """Takes one turn, on the first of these files unless another is under way. Returns an image that has failed,
        and why."""
        digest = self._current or next(iter(wanted))
        start, self._current = None if self._current else lambda: self._encode(wanted[digest]), None
        try:
            features = self._take_turn(start)
        except Exception as error:
            log.error("an image could not be encoded", exc_info=None if isinstance(error, InputError) else error)
            return digest, plain_message(error)
        if features is None:
            self._current = digest
        elif not np.isfinite(features).all():
            return digest, "its features are not finite"
        else:
            self.features[digest] = features
        return None

    def keep(self, needed: Iterable[bytes]) -> None:
        """Drops the longest unused of the others, as far as they take too much room."""
        kept = [digest for digest in dict.fromkeys(needed) if digest in self.features]
        for digest in kept:
            self.features.move_to_end(digest)
        others = list(self.features)[: len(self.features) - len(kept)]
        excess = sum(self.features[digest].nbytes for digest in others) - FEATURE_CACHE_BYTES
        while excess > 0:
            excess -= self.features.popitem(last=False)[1].nbytes

    def close(self) -> None:
        self._to_encoder.put(None)

    def _take_turn(self, start: Callable[[], Any] | None) -> Any:
        self._turn_ends, self.turns = time.monotonic() + _TURN_S, self.turns + 1
        self._to_encoder.put(start)
        if isinstance(result := self._to_engine.get(), Exception):
            raise result
        return result

    @staticmethod
    def _serve(calls: queue.SimpleQueue[Any], results: queue.SimpleQueue[Any]) -> None:
        while call := calls.get():
            try:
                results.put(call())
            except Exception as error:
                results.put(error)

    def _load(self, vision: VisionWeights, hidden_size: int) -> Callable[[bytes], Floats]:
        import torch  # these take seconds, which a model without a vision encoder is spared

        from hetero_moe.vision.encoder import Encoder

        device, dtype = self._card.enter_torch() if self._card else ("cpu", "float32")
        if not self._card:  # torch's threads inherit the cores of this one
            os.sched_setaffinity(0, self._cpus)
            torch.set_num_threads(len(self._cpus))
        return Encoder(vision, hidden_size, device, dtype, self._pause_if_due)

    def _pause_if_due(self) -> None:
        if self._card:
            self._card.synchronize()  # or the turn would count only the launches
        if time.monotonic() > self._turn_ends:
            self._to_engine.put(None)
            self._to_encoder.get()
