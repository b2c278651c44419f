"""Assembling a BPE tokenizer from a bare vocabulary, in the byte-level or the SentencePiece style."""

from collections.abc import Iterable, Mapping

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from hetero_moe.text.tokenizers.splitting import Splitting

Merges = list[tuple[str, ...]]

SPACE = "\u2581"  # SentencePiece's
# Byte-level BPE writes each byte as a printable character: itself if it is one, else the next from 256 on.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_BYTE_OF = dict(enumerate(sorted(set(range(256)) - _PRINTABLE), 256))
_CHARACTER_OF = {byte: character for character, byte in _BYTE_OF.items()}


def to_piece(data: bytes) -> str:
    return data.decode("latin-1").translate(_CHARACTER_OF)


def from_piece(piece: str) -> bytes:
    return piece.translate(_BYTE_OF).encode("latin-1", errors="replace")


def implied_merges(best_first: Iterable[str]) -> Merges:
    """tiktoken and SentencePiece keep no merges: they join whichever neighbours make the best token."""
    known = dict.fromkeys(best_first)
    cuts = ((piece[:at], piece[at:]) for piece in known for at in range(1, len(piece)))
    return [cut for cut in cuts if cut[0] in known and cut[1] in known]


def byte_level(vocabulary: Mapping[str, int], merges: Merges, splitting: Splitting) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.whole_words))
    if splitting.nfc:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, bytewise])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentence_piece(vocabulary: Mapping[str, int], merges: Merges, leading_space: bool) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    lead = [normalizers.Prepend(SPACE)] if leading_space else []
    tokenizer.normalizer = normalizers.Sequence([*lead, normalizers.Replace(" ", SPACE)])
    return tokenizer


def start_with(tokenizer: Tokenizer, token: str, id: int) -> None:
    """Makes `encode` put a start token (BOS) before the text."""
    special = {"id": "start", "ids": [id], "tokens": [token]}
    tokenizer.post_processor = processors.TemplateProcessing(single=["start", "$A"], special_tokens=[special])
