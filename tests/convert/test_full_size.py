"""Header checks and merge planning at the sizes of the released models."""

import gguf
import pytest

from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.convert.merge import plan_merge
from tests.full_size import save_sparse


@pytest.mark.parametrize(("release", "billions"), [("DeepSeek-V3", 671), ("Kimi-K2.5", 1026), ("Qwen3-235B", 235)])
def test_planning_at_full_size(tmp_path, release, billions):
    dense, experts = save_sparse(tmp_path, release)
    stacks = [each for each in gguf.GGUFReader(experts).tensors if "down_exps" in each.name]
    last = max(stacks, key=lambda each: (each.n_bytes, each.data_offset))
    assert last.data_offset > 1 << 32 and (last.n_bytes > 1 << 31 or release == "Qwen3-235B")
    with experts.open("r+b") as file:
        file.seek(last.data_offset + last.n_bytes - 3)
        file.write(b"end")

    weights = plan_merge(open_checkpoint(dense, to_merge=True), open_checkpoint(experts)).result.weights
    assert round(sum(each.main.rows * each.main.cols for each in weights.values()) / 1e9) == billions
    tensor = weights[last.name.removesuffix(".weight")].main
    assert tensor.nbytes == last.n_bytes and tensor.read(tensor.rows - 1, tensor.rows).tobytes().endswith(b"\0end")
    experts.unlink()  # tools that ignore holes would find a terabyte among the temporary files
    for shard in dense.glob("*.safetensors"):
        shard.unlink()
