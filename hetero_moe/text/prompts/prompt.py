"""From a conversation to the prompt's text, with what the reply may hold and the grammar that holds it to that."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic_core import from_json

from hetero_moe.errors import InputError
from hetero_moe.text.conversation import Call, Conversation, Json, Message, Tool, joined
from hetero_moe.text.dialects import CHANNELS, THINK, Thinking
from hetero_moe.text.formats.base import CallFormat
from hetero_moe.text.formats.channels import ANSWER
from hetero_moe.text.grammar import grammar_for
from hetero_moe.text.parsing.parser import Syntax
from hetero_moe.text.prompts.template import Template
from hetero_moe.text.prompts.typescript import declare_tools
from hetero_moe.text.schemas import dumps, sorted_keys

Escape = Callable[[Any], Any]


@dataclass(frozen=True)
class Prompt:
    text: str
    syntax: Syntax
    grammar: str | None
    images: Sequence[str] = ()  # their URLs, in the order of their placeholders


def build_prompt(
    template: Template, escape: Escape, chat: Conversation, force_think: bool = False, sees_images: bool = False
) -> Prompt:
    """`escape` disarms the control tokens in whatever the client sent."""
    seen_roles = ("user", "tool") if sees_images else ()
    chat = replace(
        chat, messages=[each if each.role in seen_roles else each.without_images() for each in chat.messages]
    )
    _refuse_new_media(chat, sees_images)
    tools, callable_tools = _tools(template, chat)
    must_call = chat.choice.mode == "required"
    is_forced = must_call or chat.constraint is not None
    if chat.continues and is_forced:
        raise InputError("a reply that has already begun cannot be held to a schema or to a tool call")
    thinking = template.thinking or (THINK if force_think else None)
    begun = chat.messages[-1].text if chat.continues else ""
    wants_thought = _wants_thought(chat, thinking, force_think)

    history = _arranged(chat.messages[:-1] if chat.continues else chat.messages, template.keeps_late_system)
    text = _render(template, escape, chat, history, tools, thinking, wants_thought)
    if thinking and (chat.wants_reply or chat.continues):
        text += _reply_opening(template, chat, thinking, _reasoning_state(text, thinking), wants_thought, force_think)
    reasoning = _reasoning_state(text, thinking) if thinking and wants_thought is not False else "over"
    if thinking is CHANNELS:  # its prompt ends as a thought does, and every message has a heading
        reasoning = "over" if wants_thought is False else "optional"
    elif chat.continues and thinking and wants_thought:
        begun = begun.removeprefix(thinking.open).lstrip()
    elif chat.continues or (reasoning == "over" and chat.constraint and chat.constraint.kind != "schema"):
        thinking = None  # so that the reply's leading white space is its own

    syntax = Syntax(
        thinking=thinking,
        reasoning=reasoning,
        calls=template.calls if tools else None,
        tools={tool.name: tool for tool in tools},
        parallel=chat.choice.parallel,
        has_grammar=is_forced or len(callable_tools) < len(tools) or any(tool.strict for tool in tools),
        is_forced=is_forced,
    )
    grammar = grammar_for(syntax, chat.constraint, callable_tools, must_call) if syntax.has_grammar else None
    return Prompt(text + escape(begun), syntax, grammar, [each.url for message in history for each in message.images])


def _reply_opening(
    template: Template,
    chat: Conversation,
    thinking: Thinking,
    state: str,
    wants_thought: bool | None,
    force_think: bool,
) -> str:
    """What we add to the template's prompt, so that the model thinks or does not."""
    if thinking is CHANNELS:
        if chat.continues:
            return ANSWER
        return thinking.open + thinking.close if wants_thought is False else ""
    if wants_thought is False and state == "open":
        return f"\n{thinking.close}\n\n"
    if wants_thought is False and state == "optional" and template.always_thinks and not template.has_switch:
        return f"{thinking.open}\n\n{thinking.close}\n\n"
    if wants_thought and (force_think or chat.continues) and state == "optional":
        return f"{thinking.open}\n"
    return ""


