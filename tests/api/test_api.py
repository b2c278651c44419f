"""The official client, and raw HTTP, against a real server on a small merged model."""

import json
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import httpx
import numpy as np
import openai
import pydantic
import pytest
import torch

from hetero_moe.text.tokenizers.tokenizer import load_tokenizer
from tests import builders
from tests.gguf_builder import save_gguf
from tests.running import COMMAND, engine_for, logits_of, random_tokens, serving, wait_for

MESSAGES = [{"role": "user", "content": "the quick fox"}]
ENDLESS_SCHEMA = {"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "required": ["a"]}
ENDLESS_SCHEMA["$defs"] = {"a": {"$ref": "#/$defs/a"}}
ENDLESS = {"extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def merged_folder(small):
    return small("qwen3_moe", "merged")  # the usual one has a tied head, and so mostly repeats itself


@pytest.fixture(scope="module")
def server(merged_folder, tmp_path_factory):
    flags = "--served-model-name", "small", "--max-num-seqs", "3", "--max-model-len", "600", "--kv-cache-tokens", "640"
    with serving(merged_folder, tmp_path_factory.mktemp("log") / "log", *flags) as server:
        yield server
    assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="module")
def long_server(tmp_path_factory):
    """It has one seat, and a context that would take hours to fill."""
    folder = tmp_path_factory.mktemp("long")
    path = save_gguf(builders.save_model(folder / "long", max_position_embeddings=10**6), folder / "long.gguf")
    with serving(path, folder / "log", "--max-num-seqs", "1") as server:
        yield server
    assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="module")
def tokenizer(merged_folder):
    return load_tokenizer(merged_folder)


def complete(server, **options):
    return server.client.completions.create(
        **{"model": "any", "prompt": "the fox", "max_tokens": 30, **ENDLESS, **options}
    )


def test_health_and_models(server):
    assert httpx.get(f"{server.url}/health").status_code == 200
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("a/b").id] == ["small"]


def test_streamed_chat_is_the_whole_one(server, tokenizer):
    options = {
        "model": "x",
        "messages": MESSAGES,
        "max_completion_tokens": 60,
        "seed": 4,
        "logprobs": True,
        "top_logprobs": 2,
    }
    whole = server.client.chat.completions.create(**options, **ENDLESS)
    *chunks, last = server.client.chat.completions.create(
        **options, **ENDLESS, stream=True, stream_options={"include_usage": True}
    )
    choices, (choice,) = [chunk.choices[0] for chunk in chunks], whole.choices
    assert choices[0].delta.role == choice.message.role == "assistant"
    assert "".join(each.delta.content for each in choices) == choice.message.content
    assert [token for each in choices[1:] for token in each.logprobs.content] == choice.logprobs.content
    assert [each.finish_reason for each in choices] == [None] * (len(choices) - 1) + ["length"]
    counted = httpx.post(f"{server.url}/tokenize", json={"messages": MESSAGES}).json()
    assert tokenizer.decode(counted["tokens"]) == "<|role|>user\nthe quick fox<|end|><|role|>assistant\n"
    assert (last.choices, last.usage) == ([], whole.usage)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (counted["count"], 60)
    assert all(len(token.top_logprobs) == 2 for token in choice.logprobs.content)


def test_responses_has_logprobs_too(server):
    options = {"model": "x", "seed": 4, "top_logprobs": 2, "logit_bias": dict.fromkeys(range(70, 90), 100)}
    (chat,) = server.client.chat.completions.create(messages=MESSAGES, max_tokens=9, logprobs=True, **options).choices
    reply = server.client.responses.create(model="x", input=MESSAGES, max_output_tokens=9, extra_body=options)
    assert [each.model_dump() for each in reply.output[0].content[0].logprobs] == chat.logprobs.model_dump()["content"]


def test_stream_framing(server):
    reply = httpx.post(
        f"{server.url}/v1/completions", content=json.dumps({"prompt": [5], "max_tokens": 9, "stream": True})
    )
    *events, done, rest = reply.text.split("\n\n")
    assert reply.headers["content-type"] == "text/event-stream; charset=utf-8" and (done, rest) == ("data: [DONE]", "")
    assert events and all("usage" not in json.loads(event.removeprefix("data: ")) for event in events)


