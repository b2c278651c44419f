"""Who may use a server that has no key, and what one client can do to the others. test_page.py has the real browser."""

import json
import socket
import threading

import httpx
import pytest

from hetero_moe.cancellation import Cancelled
from hetero_moe.serving.jobs import Frontend
from tests.running import wait_for
from tests.scripted import scripted_server

CHAT = {"messages": [{"role": "user", "content": "hi"}]}
# It would take days on a long conversation, and no time on a short one.
HEAVY = "{% for a in messages %}{% for b in messages %}{% for c in messages %}{{ c.name }}" + "{% endfor %}" * 3


@pytest.fixture(scope="module")
def url(float_folder):
    allowed = {"allowed_origins": ["http://ui.test"], "allowed_hosts": ["proxy.test"]}
    with scripted_server(float_folder, **allowed) as (url, _):
        yield url


@pytest.mark.parametrize(
    ("headers", "refusal"),
    [
        ({}, None),
        ({"Host": "localhost:8000"}, None),
        ({"Host": "[::1]:8000", "Origin": "http://[::1]:8000"}, None),  # our own page
        ({"Host": "host.docker.internal:8000"}, None),
        ({"Origin": "vscode-webview://a1b2"}, None),
        ({"Origin": "app://obsidian.md"}, None),
        ({"Origin": "file://"}, None),
        ({"Origin": "http://tauri.localhost"}, None),
        ({"Origin": "http://ui.test"}, None),
        ({"Host": "proxy.test", "Origin": "https://proxy.test"}, None),
        ({"Origin": "https://proxy.test"}, None),  # a proxy that rewrites the Host
        ({"Origin": "https://other.test"}, "--allowed-origins"),
        ({"Origin": "http://localhost:3000"}, "--allowed-origins"),
        ({"Origin": "null"}, "--allowed-origins"),
        ({"Host": "other.test"}, "--allowed-hosts"),
        ({"Host": "localhost.other.test"}, "--allowed-hosts"),
        ({"Host": "other.test:8000", "Origin": "http://other.test:8000"}, "--allowed-hosts"),
    ],
    ids=str,
)
def test_who_gets_in(url, headers, refusal):
    reply = httpx.post(f"{url}/v1/chat/completions", content=json.dumps(CHAT), headers=headers)
    assert reply.status_code == (403 if refusal else 200) and (refusal or "") in reply.text


def test_a_heavy_request_holds_up_no_other_and_stops_when_its_client_leaves(float_folder, tmp_path, monkeypatch):
    begun, stopped, encode = threading.Event(), threading.Event(), Frontend.encode_chat

    def watched(*arguments, **options):
        begun.set()
        try:
            return encode(*arguments, **options)
        except Cancelled:
            stopped.set()
            raise

    monkeypatch.setattr(Frontend, "encode_chat", watched)
    (template := tmp_path / "chat.jinja").write_text(HEAVY + "{{ messages[0].content }}")
    body = json.dumps({"messages": CHAT["messages"] * 9000}).encode()
    with scripted_server(float_folder, template) as (url, _):
        with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as heavy:
            head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
            heavy.sendall(head + body)
            wait_for(begun.is_set)
            large = CHAT | {"user": "x" * 80_000}
            assert httpx.post(f"{url}/v1/chat/completions", json=large, timeout=60).is_success and not stopped.is_set()
        wait_for(stopped.is_set)
