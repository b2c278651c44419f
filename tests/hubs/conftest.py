from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from modelscope_hub import config as modelscope_config

from tests.gguf_builder import save_gguf
from tests.hubs.standin import running_hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running_hub() as hub:
        places = {"HF_HUB_CACHE": "hf", "MODELSCOPE_CACHE": "ms", "MODELSCOPE_HOME": "ms", "HETERO_MOE_CACHE": "own"}
        for name, folder in places.items():
            monkeypatch.setenv(name, str(tmp_path / folder))
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", hub.url)
        # The clients have read the environment already.
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf"))
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
        monkeypatch.setattr(modelscope_config, "_default_config", None)
        # Their pauses between tries.
        monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None))
        monkeypatch.setattr("modelscope_hub._download.DOWNLOAD_INTEGRITY_RETRY_BACKOFF", 0)
        yield hub


@pytest.fixture(scope="session")
def quants(float_folder, gguf_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    save_gguf(float_folder, folder / "small-UD-Q5_K_XL.gguf", split_max_tensors=20)
    shards = {f"UD-Q5_K_XL/{each.name}": each.read_bytes() for each in folder.iterdir()}
    return {**shards, "small-Q4_K_M.gguf": gguf_file.read_bytes(), "imatrix.gguf": b"no model", "README.md": b""}
