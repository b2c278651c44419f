"""gpt-oss's prompt, as its makers' `openai-harmony` library writes it. The model was trained on that.

Its chat template differs: it quotes results, hides the keys of a list's objects, and fails on some schemas. The library
itself would download its vocabulary at each user's first start, so it serves only as the tests' reference.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import to_json

from hetero_moe.cancellation import stop_if_cancelled
from hetero_moe.text.conversation import Escape, Json, Message, Tool
from hetero_moe.text.formats.channels import (
    ANALYSIS,
    ANSWER,
    CALL,
    CHANNEL,
    CONSTRAIN,
    END,
    MESSAGE,
    NAMESPACE,
    PREAMBLE,
    START,
)

LEVELS = ("low", "medium", "high")
_PLAIN_TYPES = {"string": "string", "number": "number", "integer": "number", "boolean": "boolean"}


def after_system_message(history: Sequence[Message], tools: Sequence[Tool], escape: Escape) -> Iterator[str]:
    """The prompt's messages. Our system message is Harmony's developer message, which also declares the tools."""
    has_system = bool(history) and history[0].role == "system"
    if opening := _developer_text(history[0].text if has_system else "", tools):
        yield f"{START}developer{MESSAGE}{escape(opening)}{END}"
    # Reasoning is shown only until it has led to an answer.
    answers = [at for at, message in enumerate(history) if message.role == "assistant" and not message.calls]
    last_answer = max(answers, default=-1)
    calls: Iterator[str] = iter(())  # the names of those whose results are still to come
    for at, message in enumerate(history[has_system:], has_system):
        text = escape(message.text)
        if message.role == "system":
            yield f"{START}developer{MESSAGE}{_developer_text(text, ())}{END}"
        elif message.role == "user":
            yield f"{START}user{MESSAGE}{text}{END}"
        elif message.role == "tool":
            yield f"{START}{NAMESPACE}{next(calls)} to=assistant{PREAMBLE}{text}{END}"
        else:
            if message.reasoning and at > last_answer:
                yield f"{START}assistant{ANALYSIS}{escape(message.reasoning)}{END}"
            if text or not message.calls:
                yield f"{START}assistant{PREAMBLE if message.calls else ANSWER}{text}{END}"
            for call in message.calls:
                heading = f"{START}assistant to={NAMESPACE}{escape(call.name)}{CHANNEL}commentary {CONSTRAIN}json"
                yield f"{heading}{MESSAGE}{escape(call.arguments.strip() or '{}')}{CALL}"
            calls = iter([escape(call.name) for call in message.calls])


def _developer_text(instructions: str, tools: Sequence[Tool]) -> str:
    sections = ["# Instructions", instructions] if instructions else []
    if tools:
        sections += ["# Tools", "## functions", "namespace functions {", *map(_declaration, tools)]
        sections.append("} // namespace functions")
    return "\n\n".join(sections)


def _declaration(tool: Tool) -> str:
    lines = tool.description.replace("\r\n", "\n").removesuffix("\n").split("\n") if tool.description else []
    has_parameters = any(tool.parameters.get(keyword) for keyword in ("properties", "oneOf", "description"))
    parameters = f"_: {_type({'type': 'object', **tool.parameters}, '')}" if has_parameters else ""
    return "".join(f"// {line}\n" for line in lines) + f"type {tool.name} = ({parameters}) => any;"


def _keyword(schema: Any, name: str, kind: type) -> Any:
    """A keyword's value, or None if the schema lacks it or has something else there."""
    value = schema.get(name) if isinstance(schema, dict) else None
    return value if isinstance(value, kind) else None


def _type(schema: Any, indent: str) -> str:
    """A schema as TypeScript. Harmony has no form for `anyOf` or `$ref`, and shows `any` for them."""
    stop_if_cancelled()
    if (variants := _keyword(schema, "oneOf", list)) is not None:
        return "".join(
            "\n" + _variant(variant, indent, _keyword(variant, "description", str), quotes_enums=True)
            for variant in variants
        )
    if names := [name for name in _keyword(schema, "type", list) or () if isinstance(name, str)]:
        return " | ".join("number" if name == "integer" else name for name in names)
    kind = _keyword(schema, "type", str)
    if kind == "object":
        required = {name for name in _keyword(schema, "required", list) or () if isinstance(name, str)}
        properties = _keyword(schema, "properties", dict) or {}
        fields = [_field(name + "?" * (name not in required), each, indent) for name, each in properties.items()]
        return _comment(_keyword(schema, "description", str), indent) + "{\n" + "".join(fields) + indent + "}"
    if kind == "array":
        return _type(schema["items"], indent) + "[]" if "items" in schema else "Array<any>"
    words = [f'"{word}"' for word in _keyword(schema, "enum", list) or () if isinstance(word, str)]
    return " | ".join(words) if kind == "string" and words else _PLAIN_TYPES.get(kind, "any")


def _nullable_type(schema: Any, indent: str) -> str:
    written = _type(schema, indent)
    return f"{written} | null" if _keyword(schema, "nullable", bool) and "null" not in written else written


def _field(name: str, schema: Any, indent: str) -> str:
    """One property of an object, below its comments. `name` ends in `?` if it is optional."""
    description = _keyword(schema, "description", str)
    variants = _keyword(schema, "oneOf", list)
    title = _keyword(schema, "title", str)
    default = _default(schema)
    text = "" if title is None else f"{_comment(title, indent)}{indent}//\n"
    if variants is None:
        text += _comment(description, indent) + _examples(schema, indent)
        return text + f"{indent}{name}: {_nullable_type(schema, indent + '    ')},{_remark(default)}\n"

    descriptions = [_keyword(variant, "description", str) for variant in variants]
    is_described = description is not None and descriptions[:1] != [description]
    text += _examples(schema, indent) + _comment(description if is_described else None, indent)
    text += f"{_comment(default, indent)}{indent}{name}:\n"
    for number, (variant, its_own) in enumerate(zip(variants, descriptions, strict=True)):
        is_shown = its_own != description and not (is_described and number == 0)
        text += _variant(variant, indent, its_own if is_shown else None) + "\n"
    return text + f"{indent},\n"


def _variant(schema: Any, indent: str, description: str | None, quotes_enums: bool = False) -> str:
    remark = _remark(description, _default(schema, quotes_enums))
    return f"{indent} | {_nullable_type(schema, indent + '   ')}{remark}"


def _default(schema: Json, quotes_enums: bool = False) -> str | None:
    if not isinstance(schema, dict) or "default" not in schema:
        return None
    value = schema["default"]
    is_enum = bool(_keyword(schema, "enum", list))
    if not isinstance(value, str) or (is_enum and quotes_enums):
        return f"default: {to_json(value).decode()}"
    return f"default: {value}" if is_enum else f'default: "{value}"'


def _examples(schema: Any, indent: str) -> str:
    examples = _keyword(schema, "examples", list) or []
    lines = ["Examples:", *(f'- "{example}"' for example in examples if isinstance(example, str))]
    return "".join(_comment(line, indent) for line in lines) if examples else ""


def _comment(text: str | None, indent: str) -> str:
    return "" if text is None else f"{indent}// {text}\n"


def _remark(*texts: str | None) -> str:
    """A comment at the end of a line."""
    stated = [text for text in texts if text is not None]
    return " // " + " ".join(stated) if stated else ""
