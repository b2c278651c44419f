"""A real server that swaps models, sleeps, wakes, and restarts its engine."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import psutil
import pytest

from hetero_moe import __version__
from hetero_moe.cli.remote import Remote
from tests.dialects import LIKE_QWEN
from tests.running import serving, wait_for
from tools.soak import soak_swapping

HI = [{"role": "user", "content": "hi"}]
CONFIG = """
chat_template: {folder}/chat.jinja
max_model_len: 500
max_restarts: 1
models:
  first:
    model: {first}
    served_model_aliases: [one]
  second:
    model: {second}
    max_model_len: 300
  slow:
    model: {first}
    chat_template: {folder}/pipe
  missing: {folder}/missing.gguf
  unfit:
    model: {first}
    isa: none-such
"""


@pytest.fixture(scope="module")
def server(small, tmp_path_factory):
    """`second` must be quantized first. The template of `slow` is a pipe, so it loads once a test writes that."""
    folder = tmp_path_factory.mktemp("several")
    (folder / "chat.jinja").write_text(LIKE_QWEN)
    os.mkfifo(folder / "pipe")
    config = CONFIG.format(folder=folder, first=small("deepseek_v3", "gguf"), second=small("qwen3_moe"))
    (folder / "models.yaml").write_text(config)
    with serving(None, folder / "log", "--config", folder / "models.yaml") as server:
        yield server
    assert "Traceback" not in server.log.read_text() and server.process.returncode == 0


def status(server):
    return httpx.get(f"{server.url}/status").json()


def health(server):
    return httpx.get(f"{server.url}/health").status_code


def complete(server, model, **changes):
    body = {"model": model, "prompt": "fox", "max_tokens": 8, "temperature": 0, "logprobs": 0}
    return httpx.post(f"{server.url}/v1/completions", json=body | changes, timeout=120)


def loads(server):
    text = httpx.get(f"{server.url}/metrics").text
    return sum(map(float, re.findall(r"model_loads_total{.*} (.*)", text)))


def test_all_are_listed_and_an_unknown_name_gets_the_list(server):
    contexts = {model.id: model.max_model_len for model in server.client.models.list()}
    assert contexts == {"first": 500, "one": 500, "second": 300, "slow": 500, "missing": 500, "unfit": 500}
    with pytest.raises(openai.NotFoundError, match=r"no model 'third'.*first, one, second") as refusal:
        server.client.chat.completions.create(model="third", messages=HI, stream=True)
    assert refusal.value.code == "model_not_found"
    with pytest.raises(anthropic.NotFoundError, match="first, one, second"):
        anthropic.Anthropic(base_url=server.url, api_key="-").messages.create(model="x", messages=HI, max_tokens=1)
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("third")
    assert complete(server, "one").json()["model"] == complete(server, None).json()["model"] == "first"
    assert httpx.get(f"{server.url}/version").json() == {"version": __version__}


def test_a_swap_waits_for_running_replies_and_later_requests_wait_for_it(server):
    alone = complete(server, "first").json()["choices"]
    engine = server.engine_process
    before = loads(server)
    engine.suspend()
    with ThreadPoolExecutor() as pool:
        try:
            running = server.client.completions.create(model="first", prompt="fox", max_tokens=8, stream=True)
            second = pool.submit(complete, server, "second")
            wait_for(lambda: status(server)["state"] == "swapping")
            later = [pool.submit(complete, server, name) for name in ("first", "second", "first")]
            wait_for(lambda: status(server)["waiting"] == 4)
            assert (status(server)["model"], health(server)) == ("first", 200)
        finally:
            engine.resume()
        assert list(running)[-1].choices[0].finish_reason
        replies = [reply.result().json() for reply in (second, *later)]
    assert [reply["model"] for reply in replies] == ["second", "first", "second", "first"]
    assert replies[0]["choices"] == replies[2]["choices"] != alone == replies[1]["choices"] == replies[3]["choices"]
    assert loads(server) == before + 2 and not engine.is_running()

    # The tokenizer of a model that has been loaded once needs no engine.
    assert complete(server, "second", prompt=[5] * 400).json()["error"]["code"] == "context_length_exceeded"
    assert httpx.post(f"{server.url}/tokenize", json={"model": "second", "prompt": "a"}).json()["max_model_len"] == 300
    assert loads(server) == before + 2


def test_streams_are_kept_alive_while_their_model_loads(server):
    requests = {
        "chat/completions": ({"messages": HI}, ": keep-alive", "[DONE]"),
        "messages": ({"messages": HI}, "event: ping", "message_stop"),
        "responses": ({"input": "hi"}, "event: response.in_progress", '"usage"'),
        "completions": ({"prompt": [5] * 600}, ": keep-alive", "context_length_exceeded"),
    }
    with httpx.Client(base_url=f"{server.url}/v1/", timeout=120) as http, ThreadPoolExecutor(4) as pool:

        def open_stream(route):
            fields, keep_alive, _ = requests[route]
            body = {"model": "slow", "stream": True, "max_tokens": 3, "max_output_tokens": 3, **fields}
            lines = http.send(http.build_request("POST", route, json=body), stream=True).iter_lines()
            assert keep_alive in lines and keep_alive in lines  # each reads up to the next one
            return lines

        streams = list(pool.map(open_stream, requests))
        assert (status(server)["state"], status(server)["model"], health(server)) == ("loading", "slow", 200)
        server.log.with_name("pipe").write_text(LIKE_QWEN)
        for lines, (_, _, ending) in zip(streams, requests.values(), strict=True):
            text = "".join(lines)
            assert ending in text and ("too long" in text) == ("exceeded" in ending)


def test_a_model_that_cannot_be_loaded_fails_only_its_own_requests(server):
    assert "so requests for missing will fail" in server.log.read_text()
    assert complete(server, "first").is_success
    engine = server.engine_process
    reply = complete(server, "missing")
    assert reply.status_code == 503 and re.search("missing could not be loaded.*missing.gguf", reply.text)
    assert complete(server, "first").is_success and server.engine_process == engine

    for _ in range(2):
        reply = complete(server, "unfit")
        assert reply.status_code == 503 and "none-such" in reply.text
    assert server.log.read_text().count("loading unfit") == 1
    assert health(server) == 200 and complete(server, "first").is_success
    failed = [model["name"] for model in status(server)["models"] if model["state"] == "failed" and model["error"]]
    assert failed == ["missing", "unfit"]


def test_a_model_whose_engine_keeps_dying_is_given_up(server):
    alone = complete(server, "second").json()["choices"]
    assert Remote(server.url, None).ask("POST", "/tokenize", {"prompt": "a"})["max_model_len"] == 300  # the loaded one
    server.engine_process.kill()
    wait_for(lambda: "restart 1 of at most 1" in server.log.read_text())
    assert complete(server, "second").json()["choices"] == alone
    server.engine_process.kill()
    wait_for(lambda: status(server)["state"] == "failed")
    assert "used up its restarts" in complete(server, "second").text
    assert complete(server, "first").is_success
    assert 'engine_crashes_total{model="second"} 2' in httpx.get(f"{server.url}/metrics").text


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/v1/embeddings", "llama-server --embeddings"),
        ("/api/embed", "llama-server --embeddings"),
        ("/v2/rerank", "--reranking"),
        ("/v1/load_lora_adapter", "merge the adapter"),
        ("/api/chat", "OpenAI-compatible"),
        ("/v1/nothing", "/openapi.json"),
    ],
)
def test_other_servers_routes_say_what_to_run(server, path, advice):
    for reply in (httpx.get(server.url + path), httpx.post(server.url + path, json={})):
        error = reply.json()["error"]
        assert reply.status_code == 404 and advice in (error if path.startswith("/api/") else error["message"])
    wait_for(lambda: advice in server.log.read_text())


def test_it_sleeps_and_only_a_good_request_wakes_it(small, tmp_path):
    model = shutil.copy(small("deepseek_v3", "gguf"), tmp_path / "model.gguf")
    with serving(model, tmp_path / "log", "--sleep-idle-seconds", 0.2, "--strict-model-name") as server:
        process = psutil.Process(server.process.pid)
        wait_for(lambda: not process.children())
        assert all(httpx.get(server.url + path).is_success for path in ("/", "/health", "/metrics", "/v1/models"))
        assert complete(server, "other").status_code == 404
        assert complete(server, "model", prompt=[10**6]).status_code == 400
        asleep = status(server)
        assert (asleep["state"], asleep["fault"], loads(server)) == ("asleep", None, 1)
        before = complete(server, "model").json()["choices"]
        wait_for(lambda: not process.children())

        shutil.copy(small("qwen3_moe", "gguf"), model)  # its files are replaced while it sleeps
        assert complete(server, "model").json()["choices"] != before


def test_a_stuck_engine_is_restarted_and_then_the_server_gives_up(gguf_file, tmp_path):
    with serving(gguf_file, tmp_path / "log", "--watchdog-timeout", 2, "--max-restarts", 1) as server:
        engine = server.engine_process
        engine.suspend()
        reply = complete(server, "any")
        assert reply.status_code == 500 and "stuck" in reply.text
        assert (health(server), status(server)["state"]) == (503, "restarting")
        assert complete(server, "any").is_success and health(server) == 200 and not engine.is_running()
        server.engine_process.kill()
        assert server.process.wait(60) == 1


def test_a_stuck_load_fails_its_own_requests_and_a_slow_one_is_waited_for(gguf_file, tmp_path):
    """Each engine's interpreter first runs what the test has put in a hook."""
    hook = tmp_path / "sitecustomize.py"
    in_engine = "import sys, time\nif 'hetero_moe.serving.engine_process' in sys.orig_argv:\n    "
    env = {**os.environ, "PYTHONPATH": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    models = {"first": str(gguf_file), "second": str(gguf_file)}
    (tmp_path / "models.yaml").write_text(json.dumps({"models": models, "watchdog_timeout": 2}))
    with serving(None, tmp_path / "log", "--config", tmp_path / "models.yaml", env=env) as server:
        hook.write_text(in_engine + "time.sleep(1000)")
        reply = complete(server, "second")
        assert reply.status_code == 503 and "its load has done no work for 8 s" in reply.text
        assert not psutil.Process(server.process.pid).children()

        hook.write_text(in_engine + "while time.process_time() < 11: pass")
        assert complete(server, "first").is_success


def test_sigterm_during_a_load_answers_those_who_wait(gguf_file, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    models = {"first": str(gguf_file), "slow": {"model": str(gguf_file), "chat_template": str(tmp_path / "pipe")}}
    (tmp_path / "models.yaml").write_text(json.dumps({"models": models, "drain_timeout": 0}))
    with serving(None, tmp_path / "log", "--config", tmp_path / "models.yaml") as server, ThreadPoolExecutor() as pool:
        waiting = pool.submit(complete, server, "slow")
        wait_for(lambda: status(server)["stage"] == "starting its engine")
        engine = server.engine_process
        server.process.terminate()
        assert "the server is stopping" in waiting.result().text
        assert server.process.wait(60) == 0 and not engine.is_running()
    assert "Traceback" not in server.log.read_text()


def test_a_short_soak_that_swaps_and_sleeps_loses_no_request(tmp_path):
    checks = soak_swapping(tmp_path, seconds=0, clients=8, burst_s=1, case_count=5)
    assert all(checks.values()), checks


def test_all_ranks_are_restarted_when_one_dies(merged_folder, tmp_path):
    with serving(merged_folder, tmp_path / "log", "--tp", 2) as server:
        before = complete(server, "any").json()["choices"]
        first, second = psutil.Process(server.process.pid).children(recursive=True)
        second.kill()
        wait_for(lambda: "restart 1" in server.log.read_text())
        assert complete(server, "any").json()["choices"] == before and not first.is_running()
