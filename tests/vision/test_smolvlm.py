"""The real SmolVLM-256M (500 MB, downloaded once), with tiles of its images few enough for two cores."""

import shutil

import anthropic
import numpy as np
import openai
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from hetero_moe.hubs.model import locate
from tests import builders
from tests.reference import RoundingCache, row_errors
from tests.running import engine_for, run_command, serving
from tests.vision_models import asking, file_of, job_for, logits_of_job, url_of

pytestmark = pytest.mark.real_model

QUESTION = "What color is the circle? Answer in one word."


def circle(color, size=(400, 300)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).ellipse((100, 40, 300, 240), color)
    return image


def with_longest_edge(folder, pixels):
    shutil.copytree(locate("HuggingFaceTB/SmolVLM-256M-Instruct"), folder)
    builders.edit_json(folder / "preprocessor_config.json", size={"longest_edge": pixels})
    return folder


def test_its_tokens_and_logits_are_transformers(tmp_path):
    folder, image = with_longest_edge(tmp_path / "a", 1024), circle("red", (700, 300))
    engine = engine_for(folder)
    job = job_for(engine, [asking(image, QUESTION)])
    processor = transformers.AutoProcessor.from_pretrained(folder)
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
    text = processor.apply_chat_template([message], add_generation_prompt=True)
    inputs = processor(text=text, images=[image], return_tensors="pt")
    assert job.prompt == inputs["input_ids"][0].tolist()
    with torch.no_grad():
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        want = model(**inputs, cache=RoundingCache()).logits[0]
    assert np.quantile(row_errors(logits_of_job(engine, job), want.numpy()), 0.95) < 1e-3


def test_it_describes_images_to_every_client(tmp_path):
    with serving(with_longest_edge(tmp_path / "a", 512), tmp_path / "log", "--max-model-len", 1024) as server:
        red, blue, options = circle("red"), circle("blue"), {"model": "x", "temperature": 0}
        chat = server.client.chat.completions.create(messages=[asking(red, QUESTION)], max_tokens=8, **options)
        assert "red" in chat.choices[0].message.content.lower() and chat.usage.prompt_tokens > 64

        parts = [{"type": "input_image", "image_url": url_of(red)}, {"type": "input_text", "text": QUESTION}]
        response = server.client.responses.create(input=[{"role": "user", "content": parts}], **options)
        assert response.output_text == chat.choices[0].message.content

        source = {"type": "base64", "media_type": "image/png", "data": url_of(blue).partition(",")[2]}
        parts = [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]
        client, turn = anthropic.Anthropic(base_url=server.url, api_key="unused"), {"role": "user", "content": parts}
        message = client.messages.create(model="x", messages=[turn], max_tokens=8, extra_body={"temperature": 0})
        assert "blue" in message.content[0].text.lower()

        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": parts}]}
        assert client.messages.count_tokens(model="x", messages=[result]).input_tokens > 64

        (tmp_path / "an image.png").write_bytes(file_of(blue))
        typed = f"/image '{tmp_path}/an image.png'\n{QUESTION}\n"
        assert "blue" in run_command("chat", "--url", server.url, "--temperature", 0, input=typed).stdout.lower()

        for part, complaint in [
            ({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}, "image 1: it is not a PNG"),
            ({"type": "input_audio", "input_audio": {}}, "only text and images"),
        ]:
            with pytest.raises(openai.BadRequestError, match=complaint):
                server.client.chat.completions.create(messages=[{"role": "user", "content": [part]}], **options)
