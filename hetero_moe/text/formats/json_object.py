"""A call as one JSON object, alone or in a list: {"name": ..., "arguments": {...}}."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from pydantic_core import from_json

from hetero_moe.text.conversation import TOOL_NAME, Json, Tool
from hetero_moe.text.formats.base import CallFormat, CallReading, Sink, arguments_rule
from hetero_moe.text.parsing.reader import Emit, Reader, Reading, ignore
from hetero_moe.text.parsing.values import QUOTES, read_value, value_of
from hetero_moe.text.schemas import dumps, literal


@dataclass(frozen=True, kw_only=True)
class ObjectCalls(CallFormat):
    def read(self, reading: CallReading, trigger: str) -> Reading[bool]:
        reader = reading.reader
        is_list = yield from reader.take("[")
        if not (yield from self._object(reader, reading.sink)):
            return False
        while is_list and (yield from reader.take(",")):
            if not (yield from self._object(reader, reading.sink)):
                reading.sink.cut_short()  # the list promised another call
                break
        if is_list:
            yield from reader.take("]")
        return True

    def _object(self, reader: Reader, sink: Sink) -> Reading[bool]:
        name: str | None = None
        has_arguments = are_whole = False
        early: list[str] = []  # arguments that came before the name
        separator = yield from reader.take("{")
        while separator and (key := (yield from _string(reader))) is not None and (yield from reader.take(":")):
            if key == "name" and not name:
                if not (name := (yield from _string(reader))) or not re.fullmatch(TOOL_NAME, name):
                    return False
                sink.call(name)
                sink.arguments("".join(early))
            elif key in ("arguments", "parameters", "input", "args") and not has_arguments:
                has_arguments = True
                are_whole = yield from self._arguments(reader, sink.arguments if name else early.append)
            else:
                yield from read_value(reader, ignore)
            separator = yield from reader.take(",")
        is_closed = bool((yield from reader.peek("}", *self.closing_tags)))
        while (yield from reader.take("}")):  # small models miscount these
            pass
        if name and not (are_whole if has_arguments else is_closed):
            sink.cut_short()
        return bool(name)

    def _arguments(self, reader: Reader, emit: Emit) -> Reading[bool]:
        if (yield from reader.peek("{", "[")):
            return (yield from self.read_json_arguments(reader, emit))
        if (yield from reader.peek(*QUOTES)):  # some models quote their arguments, as the API does
            text = yield from _string(reader)
            with suppress(ValueError):
                text = dumps(value_of(text or ""))
            emit(text or "")
            return text is not None
        return bool((yield from reader.take("null", "None")))

    def rules(self, rule: str, tool: Tool) -> Iterator[str]:
        yield f'{rule}: {literal(_heading(tool.name))} {rule}_arguments "}}"'
        yield arguments_rule(rule, tool)

    def body(self, name: str, arguments: Json) -> str:
        return _heading(name) + dumps(arguments) + "}"


def _heading(name: str) -> str:
    return f'{{"name": "{name}", "arguments": '


def _string(reader: Reader) -> Reading[str | None]:
    pieces: list[str] = []
    if (yield from reader.peek(*QUOTES)):
        yield from read_value(reader, pieces.append)
    try:
        return str(from_json("".join(pieces)))
    except ValueError:
        return None