def _refuse_new_media(chat: Conversation, sees_images: bool) -> None:
    """The user must learn that what they have just sent is not seen. A part of an earlier turn or of a tool's result
    is sent again with every request, so refusing that would end the conversation."""
    latest = reversed(chat.messages[:-1] if chat.continues else chat.messages)
    last = next((message for message in latest if message.role in ("user", "assistant")), None)
    if last and last.role == "user" and last.left_out:
        taken = "text and images" if sees_images else "text"
        raise InputError(f"this model takes only {taken}, and the last message has a part of type {last.left_out!r}")


def _wants_thought(chat: Conversation, thinking: Thinking | None, force_think: bool) -> bool | None:
    """Whether the model should think. None leaves that to the template."""
    if chat.continues:
        begun = chat.messages[-1].text
        return bool(thinking and begun.startswith(thinking.open) and thinking.close not in begun)
    switch = chat.variables.get("enable_thinking", chat.variables.get("thinking", chat.thinking))
    return (force_think or None) if switch is None else bool(switch)


def _render(
    template: Template,
    escape: Escape,
    chat: Conversation,
    history: Sequence[Message],
    tools: Sequence[Tool],
    thinking: Thinking | None,
    wants_thought: bool | None,
) -> str:
    if chat.variables.get("documents") and not template.mentions("documents"):
        raise InputError("documents: this model's chat template has no place for them")
    variables = {**escape(dict(chat.variables)), "add_generation_prompt": chat.wants_reply or chat.continues}
    if wants_thought is not None:
        variables |= {"enable_thinking": wants_thought, "thinking": wants_thought}
    if thinking is CHANNELS and wants_thought is False:
        variables["reasoning_effort"] = "low"  # the least that the model knows
    messages = _for_template(history, template, thinking, escape)
    if tools and template.calls and (usage := _tool_instructions(template, template.calls, tools, messages, escape)):
        system = messages.pop(0)["content"] + "\n\n" if messages and messages[0]["role"] == "system" else ""
        messages.insert(0, {"role": "system", "content": system + usage})
    declared = [{"type": "function", "function": escape(_declaration(tool))} for tool in tools]
    if template.calls and template.calls.sorts_tools:
        declared = sorted_keys(declared)
    if tools and template.mentions("tools_ts_str"):  # Kimi-K2.5's own tokenizer code supplies this
        variables["tools_ts_str"] = declare_tools([each["function"] for each in declared])
    return template.render(messages, declared, variables)


def _tools(template: Template, chat: Conversation) -> tuple[Sequence[Tool], Sequence[Tool]]:
    """Returns the tools that the model is shown, and the tools that it may call."""
    tools, among = () if chat.choice.mode == "none" else chat.tools, chat.choice.among
    if unknown := set(among) - {tool.name for tool in tools}:
        raise InputError(f"tool_choice names {min(unknown)}, which is not among the tools")
    if chat.choice.mode == "required" and not tools:
        raise InputError("tool_choice asks for a call, but there are no tools")
    if tools and not template.calls:
        raise InputError("this model's chat template has no tool calls in a format that this server knows")
    return tools, [tool for tool in tools if not among or tool.name in among]


def _declaration(tool: Tool) -> Json:
    return {"name": tool.name, "description": tool.description, "parameters": tool.parameters}


def _reasoning_state(prompt: str, thinking: Thinking) -> Literal["open", "optional", "over"]:
    end = prompt.rstrip()
    return "open" if end.endswith(thinking.open) else "over" if end.endswith(thinking.close) else "optional"


