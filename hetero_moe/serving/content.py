"""The pieces of a request that all three protocols spell alike."""

import base64
import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PlainValidator

from hetero_moe.text.conversation import TOOL_NAME, Content, ImageUrl, Json, Shown, Tool, joined, note_in_place_of
from hetero_moe.text.schemas import whole_object

MAX_MESSAGES = 16384
NO_PARAMETERS: Json = {"type": "object", "properties": {}}
# Claude Code opens its system prompt with this line. It changes with each request, so nothing after it would be cached.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
# The types of parts that the model cannot be given, and what it is told that they were.
_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "An image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "An audio clip"),
    **dict.fromkeys(("video", "video_url", "input_video"), "A video"),
    **dict.fromkeys(("document", "file", "input_file", "container_upload"), "A file"),
}
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def read_content(given: Any) -> Content:
    """A message's content is a string or a list of parts."""
    if isinstance(given, str):
        return Content(given)
    if not isinstance(given, list):
        raise ValueError("expected a text or a list of parts")
    return joined([_read_part(part) for part in given])


def _read_part(part: Any) -> Content:
    if isinstance(part, str):
        return Content(part)
    fields = part if isinstance(part, dict) else {}
    type = str(fields.get("type"))
    if isinstance(name := fields.get("tool_name", fields.get("name")), str) and type == "tool_reference":
        return Content(name, references=(name,))
    for name in ("text", "refusal"):
        if isinstance(text := fields.get(name), str):
            return Content(text)
    if type in ("text", "input_text", "output_text") and fields.get("text") is None:
        return Content()
    if type == "search_result":
        return _titled(fields, ("title", "source"), read_content(fields.get("content") or ""))
    if type == "document" and (content := _document(fields.get("source"))):
        return _titled(fields, ("title", "context"), content)
    file = fields["file"] if isinstance(fields.get("file"), dict) else fields
    if type in ("file", "input_file") and (content := _text_file(file.get("file_data"))):
        return _titled(file, ("filename",), content)
    if _MEDIA.get(type) == "An image" and (url := _image_url(fields)):
        nested = fields["image_url"] if isinstance(fields.get("image_url"), dict) else fields
        return Content(images=(Shown(0, ImageUrl(url, is_low_detail=nested.get("detail") == "low")),))
    if not isinstance(fields.get("type"), str):
        raise ValueError("a part is a text, or an object with a type")
    return Content(note_in_place_of(_MEDIA.get(type, "A part of another kind")), left_out=type[:40])


def _image_url(fields: Json) -> str | None:
    match fields:
        case {"image_url": {"url": str(url)} | str(url)} | {"source": {"url": str(url)}}:
            return url
        case {"source": {"data": str(data)}}:
            return f"data:;base64,{data}"
    return None


def _titled(fields: Json, names: Sequence[str], content: Content) -> Content:
    return joined([*(Content(str(fields[name])) for name in names if fields.get(name)), content])


def _document(source: Any) -> Content | None:
    """Returns the text of one of Anthropic's documents, if it is a text document."""
    match source:
        case {"type": "text", "data": str(text)}:
            return Content(text.removeprefix("\ufeff"))
        case {"type": "content", "content": content}:
            return read_content(content)
        case {"type": "base64", "data": data}:
            return _text_file(data)
    return None


def _text_file(data: Any) -> Content | None:
    """From base64, bare or in a data URL. Clients label many text files as bytes, so the label is not asked."""
    try:
        text = base64.b64decode(str(data).rpartition(",")[2]).decode("utf-8-sig")
    except ValueError:
        return None
    is_text = isinstance(data, str) and "\0" not in text and not text.startswith("%PDF-")
    return Content(text) if is_text else None


def without_billing(system: str) -> str:
    return _BILLING_LINE.sub("", system)


def _tool_name(name: str) -> str:
    if not re.fullmatch(TOOL_NAME, name):
        raise ValueError("a tool's name is 1 to 256 letters, digits and _ . : / -")
    return name


def custom_tool(name: str, description: str, format: Json, is_deferred: bool) -> Tool:
    """Models call only functions, so a custom tool's free text becomes the one argument of such."""
    grammar = format["grammar"] if isinstance(format.get("grammar"), dict) else format  # Chat nests it
    syntax = f"\nThe input follows this grammar:\n{grammar['definition']}" if "definition" in grammar else ""
    return Tool(name, description + syntax, _FREE_TEXT, is_deferred=is_deferred)


def custom_input(arguments: str) -> str:
    return str(whole_object(arguments).get("input", arguments))


def without_hosted(tools: Any) -> Any:
    """Hosted tools, such as web_search, run at OpenAI. Those that the client runs must not vanish with them."""
    if not isinstance(tools, list):
        return tools

    def is_hosted(tool: Json) -> bool:
        kinds = ("function", "custom", "namespace", "local_shell", "shell", "apply_patch", "computer")
        return not str(tool.get("type")).startswith(kinds) and tool.get("execution") != "client"

    return without(tools, is_hosted)


def without(tools: list[Any], is_hosted: Callable[[Json], bool]) -> list[Any]:
    """The tools that the client runs. If one of the others is the search for deferred tools, none is deferred."""
    kept = [tool for tool in tools if not isinstance(tool, dict) or not is_hosted(tool)]
    hosted = [str(tool.get("type")) for tool in tools if isinstance(tool, dict) and is_hosted(tool)]
    return [_undeferred(tool) for tool in kept] if any(kind.startswith("tool_search") for kind in hosted) else kept


def _undeferred(tool: Any) -> Any:
    if not isinstance(tool, dict):
        return tool
    members = {"tools": [_undeferred(each) for each in tool["tools"]]} if isinstance(tool.get("tools"), list) else {}
    return tool | members | {"defer_loading": False}


def hints(**values: str | None) -> Json:
    """Such as reasoning_effort and verbosity. They go to the chat template, since only a prompt can convey them."""
    return {name: value for name, value in values.items() if value}


Parts = Annotated[Content, PlainValidator(read_content, json_schema_input_type=str | list[Json])]
ToolName = Annotated[str, AfterValidator(_tool_name)]
Messages = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
