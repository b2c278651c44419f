"""Chat, Messages and Responses through the official SDKs, on replies that a random model would never give."""

import base64
import json
import re
import shutil
import socket
from types import SimpleNamespace

import anthropic
import httpx
import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from hetero_moe.api import http, listener, service
from hetero_moe.engine.messages import Output, Sampling
from hetero_moe.errors import InputError
from hetero_moe.serving.jobs import Job
from hetero_moe.serving.replies import Reply
from tests.dialects import CALLS, LIKE_QWEN, TOOLS, WRITTEN
from tests.scripted import scripted_server

REPLY = "<think>\nHm. STOP\n</think>\n\nOn it, é.\n" + WRITTEN["QWEN"]
HI = [{"role": "user", "content": "hi"}]
FUNCTIONS = [{"name": tool.name, "description": tool.description, "parameters": tool.parameters} for tool in TOOLS]
CHAT = {"model": "x", "messages": HI, "tools": [{"type": "function", "function": each} for each in FUNCTIONS]}
RESPONSES = {"model": "x", "input": "hi", "tools": [{"type": "function", **each} for each in FUNCTIONS]}
MESSAGES = {
    "model": "x",
    "max_tokens": 999,
    "messages": HI,
    "thinking": {"type": "enabled", "budget_tokens": 1024},
    "tools": [{"name": tool.name, "description": tool.description, "input_schema": tool.parameters} for tool in TOOLS],
}
BODIES = {"chat/completions": CHAT, "responses": RESPONSES, "messages": MESSAGES}


@pytest.fixture(scope="module")
def running(float_folder, tmp_path_factory):
    (template := tmp_path_factory.mktemp("template") / "chat.jinja").write_text(LIKE_QWEN, "utf-8-sig", newline="\r\n")
    with scripted_server(float_folder, template, api_key="sesame") as running:
        yield running


@pytest.fixture
def engine(running):
    running[1].say(REPLY)
    return running[1]


@pytest.fixture(scope="module")
def gpt(running):
    return openai.OpenAI(base_url=f"{running[0]}/v1", api_key="sesame", max_retries=0)


@pytest.fixture(scope="module")
def claude(running):
    return anthropic.Anthropic(base_url=running[0], api_key="sesame", max_retries=0, _strict_response_validation=True)


@pytest.fixture(scope="module")
def post(running):
    with httpx.Client(base_url=f"{running[0]}/v1/", headers={"Authorization": "Bearer sesame"}) as client:
        yield lambda route, **changes: client.post(route, json=BODIES[route] | changes)


def chat_both_ways(gpt, **changes):
    whole = gpt.chat.completions.create(**CHAT | changes)
    with gpt.chat.completions.stream(**CHAT | changes, stream_options={"include_usage": True}) as stream:
        try:
            streamed = stream.get_final_completion()
        except openai.LengthFinishReasonError as error:
            streamed = error.completion

    def gist(reply):
        (choice,), message = reply.choices, reply.choices[0].message
        calls = [(each.function.name, each.function.arguments) for each in message.tool_calls or ()]
        return getattr(message, "reasoning_content", ""), message.content or "", calls, choice.finish_reason

    assert gist(whole) == gist(streamed) and whole.usage == streamed.usage
    return gist(whole), whole


def messages_both_ways(claude, **changes):
    whole = claude.messages.create(**MESSAGES | changes)
    with claude.messages.stream(**MESSAGES | changes) as stream:
        streamed = stream.get_final_message()

    def gist(reply):
        # The SDK makes what it can of a streamed call that is cut short.
        fields = {"type", "text", "thinking", "name", *(["input"] if reply.stop_reason != "max_tokens" else [])}
        blocks = [each.model_dump(include=fields) for each in reply.content]
        return blocks, reply.stop_reason, reply.stop_sequence, reply.usage

    assert gist(whole) == gist(streamed)
    return whole


