"""Images as people save them, bad ones, and where they may come from."""

import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image

from hetero_moe.checkpoints.vision import VisionSettings
from hetero_moe.errors import InputError
from hetero_moe.serving import fetching
from hetero_moe.serving.fetching import Fetcher
from hetero_moe.vision.decoding import decoded, opened
from hetero_moe.vision.processors import processor_for
from tests.vision_models import file_of, noise

GREY, WHITE = (100, 100, 100), (255, 255, 255)


def halves(mode="RGB", left=GREY, right=WHITE):
    image = Image.new(mode, (32, 16), right)
    image.paste(Image.new(mode, (16, 16), left))
    return image


def lying_on_its_side():
    (exif := Image.Exif())[0x0112] = 6
    return file_of(halves().transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=100)


def with_clear_palette_entry():
    image = halves("P", 0, 1)
    image.putpalette([*GREY, 0, 0, 0])
    return file_of(image, transparency=1)


SAVED = {
    "EXIF rotation": lying_on_its_side,
    "transparency": lambda: file_of(halves("RGBA", (*GREY, 255), (0, 0, 0, 0))),
    "grey with alpha": lambda: file_of(halves("LA", (100, 255), (0, 0))),
    "a palette": with_clear_palette_entry,
    "16 bits": lambda: file_of(Image.fromarray(np.asarray(halves("L", 100, 255), np.uint16) * 257)),
    "CMYK": lambda: file_of(halves().convert("CMYK"), "JPEG", quality=100),
    "WebP": lambda: file_of(halves(), "WEBP", lossless=True),
    "an animation": lambda: file_of(halves(), "GIF", save_all=True, append_images=[noise(32, 16)]),
}


@pytest.mark.parametrize("name", SAVED)
def test_an_image_reads_as_a_viewer_shows_it(name):
    np.testing.assert_allclose(np.asarray(decoded(SAVED[name]()), int), np.asarray(halves(), int), atol=2)


def claiming(side):
    """A small PNG whose header claims that many pixels a side."""
    file = file_of(halves())
    header = b"IHDR" + struct.pack(">II", side, side) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("read", "file", "complaint"),
    [
        (opened, claiming(11_000), "the limit is 120,000,000"),
        (opened, claiming(100_000), "more than 120,000,000"),
        (opened, b"%PDF-1.7", "not a PNG"),
        (opened, file_of(halves(), "TIFF"), "not a PNG"),
        (decoded, file_of(noise(64, 64))[:2000], "damaged"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_image_is_refused(read, file, complaint):
    with pytest.raises(InputError, match=complaint):
        read(file)


def test_kimis_patches_are_in_reading_order_and_padded_with_black():
    image = noise(40, 20)
    processed = processor_for(VisionSettings("kimi_k25", {}, {}))(file_of(image))
    patches = processed.inputs["pixel_values"]
    assert processed.inputs["image_grid_thw"].tolist() == [[1, 2, 4]] and processed.text.count("<|media_pad|>") == 2
    np.testing.assert_allclose(patches[1].transpose(1, 2, 0), np.asarray(image)[:14, 14:28] / 127.5 - 1, atol=1e-6)
    assert (patches[3] == -1).all()


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        elsewhere = f"http://localhost:{self.server.server_port}/secret"
        target = {"/moved": "/image", "/loop": "/loop", "/away": elsewhere}.get(self.path)
        self.send_response(302 if target else 200 if self.path == "/image" else 404)
        self.send_header("Location", target or "")
        self.end_headers()
        self.wfile.write(b"pixels")


@pytest.fixture(scope="module")
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_only_listed_hosts_are_asked_and_within_bounds(host, monkeypatch, tmp_path):
    base = f"http://127.0.0.1:{host.server_port}"
    (local := tmp_path / "a.png").write_bytes(b"pixels")
    for url in (f"{base}/secret", str(local), local.as_uri()):
        with pytest.raises(InputError, match="as a data URL"):
            Fetcher([]).read(url)
    assert Fetcher(["127.0.0.1"]).read(f"{base}/moved") == b"pixels"
    for path, complaint in {"/away": "allowed-media-domains", "/loop": "more than 5 times", "/none": "404"}.items():
        with pytest.raises(InputError, match=complaint):
            Fetcher(["127.0.0.1"]).read(base + path)
    assert "/secret" not in host.asked
    for limit, value, complaint in [("MAX_FETCHED_BYTES", 5, "MB at most"), ("FETCH_S", 0, "s on fetching")]:
        monkeypatch.setattr(fetching, limit, value)
        with pytest.raises(InputError, match=complaint):
            Fetcher(["127.0.0.1"]).read(f"{base}/image")
