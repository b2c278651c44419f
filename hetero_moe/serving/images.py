"""Checking a request's images, and giving each its tokens in the prompt."""

import hashlib
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from hetero_moe.cache.sequence import Media
from hetero_moe.cancellation import stop_if_cancelled
from hetero_moe.checkpoints.vision import VisionSettings
from hetero_moe.engine.messages import PromptImage
from hetero_moe.errors import InputError, TooLongError
from hetero_moe.serving.fetching import Fetcher
from hetero_moe.text.tokenizers.tokenizer import Tokenizer
from hetero_moe.vision.decoding import opened
from hetero_moe.vision.processors import processor_for

MAX_IMAGES = 256
_REMEMBERED = 4096

Layout = tuple[str, tuple[int, int] | None]  # a `Processed`'s text and grid


@contextmanager
def _naming(number: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"image {number}: {error}") from None


class ImageReader:
    def __init__(self, settings: VisionSettings, tokenizer: Tokenizer, allowed_hosts: Collection[str]) -> None:
        self._processor, self._tokenizer, self._allowed_hosts = processor_for(settings), tokenizer, allowed_hosts
        self._placeholder, *rest = tokenizer.encode(self._processor.placeholder, with_lead=False)
        if rest:
            raise InputError(f"the tokenizer lacks {self._processor.placeholder}; pass --language-model-only")
        self._layouts: dict[bytes, Layout] = {}  # so that an image in an earlier turn is not decoded again
        self._decoding = threading.Semaphore(2)  # which bounds the memory

    def splice(
        self, tokens: list[int], urls: Sequence[str], salt: str, most_tokens: int
    ) -> tuple[list[int], list[PromptImage]]:
        """`tokens` has one placeholder for each URL. Every header is checked before any image is decoded."""
        if len(urls) > MAX_IMAGES:
            raise InputError(f"a request may have {MAX_IMAGES} images at most, and this one has {len(urls)}")
        places = [at for at, token in enumerate(tokens) if token == self._placeholder]
        if len(places) != len(urls):
            raise InputError(f"the model's chat template shows {len(places)} of these {len(urls)} images")
        fetcher, files = Fetcher(self._allowed_hosts), []
        for number, url in enumerate(urls, 1):
            with _naming(number):
                files.append(fetcher.read(url))
                opened(files[-1])
        spliced, images = tokens[: places[0]], []
        for number, (file, place, following) in enumerate(zip(files, places, [*places[1:], None], strict=True), 1):
            # The salt is in it, so that a quick answer tells nobody that another client has sent the image.
            digest = hashlib.sha256(hashlib.sha256(file).digest() + salt.encode(errors="surrogatepass")).digest()
            with _naming(number):
                text, grid = self._layout(digest, file)
            own = self._tokenizer.encode(text, with_lead=False)
            images.append(
                PromptImage(Media(digest, len(spliced), len(spliced) + len(own), self._placeholder, grid), file)
            )
            spliced += own + tokens[place + 1 : following]
            if len(spliced) > most_tokens:
                raise TooLongError(f"the prompt is too long: with image {number} it passes {most_tokens} tokens")
        return spliced, images

    def _layout(self, digest: bytes, file: bytes) -> Layout:
        if layout := self._layouts.get(digest):
            return layout
        with self._decoding:
            stop_if_cancelled()
            _, text, grid = self._processor(file)
        if len(self._layouts) >= _REMEMBERED:
            self._layouts.clear()
        self._layouts[digest] = text, grid
        return text, grid