def responses_both_ways(gpt, post, **changes):
    whole = gpt.responses.create(**RESPONSES | changes)
    lines = post("responses", stream=True, **changes).text.splitlines()
    check = pydantic.TypeAdapter(ResponseStreamEvent).validate_json  # the SDK itself lets anything through
    events = [check(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
    assert [each.sequence_number for each in events] == list(range(len(events)))
    done = [each.item for each in events if each.type == "response.output_item.done"]
    assert done == events[-1].response.output and events[-1].type == f"response.{whole.status}"
    for item, twin in zip(done, whole.output, strict=True):
        assert item.model_dump(exclude={"id", "call_id"}) == twin.model_dump(exclude={"id", "call_id"})
        deltas = "".join(each.delta for each in events if each.type.endswith(".delta") and each.item_id == item.id)
        fields = item.model_dump()
        assert deltas == (item.content[0].text if "content" in fields else fields.get("arguments", fields.get("input")))
    return whole


def test_chat(gpt, engine):
    (reasoning, text, calls, finish), whole = chat_both_ways(gpt, stop="STOP")
    assert (reasoning, text, finish) == ("Hm. STOP", "On it, é.", "tool_calls")
    assert [(name, json.loads(arguments)) for name, arguments in calls] == CALLS
    assert whole.usage.prompt_tokens_details.cached_tokens == 3
    assert 8 < whole.usage.completion_tokens_details.reasoning_tokens < 30
    chunks = gpt.chat.completions.create(**CHAT, stream=True)
    assert sum(bool(chunk.choices[0].delta.tool_calls) for chunk in chunks) > 20


def test_messages(claude, engine):
    reply = messages_both_ways(claude)
    thought, text, *calls = reply.content
    assert (thought.thinking, text.text, reply.stop_reason) == ("Hm. STOP", "On it, é.", "tool_use")
    assert [(each.name, each.input) for each in calls] == CALLS
    counted = claude.messages.count_tokens(**{name: each for name, each in MESSAGES.items() if name != "max_tokens"})
    assert (reply.usage.input_tokens + 3, reply.usage.cache_read_input_tokens) == (counted.input_tokens, 3)
    stopped = messages_both_ways(claude, stop_sequences=[", é"])
    assert (stopped.content[-1].text, stopped.stop_reason, stopped.stop_sequence) == ("On it", "stop_sequence", ", é")


def test_responses(gpt, post, engine):
    reply = responses_both_ways(gpt, post)
    thought, _, *calls = reply.output
    assert (thought.content[0].text, reply.output_text, reply.status) == ("Hm. STOP", "On it, é.", "completed")
    assert [(each.name, json.loads(each.arguments)) for each in calls] == CALLS
    with gpt.responses.stream(**RESPONSES) as stream:
        assert stream.get_final_response().output_text == reply.output_text


@pytest.mark.parametrize("tokens", [3, 12, 36, 60, 100, 140])
def test_a_reply_that_is_cut_off_says_so(gpt, claude, post, engine, tokens):
    assert chat_both_ways(gpt, max_tokens=tokens)[0][-1] == "length"
    assert messages_both_ways(claude, max_tokens=tokens).stop_reason == "max_tokens"
    assert responses_both_ways(gpt, post, max_output_tokens=tokens).incomplete_details.reason == "max_output_tokens"


@pytest.mark.parametrize("end", [" <c>", '"007", ', '"b"'])
def test_a_call_that_the_model_breaks_off_is_not_finished_and_blames_no_limit(gpt, claude, post, engine, end):
    engine.say(REPLY[: REPLY.rindex(end, 0, REPLY.index('"b"]') + 3) + len(end)])
    assert chat_both_ways(gpt)[0][-1] == "stop"
    reply = claude.messages.create(**MESSAGES)
    assert (reply.stop_reason, reply.content[-1].input) == ("end_turn", {})
    reply = responses_both_ways(gpt, post)
    assert (reply.status, reply.output[-1].status) == ("completed", "incomplete")


def test_a_stream_starts_with_the_count_of_cached_tokens(claude, engine):
    start, *_ = claude.messages.create(**MESSAGES, stream=True)
    assert start.message.usage.cache_read_input_tokens == 3


def test_anthropics_sdk_lists_the_model(claude):
    assert [each.id for each in claude.models.list()] == [claude.models.retrieve("x").id] == ["small"]


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize("stream", [False, True])
def test_replies_are_readable_in_curl(post, engine, route, stream):
    engine.say("\u4f60\u597d\u2028")
    text = post(route, stream=stream).text
    assert "\u4f60" in text and "\u597d" in text and "\\u2028" in text  # the last would end a line in some clients


def test_codex_is_told_in_the_stream_that_its_history_is_too_long(gpt):
    *_, last = gpt.responses.create(model="x", input="z" * 5000, stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")


def test_tools_that_items_declare(gpt, post, engine):
    search = {"type": "tool_search", "execution": "client", "description": "Finds tools"}
    note, clock = RESPONSES["tools"]
    engine.say('<tool_call>{"name":"tool_search","arguments":{"query":"time"}}')
    items = [{"type": "additional_tools", "role": "developer", "tools": [note]}, *HI]
    (call,) = gpt.responses.create(model="x", tools=[search], input=items).output
    assert (call.type, call.arguments) == ("tool_search_call", {"query": "time"})
    assert "Saves a note." in engine.prompt and "Tells the time." not in engine.prompt
    found = {"type": "tool_search_output", "call_id": call.call_id, "execution": "client", "tools": [clock]}
    gpt.responses.create(model="x", tools=[search], input=[*items, call, found])
    assert "Tells the time." in engine.prompt and 'tool_search {"query": "time"}' in engine.prompt


def test_chats_custom_tools(gpt, engine):
    engine.say(r'<tool_call>{"name":"patch","arguments":{"input":"x\ny"}}')
    tools = [{"type": "custom", "custom": {"name": "patch"}}]
    said = gpt.chat.completions.create(model="x", messages=HI, tools=tools).choices[0].message
    assert said.tool_calls[0].custom.input == "x\ny"
    gpt.chat.completions.create(model="x", messages=[*HI, said], tools=tools)
    assert r'patch {"input": "x\ny"}' in engine.prompt


def test_each_protocols_replay_of_a_reply_makes_the_same_prompt(gpt, claude, engine):
    said = gpt.chat.completions.create(**CHAT).choices[0].message
    results = [{"role": "tool", "tool_call_id": each.id, "content": each.function.name} for each in said.tool_calls]
    gpt.chat.completions.create(**CHAT | {"messages": [{"role": "system", "content": "Be good."}, *HI, said, *results]})
    prompt = engine.prompt
    assert "<think>Hm. STOP</think>On it, é.<tool_call>save_note" in prompt and "tool\nclock.now<|end|>" in prompt

    said = claude.messages.create(**MESSAGES).content
    results = [{"type": "tool_result", "tool_use_id": each.id, "content": each.name} for each in reversed(said[2:])]
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1fdf3;", "Be good.")]
    turns = [*HI, {"role": "assistant", "content": said}, {"role": "user", "content": results}]
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    claude.messages.create(**MESSAGES | {"messages": turns, "system": system, "tools": [*MESSAGES["tools"], hosted]})
    assert engine.prompt == prompt

    said = gpt.responses.create(**RESPONSES).output
    results = [{"type": "function_call_output", "call_id": each.call_id, "output": each.name} for each in said[2:]]
    items = [*HI, {"type": "web_search_call", "id": "a"}, *said, *results]
    tools = [*RESPONSES["tools"], {"type": "web_search"}]
    gpt.responses.create(**RESPONSES | {"input": items, "instructions": "Be good.", "tools": tools})
    assert engine.prompt == prompt


def test_codexs_custom_and_namespaced_tools(gpt, post, engine):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "a: b"}}
    space = {"type": "namespace", "name": "mcp", "description": "", "tools": [{"type": "function", "name": "find"}]}
    engine.say(r'<tool_call>{"name":"patch","arguments":{"input":"x\ny"}}<tool_call>{"name":"mcp__find"}')
    custom, spaced = responses_both_ways(gpt, post, tools=[patch, space]).output
    assert (custom.type, custom.input, spaced.namespace, spaced.name) == ("custom_tool_call", "x\ny", "mcp", "find")
    result = {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "done"}
    gpt.responses.create(model="x", tools=[patch, space], input=[*HI, custom, spaced, result])
    assert all(each in engine.prompt for each in ("a: b", r'patch {"input": "x\ny"}', "mcp__find {}", "tool\ndone"))


@pytest.mark.parametrize(
    ("route", "switch"),
    [
        ("chat/completions", {"chat_template_kwargs": {"enable_thinking": False}}),
        ("chat/completions", {"chat_template_kwargs": {"thinking": False}}),
        ("chat/completions", {"enable_thinking": False}),
        ("chat/completions", {"thinking": False}),
        ("chat/completions", {"thinking": {"type": "disabled"}}),
        ("chat/completions", {"reasoning_effort": "none"}),
        ("chat/completions", {"reasoning": {"enabled": False}}),
        ("responses", {"reasoning": {"effort": "none"}}),
        ("messages", {"thinking": None}),
    ],
)
def test_each_clients_thinking_switch(post, engine, route, switch):
    assert post(route).is_success and engine.prompt.endswith("assistant\n")
    assert post(route, **switch).is_success and engine.prompt.endswith("<think></think>")


@pytest.mark.parametrize(
    ("route", "choice"),
    [
        ("chat/completions", {"type": "function", "function": {"name": "clock.now"}}),
        ("chat/completions", {"type": "allowed_tools", "allowed_tools": {"tools": CHAT["tools"][1:]}}),
        ("responses", {"type": "function", "name": "clock.now"}),
        ("messages", {"type": "tool", "name": "clock.now"}),
    ],
)
def test_a_named_tool_is_the_only_one_in_the_grammar(post, engine, route, choice):
    assert post(route, tool_choice=choice).is_success
    assert "clock.now" in engine.sampling.grammar and "save_note" not in engine.sampling.grammar


def test_hosted_tools_and_empty_parts_are_passed_over(post, engine):
    blocks = [
        {"type": "server_tool_use"},
        {"type": "web_search_tool_result", "content": [{"type": "web_search_result"}]},
    ]
    assert post("messages", messages=[*HI, {"role": "assistant", "content": blocks}, *HI]).is_success
    assert post("chat/completions", messages=with_part({"type": "text", "text": None})).is_success
    tools = [{"type": "namespace", "name": "mcp", "tools": RESPONSES["tools"]}]
    choice = {"type": "allowed_tools", "tools": [{"type": "web_search"}, {"type": "function", "name": "save_note"}]}
    assert post("responses", tools=tools, tool_choice=choice).is_success and "mcp__save_note" in engine.sampling.grammar


def test_a_token_of_words_and_space_arrives_whole():
    tokenizer = SimpleNamespace(bytes_of=lambda _: b".\n\n", is_control=lambda _: False)
    assert Reply(tokenizer, Job([1], Sampling()), 0).push(Output(0, 1)).added("text") == ".\n\n"


def test_a_prefilled_reply_goes_on(claude, engine):
    engine.say(" sir")
    reply = claude.messages.create(model="x", max_tokens=9, messages=[*HI, {"role": "assistant", "content": "Dear"}])
    assert engine.prompt.endswith("Dear") and reply.content[0].text == " sir"


@pytest.mark.parametrize(
    ("route", "sign"),
    [("chat/completions", ": keep-alive"), ("responses", "event: response.in_progress"), ("messages", "event: ping")],
)
def test_keep_alives_flow_before_the_first_token(post, engine, monkeypatch, route, sign):
    monkeypatch.setattr(service, "KEEP_ALIVE_S", 0.01)
    engine.say("word", delay=0.5)
    assert post(route, stream=True).text.partition('"w"')[0].count(sign) > 1


def test_a_failure_in_mid_stream_reaches_each_sdk(gpt, claude, engine):
    engine.say("so far", failure="it broke")
    with pytest.raises(openai.APIError, match="it broke"):
        list(gpt.chat.completions.create(**CHAT, stream=True))
    with pytest.raises(anthropic.APIStatusError, match="it broke"):
        list(claude.messages.create(**MESSAGES, stream=True))
    assert list(gpt.responses.create(**RESPONSES, stream=True))[-1].response.error.message == "it broke"
    with pytest.raises(anthropic.InternalServerError, match="it broke"):
        claude.messages.create(**MESSAGES)


def with_part(part):
    return [{"role": "user", "content": [part]}]


ANSWERED = [{"role": "assistant", "content": "ok"}, *HI]
NOTES = base64.b64encode("\ufeffnotes".encode()).decode()


@pytest.mark.parametrize(
    ("route", "messages", "shown"),
    [
        ("chat/completions", [*with_part({"type": "image_url"}), *ANSWERED], "An image was here"),
        ("chat/completions", [*HI, {"role": "tool", "content": [{"type": "image_url"}]}], "An image was here"),
        ("messages", with_part({"type": "tool_result", "content": [{"type": "image"}]}), "An image was here"),
        ("messages", [*with_part({"type": "document", "source": {"type": "url"}}), *ANSWERED], "A file was here"),
        ("responses", [{"type": "function_call_output", "output": [{"type": "input_image"}]}], "An image was here"),
        ("messages", with_part({"type": "document", "source": {"type": "text", "data": "notes"}}), "user\nnotes"),
        ("messages", with_part({"type": "search_result", "title": "a", "content": [{"text": "b"}]}), "user\na\nb"),
        ("responses", with_part({"type": "input_file", "file_data": f"data:text/plain;base64,{NOTES}"}), "user\nnotes"),
        ("chat/completions", with_part({"type": "file", "file": {"file_data": NOTES}}), "user\nnotes"),
        ("chat/completions", [{"role": "assistant", "reasoning_content": "", "reasoning": "hm"}, *HI], "<think>hm"),
        ("chat/completions", [{"role": "assistant", "function_call": {"name": "old"}}, *HI], "<tool_call>old {}"),
        (
            "messages",
            [{"role": "system", "content": "x-anthropic-billing-header: 1\nBe good."}, *HI],
            "system\nBe good.",
        ),
    ],
)
def test_what_the_model_is_shown_of_a_part(post, engine, route, messages, shown):
    assert post(route, **{"input" if route == "responses" else "messages": messages}).is_success
    assert shown in engine.prompt


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"repeat_penalty": 1.5, "n_predict": 7}, {"repetition_penalty": 1.5, "max_tokens": 7}),
        ({"max_tokens": -1, "seed": -1}, {"max_tokens": None, "seed": None}),
        ({"logit_bias": [[5, False], [6, 2]]}, {"logit_bias": {5: -100, 6: 2}}),
        ({"n_probs": 2}, {"logprobs": 2}),
        ({"mirostat": 0, "typical_p": 1.0, "lora": [], "echo": False, "truncate_prompt_tokens": None}, {}),
    ],
)
def test_llama_cpps_names_and_defaults(post, engine, fields, expected):
    assert post("chat/completions", **fields).is_success
    assert {name: getattr(engine.sampling, name) for name in expected} == expected


