import pytest

from tests.running import other_process


@pytest.fixture(scope="module")
def gpu():
    from tests.standin import cuda

    with other_process(cuda.install) as call:
        yield call
