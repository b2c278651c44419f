"""What the store does beside the steps: it fills the memory, and saves the ranking."""

import atexit
import logging
import threading
import time
from pathlib import Path

import numpy as np

from hetero_moe import _kernels
from hetero_moe.errors import InputError, plain_message
from hetero_moe.experts.ranking import write_ranking

log = logging.getLogger(__name__)

_SAVE_S = 10  # an engine's process is killed and not asked to stop, so it cannot save only at the end


class Upkeep:
    def __init__(
        self, context: _kernels.Context, filler: _kernels.Filler | None, ranking: _kernels.Ranking, file: Path | None
    ) -> None:
        self._context = context
        self._filler = filler
        self._ranking = ranking
        self._file = file
        self._saved = ranking.scores()
        self.is_filled = threading.Event()
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        # A thread that is inside the native code when Python ends would abort the process.
        atexit.register(self.close)

    def close(self) -> None:
        atexit.unregister(self.close)
        self._is_closed.set()
        if threading.current_thread() is not self._thread:  # the garbage collector may call this on any thread
            self._thread.join()

    def _run(self) -> None:
        try:
            self._fill()
        except _kernels.ReadError as error:
            log.error("the experts are no longer loaded in the background, since %s", error)
        finally:
            self._filler = None  # with its buffers
            self.is_filled.set()
        while not self._is_closed.wait(_SAVE_S):
            self._save()
        self._save()

    def _fill(self) -> None:
        start = time.monotonic()
        while self._filler and not self._is_closed.is_set():
            if not self._filler.advance(self._context):
                log.info("the experts' memory has filled, in %.1f s", time.monotonic() - start)
                return

    def _save(self) -> None:
        scores = self._ranking.scores()
        if not self._file or np.array_equal(scores, self._saved):
            return
        try:
            write_ranking(self._file, scores.tolist())
        except (InputError, OSError) as error:
            log.warning("the experts' ranking will not be saved: %s", plain_message(error))
            self._file = None
        self._saved = scores
