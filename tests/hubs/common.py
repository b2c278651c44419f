"""Shared by the tests of hubs."""

import json
from contextlib import contextmanager

import pytest
from huggingface_hub import constants
from typer.testing import CliRunner

from hetero_moe.cli.main import app

WEIGHTS = r"\.(gguf|safetensors)$"
HARDWARE = "--hardware", "epyc-9004-cpu-only"
either_hub = pytest.mark.parametrize("prefix", ["", "modelscope://"])


def printed(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False).stdout


@contextmanager
def offline():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        yield


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def with_config(files, **changes):
    return files | {"config.json": json.dumps(json.loads(files["config.json"]) | changes).encode()}


def large_files(folder):
    """Those of over 100 kB, each once."""
    statuses = [path.lstat() for path in folder.rglob("*") if not path.is_dir()]
    return {status.st_ino: status.st_size for status in statuses if status.st_size > 100_000}
