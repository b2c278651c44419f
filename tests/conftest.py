import pytest

from hetero_moe import _kernels
from hetero_moe.placement.host import start_kernels
from hetero_moe.weights.merge import merge
from hetero_moe.weights.quantize import quantize_w8a8
from hetero_moe.weights.sources import open_checkpoint
from tests import builders
from tests.running import no_progress


@pytest.fixture(scope="session", params=["avx2", "scalar"])
def isa(request):
    if request.param not in _kernels.supported_isas():
        pytest.skip(f"this CPU cannot run {request.param}")
    return request.param


@pytest.fixture(scope="session")
def context(isa):
    return start_kernels(isa=isa)


# One small model in each of its forms. Tests copy these before they change them.


@pytest.fixture(scope="session")
def float_folder(tmp_path_factory):
    return builders.save_model(tmp_path_factory.mktemp("float"))


@pytest.fixture(scope="session")
def gguf_file(float_folder, tmp_path_factory):
    return builders.save_gguf(float_folder, tmp_path_factory.mktemp("gguf") / "small.gguf")


@pytest.fixture(scope="session")
def w8a8_folder(float_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("w8a8")
    quantize_w8a8(open_checkpoint(float_folder), folder, no_progress)
    return folder


@pytest.fixture(scope="session")
def merged_folder(w8a8_folder, gguf_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("merged")
    merge(open_checkpoint(w8a8_folder), open_checkpoint(gguf_file), folder, no_progress)
    return folder
