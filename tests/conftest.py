import functools

import pytest

from hetero_moe import _kernels
from hetero_moe.placement.host import start_kernels
from hetero_moe.weights.output import Destination
from hetero_moe.weights.quantize import quantize_w8a8
from hetero_moe.weights.sources import open_checkpoint
from tests import builders
from tests.gguf_builder import save_gguf
from tests.running import run_merge


@pytest.fixture(scope="session", params=["avx2", "scalar"])
def isa(request):
    if request.param not in _kernels.supported_isas():
        pytest.skip(f"this CPU cannot run {request.param}")
    return request.param


@pytest.fixture(scope="session")
def context(isa):
    return start_kernels(isa=isa)


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """small(family, form): that architecture as "float", "gguf", "w8a8" or "merged", made when first asked for.
    Tests copy these before they change them."""

    @functools.cache
    def make(family, form="float"):
        folder = tmp_path_factory.mktemp(f"{family}-{form}")
        if form == "float":
            return builders.save_model(folder, family)
        if form == "gguf":
            return save_gguf(make(family), folder / "small.gguf")
        if form == "merged":
            return run_merge(make(family, "w8a8"), make(family, "gguf"), folder)
        quantize_w8a8(open_checkpoint(make(family)), Destination(folder))
        return folder

    return make


@pytest.fixture(scope="session")
def float_folder(small):
    return small("granitemoe")


@pytest.fixture(scope="session")
def gguf_file(small):
    return small("granitemoe", "gguf")


@pytest.fixture(scope="session")
def w8a8_folder(small):
    return small("granitemoe", "w8a8")


@pytest.fixture(scope="session")
def merged_folder(small):
    return small("granitemoe", "merged")
