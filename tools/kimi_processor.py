"""Our image processor for Kimi-K2.5 against transformers', which needs torchvision.

python -m tools.kimi_processor
"""

import sys

import numpy as np
import transformers
from PIL import Image

from hetero_moe.checkpoints.vision import TokenRange, VisionSettings
from hetero_moe.vision.processors import processor_for
from tests.vision_models import file_of, noise

SIZES = [(1, 1), (13, 29), (224, 224), (640, 481), (1920, 1080), (1170, 2532), (4032, 3024), (9000, 120), (20, 8000)]
BOUND = 2  # of 255 levels: Pillow and torchvision round their bicubic filters differently


def main() -> None:
    ours = processor_for(VisionSettings("kimi_k25", {}, {}))
    theirs = transformers.Kimi_K25ImageProcessor()
    for width, height in SIZES:
        image = noise(64, 64).resize((width, height), Image.Resampling.BICUBIC)
        got = ours.inputs(file_of(image), ours.layout(image.size, TokenRange(most=sys.maxsize)).size)
        wanted = theirs([image], return_tensors="np")
        if got["image_grid_thw"].tolist() != wanted["image_grid_thw"].tolist():
            raise SystemExit(f"{width} x {height}: the grid is {got['image_grid_thw']}, not {wanted['image_grid_thw']}")
        levels = 127.5 * np.abs(got["pixel_values"] - wanted["pixel_values"]).max()
        print(f"{width} x {height}: the same grid, and pixels within {levels:.1f} of 255 levels")
        if round(levels) > BOUND:
            raise SystemExit(f"that is more than {BOUND}")


if __name__ == "__main__":
    main()
