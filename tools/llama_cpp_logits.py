"""Small random models through llama.cpp's own converter. We must then agree with transformers, and with its server.

python -m tools.llama_cpp_logits --llama-source DIR --llama-server FILE --work DIR [FAMILY ...]

The converter needs sentencepiece. Under transformers 5 it refuses the Qwen2 families' stand-in tokenizer, so
tools/real_inputs.py covers those.
"""

import argparse
import sys
from pathlib import Path

import httpx
import numpy as np
import torch

from tests.reference import assert_agrees, clear_reference, typical_error
from tests.releases import convert_with_llama_cpp, save_as_released
from tests.running import engine_for, logits_of
from tools.llama_server import llama_server

FAMILIES = ["deepseek_v32", "glm_moe_dsa", "gpt_oss", "qwen4_exp", "kimi_linear", "glm5_next", "deepseek_v4"]
CHANGES = {"qwen4_exp": {"ple_embed_dim": 256}}  # llama.cpp takes it to be the hidden size
LENGTHS = [3, 40, 141, 200, 270]  # all but the first are past the small models' budgets and windows


def their_logprobs(server: Path, model: Path, tokens: list[int]) -> list[dict[int, float]]:
    """Of the 20 likeliest tokens after each of the lengths."""

    def after(url: str, length: int) -> dict[int, float]:
        body = {"prompt": tokens[:length], "n_predict": 1, "n_probs": 20, "temperature": 0, "cache_prompt": False}
        reply = httpx.post(f"{url}/completion", json=body | {"logit_bias": [[100, 99]]}).json()
        return {each["id"]: each["logprob"] for each in reply["completion_probabilities"][0]["top_logprobs"]}

    with llama_server(server, model, "-c", 1024, "-np", 1, "-fa", "off", "--cache-ram", 0) as url:
        return [after(url, length) for length in LENGTHS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for flag in ("--llama-source", "--llama-server", "--work"):
        parser.add_argument(flag, type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("families", nargs="*", default=FAMILIES)
    arguments = parser.parse_args()
    for family in arguments.families:
        source, released = save_as_released(arguments.work / family, family, **CHANGES.get(family, {}))
        model = convert_with_llama_cpp(sys.executable, arguments.llama_source, released)
        if family == "deepseek_v4":  # the converter takes only MXFP4 experts, whose inputs are rounded to int8
            assert max(typical_error(each, source) for each in (model, released)) < 0.01
        else:
            assert_agrees(model, source)
        tokens, _ = clear_reference(source)
        ours = torch.from_numpy(logits_of(engine_for(model), tokens)).log_softmax(1).numpy()
        theirs = zip(LENGTHS, their_logprobs(arguments.llama_server, model, tokens), strict=True)
        gaps = [np.abs(ours[length - 1, list(top)] - list(top.values())).max() for length, top in theirs]
        print(f"{family} agrees with transformers; log-probabilities are within {np.round(gaps, 3)} of llama.cpp's")


if __name__ == "__main__":
    main()
