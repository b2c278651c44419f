"""Seeded fuzzers. Each runs one case, and raises if the product does anything but work or refuse with an InputError.
The tests run a few hundred cases, and tools/fuzz.py as many as it is given time for."""

import copy
import json
import random
from dataclasses import replace
from unittest import mock

from hetero_moe.checkpoints import gguf as gguf_model
from hetero_moe.engine.messages import Sampling
from hetero_moe.errors import InputError
from hetero_moe.serving.settings import model_defaults
from hetero_moe.text import dialects
from hetero_moe.text.parsing.parser import Parser, Syntax
from hetero_moe.weights.formats.gguf_file import read_gguf
from tests.dialects import FORMATS, TOOLS, WRITTEN
from tests.running import engine_for, generate

ODD_VALUES = [
    None,
    True,
    0,
    -1,
    1,
    3,
    2**31,
    2**63,
    10**30,
    0.5,
    1e308,
    "",
    "x",
    "\0",
    "<|end|>",
    [],
    [0],
    [[]],
    ["x"],
    {},
]
_ODD_NUMBERS = [0, 1, 2, 8, 9, 12, 255, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]


def mutated(rng, value):
    """A copy with one part, at any depth, dropped, swapped for another part, or replaced by something odd."""
    root = [copy.deepcopy(value)]
    places, waiting = [], [root]
    while waiting:
        holder = waiting.pop()
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            waiting += [holder[key]] if isinstance(holder[key], dict | list) else []
    (holder, key), (other, other_key), chance = rng.choice(places), rng.choice(places), rng.random()
    if chance < 0.15 and holder is not root:
        del holder[key]
    else:
        holder[key] = copy.deepcopy(other[other_key] if chance < 0.35 else rng.choice(ODD_VALUES))
    return root[0]


def open_and_run(path):
    """Returns whether the model was accepted."""
    try:
        model_defaults(path)
        engine = engine_for(path, max_model_len=None, kv_cache_tokens=128, enforce_eager=True, threads=1)
        generate(engine, [([0], Sampling(max_tokens=2))])
    except InputError:
        return False
    return True


def gguf_bytes(rng, path):
    """Damages the header in place, and mends it afterwards."""
    with path.open("r+b", buffering=0) as file:
        header = file.read(1 << 16)
        vocabulary, tensors = header.index(b"tokenizer.ggml.tokens"), header.index(b"token_embd.weight")
        for _ in range(rng.randint(1, 3)):
            file.seek(rng.choice([rng.randrange(vocabulary + 60), tensors + rng.randrange(-300, 1500)]))
            width = rng.choice([1, 4, 8])
            file.write((rng.choice([*_ODD_NUMBERS, rng.getrandbits(64)]) % 256**width).to_bytes(width, "little"))
        try:
            return open_and_run(path)
        finally:
            file.seek(0)
            file.write(header)


def gguf_values(rng, path):
    """A well-formed header whose values are of any type. Flipping bytes almost never makes one."""
    gguf = read_gguf(path)
    keys = [key for key in gguf.metadata if not key.startswith("tokenizer.") or key.endswith(".tokens")]
    changes = {key: rng.choice([*ODD_VALUES[1:-1], float("nan")]) for key in rng.sample(keys, rng.randint(1, 2))}
    metadata = {key: each for key, each in (gguf.metadata | changes).items() if rng.random() > 0.01}
    with mock.patch.object(gguf_model, "read_gguf", lambda _: replace(gguf, metadata=metadata)):
        return open_and_run(path)


