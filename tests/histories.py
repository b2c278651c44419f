"""An agent's conversation, damaged at random, as each API's client would send it."""

import itertools
import json

from hetero_moe.api.anthropic.requests import MessagesRequest
from hetero_moe.api.openai.requests import Chat
from hetero_moe.api.responses.requests import ResponsesRequest
from hetero_moe.text.prompts.efforts import SCALE
from hetero_moe.text.prompts.prompt import build_prompt

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
ROUTES = {"/v1/chat/completions": Chat, "/v1/messages": MessagesRequest, "/v1/responses": ResponsesRequest}


def conversation(rng):
    """Messages in Chat's form. Each of their texts and arguments is a word that occurs only once."""
    words = (f"word{number}." for number in itertools.count())
    messages = [{"role": "system", "content": next(words)}]
    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": next(words)})
        for _ in range(rng.randint(0, 3)):
            calls = [{"id": f"id{len(messages)}_{at}", "path": next(words)} for at in range(rng.choice([1, 1, 3]))]
            messages.append({"role": "assistant", "content": rng.choice(["", next(words)]), "calls": calls})
            messages += [{"role": "tool", "content": next(words), "id": call["id"]} for call in calls]
        messages.append({"role": "assistant", "content": next(words)})
    return messages[:-1]


def damaged(rng, messages):
    """Cut, with turns dropped and reordered. At least one is left."""
    start = rng.choice([0, 1, rng.randrange(len(messages))])
    kept = messages[: rng.randint(0, 1)] if start else []
    share = rng.choice([1, 0.8, 0.5])
    kept += [each for each in messages[start : rng.randint(start + 1, len(messages))] if rng.random() < share]
    kept = kept or messages[-1:]
    for _ in range(rng.randint(0, 3)):
        moved = kept.pop(rng.randrange(len(kept)))
        kept.insert(rng.randint(0, len(kept)), moved)
    return kept


def words_in(messages):
    texts = [each["content"] for each in messages] + [call["path"] for each in messages for call in _calls(each)]
    return [text for text in texts if text]


def _calls(message):
    return message.get("calls", [])


def _function(call):
    return {"name": "read", "arguments": json.dumps({"path": call["path"]})}


def _for_chat(message):
    calls = [{"id": call["id"], "function": _function(call)} for call in _calls(message)]
    return [{**message, "tool_calls": calls, "tool_call_id": message.get("id")}]


def _for_messages(message):
    if message["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": message["id"], "content": message["content"]}
        return [{"role": "user", "content": [result]}]
    uses = [{"type": "tool_use", "id": c["id"], "name": "read", "input": {"path": c["path"]}} for c in _calls(message)]
    return [{"role": message["role"], "content": [{"type": "text", "text": message["content"]}, *uses]}]


def _for_responses(message):
    if message["role"] == "tool":
        return [{"type": "function_call_output", "call_id": message["id"], "output": message["content"]}]
    calls = [{"type": "function_call", "call_id": call["id"], **_function(call)} for call in _calls(message)]
    return [{"role": message["role"], "content": message["content"]}, *calls]


def body_for(route, messages, effort=None, has_tools=True):
    def listed(convert):
        return [item for message in messages for item in convert(message)]

    if route == "/v1/messages":
        tools = [{"name": "read", "input_schema": SCHEMA}] * has_tools
        thinking = {"thinking": {"type": "adaptive"}, "output_config": {"effort": effort}} if effort else {}
        return {"messages": listed(_for_messages), "tools": tools, **thinking}
    function = {"name": "read", "parameters": SCHEMA}
    if route == "/v1/responses":
        tools = [{"type": "function", **function}] * has_tools
        return {"input": listed(_for_responses), "tools": tools, "reasoning": {"effort": effort}}
    return {"messages": listed(_for_chat), "tools": [{"function": function}] * has_tools, "reasoning_effort": effort}


def any_history_renders(rng, template):
    """A fuzzer, as those of `fuzzing` are. At any effort, the prompt has each word that is left, once."""
    messages, effort = damaged(rng, conversation(rng)), rng.choice([None, "none", *SCALE])
    for route, schema in ROUTES.items():
        chat = schema.model_validate(body_for(route, messages, effort, bool(template.calls))).conversation()
        prompt = build_prompt(template, lambda value: value, chat).text
        assert [word for word in words_in(messages) if prompt.count(word) != 1] == [], (route, messages, prompt)