def test_characters_split_across_tokens_arrive_whole(server, tokenizer):
    bias = dict.fromkeys(tokenizer.encode("é"), 100)  # its two bytes, in random order
    chunks = list(complete(server, logit_bias=bias, temperature=5, seed=1, max_tokens=80, stream=True, logprobs=0))
    tokens = [token for chunk in chunks for token in chunk.choices[0].logprobs.tokens]
    expected = bytes.fromhex("".join(token.removeprefix("bytes:\\x") for token in tokens)).decode(errors="replace")
    assert "é" in expected and "".join(chunk.choices[0].text for chunk in chunks) == expected


@pytest.mark.parametrize("stream", [False, True])
def test_stop_strings(server, tokenizer, stream):
    options = {"logit_bias": {tokenizer.encode(letter)[0]: 100 for letter in "xyz"}, "temperature": 9, "seed": 2}
    text = complete(server, **options).choices[0].text
    reply = complete(server, **options, stop=["never", text[10:15]], stream=stream)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    assert "".join(each.text for each in choices) == text[: text.index(text[10:15])]
    assert choices[-1].finish_reason == "stop"
    assert complete(server, **options, stop=[*"xyz"], extra_body={"min_tokens": 4}).choices[0].text == text[:4]


def test_the_end_token_stops_unless_ignored(server):
    ended, ignored = complete(server, logit_bias={0: 100}, extra_body={}), complete(server, logit_bias={0: 100})
    assert (ended.choices[0].text, ended.choices[0].finish_reason, ended.usage.completion_tokens) == ("", "stop", 1)
    assert (ignored.choices[0].finish_reason, ignored.usage.completion_tokens) == ("length", 30)


def test_words_and_tokens_that_are_ruled_out(server, tokenizer):
    def text(**fields):
        return complete(server, temperature=9, seed=3, max_tokens=60, extra_body=fields).choices[0].text

    letters = {"allowed_token_ids": [tokenizer.encode(letter)[0] for letter in "xyz"]}
    free, without = text(**letters), text(**letters, bad_words=["xy", "zz"])
    assert set(free) == set(without) == set("xyz") and "xy" in free and "zz" in free
    assert "xy" not in without and "zz" not in without
    assert text(**letters, stop="zz", include_stop_str_in_output=True) == free[: free.index("zz") + 2]


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"regex": "(yes|no)"}},
        {"structured_outputs": {"choice": ["yes", "no"]}},
        {"guided_choice": ["yes", "no"]},
        {"regex": "yes|no"},
        {"ebnf": 'root ::= "yes" | "no"'},
        {"grammar": 'root ::= "yes" | "no"'},
    ],
    ids=str,
)
def test_each_servers_spelling_of_a_constraint(server, fields):
    options = {"model": "x", "n": 8, "seed": 0, "temperature": 9, "extra_body": fields}
    chat = server.client.chat.completions.create(messages=MESSAGES, **options)
    plain = server.client.completions.create(prompt="a", **options)
    assert {each.message.content for each in chat.choices} == {each.text for each in plain.choices} == {"yes", "no"}


def test_a_salt_is_a_cache_of_its_own(server):
    replies = [complete(server, prompt=random_tokens(200, 98), extra_body={"cache_salt": salt}) for salt in "aab"]
    assert [each.usage.prompt_tokens_details.cached_tokens for each in replies] == [0, 128, 0]


def test_a_full_context_has_its_own_stop_reason(server):
    def reason(max_tokens):
        body = {"messages": MESSAGES, "max_tokens": max_tokens, "ignore_eos": True}
        return httpx.post(f"{server.url}/v1/messages", json=body).json()["stop_reason"]

    assert (reason(5), reason(32000)) == ("max_tokens", "model_context_window_exceeded")


