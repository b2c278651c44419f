"""A call as a heading that holds the name, and then the arguments as JSON. DeepSeek and Kimi write these."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from hetero_moe.text.conversation import TOOL_NAME, Json, Tool
from hetero_moe.text.formats.base import CallFormat, CallReading, arguments_rule
from hetero_moe.text.parsing.reader import Reading
from hetero_moe.text.schemas import dumps, literal


@dataclass(frozen=True, kw_only=True)
class HeadedCalls(CallFormat):
    before_name: str = ""
    after_name: str
    after_arguments: str = ""
    is_numbered: bool = False  # NAME:N

    def read(self, reading: CallReading, trigger: str) -> Reading[bool]:
        reader, sink = reading.reader, reading.sink
        heading, marker = yield from reader.collect("{", self.close, self.open)
        found = re.match(TOOL_NAME, heading.strip().removeprefix(self.before_name).strip())
        has_name_ended = any(each in heading for each in self.inner)
        if not found or not (marker in ("{", self.close) or (marker is None and has_name_ended)):
            return False
        sink.call(self._numbered_name(found[0], reading.tools) if self.is_numbered else found[0])
        reader.unread(marker or "")
        if marker is None or (marker == "{" and not (yield from self.read_json_arguments(reader, sink.arguments))):
            sink.cut_short()
        yield from reader.take("```")
        return True

    def _numbered_name(self, heading: str, declared: Collection[str]) -> str:
        """Kimi copies the look of ids that clients have stripped of their dot and colon, as in `functionsread3`."""
        name = re.sub(r"(?<=.):\d+$", "", heading)
        if name in declared:
            return name
        bare = heading.removeprefix(self.before_name.rstrip("."))
        fitting = [each for each in declared if re.fullmatch(rf"[._-]?{re.escape(each)}[:_-]?\d*", bare)]
        return max(fitting, key=len, default=name)

    def rules(self, rule: str, tool: Tool) -> Iterator[str]:
        number = "/:[0-9]{1,4}/" if self.is_numbered else ""
        heading = f"{literal(self.before_name + tool.name)} {number} {literal(self.after_name)}"
        yield f"{rule}: {heading} {rule}_arguments {literal(self.after_arguments)}"
        yield arguments_rule(rule, tool)

    def body(self, name: str, arguments: Json) -> str:
        heading = self.history_id(name, 0) or self.before_name + name
        return heading + self.after_name + dumps(arguments) + self.after_arguments

    def history_id(self, name: str, number: int) -> str | None:
        return f"{self.before_name}{name}:{number}" if self.is_numbered else None
