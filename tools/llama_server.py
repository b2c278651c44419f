"""Starts llama.cpp's server or another peer, for the tools that compare ours with it."""

import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import httpx

from tests.launched import free_port
from tests.running import wait_for


def llama_server(program: Path, model: Path, *flags: object) -> AbstractContextManager[str]:
    """Its log goes beside the model."""
    command = [str(program), "-m", "{model}", "--port", "{port}", *map(str, flags)]
    return peer_server(command, model.with_suffix(".log"), model=model)


@contextmanager
def peer_server(command: list[str], log: Path, **fields: object) -> Iterator[str]:
    """Yields its URL, once it is ready. The command's words may name {port} and the fields."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with log.open("w") as file:
        process = subprocess.Popen([word.format(port=port, **fields) for word in command], stdout=file, stderr=file)

    def is_ready() -> bool:
        assert process.poll() is None, f"{command[0]} has exited; see {log}"
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health").is_success
        return False

    try:
        wait_for(is_ready, 600)
        yield url
    finally:
        process.terminate()
        process.wait()
