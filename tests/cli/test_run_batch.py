"""`hetero-moe run-batch`"""

import fcntl
import json
import shutil
import subprocess

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from typer.testing import CliRunner

from hetero_moe import LLM, SamplingParams
from hetero_moe.api.batch import run
from hetero_moe.cli.main import app
from hetero_moe.engine.engine import Engine
from hetero_moe.engine.messages import Failure
from hetero_moe.errors import InputError
from tests.running import COMMAND, run_command, wait_for

GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
HI = [{"role": "user", "content": "the fox"}]


def row(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": GREEDY | body})


class Batch:
    def __init__(self, model, folder):
        self.input = folder / "in.jsonl"
        self.output = folder / "out.jsonl"
        self.words = ["run-batch", "-i", str(self.input), "-o", str(self.output), "--model", str(model)]
        self.words += ["--max-model-len", "256", "--trust-remote-code"]

    def write(self, *lines):
        self.input.write_text("\r\n".join(lines), "utf-8-sig")

    def run(self, *flags):
        CliRunner().invoke(app, [*self.words, *flags], catch_exceptions=False)

    def results(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]


@pytest.fixture
def batch(small, tmp_path):
    return Batch(small("qwen3_moe", "merged"), tmp_path)


def test_each_route_gives_its_own_reply(batch, small):
    batch.write(
        row("a", prompt=["the", "a dog"], n=2),
        row("b", "/v1/chat/completions", messages=HI, stream=True, logprobs=True),
        row(3, "/v1/responses", input="the fox"),
    )
    batch.run()
    bodies = {result["custom_id"]: result["response"]["body"] for result in batch.results()}
    llm = LLM(small("qwen3_moe", "merged"), max_model_len=256)
    texts = [
        each.text for result in llm.generate(["the", "a dog"], SamplingParams(n=2, **GREEDY)) for each in result.outputs
    ]
    answer = llm.chat(HI, SamplingParams(**GREEDY))[0].outputs[0].text
    assert [choice.text for choice in Completion.model_validate(bodies["a"]).choices] == texts
    (choice,) = ChatCompletion.model_validate(bodies["b"]).choices
    assert choice.message.content == Response.model_validate(bodies[3]).output_text == answer
    assert len(choice.logprobs.content) == 6


def test_a_bad_row_fails_alone_and_only_it_runs_again(batch):
    good = row("good", prompt="the")
    batch.write(
        "{", good, "", row("good", prompt="a"), row("long", prompt=[5] * 300), row("embed", "/v1/embeddings"),
        row("role", "/v1/chat/completions", messages=[{"role": "king"}]), row("regex", prompt="a", regex="("), "[]",
    )  # fmt: skip
    with pytest.raises(InputError, match="7 of 8 rows have failed"):
        batch.run()
    errors = {each["error"]["line"]: each for each in batch.results() if each["error"]}
    reasons = {
        1: "JSON",
        4: "line 2 has the same",
        5: "too long",
        6: "url",
        7: "messages.0.role",
        8: "regex",
        9: "object",
    }
    assert {line: words for line, words in reasons.items() if words in errors[line]["error"]["message"]} == reasons
    assert errors[6]["custom_id"] == "embed" and errors[6]["response"]["status_code"] == 400
    (reply,) = [each for each in batch.results() if not each["error"]]
    batch.write(row("long", prompt=[5] * 30), good)
    batch.run()
    assert batch.results()[0] == reply and [each["error"] for each in batch.results()] == [None, None]


def test_a_row_that_the_engine_fails_takes_no_other_with_it(batch, monkeypatch):
    step = Engine.step

    def failing(engine):
        return [Failure(1, "NaN") if result.id == 1 else result for result in step(engine)]

    monkeypatch.setattr(Engine, "step", failing)
    batch.write(row("a", prompt="the", n=2), row("b", prompt="the"))
    with pytest.raises(InputError, match="1 of 2"):
        batch.run()
    assert [(each["custom_id"], each["response"]["status_code"]) for each in batch.results()] == [
        ("a", 500),
        ("b", 200),
    ]


def test_it_goes_on_after_a_kill(batch):
    batch.write(*(row(number, prompt=[5, 2 + number], max_tokens=20) for number in range(200)))
    with subprocess.Popen([COMMAND, *batch.words, "--max-num-seqs", "1"]) as process:
        wait_for(lambda: process.poll() is not None or (batch.output.exists() and batch.output.stat().st_size > 2000))
        process.kill()
    before = batch.output.read_bytes().rpartition(b"\n")[0] + b"\n"
    assert 0 < before.count(b"\n") < 200
    batch.output.write_bytes(before + before[:50])
    batch.run()
    assert batch.output.read_bytes().startswith(before)
    assert sorted(result["custom_id"] for result in batch.results()) == list(range(200))


def test_an_output_that_is_not_this_batchs_is_left_alone(batch, monkeypatch):
    batch.write(row("a", prompt="the"))
    batch.run()
    done = batch.output.read_text()
    monkeypatch.setattr(run, "Local", None)  # none of these may load the model
    batch.run()
    with pytest.raises(InputError, match="and not from other"):
        batch.run("--served-model-name", "other")
    with batch.output.open() as file, pytest.raises(InputError, match="another run"):
        fcntl.flock(file, fcntl.LOCK_EX)
        batch.run()
    batch.write(row("a", prompt="a dog"))
    for text, reason in [(done, "lost or changed"), ("my notes", "no result"), (batch.input.read_text(), "no result")]:
        batch.output.write_text(text)
        with pytest.raises(InputError, match=reason):
            batch.run()
        assert batch.output.read_text() == text


def test_a_model_is_known_by_its_weights_and_not_by_its_folder(small, tmp_path):
    def batch_of(family, parent):
        return Batch(shutil.copytree(small(family, "merged"), tmp_path / parent / "merged"), tmp_path)

    first = batch_of("qwen3_moe", "first")
    first.write(row("a", prompt="the"))
    first.run()
    first.write(row("a", prompt="the"), row("b", prompt="a"))
    with pytest.raises(InputError, match="other weights that were called merged"):
        batch_of("granitemoe", "other").run()
    batch_of("qwen3_moe", "copy").run()
    assert [each["custom_id"] for each in first.results()] == ["a", "b"]

    first.output.write_text(first.output.read_text()[:-30] + "\n")  # as an editor saves a cut line
    with pytest.raises(InputError, match=r"line 2: .* remove the line"):
        first.run()


def test_a_dash_is_the_standard_input_or_output(small, tmp_path):
    words = "run-batch", small("qwen3_moe", "merged"), "-i", "-", "-o", "-", "--max-model-len", 256
    result = run_command(*words, input=row("a", prompt="the"), cwd=tmp_path)
    assert json.loads(result.stdout)["custom_id"] == "a" and not list(tmp_path.iterdir())


@pytest.mark.parametrize(("encoding", "reason"), [("utf-8", "line 1: custom_id"), ("utf-16", "UTF-16")])
def test_an_input_that_is_no_batch_is_refused_whole(batch, encoding, reason):
    batch.input.write_text('{"prompt": "a"}\n', encoding)
    with pytest.raises(InputError, match=reason):
        batch.run()
    assert not batch.output.exists()