@pytest.mark.parametrize(
    "fields",
    [{"response_format": {"json_schema": {"schema": {"const": "mark"}}}}, {"json_schema": '{"const": "mark"}'}],
)
def test_a_schema_holds_however_it_is_sent(post, engine, fields):
    assert post("chat/completions", **fields).is_success and "mark" in engine.sampling.grammar


@pytest.mark.parametrize(
    ("name", "value"),
    {
        "truncate_prompt_tokens": 9,
        "chat_template": "a",
        "documents": [{"text": "a"}],
        "echo": True,
        "use_beam_search": True,
        "stop_regex": "a",
        "lora_path": "a",
        "mirostat": 2,
        "typical_p": 0.9,
        "dry_multiplier": 0.8,
        "modalities": ["audio"],
        "web_search_options": {},
    }.items(),
)
def test_a_field_that_would_change_the_answer_is_not_ignored(post, name, value):
    reply = post("chat/completions", **{name: value})
    assert reply.status_code == 400 and name in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("route", "changes", "message"),
    [
        ("chat/completions", {"messages": with_part({"type": "image_url"})}, "only text.*image_url"),
        ("chat/completions", {"tool_choice": "always"}, "tool_choice"),
        ("chat/completions", {"tools": [{"function": {"name": "a b"}}]}, "tool's name"),
        ("chat/completions", {"response_format": {"type": "json_schema"}}, "needs a schema"),
        ("messages", {"messages": with_part({"type": "image", "source": {}})}, "only text.*image"),
        ("messages", {"messages": with_part({"type": "text", "text": "z" * 5000})}, "prompt is too long"),
        ("messages", {"output_config": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, "not supported"),
        ("responses", {"input": with_part({"type": "input_image"})}, "only text.*input_image"),
        ("responses", {"input": [{"type": "novel_call"}]}, "items of type 'novel_call'"),
        ("responses", {"regex": "a", "text": {"format": {"type": "json_object"}}}, "only one constraint"),
        ("responses", {"previous_response_id": "resp_1"}, "keeps no state"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "keeps no state"),
    ],
)
def test_bad_requests_get_each_protocols_own_error(post, route, changes, message):
    reply = post(route, stream=True, **changes)
    assert reply.status_code == 400 and (reply.json().get("type") == "error") == (route == "messages")
    assert reply.json()["error"]["type"] == "invalid_request_error"
    assert re.search(message, reply.json()["error"]["message"])


