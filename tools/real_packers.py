"""Small random models whose layers were packed by other tools themselves, against what those tools unpack.

python -m tools.real_packers --llama-source DIR

It needs the `compressed-tensors` and `auto-round` packages, and `autoawq`'s source (pip install --no-deps). llama.cpp's
converter is the reference for GPTQ, and also makes an NVFP4 and an FP8 GGUF.
"""

import argparse
import importlib.util
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from auto_round.data_type.int import quant_tensor_asym, quant_tensor_sym
from auto_round.export.export_to_autoround.export import dynamic_import_quant_linear_for_packing
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from hetero_moe.checkpoints.sources import open_checkpoint
from hetero_moe.weights.formats.gguf_file import read_gguf
from tests import builders, packers
from tools.real_inputs import Tools

Dialect = Callable[[torch.Tensor], tuple[dict[str, torch.Tensor], torch.Tensor]]
SCHEMES = [
    ("W4A16", "pack-quantized", True),
    ("W4A16", "pack-quantized", False),
    ("W8A16", "pack-quantized", True),
    ("W8A16", "pack-quantized", False),
    ("W8A8", "int-quantized", True),
    ("W8A8", "int-quantized", False),
    ("NVFP4A16", "nvfp4-pack-quantized", True),
    ("MXFP4A16", "mxfp4-pack-quantized", True),
]
BOUND = 2**-7  # compressed-tensors unpacks into bfloat16


def by_compressed_tensors(preset: str, format: str, is_symmetric: bool) -> Dialect:
    scheme, compressor = preset_name_to_scheme(preset, ["Linear"]), BaseCompressor.get_value_from_registry(format)
    scheme.weights.symmetric = is_symmetric

    def pack(weight: torch.Tensor) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        groups = weight.unflatten(1, (-1, scheme.weights.group_size or weight.shape[1]))
        parts = {"weight_global_scale": generate_gparam(weight.min(), weight.max())} if "NVFP4" in preset else {}
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights, *parts.values())
        parts = compressor.compress(
            parts | {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme
        )
        return parts, compressor.decompress(dict(parts), scheme)["weight"].float()

    return pack


def unpacked_by_autoawq(weight: torch.Tensor) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    package = importlib.util.find_spec("awq")  # importing it would need an old transformers
    unpack = runpy.run_path(str(Path(package.origin).parent / "utils" / "packing_utils.py"))["dequantize_gemm"]
    parts, _ = packers.awq(weight)
    return parts, unpack(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, 128).T


unpacked_by_autoawq.config = packers.awq.config


def by_auto_round(packing_format: str, is_symmetric: bool) -> Dialect:
    layer_class = dynamic_import_quant_linear_for_packing(packing_format, 4, 128, is_symmetric)

    def pack(weight: torch.Tensor) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        rows, cols = weight.shape
        rounded, scale, zero = (quant_tensor_sym if is_symmetric else quant_tensor_asym)(weight.float(), 4, 128)
        linear = torch.nn.Linear(cols, rows, bias=False)
        linear.weight.data = rounded
        layer = layer_class(4, 128, cols, rows, False)
        layer.device = "cpu"
        layer.pack(linear, scale.view(rows, -1), zero if is_symmetric else zero.view(rows, -1), None, device="cpu")
        return {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales")}, rounded

    pack.config = {"quant_method": "auto-round", "sym": is_symmetric, "packing_format": packing_format}
    return pack


def compare(name: str, ours: Path, theirs: Path) -> None:
    got, wanted = (open_checkpoint(each).experts for each in (ours, theirs))
    values: list[Any] = [np.stack([each.dequantized(0, each.main.rows) for each in side]) for side in (got, wanted)]
    error = np.abs(values[0] - values[1]).max() / np.abs(values[1]).max()
    print(f"{name}: read as {got[0].main.type}, {error:.1e} from the tool's own values", flush=True)
    if not error <= BOUND:
        raise SystemExit(f"that is more than {BOUND}")


def main(work: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--llama-source", type=Path, required=True)
    converter = parser.parse_args().llama_source / "convert_hf_to_gguf.py"
    source = Tools(argparse.Namespace(work=work)).source("qwen3_moe", torch.bfloat16)
    for number, scheme in enumerate(SCHEMES):
        compare(str(scheme), *packers.convert(source, work / str(number), by_compressed_tensors(*scheme)))
    compare("AWQ", *packers.convert(source, work / "awq", unpacked_by_autoawq))
    for number, scheme in enumerate([("auto_round:auto_gptq", True), ("auto_round", True), ("auto_round", False)]):
        compare(str(scheme), *packers.convert(source, work / f"auto_round{number}", by_auto_round(*scheme)))

    by_converter = {
        "FP8": (packers.fp8_with_weight_scale(None), {"quant_method": "modelopt", "quant_algo": "FP8"}),
        "GPTQ": (packers.gptq(4, 128, less=0), {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "bits": 4}),
        "NVFP4": (packers.nvfp4(by_modelopt=True), {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    }
    for name, (dialect, config) in by_converter.items():
        stored, _ = packers.convert(source, work / name, dialect)
        builders.edit_json(stored / "config.json", quantization_config=config)
        type = "auto" if name == "FP8" else "f32"  # only then does the converter keep FP8 as it is
        command = [sys.executable, converter, stored, "--outtype", type, "--outfile", gguf := work / f"{name}.gguf"]
        subprocess.run(command, check=True, capture_output=True)
        assert name != "FP8" or any(each.type == "F8_E4M3" for each in read_gguf(gguf).tensors.values())
        compare(f"{name} and llama.cpp's GGUF of it", stored, gguf)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