def _arranged(messages: Sequence[Message], keeps_late_system: bool) -> list[Message]:
    """One system message at the top. A later one stays in its place, as a user's if the template would hoist it and so
    change the cached prefix. Tools' results follow the order of their calls, since few templates show the ids."""
    leading = list(itertools.takewhile(lambda message: message.role == "system", messages))
    arranged = [_joined("system", leading)] if leading else []
    order: dict[str, int] = {}  # of the latest calls, by their ids

    def shown_as(message: Message) -> str:
        return "user" if message.role == "system" and not keeps_late_system else message.role

    for role, group in itertools.groupby(messages[len(leading) :], shown_as):
        run = list(group)
        if role == "tool":
            run.sort(key=lambda result: order.get(result.call_id, len(order)))
        elif role == "user" and any(message.role == "system" for message in run):
            run = [_joined("user", run)]
        for message in run:
            order = {call.id: number for number, call in enumerate(message.calls)} or order
        arranged += run
    return arranged


def _joined(role: Literal["system", "user"], messages: Sequence[Message]) -> Message:
    return replace(messages[0], role=role).saying(joined([message.content for message in messages], "\n\n"))


def _for_template(
    messages: Sequence[Message], template: Template, thinking: Thinking | None, escape: Escape
) -> list[Json]:
    format = template.calls
    entries, number = [], 0
    answered: dict[str, Call] = {}  # by the client's id, under the id that the model is shown
    for message in messages:
        text, reasoning, name = message.text, message.reasoning, message.name
        if message.role == "assistant" and thinking and text.lstrip().startswith(thinking.open):  # replayed inline
            reasoning, _, text = (each.strip() for each in text.split(thinking.open, 1)[1].partition(thinking.close))
        entry: Json = {"role": message.role, "content": _parts(message) if message.images else text}
        if reasoning:
            entry["reasoning_content"] = reasoning
        if message.role == "tool":
            answers = answered.get(message.call_id, Call(message.call_id, "", ""))
            entry["tool_call_id"] = answers.id
            name = name or answers.name
        if name:
            entry["name"] = name
        calls = []
        for call in message.calls:
            answered[call.id] = replace(call, id=(format and format.history_id(call.name, number)) or call.id)
            function = {"name": call.name, "arguments": _arguments(call)}
            calls.append({"id": answered[call.id].id, "type": "function", "function": function})
            number += 1
        entry, calls = escape(entry), escape(calls)
        if calls and format and not template.writes_calls:
            functions = (each["function"] for each in calls)
            entry["content"] += format.write([(each["name"], each["arguments"]) for each in functions])
        elif calls:
            entry["tool_calls"] = calls
        entries.append(entry)
    return format.arrange(entries) if format else entries


def _parts(message: Message) -> list[Json]:
    first, *rest = ({"type": "text", "text": text} for text in message.texts())
    parts = [first, *(part for text in rest for part in ({"type": "image"}, text))]
    return [part for part in parts if part.get("text") != ""]


def _arguments(call: Call) -> Json:
    """Templates want an object. A call that was cut off must not make the rest of its conversation an error."""
    try:
        value = from_json(call.arguments.strip() or "{}")
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"unparsed": call.arguments}


def _tool_instructions(
    template: Template, format: CallFormat, tools: Sequence[Tool], messages: list[Json], escape: Escape
) -> str:
    """What the template leaves unsaid about the tools, for the system message."""
    sections = []
    if not template.lists_tools:
        sections.append("## Tools\nYou can use these tools:")
        for tool in escape([_declaration(tool) for tool in tools]):
            sections.append(
                f"### {tool['name']}\nDescription: {tool['description']}\n\nParameters: {dumps(tool['parameters'])}"
            )
    has_system = bool(messages) and messages[0]["role"] == "system"
    if not template.explains_calls and (sections or (format.is_ours_to_write and has_system)):
        example = format.write([("tool_name", {"parameter": "value"})])
        sections.append(f"When a tool is needed, call it in exactly this form, with its arguments as JSON:\n{example}")
    return "\n\n".join(sections)
