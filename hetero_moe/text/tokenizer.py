"""A model's tokenizer, chat template and stop tokens. No code from the model's folder is ever run."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2
from tokenizers import decoders
from transformers import TokenizersBackend

from hetero_moe.errors import InputError, read_json_object
from hetero_moe.text import bpe
from hetero_moe.text.gguf_vocab import tokenizer_from_gguf
from hetero_moe.text.kimi_vocab import tokenizer_from_tiktoken
from hetero_moe.weights.gguf_file import read_gguf
from hetero_moe.weights.output import find_tokenizer

_RAW_BYTE = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece's way to spell what it has no token for
# These end a turn wherever they exist. A GGUF has room for only three stop tokens, and often records just one.
_ENDINGS = {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|endoftext|>", "<|end_of_text|>"}


class Tokenizer:
    def __init__(self, backend: TokenizersBackend, stop_tokens: Iterable[int]) -> None:
        self._backend = backend
        self._added = backend.added_tokens_decoder
        self._is_byte_level = isinstance(backend.backend_tokenizer.decoder, decoders.ByteLevel)
        if not self._is_byte_level and not getattr(backend.backend_tokenizer.model, "byte_fallback", False):
            raise ValueError("only byte-level and SentencePiece BPE are supported")
        endings = (id for id, token in self._added.items() if token.special and token.content in _ENDINGS)
        self.stop_tokens = frozenset([*stop_tokens, *endings])
        # What `encode` puts before any text: a start token, and for SentencePiece a space.
        self.lead = b"".join(map(self.bytes_of, self.encode("\0"))).partition(b"\0")[0]
        self.longest_token = max(map(len, backend.get_vocab()))  # in characters, or more

    def encode(self, text: str) -> list[int]:
        return list(self._backend.encode(text, verbose=False))

    def encode_chat(self, messages: list[dict[str, Any]]) -> list[int]:
        """Control tokens that a message spells out stay plain text, so a user cannot forge a turn."""
        if not self._backend.chat_template:
            raise InputError("this model has no chat template; use /v1/completions")
        try:
            return list(
                self._backend.apply_chat_template(
                    messages, add_generation_prompt=True, return_dict=False, sanitize_control_tokens=True
                )
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the model's chat template refused these messages: {error}") from None

    def is_control(self, token: int) -> bool:
        return token in self._added and self._added[token].special

    def bytes_of(self, token: int) -> bytes:
        """May be part of a character. Empty for the ids with which a model pads its vocabulary."""
        if token in self._added:
            return str(self._added[token].content).encode()
        piece: str = self._backend.backend_tokenizer.id_to_token(token) or ""
        if self._is_byte_level:
            return bpe.from_piece(piece)
        return bytes.fromhex(raw[1]) if (raw := _RAW_BYTE.fullmatch(piece)) else piece.replace(bpe.SPACE, " ").encode()


def load_tokenizer(path: Path) -> Tokenizer:
    """From a checkpoint's folder or a GGUF file."""
    try:
        backend, stops = _from_folder(path) if path.is_dir() else _from_gguf(path)
        return Tokenizer(backend, (id for id in (*stops, backend.eos_token_id) if isinstance(id, int)))
    except InputError:
        raise
    except Exception as error:  # `tokenizers` raises the base class
        raise InputError(f"{path}: its tokenizer cannot be loaded ({type(error).__name__}: {error})") from None


def _from_gguf(path: Path) -> tuple[TokenizersBackend, list[Any]]:
    metadata = read_gguf(path).metadata
    return tokenizer_from_gguf(metadata, path), [
        metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("eot", "eom")
    ]


def _from_folder(folder: Path) -> tuple[TokenizersBackend, list[Any]]:
    stops: list[Any] = []
    for path in (folder / "config.json", folder / "generation_config.json"):
        ids = read_json_object(path).get("eos_token_id") if path.exists() else None
        stops += ids if isinstance(ids, list) else [ids]
    if find_tokenizer(folder).name == "tiktoken.model":
        return tokenizer_from_tiktoken(folder), stops
    return TokenizersBackend.from_pretrained(folder, local_files_only=True), stops
