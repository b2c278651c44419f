"""The time to the first token about a 12-megapixel photo, against llama.cpp's server, and how long a stream pauses.

    python -m tools.vision_race LLAMA_SOURCE LLAMA_SERVER FOLDER [smolvlm] [qwen]

`smolvlm` is the real SmolVLM-256M. `qwen` has an encoder of Qwen3.5's real size, with random weights, on a language
model of one layer. llama.cpp converts its own files, and gets whichever of its types and attention kernels is fastest
on a smaller image. Both servers scale the photo to at most 4,096 tokens. FOLDER keeps the models.
"""

import base64
import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx
import psutil
import transformers

from hetero_moe.hubs.model import locate
from tests.running import serving
from tests.vision_models import FAMILIES, TEMPLATE, file_of, noise
from tools.llama_server import llama_server

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QWEN_ENCODER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": 2048}
PHOTO, SCREENSHOT, SMALL = (4032, 3024), (1920, 1080), (1024, 768)
THREADS = len(os.sched_getaffinity(0))


def save_qwen(folder: Path) -> None:
    """With SmolVLM's tokenizer, which llama.cpp's converter knows."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(locate(SMOLVLM))
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|image_pad|>"]})
    tokenizer.chat_template = TEMPLATE.replace("IMAGE", "<|image_pad|>")
    _, axes, _, pixels = FAMILIES["qwen3_vl"]
    text = {"hidden_size": 2048, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 49408}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128, **axes}
    vision = QWEN_ENCODER | {"deepstack_visual_indexes": []}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))


def converted(llama_source: Path, folder: Path, kind: str, is_encoder: bool) -> Path:
    path = folder.with_name(f"{'mmproj-' * is_encoder}{folder.name}-{kind}.gguf")
    command = [sys.executable, llama_source / "convert_hf_to_gguf.py", folder, "--outtype", kind, "--outfile", path]
    if not path.exists():
        subprocess.run([*command, *["--mmproj"] * is_encoder], check=True, capture_output=True)
    return path


def first_token(url: str, size: tuple[int, int], seed: int = 0) -> tuple[float, int]:
    """The seconds that it takes, and the prompt's tokens."""
    photo = file_of(noise(size[0] // 16, size[1] // 16, seed).resize(size), "JPEG", quality=90)
    image = {"type": "image_url", "image_url": {"url": "data:image/jpeg;base64," + base64.b64encode(photo).decode()}}
    body = {"messages": [{"role": "user", "content": [image, {"type": "text", "text": "What is this?"}]}]}
    start = time.perf_counter()
    reply = httpx.post(f"{url}/v1/chat/completions", json=body | {"max_tokens": 1}, timeout=None)
    return time.perf_counter() - start, reply.raise_for_status().json()["usage"]["prompt_tokens"]


def report(name: str, url: str) -> None:
    for size in (SCREENSHOT, PHOTO):
        seconds, tokens = first_token(url, size)
        print(f"{name}, {size[0]} x {size[1]}: {seconds:.1f} s for {tokens} tokens", flush=True)


def beside_a_stream(url: str) -> None:
    """The photo again, while another client's replies stream and a probe asks /health."""
    is_done, times, statuses = threading.Event(), list[float](), list[int]()

    def stream() -> None:
        body = {"prompt": [5, 6], "max_tokens": 2000, "ignore_eos": True, "stream": True, "allowed_token_ids": [70]}
        while not is_done.is_set():
            with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=None) as reply:
                lines = itertools.takewhile(lambda _: not is_done.is_set(), reply.iter_lines())
                times.extend(time.perf_counter() for line in lines if line.startswith("data:"))

    def probe() -> None:
        while not is_done.wait(1):
            statuses.append(httpx.get(f"{url}/health").status_code)

    threads = [threading.Thread(target=work) for work in (stream, probe)]
    for thread in threads:
        thread.start()
    seconds, _ = first_token(url, PHOTO, seed=1)
    is_done.set()
    for thread in threads:
        thread.join()
    longest = max(later - earlier for earlier, later in itertools.pairwise(times))
    print(f"beside a stream: {seconds:.1f} s. Its longest pause was {longest:.2f} s, and /health gave {set(statuses)}")


def race(llama_source: Path, program: Path, folder: Path) -> None:
    model = converted(llama_source, folder, "q8_0", is_encoder=False)
    common = "-t", THREADS, "-c", 8192, "--image-max-tokens", 4096
    trials = {}
    for kind, flash in itertools.product(("f16", "bf16", "q8_0"), ("on", "off")):
        flags = *common, "--mmproj", converted(llama_source, folder, kind, is_encoder=True), "-fa", flash
        with llama_server(program, model, *flags) as url:
            trials[flags], _ = first_token(url, SMALL)
        print(f"llama.cpp's trial with {kind} and -fa {flash}: {trials[flags]:.1f} s", flush=True)
    with llama_server(program, model, *min(trials, key=trials.__getitem__)) as url:
        report("llama.cpp", url)
    with serving(folder, folder.with_suffix(".log"), "--quantization", "auto", "--max-model-len", 8192) as server:
        report("ours", server.url)
        beside_a_stream(server.url)
        processes = psutil.Process().children(recursive=True)
        statuses = [Path(f"/proc/{each.pid}/status").read_text() for each in processes]
        print("our processes' peaks:", *(status.split("VmHWM:")[1].split("\n")[0].strip() for status in statuses))


if __name__ == "__main__":
    source, program, models = map(Path, sys.argv[1:4])
    for name in sys.argv[4:] or ("smolvlm", "qwen"):
        if not (folder := models / name).exists():
            save_qwen(folder) if name == "qwen" else shutil.copytree(locate(SMOLVLM), folder)
        print(name)
        race(source, program, folder)
