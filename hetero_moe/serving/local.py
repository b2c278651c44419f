"""Running jobs on an engine in this very process, for `LLM` and `hetero-moe chat`."""

import functools
import itertools
import signal
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import TypeVar

from hetero_moe.devices.select import check_device
from hetero_moe.engine.engine import Engine
from hetero_moe.engine.messages import EngineConfig, Failure, Request
from hetero_moe.engine.sampling.grammar import GrammarCompiler
from hetero_moe.engine.worker import start_worker
from hetero_moe.errors import InputError
from hetero_moe.hubs.obtain import obtain
from hetero_moe.options import LocalOptions
from hetero_moe.serving.client import EngineError
from hetero_moe.serving.jobs import Frontend, Job, TextSetup
from hetero_moe.serving.replies import Piece, Reply

R = TypeVar("R")


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C until the block has ended: in its middle, the engine's state is inconsistent."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    caught: list[int] = []
    usual = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if caught:
        signal.raise_signal(signal.SIGINT)


class Local:
    def __init__(self, model: str, options: LocalOptions) -> None:
        self._parallel = options.own_rank()
        options.check()
        check_device(options)
        if str(options.tokenizer) == model:  # vLLM's scripts often name the model twice
            options = options.model_copy(update={"tokenizer": None})
        load_text = functools.partial(TextSetup, options=options, download_dir=options.download_dir)
        served = obtain(model, options, check_text=load_text)
        text = load_text(served)
        self._worker = start_worker(EngineConfig(served, options, self._parallel))
        frontend = self.frontend = Frontend(text, self._worker.limits)
        # The compiler takes a second to make, and most scripts have no use for it.
        compiler = functools.cache(lambda: GrammarCompiler(frontend.vocabulary()))
        self._engine = Engine(self._worker, compiler)  # under a launcher, only rank 0's is used
        self._ids, self._lock = itertools.count(), threading.Lock()

    def on_every_rank(self, jobs: list[Job], work: Callable[[], R]) -> R:
        """Under a launcher each rank runs the same script. Rank 0 does the `work`, and all get its outcome."""
        ranks, runner = self._worker.ranks, self._worker.runner
        if not ranks or not self._parallel.launched:
            return work()
        with ranks.waiting_for_others():
            prompts = tuple(tuple(job.prompt) for job in jobs)
            if len(set(ranks.group.all_gather_objects(hash(prompts)))) > 1:
                raise InputError("under a launcher, every rank must be given the same prompts")
        if self._parallel.rank:
            outcome: R | Exception = runner.follow()
        else:
            try:
                outcome = work()
            except (ValueError, EngineError) as error:
                outcome = error
            runner.release_followers(outcome)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def run(self, jobs: list[Job]) -> Generator[Piece]:
        """Closing the generator cancels what is left. Threads take turns."""
        engine = self._engine
        replies = {next(self._ids): Reply(self.frontend.tokenizer, job, at) for at, job in enumerate(jobs)}
        with self._lock:
            try:
                with _uninterrupted():
                    for id, reply in replies.items():
                        engine.add(Request(id, reply.job.prompt, reply.job.sampling, images=reply.job.images))
                while not engine.is_idle:
                    with _uninterrupted():
                        pieces = self._step(replies)
                    yield from pieces
            finally:
                with _uninterrupted():
                    for id in replies:
                        engine.cancel(id)

    def _step(self, replies: dict[int, Reply]) -> list[Piece]:
        pieces = []
        for result in self._engine.step():
            if result.id is not None and replies[result.id].finish:  # at a stop string, earlier in this step
                continue
            if isinstance(result, Failure):
                raise (InputError if result.status == 400 else EngineError)(result.message)
            pieces.append(replies[result.id].push(result))
            if replies[result.id].finish:
                self._engine.cancel(result.id)
        return pieces
