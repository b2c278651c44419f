"""The package as a user of an Arm host runs it. tools/check_on_arm.sh passes an emulated Python that has the wheel."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.convert.quantize import quantize_w8a8
from hetero_moe.convert.writer import Destination
from tests import builders
from tests.gguf_builder import save_gguf
from tests.running import serving
from tests.standin.build import build

_QUICK_CHECKS = (
    "^[a-z][^']*$|^Qwen( model|'s)"  # the ops and one model; with MLA, the emulator takes a quarter of an hour
)


def streamed_reply(model, log, command):
    with serving(model, log, "--device", "cpu", "--max-model-len", 256, command=command) as server:
        messages = [{"role": "user", "content": "the quick brown fox"}]
        options = {"model": model.name, "messages": messages, "max_tokens": 8, "temperature": 0, "stream": True}
        return [chunk.choices[0].delta.content for chunk in server.client.chat.completions.create(**options)]


def main(python, folder):
    command = python, "-P", "-m", "hetero_moe"
    del os.environ["PYTHONPATH"]  # or the checkout would stand in for the wheel

    def run(*arguments, env=None):
        print("\n$ hetero-moe", *arguments, flush=True)
        subprocess.run([*command, *arguments], check=True, cwd=folder, env=env)

    source = builders.save_model(folder / "float", "deepseek_v3", calm=True)
    quantize_w8a8(open_checkpoint(source), Destination(folder / "w8a8"))
    save_gguf(source, folder / "small.gguf")
    run("doctor")
    run("merge", "--safetensors", "w8a8", "--gguf", "small.gguf", "--output", "merged")
    here = streamed_reply(folder / "merged", folder / "log", (sys.executable, *command[1:]))
    on_arm = streamed_reply(folder / "merged", folder / "log", command)
    print((folder / "log").read_text(), f"the reply: {on_arm}", sep="")
    assert any(here) and on_arm == here, f"on this machine it is {here}"
    run("selftest", "--device", "cpu", "--only", _QUICK_CHECKS)

    (folder / "standin").mkdir()
    standin = build(folder / "standin")
    standin["PYTHONPATH"] = os.pathsep.join([*standin["PYTHONPATH"].split(os.pathsep)[:-1], str(folder / "standin")])
    (folder / "standin" / "tests").symlink_to(Path(__file__).parent)  # without the package beside them
    run("selftest", "--device", "npu", "--only", _QUICK_CHECKS, env=os.environ | standin)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
