"""From an image's file to upright RGB pixels, as a viewer would show it."""

import io
import warnings

import numpy as np
from PIL import Image, ImageOps

from hetero_moe.errors import InputError

MAX_PIXELS = 120_000_000  # a phone's 108-megapixel mode fits
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_MOST_USED_SIDE = 4096  # no processor keeps much more, and a JPEG can be decoded at a fraction of its size


def opened(data: bytes) -> Image.Image:
    """Reads only the header."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise InputError(f"it has more than {MAX_PIXELS:,} pixels") from None
    except Exception:  # each decoder has errors of its own
        raise InputError("it is not a PNG, JPEG, WebP or GIF file") from None
    if image.width * image.height > MAX_PIXELS:
        raise InputError(f"it has {image.width} x {image.height} pixels, and the limit is {MAX_PIXELS:,}")
    return image


def decoded(data: bytes) -> Image.Image:
    """An animation gives its first frame. What is transparent becomes white."""
    image = opened(data)
    try:
        image.draft(None, (_MOST_USED_SIDE, _MOST_USED_SIDE))
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if not image.has_transparency_data:
            return image.convert("RGB")
        canvas, with_alpha = Image.new("RGB", image.size, "white"), image.convert("RGBA")
        canvas.paste(with_alpha, mask=with_alpha)
        return canvas
    except Exception as error:
        raise InputError(f"it is damaged ({error})") from None
