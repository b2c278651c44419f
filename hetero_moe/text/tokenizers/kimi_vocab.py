"""A tokenizer from Kimi's `tiktoken.model`, without the Python that comes with it."""

import base64
from pathlib import Path

from tokenizers import AddedToken
from transformers import TokenizersBackend

from hetero_moe.errors import read_json_object, read_text
from hetero_moe.text.tokenizers import bpe
from hetero_moe.text.tokenizers.splitting import KIMI


def tokenizer_from_tiktoken(folder: Path) -> TokenizersBackend:
    lines = (line.split() for line in (folder / "tiktoken.model").read_text("utf-8-sig").splitlines() if line.strip())
    ranks = {bpe.to_piece(base64.b64decode(data, validate=True)): int(rank) for data, rank in lines}
    settings = read_json_object(folder / "tokenizer_config.json")
    added = settings.get("added_tokens_decoder", {})
    vocabulary = ranks | {token["content"]: int(id) for id, token in added.items()}
    tokenizer = bpe.byte_level(vocabulary, bpe.implied_merges(sorted(ranks, key=ranks.__getitem__)), KIMI)
    tokenizer.add_tokens(
        [AddedToken(token["content"], special=token.get("special", True), normalized=False) for token in added.values()]
    )
    template = folder / "chat_template.jinja"
    return TokenizersBackend(
        tokenizer_object=tokenizer,
        chat_template=read_text(template) if template.exists() else settings.get("chat_template"),
        **{name: settings[name] for name in ("bos_token", "eos_token") if isinstance(settings.get(name), str)},
    )
