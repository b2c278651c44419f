"""Running a batch's rows on an engine in this process. Each gets the reply that its route would give."""

import json
import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from pydantic import ValidationError
from tqdm import tqdm

from hetero_moe.api.batch.results import ModelIdentity, Results, open_results
from hetero_moe.api.batch.rows import Row, open_rereadable, read_rows
from hetero_moe.api.error_replies import REFUSALS, refusal_for
from hetero_moe.api.generation_request import Streamable
from hetero_moe.api.openai import routes as openai
from hetero_moe.api.openai.requests import Chat, Completion
from hetero_moe.api.responses import routes as responses
from hetero_moe.api.responses.requests import ResponsesRequest
from hetero_moe.api.service import Writer
from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.errors import InputError, first_problem, printable
from hetero_moe.hubs.names import hub_name
from hetero_moe.logs import quietly
from hetero_moe.serving.jobs import Frontend, Job
from hetero_moe.serving.local import Failed, Local
from hetero_moe.serving.replies import Reply
from hetero_moe.serving.served_model import ServedModel

log = logging.getLogger(__name__)

_REPORT_S = 30  # between lines of progress in a log file


@dataclass(frozen=True)
class _Route:
    schema: type[Streamable]
    make_jobs: Callable[[Frontend, Any], list[Job]]
    make_writer: Callable[[ServedModel, Any, list[Reply]], Writer]


_ROUTES = {
    "/v1/chat/completions": _Route(Chat, openai.chat_jobs, openai.Choices),
    "/v1/completions": _Route(Completion, openai.completion_jobs, openai.Choices),
    "/v1/responses": _Route(ResponsesRequest, responses.make_jobs, responses.ResponseWriter),
}


def run_batch(model: ServedModel, input_path: Path, output_path: Path) -> None:
    """Faults of the two files are found before the model loads. Raises at the end if a row has failed."""
    with open_rereadable(input_path) as file:
        ids = {row.id for row in read_rows(file)}
        if ids and not any(row.request for row in read_rows(file)):
            first = next(read_rows(file))
            raise InputError(f"{input_path}: no line is a batch's request; line {first.line}: {first.problem}")
        identity = ModelIdentity(model.name, _weights_digest(model))
        with open_results(output_path, ids, identity) as results:
            if results.done:
                log.info("%s already has %d of the %d replies", output_path, len(results.done), len(ids))
            if len(results.done) == len(ids):
                return
            local = Local(model.source, model.options)
            model.frontend = local.frontend
            with closing(_Progress(len(results.done), len(ids))) as progress:
                _Run(model, local, results, progress).answer(r for r in read_rows(file) if r.id not in results.done)
    if progress.failed:
        raise InputError(
            f"{progress.failed} of {len(ids)} rows have failed, and {output_path} says why; "
            "the same command tries only those again"
        )


def _weights_digest(model: ServedModel) -> str:
    """It stays the same when a model's files are moved or copied. A hub's model is known by its id and revision."""
    options = model.options
    identity: object = [model.source, options.revision]
    if not hub_name(model.source) and options.load_format != "dummy":
        with quietly():  # its notes will come when it is loaded
            checkpoint = open_checkpoint(Path(model.source).expanduser(), overrides=options.config_overrides)
        identity = [[file.stamp.size, file.sampled_hash()] for file in checkpoint.files]
    return xxhash.xxh3_64_hexdigest(json.dumps(identity).encode())


class _Progress:
    """A bar on a terminal, or else a line in the log now and then."""

    def __init__(self, earlier_rows: int, total: int) -> None:
        self.failed = 0
        self._earlier_rows = earlier_rows
        self._total = total
        self._rows = 0  # that have ended in this run
        self._tokens = 0
        self._start = self._reported = time.monotonic()
        self._bar = tqdm(total=total, initial=earlier_rows, unit="row", miniters=0, disable=not sys.stderr.isatty())

    def add_token(self) -> None:
        self._tokens += 1
        self._show()

    def add_row(self, has_failed: bool) -> None:
        self._rows += 1
        self.failed += has_failed
        self._show()

    def close(self) -> None:
        self._bar.close()
        log.info("%s", self._line())

    def _show(self) -> None:
        if not self._bar.disable:
            self._bar.set_postfix_str(self._figures(), refresh=False)
            self._bar.update(self._earlier_rows + self._rows - self._bar.n)
        elif time.monotonic() - self._reported >= _REPORT_S:
            self._reported = time.monotonic()
            log.info("%s", self._line())

    def _figures(self) -> str:
        return f"{self.failed} failed, {self._tokens / (time.monotonic() - self._start):.1f} tokens a second"

    def _line(self) -> str:
        seconds = time.monotonic() - self._start
        ended = self._earlier_rows + self._rows
        line = f"{ended} of {self._total} rows after {tqdm.format_interval(seconds)}, {self._figures()}"
        if not self._rows or ended == self._total:
            return line
        return f"{line}, about {tqdm.format_interval(seconds / self._rows * (self._total - ended))} left"


@dataclass
class _Call:
    """A row that has started."""

    row: Row
    writer: Writer
    replies: list[Reply]


class _Run:
    def __init__(self, model: ServedModel, local: Local, results: Results, progress: _Progress) -> None:
        self._model = model
        self._local = local
        self._results = results
        self._progress = progress
        self._calls: dict[Reply, _Call] = {}  # of the rows that have no result yet

    def answer(self, rows: Iterable[Row]) -> None:
        with closing(self._local.stream(self._replies(rows))) as events:
            for event in events:
                self._progress.add_token()
                if not (call := self._calls.get(event.reply)):
                    continue
                if isinstance(event, Failed):
                    self._fail(call.row, event.error)
                elif event.reply.finish and all(reply.finish for reply in call.replies):
                    self._results.add_reply(call.row, call.writer.whole())
                    self._progress.add_row(has_failed=False)
                else:
                    continue
                for reply in call.replies:
                    del self._calls[reply]

    def _replies(self, rows: Iterable[Row]) -> Iterator[Reply]:
        for row in rows:
            try:
                call = self._prepare(row)
            except Exception as error:  # even a bug of ours must not cost the other rows their night
                self._fail(row, error)
                continue
            self._calls |= dict.fromkeys(call.replies, call)
            yield from call.replies

    def _prepare(self, row: Row) -> _Call:
        if not row.request:
            raise InputError(row.problem)
        route = _ROUTES[row.request.url]
        try:
            body = route.schema.model_validate(row.request.body | {"stream": False})
        except ValidationError as error:
            raise InputError(f"body: {first_problem(error)}") from None
        frontend = self._local.frontend
        replies = [Reply(frontend.tokenizer, job, index) for index, job in enumerate(route.make_jobs(frontend, body))]
        return _Call(row, route.make_writer(self._model, body, replies), replies)

    def _fail(self, row: Row, error: Exception) -> None:
        refusal = refusal_for(error)
        bug = None if isinstance(error, REFUSALS) else error
        with tqdm.external_write_mode(sys.stderr):
            log.warning("line %d has failed: %s", row.line, printable(refusal.message), exc_info=bug)
        self._results.add_failure(row, refusal)
        self._progress.add_row(has_failed=True)
