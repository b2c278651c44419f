"""From an image's file to upright RGB pixels, as a viewer would show it."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image

from hetero_moe.checkpoints.vision import MAX_PIXELS
from hetero_moe.errors import InputError

Size = tuple[int, int]  # width and height

MANY_PIXELS = 4096 * 4096  # no processor keeps more
# The most pixels in each format. Two of the decoders take three times the memory of the others.
_FORMATS = dict.fromkeys(("PNG", "JPEG", "GIF", "BMP"), MAX_PIXELS) | dict.fromkeys(("WEBP", "TIFF"), MAX_PIXELS // 3)
_BAND_ROWS = 256
_TURN = Image.Transpose
# By EXIF orientation. From 5 on, they swap the width and the height.
_TURNS = {2: _TURN.FLIP_LEFT_RIGHT, 3: _TURN.ROTATE_180, 4: _TURN.FLIP_TOP_BOTTOM}
_TURNS |= {5: _TURN.TRANSPOSE, 6: _TURN.ROTATE_270, 7: _TURN.TRANSVERSE, 8: _TURN.ROTATE_90}


@contextmanager
def _complaining(complaint: str) -> Iterator[None]:
    """Each decoder has errors of its own. A lack of memory is not the file's fault."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            yield
    except MemoryError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"it has more than {MAX_PIXELS:,} pixels") from None
    except Exception as error:
        if "out of memory" in str(error):
            raise MemoryError from None
        raise InputError(complaint.format(error=error)) from None


def _opened(file: bytes) -> Image.Image:
    """Reads only the header."""
    with _complaining("it is not a PNG, JPEG, WebP, GIF, BMP or TIFF file"):
        image = Image.open(io.BytesIO(file), formats=list(_FORMATS))
    if image.width * image.height > (most := _FORMATS.get(str(image.format), MAX_PIXELS)):
        raise InputError(f"it has {image.width} x {image.height} pixels, and the limit is {most:,}")
    return image


def _orientation(image: Image.Image) -> int:
    """Pillow turns a TIFF by itself. Its PNG class would decode the pixels to look for EXIF after them, where viewers
    do not."""
    with suppress(Exception):  # EXIF that cannot be read says nothing
        stated = Image.Image.getexif(image)[ExifTags.Base.Orientation]
        return int(stated) if stated in _TURNS and image.format != "TIFF" else 1
    return 1


def upright_size(file: bytes) -> Size:
    """From the header alone."""
    image = _opened(file)
    return image.size if _orientation(image) < 5 else (image.height, image.width)


def _load(image: Image.Image) -> None:
    image.draft(None, (4096, 4096))  # a larger JPEG can be decoded at a fraction of its size
    image.load()


def check_pixels(file: bytes) -> None:
    """Raises what `decoded` would."""
    image = _opened(file)
    with _complaining("it is damaged ({error})"):
        _load(image)
        _as_rgb(image.crop((0, 0, 1, 1)))


def decoded(file: bytes, wanted: Size) -> Image.Image:
    """An animation gives its first frame. A huge image is shrunk, to no less than twice the sides that are wanted, a
    band at a time, so that there is never a second copy of it."""
    image = _opened(file)
    turn = _TURNS.get(_orientation(image))
    with _complaining("it is damaged ({error})"):
        _load(image)
        is_huge = image.width * image.height > MANY_PIXELS
        factor = max(1, min(image.size) // min(wanted) // 2) if is_huge else 1
        result = Image.new("RGB", (-(-image.width // factor), -(-image.height // factor)))
        for top in range(0, result.height, _BAND_ROWS):
            band = image.crop((0, top * factor, image.width, min(image.height, (top + _BAND_ROWS) * factor)))
            result.paste(_as_rgb(band).reduce(factor), (0, top))
    image.close()
    return result if turn is None else result.transpose(turn)


def _as_rgb(image: Image.Image) -> Image.Image:
    """What is transparent becomes white."""
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip
        values = np.asarray(image)
        image = Image.fromarray(np.where(values == image.info.get("transparency"), 255, values >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    canvas = Image.new("RGB", image.size, "white")
    with_alpha = image.convert("RGBA")
    canvas.paste(with_alpha, mask=with_alpha)
    return canvas
