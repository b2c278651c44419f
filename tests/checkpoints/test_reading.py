"""Bad files get one message that names them."""

import json
import random
import re
import shutil
import struct

import pytest
import torch

from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.cli.inspect import inspect
from hetero_moe.errors import InputError
from tests import builders
from tests.gguf_builder import save_gguf

Q = "model.layers.1.self_attn.q_proj"


def refusal(path):
    with pytest.raises(InputError) as caught:
        open_checkpoint(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(f"{Q}.weight"), f"{Q}.weight is missing"),
        (lambda t: t.update({"model.mystery.weight": torch.ones(2)}), "model.mystery.weight is not part"),
        (lambda t: t.update({f"{Q}.lora": torch.ones(2)}), f"{Q}.lora is not part"),
        (lambda t: t.update({f"{Q}.weight": torch.ones(16, 256)}), "has the shape (16, 256)"),
        (lambda t: t.update({f"{Q}.bias": torch.ones(3)}), "should hold 256 values"),
        (lambda t: t.update({f"{Q}.weight": torch.ones(256, 256, dtype=torch.int8)}), "without its weight_scale"),
        (lambda t: t.update({f"{Q}.weight": torch.ones(256, 256, dtype=torch.float64)}), "unsupported type F64"),
    ],
)
def test_wrong_tensors(tmp_path, float_folder, edit, message):
    said = refusal(builders.edited_copy(float_folder, tmp_path / "bad", edit))
    assert message in said and str(tmp_path) in said


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "not a multiple"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4, "mscale_all_dim": 1e300}}, "mscale_all_dim"),
        ({"logits_scaling": 1e-300}, "logits_scaling"),
    ],
)
def test_wrong_config(tmp_path, float_folder, changes, message):
    folder = shutil.copytree(float_folder, tmp_path / "bad")
    builders.edit_json(folder / "config.json", **changes)
    assert message in refusal(folder) and str(folder / "config.json") in refusal(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_saved_on_windows(tmp_path, float_folder, encoding):
    path = shutil.copytree(float_folder, tmp_path / "copy") / "config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert open_checkpoint(path.parent).spec == open_checkpoint(float_folder).spec


def test_merged_folder_faults(tmp_path, merged_folder):
    folder = shutil.copytree(merged_folder, tmp_path / "copy")
    shard = max(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    assert f"{shard} has" in refusal(folder)
    builders.edit_json(folder / "hetero_moe.json", format_version=2)
    assert "format version 2" in refusal(folder)


def test_gguf_faults(tmp_path, float_folder, gguf_file):
    save_gguf(float_folder, tmp_path / "split.gguf", split_max_tensors=12)
    first, second, _ = sorted(tmp_path.iterdir())
    second.unlink()
    assert f"{second}: this shard is missing" in refusal(tmp_path)
    assert "is one of 3 shards" in refusal(first.rename(tmp_path / "renamed.gguf"))
    assert "several GGUF models" in refusal(tmp_path)
    (short := tmp_path / "short.gguf").write_bytes(gguf_file.read_bytes()[:-100])
    assert f"{short}: the file is cut short" in refusal(short)
    short.write_text("<html>404</html>")
    assert f"{short}: not a GGUF file" in refusal(short)


def test_a_type_without_a_kernel_is_refused_by_name(tmp_path, float_folder):
    path = save_gguf(float_folder, tmp_path / "a.gguf", lambda name: "TQ2_0" if "1.attn_k" in name else "F32")
    assert "blk.1.attn_k.weight has the unsupported type TQ2_0" in refusal(path)


@pytest.mark.parametrize(("code", "name"), [(144, "IQ4_KS (ik_llama"), (212, "Q4_K_R4 (ik_llama"), (99, "type 99")])
def test_another_engines_type_is_named_and_its_file_described(tmp_path, gguf_file, capsys, code, name):
    data = bytearray(gguf_file.read_bytes())
    tensor = b"blk.1.attn_k.weight"
    struct.pack_into("<I", data, data.index(tensor) + len(tensor) + 4 + 2 * 8, code)  # after its rank and its shape
    (path := tmp_path / "a.gguf").write_bytes(data)
    assert name in refusal(path) and "blk.1.attn_k" in refusal(path)
    inspect(str(path))
    rows = dict(line.split(":", 1) for line in capsys.readouterr().out.splitlines())
    assert "granitemoe" in rows["architecture"] and name in rows["stored values"] and name in rows["cannot run"]


def test_inspect_describes_an_unknown_architecture(tmp_path, float_folder, capsys):
    shutil.copytree(float_folder, folder := tmp_path / "new")
    builders.edit_json(folder / "config.json", model_type="from_next_year")
    inspect(str(folder))
    assert re.search(
        r"architecture: +from_next_year\nstored values: +BF16 .*\n.*\ncannot run:", capsys.readouterr().out
    )


def test_paths_that_hold_no_model(tmp_path, float_folder):
    assert "no such file" in refusal(tmp_path / "absent")
    assert "holds no model" in refusal(tmp_path)
    shutil.copy(float_folder / "config.json", tmp_path)
    assert "pickled weights are never opened" in refusal(tmp_path)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert "Git LFS pointer" in refusal(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../elsewhere"}}))
    assert "in the same folder" in refusal(tmp_path)


@pytest.mark.parametrize("form", ["gguf", "safetensors"])
def test_damaged_headers_open_or_are_refused(tmp_path, float_folder, gguf_file, form):
    """Some damage is harmless (a letter in a token), but none may end in another exception or a hang."""
    folder = shutil.copytree(float_folder, tmp_path / "copy")
    path = shutil.copy(gguf_file, tmp_path / "a.gguf") if form == "gguf" else folder / "model.safetensors"
    data, rng, refused = path.read_bytes(), random.Random(0), 0
    size = data.rindex(b"blk.") + 60 if form == "gguf" else 8 + int.from_bytes(data[:8], "little")
    with path.open("r+b", buffering=0) as file:
        for trial in range(600):
            file.seek(rng.randrange(size if trial % 2 else 700))
            file.write(rng.choice([b"\xff" * 8, bytes(8), b"9999", b"\x09\0\0\0", b"-1", rng.randbytes(1)]))
            try:
                open_checkpoint(path)
            except InputError as error:
                refused += 1
                assert str(tmp_path) in str(error)
            file.seek(0)
            file.write(data[: size + 8])
        assert refused > 300
        for length in sorted(rng.sample(range(size), 100) + list(range(30)), reverse=True):
            file.truncate(length)
            assert str(path) in refusal(path)