def safetensors_header(rng, folder):
    """Rewrites one file's header in place, at its own length, and mends it afterwards."""
    with rng.choice(sorted(folder.glob("*.safetensors"))).open("r+b", buffering=0) as file:
        header = file.read(int.from_bytes(file.read(8), "little"))
        entries = json.loads(header)
        entries.pop("__metadata__", None)  # to make room
        if rng.random() < 0.3:  # the same bytes, as something else
            entry = entries[rng.choice(sorted(entries))]
            size = entry["data_offsets"][1] - entry["data_offsets"][0]
            type, width = rng.choice([("U8", 1), ("I8", 1), ("BOOL", 1), ("F8_E4M3", 1), ("I32", 4), ("F64", 8)])
            entry |= {"dtype": type, "shape": rng.choice([[size // width], [1, size // width], [size // width, 1]])}
        else:
            entries = mutated(rng, entries)
        text = bytearray(json.dumps(entries, separators=(",", ":")).encode().ljust(len(header))[: len(header)])
        if rng.random() < 0.1:
            text[rng.randrange(len(text))] = rng.randrange(256)
        try:
            file.seek(8)
            file.write(text)
            return open_and_run(folder)
        finally:
            file.seek(8)
            file.write(header)


def json_files(rng, folder):
    path = rng.choice([each for each in sorted(folder.glob("*.json")) if "tokenizer" not in each.name])
    original = path.read_bytes()
    try:
        path.write_text(json.dumps(mutated(rng, json.loads(original))))
        return open_and_run(folder)
    finally:
        path.write_bytes(original)


def syntax_of(family, **changes):
    return replace(Syntax(dialects.THINK, "optional", FORMATS[family], {tool.name: tool for tool in TOOLS}), **changes)


def parse(syntax, pieces, end="stop"):
    """Returns the reasoning, the text, and each call's name, its arguments, and whether it is whole."""
    parser, texts, calls = Parser(syntax), {"reasoning": "", "text": ""}, []
    for part in [part for piece in pieces for part in parser.push(piece)] + parser.push("", end):
        part.text.encode()  # no lone surrogates
        if part.kind == "call":
            calls.append([part.text, "", False])
        elif part.kind == "arguments":
            calls[-1][1] += part.text
        elif part.kind == "end of call":
            calls[-1][2] = True
        else:
            texts[part.kind] += part.text
    return texts["reasoning"], texts["text"], calls


def reply(rng, family):
    """Right or damaged, and under any schema, a reply must read the same wherever it is cut."""
    syntax = syntax_of(family, reasoning=rng.choice(["open", "optional", "over"]), parallel=rng.random() < 0.8)
    if isinstance(schema := mutated(rng, TOOLS[0].parameters), dict):
        syntax = replace(syntax, tools={TOOLS[0].name: replace(TOOLS[0], parameters=schema)})
    junk = [*sorted(syntax.markers), *'{}[]":,<\\ \n`', '"name"', '"arguments"', "null", "</parameter>", "word", "'"]
    junk += ["\\ud800", "1e999", "[" * 300, "True", "(", '{"input": ', "\\x4"]
    text = rng.choice(["", " <think>a \n b</think> ", "c</think>"]) + rng.choice(["", "d "]) + WRITTEN[family] + " e"
    for _ in range(rng.randint(0, 5)):
        at = rng.randint(0, len(text))
        text = text[:at] + rng.choice(["", rng.choice(junk)]) + text[at + rng.choice([0, 1, 9, 60]) :]
    text, end = (text, "stop") if rng.random() < 0.6 else (text[: rng.randint(0, len(text))], "length")
    cuts = sorted(rng.randint(0, len(text)) for _ in range(rng.randint(1, 40)))
    pieces = [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    whole = parse(syntax, [text], end)
    assert whole == parse(syntax, pieces, end) == parse(syntax, text, end), text
    assert all(isinstance(json.loads(arguments), dict) for _, arguments, is_whole in whole[2] if is_whole), text


def run(fuzzer, subject, seeds):
    """Returns the outcomes."""
    outcomes = set()
    for seed in seeds:
        try:
            outcomes.add(fuzzer(random.Random(seed), subject))
        except Exception as error:
            error.add_note(f"{fuzzer.__name__} on {subject}, seed {seed}")
            raise
    return outcomes