def test_seeds(server):
    first, again, other = (complete(server, seed=seed).choices[0].text for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt(server, tokenizer, merged_folder, max_tokens):
    text = "the lazy dog jumps over the quick brown fox, " * 20
    prompt = tokenizer.encode(text)
    (choice,) = complete(server, prompt=[prompt], echo=True, logprobs=1, max_tokens=max_tokens, temperature=0).choices
    scores, count = choice.logprobs, len(prompt)
    expected = torch.tensor(logits_of(engine_for(merged_folder), prompt)).log_softmax(-1)
    assert choice.text.startswith(text) and len(scores.tokens) == count + max_tokens
    assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
    np.testing.assert_allclose(scores.token_logprobs[1:count], expected[range(count - 1), prompt[1:]], atol=1e-5)
    np.testing.assert_allclose(
        [max(top.values()) for top in scores.top_logprobs[1:count]], expected[:-1].amax(1), atol=1e-5
    )
    assert all(text.startswith(token, at) for token, at in zip(scores.tokens[:count], scores.text_offset, strict=False))


@pytest.mark.parametrize("stream", [False, True])
def test_several_prompts_and_choices(server, stream):
    prompts, texts = ["the fox", "a dog"], [""] * 6
    reply = complete(server, prompt=prompts, n=3, seed=7, stream=stream, stream_options={"include_usage": True})
    for chunk in reply if stream else [reply]:
        for choice in chunk.choices:
            texts[choice.index] += choice.text
    alone = [complete(server, prompt=prompt, seed=seed) for prompt in prompts for seed in (7, 8, 9)]
    assert texts == [each.choices[0].text for each in alone]
    assert chunk.usage.total_tokens == 6 * 30 + alone[0].usage.prompt_tokens + alone[3].usage.prompt_tokens


def test_a_cached_prefix_is_reported_and_can_still_be_scored(server):
    cold, warm = (complete(server, prompt=random_tokens(300, 99), seed=1, logprobs=1) for _ in range(2))
    assert [each.usage.prompt_tokens_details.cached_tokens for each in (cold, warm)] == [0, 256]
    assert cold.choices == warm.choices
    (scored,) = complete(server, prompt=random_tokens(300, 99), extra_body={"prompt_logprobs": 1}).choices
    assert [
        str(token) in each for token, each in zip(random_tokens(300, 99), scored.prompt_logprobs, strict=True) if each
    ] == [True] * 299


def test_a_random_model_follows_a_schema(server, tokenizer):
    class Pet(pydantic.BaseModel):
        kind: Literal["fox", "dog"]
        legs: int = pydantic.Field(ge=0, le=4)
        name: str = pydantic.Field(max_length=5)

    reply = server.client.chat.completions.parse(model="x", messages=MESSAGES, response_format=Pet, n=4, seed=0)
    assert len({choice.message.parsed.name for choice in reply.choices}) > 1
    reply = server.client.responses.parse(model="x", input="a", text_format=Pet)
    assert isinstance(reply.output_parsed, Pet) and reply.text.format.schema_["title"] == "Pet"
    options = {"response_format": {"type": "json_object"}, "logit_bias": {tokenizer.encode("}")[0]: 100}}
    reply = server.client.chat.completions.create(model="x", messages=MESSAGES, **options)
    assert json.loads(reply.choices[0].message.content) == {}


def test_tokenize_and_detokenize(server, tokenizer):
    def post(route, **body):
        return httpx.post(f"{server.url}/{route}", json=body)

    tokens = post("tokenize", prompt="the 🦊<|end|>").json()["tokens"]
    assert tokens[-1] == 0 and post("detokenize", tokens=tokens).json() == {"prompt": "the 🦊<|end|>"}
    assert httpx.get(f"{server.url}/tokenizer_info").json()["eos_token"] == "<|end|>"
    cut = httpx.post(f"{server.url}/tokenize", content=rb'{"prompt": "\ud83e \\ud83e \ud83e\udd8a"}').json()["tokens"]
    assert tokenizer.decode(cut) == "\ufffd \\ud83e 🦊"
    assert post("detokenize", tokens=[-1]).status_code == post("tokenize").status_code == 400


def test_chat_in_a_terminal_stops_a_reply_on_ctrl_c(long_server):
    arguments = [COMMAND, "chat", "--url", f"{long_server.url}/v1", "--temperature", "0"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as chat:
        for _ in range(2):  # it goes on to the next line, and the server's one seat is free for that
            chat.stdin.write(b"hello\n")
            said = chat.stdout.read(1)
            chat.send_signal(signal.SIGINT)
            while not said.endswith(b"; stopped]\n"):
                said += chat.stdout.read(1) or pytest.fail(str(said))
        chat.stdin.close()
    assert chat.returncode == 0 and b"\x1b" not in said


def test_many_clients_get_what_they_would_alone(server):
    """More of them than run at once, and more tokens than the pool holds."""

    def ask(seed):
        return complete(server, prompt=random_tokens(100, seed), max_tokens=200, seed=seed).choices[0].text

    with ThreadPoolExecutor(7) as pool:
        assert list(pool.map(ask, range(7))) == [ask(seed) for seed in range(7)]


def test_what_clients_add_is_tolerated(server):
    messages = [{"role": "developer", "content": [{"type": "text", "text": "hi"}]}, {"role": "user", "content": None}]
    body = {"messages": messages, "max_tokens": 1, "stop": None, "n": 1, "tools": [], "top_k": -1, "novel": {"a": 1}}
    assert httpx.post(f"{server.url}/v1/chat/completions", json=body).status_code == 200


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("completions", b"{", "Invalid JSON"),
        ("completions", b"[]", "object"),
        (
            "completions",
            {"prompt": "a", "response_format": {"type": "json_object", "schema": ENDLESS_SCHEMA}},
            "schema",
        ),
        ("completions", b'{"prompt": "a", "temperature": NaN}', "temperature"),
        ("completions", {}, "prompt: Field required"),
        ("completions", {"prompt": ""}, "empty"),
        ("completions", {"prompt": [5, 331]}, "token id 331"),
        ("completions", {"prompt": [-1], "stream": True}, "token id -1"),
        ("completions", {"prompt": [10**30]}, "token id"),
        ("completions", {"prompt": [5, "a"]}, "prompt.0.1"),
        ("completions", {"prompt": ["a", "b"], "n": 65}, "128 at most"),
        ("completions", {"prompt": [5] * 600}, "600 tokens"),
        ("completions", {"prompt": "a" * 10**6}, "context of 600"),
        ("completions", {"prompt": "a", "logit_bias": {"9999": 1}}, "logit_bias"),
        ("completions", {"prompt": "a", "logit_bias": {"x": 1}}, "logit_bias"),
        ("completions", {"prompt": "a", "top_p": 2}, "top_p"),
        ("completions", {"prompt": "a", "max_tokens": -2}, "max_tokens"),
        ("completions", {"prompt": "a", "best_of": 2}, "best_of: this server does not support"),
        ("completions", {"prompt": "a", "stop_token_ids": [331]}, "stop_token_ids"),
        ("chat/completions", {"messages": MESSAGES, "tools": [{"function": {"name": "f"}}]}, "no tool calls"),
        ("chat/completions", {"messages": []}, "messages"),
        ("chat/completions", {"messages": [{"role": "<|end|>", "content": "a"}]}, "messages.0.role"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        ("chat/completions", {"messages": [{"role": "user", "content": "refuse"}]}, "no thanks"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_requests(server, route, body, message):
    reply = httpx.post(f"{server.url}/v1/{route}", content=body if isinstance(body, bytes) else json.dumps(body))
    error = reply.json()["error"]
    assert (reply.status_code, error["type"]) == (400, "invalid_request_error") and message in error["message"]
    assert complete(server, max_tokens=1).usage.completion_tokens == 1


def test_other_errors_have_openais_shape(server):
    with pytest.raises(openai.NotFoundError):
        server.client.embeddings.create(model="x", input="a")
    for method, content, status in [("GET", None, 405), ("POST", bytes(33 << 20), 413)]:
        reply = httpx.request(method, f"{server.url}/v1/completions", content=content)
        assert reply.status_code == status and reply.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_the_work(long_server, stream):
    server = long_server
    for prompt in ([5], [5] * 900_000):  # in decode, and in prefill; each has a twin in the queue
        body = json.dumps({"prompt": prompt, "ignore_eos": True, "stream": stream}).encode()
        before = server.engine_process.cpu_times().user
        connections = [socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) for _ in range(2)]
        for connection in connections:
            connection.sendall(
                b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body) + body
            )
        wait_for(lambda before=before: server.engine_process.cpu_times().user > before + 0.5)
        for connection in connections:
            connection.close()
        assert complete(server).usage.completion_tokens == 30
