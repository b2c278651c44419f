"""`hetero-moe eval`"""

import gc
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from hetero_moe.bench import quality
from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.cli import common
from hetero_moe.cli.remote import Remote, sample_text
from hetero_moe.convert.hubs import locate
from hetero_moe.convert.servable import Servable, servable
from hetero_moe.devices.options import DeviceOptions, device_options
from hetero_moe.engine.engine import Engine
from hetero_moe.engine.messages import EngineConfig
from hetero_moe.errors import InputError, read_text
from hetero_moe.weights.tensor import Floats


def _cut(lead: list[int], tokens: list[int], length: int, count: int) -> list[list[int]]:
    """Each chunk opens with the model's start token, if it has one."""
    if len(tokens) < length:
        raise InputError(f"the text has {len(tokens)} tokens, and one chunk needs {length}; lower --chunk-tokens")
    starts = range(0, len(tokens) - length + 1, length)[:count]
    return [lead + tokens[start + len(lead) : start + length] for start in starts]


def _engine(model: Servable, options: DeviceOptions, length: int) -> Engine:
    return Engine(EngineConfig(model, options, max_model_len=length, max_num_seqs=1, speculation="off"))


def _is_logits_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(8) == quality.LLAMA_CPP_MAGIC


def _score_first(path: Path, options: DeviceOptions, chunks: list[list[int]]) -> Iterator[quality.Scored]:
    """Through a temporary file, since the two models may not fit in memory together."""
    engine, length = _engine(Servable(path), options, len(chunks[0])), len(chunks[0])
    with tempfile.TemporaryFile() as file:
        for chunk in chunks:
            file.write(quality.score(engine, chunk).tobytes())
        file.flush()
        scores = np.memmap(file, np.float32, "r").reshape(len(chunks), quality.scored_rows(length), -1)
    del engine
    gc.collect()
    return zip(chunks, scores, strict=True)


def _through_server(server: Remote, text: str, length: int, count: int) -> quality.Tally:
    tally = quality.Tally()
    for chunk in _cut(server.tokenize(""), server.tokenize(text[: 16 * length * count]), length, count):
        (event, *_) = server.events("/v1/completions", {"prompt": chunk, "max_tokens": 0, "echo": True, "logprobs": 0})
        tally.losses += [-each for each in event["choices"][0]["logprobs"]["token_logprobs"][length // 2 + 1 :]]
    return tally


def evaluate(
    model_argument: common.ModelArgument = None,
    model: common.Model = None,
    reference: Annotated[
        str | None, Option(help="A model, run as it is stored; or llama-perplexity's --kl-divergence-base file.")
    ] = None,
    text: Annotated[Path | None, Option(help="The text to score. Default: Python's reference manual.")] = None,
    chunk_tokens: Annotated[int, Option(min=4, help="The second half of each chunk is scored.")] = 512,
    chunks: Annotated[int, Option(min=1, help="At most so many.")] = 16,
    url: Annotated[str | None, Option(help="Score through this server, for perplexity alone.")] = None,
    api_key: common.ApiKey = None,
    quantization: common.Quantization = "auto",
    device: common.Device = "auto",
    rules: common.RuleFile = None,
    threads: common.Threads = None,
) -> None:
    """Measure a model's perplexity, and its KL divergence from a reference."""
    words, tally = read_text(text) if text else sample_text(), quality.Tally()
    if url and (model_argument or model or reference):
        raise InputError("--url takes neither a model nor a --reference")
    if url:
        tally = _through_server(Remote(url, api_key), words, chunk_tokens, chunks)
    else:
        options, other = device_options(device, rules=rules, threads=threads), reference and locate(reference)
        if other and not _is_logits_file(other):
            other = open_checkpoint(other).path
        served = servable(common.one_model(model_argument, model), quantization, threads)
        cases: Iterator[tuple[list[int], Floats | None]]
        if other and _is_logits_file(other):
            if text:
                raise InputError(f"{other} holds its own text; drop --text")
            chunk_tokens, cases = quality.read_llama_cpp(other)
        else:
            from hetero_moe.text.tokenizers.tokenizer import load_tokenizer  # slow to import

            tokenizer = load_tokenizer(served.path)
            tokens = tokenizer.encode(words)
            if other and load_tokenizer(other).encode(words) != tokens:
                raise InputError(f"{other} cuts the text into other tokens than {served.path} does")
            texts = _cut(tokenizer.encode(""), tokens, chunk_tokens, chunks)
            cases = _score_first(other, options, texts) if other else zip(texts, itertools.repeat(None))
        engine = _engine(served, options, chunk_tokens)
        for chunk, expected in itertools.islice(cases, chunks):
            tally.add(chunk, quality.score(engine, chunk), expected)
    for label, figure in tally.rows():
        print(f"{label + ':':16}{figure}")
