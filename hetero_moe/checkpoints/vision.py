"""The vision encoder that a checkpoint may have. It is kept under its makers' names, since transformers runs it."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from hetero_moe.errors import read_json_object
from hetero_moe.weights.tensor import FLOAT_TYPES, Tensor

log = logging.getLogger(__name__)

Design = Literal["qwen3_vl", "kimi_k25", "idefics3"]

VISION_TENSOR = re.compile(
    r"(model\.)?(vision_tower|mm_projector|visual|vision_model|connector|vision|aligner)\."
    r"|image_(start|pad|newline|end)$"  # DeepSeek-V4's, with the last two above
)
_DESIGNS: dict[str, Design] = {
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4_exp"), "qwen3_vl"),
    "kimi_k25": "kimi_k25",
    "idefics3": "idefics3",
}
# An image of 16,384 patches, a phone's photo or so, has about 18,000 floats for each at its peak.
_WORKING_VALUES = 300 << 20
FEATURE_CACHE_BYTES = 512 << 20  # of images that no running request needs


@dataclass(frozen=True)
class VisionSettings:
    design: Design
    config: Mapping[str, Any]  # the whole of config.json
    processor: Mapping[str, Any]  # the image processor's settings


@dataclass(frozen=True)
class VisionWeights:
    settings: VisionSettings
    tensors: Mapping[str, Tensor]

    def memory(self, on_card: bool) -> int:
        """Its weights and its working memory, in 16 bits on a card and in 32 on the CPU."""
        values = sum(tensor.rows * tensor.cols for tensor in self.tensors.values())
        return (2 if on_card else 4) * (values + _WORKING_VALUES)


def split_vision(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Returns the language model's tensors, and the vision encoder's."""
    vision = {name: tensor for name, tensor in tensors.items() if VISION_TENSOR.match(name)}
    return {name: tensor for name, tensor in tensors.items() if name not in vision}, vision


def vision_in(folder: Path, tensors: Mapping[str, Tensor]) -> VisionWeights | None:
    """None, with a warning, if there are such tensors and they cannot run."""
    if not tensors:
        return None
    config = read_json_object(folder / "config.json")
    processor = _processor_settings(folder)
    if not (design := _DESIGNS.get(str(config.get("model_type")))):
        obstacle = "this family's vision encoder is not supported"
    elif any(tensor.type not in FLOAT_TYPES for tensor in tensors.values()):
        obstacle = "its vision encoder has fewer than 8 bits, or a packing that we do not read"
    elif processor is None:
        obstacle = "it has no preprocessor_config.json"
    else:
        return VisionWeights(VisionSettings(design, config, processor), tensors)
    log.warning("%s will take only text, since %s", folder, obstacle)
    return None


def _processor_settings(folder: Path) -> dict[str, Any] | None:
    """transformers 5 nests them in the file of the whole processor."""
    nesting, own = folder / "processor_config.json", folder / "preprocessor_config.json"
    nested = read_json_object(nesting).get("image_processor") if nesting.is_file() else None
    return nested if isinstance(nested, dict) else read_json_object(own) if own.is_file() else None
