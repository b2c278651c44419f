"""Granite 3.1 1B-A400M and SmolLM2-135M (3 GB, downloaded once), from float checkpoint to streamed reply."""

import json
import os
import re
import shutil
from functools import partial

import anthropic
import pytest
import torch
import transformers

from hetero_moe.hubs.model import locate
from hetero_moe.text.conversation import Conversation, Message, Tool
from hetero_moe.text.prompts.prompt import build_prompt
from hetero_moe.text.tokenizers.tokenizer import load_tokenizer
from tests import launched
from tests.gguf_builder import save_gguf
from tests.reference import reference_logits, row_errors
from tests.running import engine_for, logits_of, run_command, serving

pytestmark = pytest.mark.real_model

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "A mixture-of-experts model sends each token to a few of its many feed-forward networks. Most of its weights are "
    "therefore idle at any moment, and can live in ordinary memory, where they cost far less than on an accelerator. "
    "The price is bandwidth: every token that is generated must read its experts again from beginning to end.\n\n"
    "def total(prices):\n    return sum(price for price in prices if price > 0)\n\n"
    "北京是中国的首都。这座城市有三千多年的历史。每年都有很多游客来参观故宫和长城。\n\n"
    "The lighthouse keeper climbed the stairs at dusk, as he had done for thirty years, and lit the lamp."
)
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city."}
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
QUESTION = [{"role": "user", "content": "What is the weather in Paris right now?"}]
REPORT = '{"temperature_celsius": 17, "sky": "cloudy"}'


@pytest.fixture(scope="module")
def source():
    return locate(MODEL)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    yield (folder := tmp_path_factory.mktemp("granite"))
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def gguf_path(source, work):
    return save_gguf(source, work / "granite.gguf")


@pytest.fixture(scope="module")
def merged(gguf_path, work):
    for command in (
        ["quantize", MODEL, "--format", "w8a8", "--output", work / "w8a8"],
        ["merge", "--safetensors", work / "w8a8", "--gguf", gguf_path, "--output", work / "merged"],
    ):
        result = run_command(*command)
        assert result.returncode == 0, result.stderr
    shutil.rmtree(work / "w8a8")  # the merged folder needs nothing else
    return work / "merged"


@pytest.fixture(scope="module")
def reference(source):
    tokens = transformers.AutoTokenizer.from_pretrained(source).encode(TEXT)
    return tokens, reference_logits(source, tokens)


def test_unquantized_it_agrees_with_transformers(source, reference):
    tokens, want = reference
    assert torch.tensor(row_errors(logits_of(engine_for(source), tokens), want)).median() < 2e-3


def test_merged_it_loses_less_than_a_plain_q4_k_m(merged, reference):
    """0.088 is llama.cpp's figure for this model in Q4_K_M; docs/performance.md has the like-for-like comparison."""
    tokens, want = reference
    got, want = (torch.tensor(each).log_softmax(-1) for each in (logits_of(engine_for(merged), tokens), want))
    assert (want.exp() * (want - got)).sum(-1).mean() < 0.088


def test_two_ranks_answer_sensibly_in_each_mode(merged, work):
    tensor, question = {"tensor_parallel_size": 2}, {"model": merged, "text": "What is the capital of France?"}
    modes = [tensor, tensor | {"enable_expert_parallel": True}, {"pipeline_parallel_size": 2}]
    first, second = launched.on_ranks(2, {str(mode): (launched.chat, question | mode) for mode in modes}, work)
    assert first == second and all("Paris" in answer for answer in first.values())


def test_its_gguf_tokenizes_alike(gguf_path, reference):
    assert load_tokenizer(gguf_path).encode(TEXT) == reference[0]


@pytest.fixture(scope="module")
def server(merged, work):
    with serving(merged, work / "log") as server:
        yield server