def test_the_key_guards_every_protocol(running, claude, gpt):
    with pytest.raises(anthropic.AuthenticationError):
        claude.with_options(api_key="wrong").messages.create(**MESSAGES)
    with pytest.raises(openai.AuthenticationError):
        gpt.with_options(api_key="wrong").responses.create(**RESPONSES)
    assert httpx.post(f"{running[0]}/tokenize", json={"prompt": "a"}).status_code == 401


def test_log_probabilities_are_bounded_across_choices(post, engine, monkeypatch):
    monkeypatch.setattr(service, "MAX_SCORED_TOKENS", 100)
    route = "chat/completions"
    assert "times max_tokens may be 100" in post(route, n=4, logprobs=True, max_tokens=26).text
    assert post(route, n=4, max_tokens=26).is_success and post(route, logprobs=True, max_tokens=101).is_success
    assert post(route, n=4, logprobs=True).is_success and engine.sampling.max_tokens == 25


def test_json_in_pieces_is_the_same_json():
    def data():
        return {"a": [{}, [], {1: "\u2028\u4f60", "b": iter([{"c": [1.5]}, None])}], "d": iter(())}

    assert "".join(http.json_pieces(data())) == http.to_json(data())


def test_each_sampling_field_has_its_default_from_a_flag_then_an_override_then_the_model(float_folder, tmp_path):
    folder = shutil.copytree(float_folder, tmp_path / "model")
    penalties = ("presence_penalty", "frequency_penalty", "repetition_penalty", "min_p")
    (folder / "generation_config.json").write_text(json.dumps(dict.fromkeys(penalties, 0.1) | {"max_new_tokens": 7}))
    overrides = dict.fromkeys(penalties[:3], 0.2) | {"logit_bias": {"5": -100}, "min_new_tokens": 2, "seed": 3}
    options = dict.fromkeys(penalties[:2], 0.3) | {"override_generation_config": json.dumps(overrides)}
    with scripted_server(folder, options=options) as (url, engine):
        for route, body in BODIES.items():
            body = {name: body[name] for name in ("messages", "input") if name in body}
            httpx.post(f"{url}/v1/{route}", json=body | {"presence_penalty": 0, "min_p": None}).raise_for_status()
            given = engine.sampling
            assert [getattr(given, name) for name in penalties] == [0, 0.3, 0.2, 0.1]
            assert (given.max_tokens, given.min_tokens, given.seed, given.logit_bias) == (7, 2, 3, {5: -100})


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [({"temprature": 1}, "temprature is none of"), ({"top_p": 2}, "top_p"), ({"stop_token_ids": [999]}, "999")],
)
def test_a_bad_default_stops_the_start(float_folder, overrides, complaint):
    with pytest.raises(InputError, match=complaint):
        scripted_server(float_folder, options={"override_generation_config": overrides}).__enter__()


def test_an_idle_connection_is_closed_and_one_that_waits_for_its_reply_is_not(running, engine, monkeypatch):
    monkeypatch.setattr(listener, "IDLE_S", 0.2)
    request = b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\n"
    for sent in (b"", request, request + b"\r\n" + request):
        with socket.create_connection(("127.0.0.1", httpx.URL(running[0]).port), timeout=60) as client:
            client.sendall(sent)
            assert client.makefile("rb").read().count(b"HTTP/1.1") == sent.count(b"\r\n\r\n")
    engine.say("late", delay=0.7)
    assert "late" in httpx.post(f"{running[0]}/v1/messages", json=MESSAGES, headers={"x-api-key": "sesame"}).text
