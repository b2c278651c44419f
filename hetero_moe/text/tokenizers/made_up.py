"""A tokenizer for a rehearsal whose config comes without one. It reads a byte a token, and writes nonsense words."""

import itertools

from transformers import TokenizersBackend

from hetero_moe.errors import InputError
from hetero_moe.text.tokenizers import bpe
from hetero_moe.text.tokenizers.splitting import Splitting
from hetero_moe.text.tokenizers.tokenizer import Tokenizer

_START, _END = "<|im_start|>", "<|im_end|>"
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]


def made_up_tokenizer(vocab_size: int, template: str | None = None) -> Tokenizer:
    if (words := vocab_size - 256 - 2) < 0:
        raise InputError(f"a vocabulary of {vocab_size} is too small for a made-up tokenizer; pass --tokenizer")
    spellings = (each for length in itertools.count(1) for each in itertools.product(_SYLLABLES, repeat=length))
    texts = [bytes([byte]) for byte in range(256)]
    texts += [f" {''.join(syllables)}".encode() for syllables in itertools.islice(spellings, words)]
    tokenizer = bpe.byte_level({bpe.to_piece(text): id for id, text in enumerate(texts)}, [], Splitting(()))
    tokenizer.add_special_tokens([_START, _END])
    backend = TokenizersBackend(tokenizer_object=tokenizer, eos_token=_END)
    return Tokenizer(backend, (), template or _TEMPLATE)