def test_its_prompts_are_those_of_transformers(source):
    tokenizer, function = load_tokenizer(source), {**WEATHER, "parameters": CITY}
    conversation = Conversation([Message("user", TEXT)], [Tool(**function)])
    prompt = build_prompt(tokenizer.template, tokenizer.escape, conversation)
    expected = transformers.AutoTokenizer.from_pretrained(source).apply_chat_template(
        [{"role": "user", "content": TEXT}], [{"type": "function", "function": function}], add_generation_prompt=True
    )
    assert tokenizer.encode(prompt.text, with_lead=False) == expected["input_ids"]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_tool_round_trip_through_openais_sdk(server, choice):
    tools = [{"type": "function", "function": {**WEATHER, "parameters": CITY}}]
    ask = partial(server.client.chat.completions.stream, model="x", tools=tools, temperature=0, max_tokens=80)
    with ask(messages=QUESTION, tool_choice=choice) as stream:
        said = stream.get_final_completion().choices[0].message
    (call,) = said.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})
    result = {"role": "tool", "tool_call_id": call.id, "content": REPORT}
    with ask(messages=[*QUESTION, said, result], stream_options={"include_usage": True}) as stream:
        answer = stream.get_final_completion()
    assert not said.content and "17" in answer.choices[0].message.content
    assert answer.usage.prompt_tokens_details.cached_tokens >= 128


def test_a_tool_round_trip_through_responses(server):
    tools = [{"type": "function", **WEATHER, "parameters": CITY, "strict": True}]
    ask = partial(server.client.responses.create, model="x", tools=tools, temperature=0, max_output_tokens=80)
    (call,) = ask(input=QUESTION).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": REPORT}
    assert json.loads(call.arguments) == {"city": "Paris"} and "17" in ask(input=[*QUESTION, call, result]).output_text


def test_a_tool_round_trip_through_anthropics_sdk(server):
    def ask(*messages):
        options = {"tools": [{**WEATHER, "input_schema": CITY}], "system": "Be helpful.", "extra_body": {"top_k": 1}}
        with client.messages.stream(model="x", max_tokens=80, messages=messages, **options) as stream:
            return stream.get_final_message()

    client = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)
    said = ask(*QUESTION)
    (call,) = said.content
    assert (said.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Paris"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": REPORT}
    answer = ask(*QUESTION, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]})
    assert answer.stop_reason == "end_turn" and "17" in answer.content[0].text


def test_it_streams_english_and_chinese(server):
    def ask(question):
        messages = [{"role": "system", "content": "Answer in one sentence."}, {"role": "user", "content": question}]
        chunks = list(
            server.client.chat.completions.create(
                model="x", messages=messages, temperature=0, max_tokens=200, stream=True
            )
        )
        assert len(chunks) > 4 and chunks[-1].choices[0].finish_reason == "stop"
        return "".join(chunk.choices[0].delta.content for chunk in chunks)

    assert "Paris" in ask("What is the capital of France?")
    chinese = ask("请用中文回答。中国的首都是哪座城市?")
    assert "北京" in chinese and "\ufffd" not in chinese and len(re.findall("[\u4e00-\u9fff]", chinese)) > 4


def test_a_real_dense_model(tmp_path):
    source = locate(SMALL_MODEL)
    tokens = transformers.AutoTokenizer.from_pretrained(source).encode(TEXT)
    errors = torch.tensor(row_errors(logits_of(engine_for(source), tokens), reference_logits(source, tokens)))
    # Over 30 layers, transformers' own eager and SDPA attention differ by 1e-4 in the median and 2e-3 at worst.
    assert errors.median() < 3e-4 and errors.max() < 3e-3
    with serving(SMALL_MODEL, tmp_path / "log", env=os.environ | {"HETERO_MOE_CACHE": str(tmp_path)}) as server:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.client.chat.completions.create(model="x", messages=messages, temperature=0, max_tokens=20)
    assert "Paris" in reply.choices[0].message.content
