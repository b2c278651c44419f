"""Starts llama.cpp's server, for the tools that compare ours with it."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.launched import free_port
from tests.running import wait_for


@contextmanager
def llama_server(program: Path, model: Path, *flags: object) -> Iterator[str]:
    """Yields its URL, once it is ready. Its log goes beside the model."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [program, "-m", model, "--port", port, *flags]
    with (log := model.with_suffix(".log")).open("w") as file:
        process = subprocess.Popen([*map(str, command)], stdout=file, stderr=file)

    def is_ready() -> bool:
        assert process.poll() is None, f"{program} has exited; see {log}"
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health").is_success
        return False

    try:
        wait_for(is_ready, 600)
        yield url
    finally:
        process.terminate()
        process.wait()
