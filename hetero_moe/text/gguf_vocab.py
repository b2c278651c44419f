"""A tokenizer from GGUF metadata."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import TokenizersBackend

from hetero_moe.errors import InputError

_CONTROL, _USER_DEFINED, _PADDING = 3, 4, 5
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# A GGUF stores only the name of the patterns that cut text into words. With the wrong ones every text still encodes,
# but to ids that the model never saw, so an unknown name is refused.
_PATTERNS = {
    "gpt-2": [_GPT2],
    **{name: [r"\p{N}", _GPT2] for name in ("refact", "starcoder", "smollm")},
}


def tokenizer_from_gguf(metadata: Mapping[str, Any], origin: Path) -> TokenizersBackend:
    def field(name: str) -> Any:
        return metadata.get(f"tokenizer.ggml.{name}")

    if field("model") != "gpt2" or field("pre") not in _PATTERNS:
        raise InputError(
            f"{origin}: the tokenizer {field('model')!r} with the pattern {field('pre')!r} is not supported"
        )
    tokens = field("tokens")
    merges = [tuple(merge.split(" ")) for merge in field("merges")]
    kinds = list(zip(tokens, field("token_type") or [None] * len(tokens), strict=True))
    vocabulary = {text: id for id, (text, kind) in enumerate(kinds) if kind != _PADDING}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _PATTERNS[field("pre")]]
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, bytewise])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [
            AddedToken(text, special=kind == _CONTROL, normalized=False)
            for text, kind in kinds
            if kind in (_CONTROL, _USER_DEFINED)
        ]
    )
    named = {f"{name}_token": tokens[id] for name in ("bos", "eos") if (id := field(f"{name}_token_id")) is not None}
    if field("add_bos_token"):
        bos = (named["bos_token"], field("bos_token_id"))
        tokenizer.post_processor = processors.TemplateProcessing(single=[bos[0], "$A"], special_tokens=[bos])
    return TokenizersBackend(tokenizer_object=tokenizer, chat_template=metadata.get("tokenizer.chat_template"), **named)
