"""A short run of the file fuzzers."""

import shutil

import pytest

from tests import fuzzing


@pytest.mark.parametrize("fuzzer", ["gguf_bytes", "gguf_values", "safetensors_header", "json_files"])
def test_a_damaged_model_is_refused_or_runs(small, tmp_path, fuzzer):
    source = small("deepseek_v3", "gguf" if "gguf" in fuzzer else "w8a8")
    subject = (shutil.copytree if source.is_dir() else shutil.copy)(source, tmp_path / source.name)
    outcomes = fuzzing.run(getattr(fuzzing, fuzzer), subject, range(40))
    assert False in outcomes and fuzzing.open_and_run(subject)
