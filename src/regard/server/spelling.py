"""Single tokens as text and as bytes, for lists of log-probabilities."""

import re
from collections.abc import Sequence

from regard.data.tokenizer import Tokenizer

_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")  # how SentencePiece names a byte
# A byte-level vocabulary writes printable Latin-1 bytes as themselves, and the others, in order, from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(0x100)).difference(_PRINTABLE)))
}


def bytes_of(tokenizer: Tokenizer, token: int, before: Sequence[int] | None = None) -> bytes:
    """What a token adds after these, or else within a text. That may be part of a character."""
    context = tokenizer.word if before is None else before
    text = tokenizer.control_texts.get(token) or tokenizer.decode([token], context)
    if "\N{REPLACEMENT CHARACTER}" in text:
        piece = tokenizer.piece(token) or text
        if match := _FALLBACK.fullmatch(piece):
            return bytes.fromhex(match[1])
        if _BYTES.keys() >= set(piece):
            return bytes(map(_BYTES.__getitem__, piece))
    return text.encode()
