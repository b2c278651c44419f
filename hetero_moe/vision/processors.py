"""For each design of vision encoder: an image's pixels as it takes them, and the tokens that stand for it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import transformers
from PIL import Image

from hetero_moe.checkpoints.vision import VisionSettings
from hetero_moe.errors import InputError
from hetero_moe.vision.decoding import decoded


class Processed(NamedTuple):
    inputs: Mapping[str, Any]  # the arrays that transformers' `get_image_features` takes
    text: str  # in place of the template's one placeholder. Each placeholder here gets a row of features.
    grid: tuple[int, int] | None = None  # those rows' height and width, where positions follow them


class Processor(ABC):
    placeholder: ClassVar[str]

    @abstractmethod
    def __init__(self, settings: VisionSettings) -> None: ...

    def __call__(self, data: bytes) -> Processed:
        try:
            return self._process(decoded(data))
        except ValueError as error:  # such as an image 200 times as wide as it is high
            raise InputError(str(error)) from None

    @abstractmethod
    def _process(self, image: Image.Image) -> Processed: ...


def _arrays(processor: Any, images: Any, **options: Any) -> dict[str, Any]:
    return dict(processor(images, return_tensors="np", **options))


class _Qwen(Processor):
    placeholder = "<|image_pad|>"

    def __init__(self, settings: VisionSettings) -> None:
        self._processor = transformers.Qwen2VLImageProcessorPil.from_dict(dict(settings.processor))

    def _process(self, image: Image.Image) -> Processed:
        inputs = _arrays(self._processor, [image])
        _, height, width = (inputs["image_grid_thw"][0] // self._processor.merge_size).tolist()
        return Processed(inputs, self.placeholder * (height * width), (height, width))


class _Idefics(Processor):
    """A large image is cut into tiles, which the whole then follows at a tile's size."""

    placeholder = "<image>"

    def __init__(self, settings: VisionSettings) -> None:
        self._processor = transformers.Idefics3ImageProcessorPil.from_dict(dict(settings.processor))
        config = transformers.Idefics3Config.from_dict(dict(settings.config))
        self._tile_tokens = (
            config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor
        ) ** 2

    def _process(self, image: Image.Image) -> Processed:
        inputs = _arrays(self._processor, [[image]], return_row_col_info=True)
        rows, columns = (int(inputs.pop(name)[0][0]) for name in ("rows", "cols"))
        edge, tile = "<fake_token_around_image>", self.placeholder * self._tile_tokens
        lines = [
            "".join(f"{edge}<row_{row + 1}_col_{at + 1}>{tile}" for at in range(columns)) + "\n" for row in range(rows)
        ]
        return Processed(inputs, "".join(lines) + "\n" * bool(lines) + f"{edge}<global-img>{tile}{edge}")


class _Kimi(Processor):
    """transformers has this one only on torchvision, whose builds seldom match a card's torch. An image keeps its
    size, as far as the limits allow, and is padded with black to whole tokens."""

    placeholder = "<|media_pad|>"

    def __init__(self, settings: VisionSettings) -> None:
        stated = settings.processor.get("media_proc_cfg") or settings.processor  # the makers' file nests them
        self._patch = stated.get("patch_size", 14)
        self._merged = stated.get("merge_kernel_size") or stated.get("merge_size", 2)
        self._most_patches = stated.get("in_patch_limit") or stated.get("max_patches", 16384)
        self._most_a_side = stated.get("patch_limit_on_one_side") or stated.get("size", {}).get("max_height", 512)
        self._mean, self._deviation = (np.float32(stated.get(name, 0.5)) for name in ("image_mean", "image_std"))

    def _process(self, image: Image.Image) -> Processed:
        patch, token = self._patch, self._patch * self._merged
        patches = math.prod(max(1, side // patch) for side in image.size)
        scale = min(1, math.sqrt(self._most_patches / patches), self._most_a_side * patch / max(image.size))
        width, height = (max(1, int(side * scale)) for side in image.size)
        canvas = Image.new("RGB", (width + -width % token, height + -height % token))
        canvas.paste(image.resize((width, height), Image.Resampling.BICUBIC))
        pixels = (np.asarray(canvas, np.float32) / 255 - self._mean) / self._deviation
        rows, columns = canvas.height // patch, canvas.width // patch
        by_patch = pixels.reshape(rows, patch, columns, patch, 3).transpose(0, 2, 4, 1, 3).reshape(-1, 3, patch, patch)
        inputs = {"pixel_values": by_patch, "image_grid_thw": np.array([[1, rows, columns]])}
        return Processed(inputs, self.placeholder * (len(by_patch) // self._merged**2))


def processor_for(settings: VisionSettings) -> Processor:
    kinds: dict[str, type[Processor]] = {"qwen3_vl": _Qwen, "idefics3": _Idefics, "kimi_k25": _Kimi}
    return kinds[settings.design](settings)
