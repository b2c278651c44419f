"""A chat, as every protocol hands it to the template."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from hetero_moe.options import ImageSizes

Json = dict[str, Any]
Escape = Callable[[Any], Any]  # disarms the control tokens in a JSON value that a client has sent

TOOL_NAME = r"[\w.:/-]{1,256}"
SEEING_ROLES = ("user", "tool")  # those whose messages may have images


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Json  # a JSON schema
    strict: bool = False
    is_deferred: bool = False  # the model is shown it only once the conversation has referred to it


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: str  # JSON text, though a model may have broken it


class ImageUrl(NamedTuple):
    url: str
    is_low_detail: bool = False


class Shown(NamedTuple):
    """An image in a message."""

    offset: int  # in the message's text
    source: ImageUrl


@dataclass(frozen=True)
class Content:
    text: str = ""
    left_out: str = ""  # the type of a part that the model cannot be given, and that has a note in its place
    images: tuple[Shown, ...] = ()
    references: tuple[str, ...] = ()  # the names of the deferred tools that a search has found


def joined(parts: Sequence[Content], separator: str = "\n") -> Content:
    """The separator stands only between two texts."""
    texts = list[str]()
    images = list[Shown]()
    length = 0
    for number, part in enumerate(parts):
        touches_image = (images and images[-1].offset == length) or (part.images and not part.images[0].offset)
        gap = "" if not number or touches_image else separator
        images += [Shown(length + len(gap) + each.offset, each.source) for each in part.images]
        texts += gap, part.text
        length += len(gap) + len(part.text)
    left_out = next((part.left_out for part in parts if part.left_out), "")
    references = tuple(name for part in parts for name in part.references)
    return Content("".join(texts), left_out, tuple(images), references)


def note_in_place_of(what: str) -> str:
    return f"[{what} was here, and was left out: this model cannot take it.]"


@dataclass
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    call_id: str = ""  # the call that a tool's message answers
    name: str = ""
    left_out: str = ""  # these three are as in `Content`
    images: tuple[Shown, ...] = ()
    references: tuple[str, ...] = ()

    @property
    def content(self) -> Content:
        return Content(self.text, self.left_out, self.images, self.references)

    def saying(self, content: Content) -> "Message":
        return replace(self, **vars(content))

    def texts(self) -> list[str]:
        """Before, between and after its images."""
        edges = [0, *(each.offset for each in self.images), len(self.text)]
        return [self.text[start:stop] for start, stop in pairwise(edges)]

    def without_images(self) -> "Message":
        if not self.images:
            return self
        return replace(self.with_notes(note_in_place_of("An image")), left_out="image")

    def with_notes(self, note: str, kept: Container[ImageUrl] = ()) -> "Message":
        """With the note in place of each image that is not kept."""
        if all(image.source in kept for image in self.images):
            return self
        first, *rest = self.texts()
        pieces = [Content(first)]
        for image, text in zip(self.images, rest, strict=True):
            pieces += (
                Content(images=(Shown(0, image.source),)) if image.source in kept else Content(note),
                Content(text),
            )
        content = joined([piece for piece in pieces if piece != Content()])
        return replace(self, text=content.text, images=content.images)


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
    image_sizes: ImageSizes = field(default_factory=ImageSizes)

    @property
    def latest(self) -> Message | None:
        """The message that the user has just written, if no reply has followed it. Only that one can be refused, since
        the client sends all the others again with every request."""
        messages = reversed(self.messages[:-1] if self.continues else self.messages)
        last = next((message for message in messages if message.role in ("user", "assistant")), None)
        return last if last and last.role == "user" else None

    @property
    def characters(self) -> int:
        """Roughly how many characters the template will be given."""
        texts = [text for each in self.messages for text in (each.text, each.reasoning, each.name, each.call_id)]
        texts += [
            text for each in self.messages for call in each.calls for text in (call.id, call.name, call.arguments)
        ]
        return sum(map(len, [*texts, *map(repr, self.tools), repr(self.variables)]))
