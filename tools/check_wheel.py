"""Serves one streamed reply from a wheel that is installed in this file's folder. `.ci/run` copies it there."""

import re
import subprocess
import sys
from pathlib import Path

import openai

from hetero_moe import _kernels
from hetero_moe.shipped import SHIPPED

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    assert Path(_kernels.__file__).is_relative_to(Path(__file__).parent)
    assert list(SHIPPED.glob("optimize_rules/npu/*.yaml"))
    flags = ["--port", "0", "--quantization", "none", "--max-model-len", "256", "--max-num-seqs", "1"]
    command = [sys.executable, "-m", "hetero_moe", "serve", MODEL, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                print(line, end="")
                if ready := re.search(r"ready: .* at (\S+)", line):
                    break
            else:
                sys.exit("the wheel's server did not start")
            client = openai.OpenAI(base_url=ready[1], api_key="unused")
            asked = {"prompt": "One, two, three,", "max_tokens": 2, "temperature": 0}
            text = "".join(
                each.choices[0].text for each in client.completions.create(model=MODEL, stream=True, **asked)
            )
        finally:
            server.terminate()
    assert "four" in text, text
    print("the installed wheel says:", text)


if __name__ == "__main__":
    main()
