"""Trains a tokenizer that gives back any text exactly."""

import itertools
import json
from collections import Counter
from collections.abc import Sequence

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from regard.data.long_texts import STRETCH

START, END, MASK = CONTROL_TOKENS = "<s>", "</s>", "<mask>"
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
# A word takes the space before it. Digits, signs and line breaks keep to themselves, and no run is endless.
_WORD = r" ?[\p{L}\p{M}]{1,48}| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,8}|\s{1,16}(?!\S)|\s"


def train_tokenizer(texts: Sequence[str], size: int, characters: bool, frame: str, spaced: bool) -> str:
    """Byte-pair encoding over characters, with a token for each byte to spell the rare ones. Returns its JSON.

    `frame` has `$A` between the control tokens that go round a text. If `spaced`, a text is given a space in front,
    so that its first word has the same tokens as anywhere else.
    """
    tokenizer, room = Tokenizer(models.BPE()), size - len(_BYTES) - len(CONTROL_TOKENS)
    spaced = spaced and not characters
    if spaced:
        tokenizer.normalizer = normalizers.Prepend(" ")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(_WORD), "isolated")
    counts = Counter(itertools.chain(" ", *texts))  # the library's own choice of an alphabet breaks ties at random
    alphabet = [character for character, _ in counts.most_common(room if characters else room * 3 // 4)]
    trainer = trainers.BpeTrainer(
        vocab_size=0 if characters else room,
        min_frequency=2,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    stretches = (text[start : start + STRETCH] for text in texts for start in range(0, len(text), STRETCH))
    tokenizer.train_from_iterator(stretches, trainer)
    learnt = json.loads(tokenizer.to_str())["model"]
    pieces = [*CONTROL_TOKENS, *_BYTES, *sorted(learnt["vocab"], key=learnt["vocab"].get)]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer.model = models.BPE(vocabulary, [tuple(pair) for pair in learnt["merges"]], byte_fallback=True)
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in CONTROL_TOKENS])
    unspaced = [decoders.Replace(Regex(r"\A "), "")] if spaced else []
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse(), *unspaced])
    special = [(token, vocabulary[token]) for token in CONTROL_TOKENS]
    pair = f"{frame} $B:1" + f" {END}:1" * frame.endswith(END)
    tokenizer.post_processor = processors.TemplateProcessing(frame, pair, special)
    return str(tokenizer.to_str())
