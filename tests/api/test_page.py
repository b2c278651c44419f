"""The status page in a real browser. Set SCREENSHOTS to a folder to keep images of it."""

import itertools
import json
import os
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.running import serving
from tests.scripted import scripted_server

HTML = "<img src=x onerror=alert(1)><b>bold</b>"


@pytest.fixture(scope="module")
def browser():
    """Every name under .test leads to this host, as an attacker's does after DNS rebinding."""
    if not (path := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not installed")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=["--host-resolver-rules=MAP *.test 127.0.0.1"])


@pytest.fixture
def other_site(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as site:
        threading.Thread(target=site.serve_forever).start()
        yield site.server_port
        site.shutdown()


def test_a_dropped_image_is_sent_with_the_next_message(browser, float_folder):
    drop = """() => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File(["abc"], "a.png", {type: "image/png"}));
        document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
    }"""
    with scripted_server(float_folder) as (url, _):
        (page := browser.new_page()).goto(url)
        page.evaluate(drop)
        expect(page.locator("#images img")).to_have_count(1)
        with page.expect_request("**/chat/completions") as sent:
            page.click("#send")
        assert (
            sent.value.post_data_json["messages"][0]["content"][0]["image_url"]["url"] == "data:image/png;base64,YWJj"
        )
        expect(page.locator(".turn .bad")).to_contain_text("takes only text")


def test_another_sites_page_gets_no_work_from_a_server_without_a_key(browser, float_folder, other_site):
    body = json.dumps({"messages": [{"role": "user", "content": "hi"}]})
    post = "([url, body]) => fetch(url, {method: 'POST', mode: 'no-cors', body}).then(reply => reply.status)"
    as_form = """([url, body]) => {
        const form = document.createElement("form");
        Object.assign(form, {method: "POST", action: url, enctype: "text/plain"});
        form.append(Object.assign(document.createElement("input"), {name: body.slice(0, -1) + ',"a":"', value: '"}'}));
        document.body.appendChild(form).submit();
    }"""
    with scripted_server(float_folder) as (url, engine):
        chat = f"{url}/v1/chat/completions"
        for name, script in itertools.product(["other.test", "127.0.0.1"], [post, as_form]):
            page = browser.new_page()
            page.goto(f"http://{name}:{other_site}")
            with page.expect_response(chat) as seen:
                page.evaluate(script, [chat, body])
            assert seen.value.status == 403
        page = browser.new_page()
        assert page.goto(url.replace("127.0.0.1", "other.test") + "/status").status == 403
        assert page.evaluate(post, ["/v1/chat/completions", body]) == 403 and engine.prompt is None
        page.goto(url)
        assert page.evaluate(post, [chat, body]) == 200 and "hi" in engine.prompt


def test_the_page(small, browser, tmp_path):
    flags = "--served-model-name", HTML, "--api-key", "sesame", "--max-new-tokens", 40, "--temperature", 0
    flags += ("--show-expert-use", "--expert-memory-gb", 0.001)
    with serving(small("qwen3_moe", "merged"), tmp_path / "log", *flags) as server:
        context = browser.new_context(http_credentials={"username": "anyone", "password": "sesame"})
        page, faults, fetched = context.new_page(), [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(server.url)
        expect.set_options(timeout=60_000)

        def say(words):
            page.get_by_label("Message").fill(words)
            page.keyboard.press("Enter")
            expect(page.locator(".assistant").last).not_to_be_empty()
            expect(page.locator("#send")).to_have_text("Send")

        expect(page.locator("h1")).to_have_text(HTML)
        say(HTML)
        expect(page.locator(".user")).to_have_text(HTML)
        expect(page.locator("#diagnosis")).to_contain_text("ceiling of")
        expect(page.locator("#hits")).to_contain_text("of those lately needed")
        expect(page.locator("#queue")).to_have_text("0 running, 0 waiting.")
        shades = "heat.getContext('2d').getImageData(0, 0, heat.width, heat.height).data.filter((_, at) => at % 4 == 3)"
        assert page.evaluate(f"new Set({shades}).size") > 3
        say("refuse")
        expect(page.locator(".assistant").last).to_contain_text("no thanks")

        delta = f'{{"reasoning_content": "{HTML}", "content": "{HTML}"}}'  # what this model would never say
        page.route(
            "**/completions", lambda route: route.fulfill(body=f'data: {{"choices": [{{"delta": {delta}}}]}}\n\n')
        )
        say("more")
        expect(page.locator(".assistant").last).to_have_text(HTML * 2)
        assert not faults and not page.locator("img, b").count() and all(url.startswith(server.url) for url in fetched)
        page.screenshot(path=Path(os.environ.get("SCREENSHOTS", tmp_path)) / "page.png", full_page=True)
        server.process.terminate()
        expect(page.locator("#state")).to_have_text("The server does not answer")
