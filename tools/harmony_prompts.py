"""Compares our gpt-oss prompts with those of the makers' `openai-harmony` package, on random tools and histories.

    pip install openai-harmony
    python -m tools.harmony_prompts llama.cpp/models/templates/openai-gpt-oss-120b.jinja [CASES]

That package downloads its vocabulary, unless TIKTOKEN_ENCODINGS_BASE names a folder with o200k_base.tiktoken.
"""

import difflib
import json
import random
import sys
from datetime import date
from pathlib import Path
from typing import Any

import openai_harmony as theirs

from hetero_moe.text.conversation import Call, Conversation, Message, Tool
from hetero_moe.text.prompts.prompt import build_prompt
from hetero_moe.text.prompts.template import Template

TEXTS = ["Plain.", 'A "quote" and a \\.', "Two\nlines\n", "\u4f60\u597d", "null", " a\r\n\nb"]
VALUES = [*TEXTS, 0, -3, 1.5, 1e-7, True, None, [], ["a", 1], {"key": [None, "\u4f60"]}]
TYPES = ["string", "integer", "number", "boolean", "null", "array", "object", ["string", "null"], ["integer"], None]


def random_schema(rng: random.Random, depth: int, kind: Any = None) -> dict[str, Any]:
    kind = kind or rng.choice(TYPES)
    schema: dict[str, Any] = {"type": kind} if kind else {}
    for keyword in ("description", "title"):
        if rng.random() < 0.3:
            schema[keyword] = rng.choice(TEXTS)
    for keyword in ("enum", "examples"):
        if rng.random() < 0.2:
            schema[keyword] = rng.sample(VALUES, rng.randint(0, 3))
    if rng.random() < 0.3:
        schema["default"] = rng.choice(VALUES)
    if rng.random() < 0.15:
        schema["nullable"] = rng.random() < 0.8
    if depth and rng.random() < 0.2:
        schema[rng.choice(["oneOf", "anyOf"])] = [random_schema(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    if depth and kind == "array":
        schema["items"] = random_schema(rng, depth - 1)
    if depth and kind == "object":
        names = rng.sample(["path", "edits", "n", "old text"], rng.randint(1, 4))
        schema["properties"] = {name: random_schema(rng, depth - 1) for name in names}
        schema["required"] = rng.sample(names, rng.randint(0, len(names)))
    return schema


def random_conversation(rng: random.Random) -> Conversation:
    tools = [
        Tool(f"tool{number}", rng.choice(["", *TEXTS]), random_schema(rng, 3, "object") if rng.random() < 0.9 else {})
        for number in range(rng.randint(0, 3))
    ]
    messages = [Message("system", rng.choice(TEXTS))] * rng.randint(0, 1)
    for _ in range(rng.randint(1, 3)):
        messages.append(Message("user", rng.choice(TEXTS)))
        for _ in range(rng.randint(0, 2) if tools else 0):
            arguments = [json.dumps({"path": rng.choice(VALUES)}) for _ in range(rng.randint(1, 2))]
            calls = [Call(str(at), rng.choice(tools).name, text) for at, text in enumerate(arguments)]
            messages.append(Message("assistant", rng.choice(["", *TEXTS]), rng.choice(["", *TEXTS]), calls))
            messages += [Message("tool", rng.choice(TEXTS), call_id=call.id) for call in calls]
        messages.append(Message("assistant", rng.choice(TEXTS), rng.choice(TEXTS)))
    return Conversation(messages[:-1], tools, variables={"reasoning_effort": rng.choice(["low", "medium", "high"])})


def their_messages(chat: Conversation) -> list[theirs.Message]:
    """Harmony's guide has the caller drop the reasoning that has led to an answer."""
    said = theirs.Message.from_role_and_content
    system = theirs.SystemContent.new().with_conversation_start_date(date.today().isoformat())
    system = system.with_reasoning_effort(theirs.ReasoningEffort(chat.variables["reasoning_effort"].title()))
    developer = theirs.DeveloperContent.new()
    if chat.messages[0].role == "system":
        developer = developer.with_instructions(chat.messages[0].text)
    if chat.tools:
        tools = [theirs.ToolDescription.new(t.name, t.description, t.parameters or None) for t in chat.tools]
        developer = developer.with_function_tools(tools)
    messages = [said(theirs.Role.SYSTEM, system)]
    if developer.instructions or chat.tools:
        messages.append(said(theirs.Role.DEVELOPER, developer))
    names = {}
    for message in chat.messages:
        if message.role == "user":
            messages.append(said(theirs.Role.USER, message.text))
        elif message.role == "tool":
            author = theirs.Author.new(theirs.Role.TOOL, names[message.call_id])
            result = theirs.Message.from_author_and_content(author, message.text)
            messages.append(result.with_channel("commentary").with_recipient("assistant"))
        elif message.calls:
            for text, channel in ((message.reasoning, "analysis"), (message.text, "commentary")):
                messages += [said(theirs.Role.ASSISTANT, text).with_channel(channel)] if text else []
            for call in message.calls:
                names[call.id] = f"functions.{call.name}"
                written = said(theirs.Role.ASSISTANT, call.arguments).with_channel("commentary")
                messages.append(written.with_recipient(names[call.id]).with_content_type("<|constrain|>json"))
        elif message.role == "assistant":
            messages = [each for each in messages if each.channel != "analysis"]
            messages.append(said(theirs.Role.ASSISTANT, message.text).with_channel("final"))
    return messages


def main(template: Template, cases: int) -> int:
    encoding = theirs.load_harmony_encoding(theirs.HarmonyEncodingName.HARMONY_GPT_OSS)
    for seed in range(cases):
        chat = random_conversation(random.Random(seed))
        conversation = theirs.Conversation.from_messages(their_messages(chat))
        right = encoding.decode(encoding.render_conversation_for_completion(conversation, theirs.Role.ASSISTANT))
        ours = build_prompt(template, lambda value: value, chat).text
        if ours != right:
            print(f"seed {seed}", *difflib.unified_diff(right.split("\n"), ours.split("\n")), sep="\n")
            return 1
    print(f"all {cases} prompts are equal")
    return 0


if __name__ == "__main__":
    sys.exit(main(Template(Path(sys.argv[1]).read_text(), {}), int(sys.argv[2]) if len(sys.argv) > 2 else 2000))
