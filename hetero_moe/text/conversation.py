"""A chat, as every protocol hands it to the template."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]

TOOL_NAME = r"[\w.:/-]{1,256}"


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Json  # a JSON schema
    strict: bool = False


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: str  # JSON text, though a model may have broken it


@dataclass
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    call_id: str = ""  # the call that a tool's message answers
    name: str = ""
    left_out: str = ""  # the type of a part, such as an image, that has a note in its place


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    among: Sequence[str] = ()  # the tools that may be called; empty for all
    parallel: bool = True


@dataclass(frozen=True)
class Constraint:
    """What an answer must be: JSON that follows a schema, a match of a regex, one of a list of texts, or a sentence of
    a grammar in GBNF or Lark."""

    kind: Literal["schema", "regex", "choice", "grammar"]
    value: Any


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    choice: ToolChoice = field(default_factory=ToolChoice)
    constraint: Constraint | None = None
    thinking: bool | None = None  # None: as the template likes
    continues: bool = False  # the last message is the start of the reply
    wants_reply: bool = True  # False leaves out the opening of the assistant's turn
    variables: Mapping[str, Any] = field(default_factory=dict)  # more for the template

    @property
    def characters(self) -> int:
        """Roughly how many characters the template will be given."""
        texts = [text for each in self.messages for text in (each.text, each.reasoning, each.name, each.call_id)]
        texts += [
            text for each in self.messages for call in each.calls for text in (call.id, call.name, call.arguments)
        ]
        return sum(map(len, [*texts, *map(repr, self.tools), repr(self.variables)]))
