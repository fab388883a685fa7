"""Text to token ids and back."""

import copy
import functools
import json
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Protocol

import tokenizers
from tokenizers import pre_tokenizers

from regard.data.long_texts import STRETCH, tokens_in_stretches
from regard.data.words import LETTER, check_text
from regard.errors import RegardError

# What transformers removes the spaces from, for the checkpoints that ask it to.
_TIDIED = {" ' ": "'", **{f" {mark}": mark for mark in (".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re")}}
_UNTIDY = re.compile("|".join(map(re.escape, _TIDIED)))
_NO_TOKEN = 2**32 - 1
_CONTEXT = 4  # tokens before a continuation that settle whether it starts with a space


class File(Protocol):
    """The path of a tokenizer.json, or whatever else gives the text of one."""

    def read_text(self, encoding: str, /) -> str: ...


def _built(definition: str) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer.from_str(definition)
    tokenizer.no_truncation()  # some files would cut or pad every text
    tokenizer.no_padding()
    return tokenizer


def _literal_twin(definition: str) -> tokenizers.Tokenizer:
    """One for which `</s>` is four characters of text."""
    tokenizer = _built(definition)
    tokenizer.encode_special_tokens = True
    controls = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
    if isinstance(tokenizer.model, tokenizers.models.Unigram) and controls:
        # Unigram models also hold the control tokens as ordinary pieces, so cut each after its first character.
        starts = "|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in controls)
        cut = pre_tokenizers.Split(tokenizers.Regex(starts), "merged_with_previous")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*filter(None, [tokenizer.pre_tokenizer]), cut])
    return tokenizer


class Tokenizer:
    def __init__(self, path: File | str, tidy_spaces: bool = False, parallel: bool = True) -> None:
        """A string is the definition itself."""
        try:
            self.definition = path if isinstance(path, str) else path.read_text("utf-8")
            self._raw = _built(self.definition)
        except Exception as error:  # the library raises nothing narrower
            name = "A definition" if isinstance(path, str) else path
            raise RegardError(f"{name} is not a valid tokenizer ({error}). Restore it or download it again.") from None
        self._literal = functools.cache(functools.partial(_literal_twin, self.definition))  # copies share it
        self._tidies = tidy_spaces and not isinstance(self._raw.model, tokenizers.models.BPE)
        self._parallel = parallel
        self._writable, self._unwritable = set[str](), set[str]()
        added = self._raw.get_added_tokens_decoder()
        self.control_tokens = {token.content: index for index, token in added.items() if token.special}
        self.control_texts = {index: text for text, index in self.control_tokens.items()}
        contents = sorted(self.control_tokens, key=len, reverse=True)
        self.control_pattern = re.compile("|".join(map(re.escape, contents)) or "(?!)")

    @functools.cached_property
    def _model(self) -> dict[str, Any]:
        """Its settings, without the large tables."""
        model = json.loads(self.definition)["model"]
        return {key: model.get(key) for key in ("unk_token", "unk_id")} | {
            "target_side": model.get("target_side") and json.dumps(model["target_side"])
        }

    @functools.cached_property
    def _target_side(self) -> Tokenizer | None:
        definition = self._model["target_side"] if '"target_side"' in self.definition else None
        return Tokenizer(definition, self._tidies, self._parallel) if definition else None

    @property
    def target_side(self) -> Tokenizer:
        """What cuts the text that an encoder-decoder writes. Marian has other pieces for it, under the same ids."""
        return self._target_side or self

    def with_frame(self, before: Sequence[int], after: Sequence[int]) -> Tokenizer:
        """A twin that puts these tokens round a text, in place of its own."""
        twin = copy.copy(self)
        twin.frame = list(before), list(after)
        return twin

    @functools.cached_property
    def unknown_token(self) -> int | None:
        """The id that stands for what the vocabulary lacks, if there is one."""
        model = self._model
        unknown: int | None = (
            self._raw.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        )
        return unknown

    @functools.cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The control tokens that go before a text, and after it."""
        text = self._raw.encode("", add_special_tokens=False)
        text.pad(1, pad_id=_NO_TOKEN)  # a stand-in, since no real text is sure to have a token in every vocabulary
        ids = self._raw.post_process(text).ids
        return ids[: ids.index(_NO_TOKEN)], ids[ids.index(_NO_TOKEN) + 1 :]

    @functools.cached_property
    def word(self) -> list[int]:
        """The tokens of a plain word, after which others are decoded as they would be within a text."""
        return list(self._raw.encode("a", add_special_tokens=False).ids)

    def piece(self, token: int) -> str | None:
        """As the vocabulary spells it."""
        piece: str | None = self._raw.id_to_token(token)
        return piece

    @functools.cached_property
    def pair_frame(self) -> list[tuple[int | None, int]]:
        """The ids and token types that make one input of two texts. None stands for each text in turn."""
        encoding = self._raw.encode("a", "a")
        places = zip(encoding.ids, encoding.type_ids, encoding.sequence_ids, strict=True)
        parts = [(token if text is None else None, kind, text) for token, kind, text in places]
        return [part[:2] for at, part in enumerate(parts) if part[0] is not None or part not in parts[:at]]

    @functools.cached_property
    def word_parts(self) -> tuple[frozenset[int], frozenset[int]]:
        """The tokens that a word's next piece could follow, and those that would be such a piece."""
        skip = len(self._raw.decode(self.word))
        texts = [self._raw.decode([*self.word, token])[skip:] for token in range(self._raw.get_vocab_size())]
        return (
            frozenset(token for token, text in enumerate(texts) if LETTER.match(text[-1:]) or text == " "),
            frozenset(token for token, text in enumerate(texts) if LETTER.match(text)),
        )

    def lacking(self, text: str) -> set[str]:
        """The characters that the model could not write back: unknown ones, and signs such as ² that are folded."""
        characters = set(text) - self._writable
        for character in characters - self._unwritable:
            ids = self._raw.encode(character, add_special_tokens=False).ids
            written = self._raw.decode(ids).strip()
            same = written == character or (written and unicodedata.category(character)[0] in "LP")
            known = character.isspace() or (same and self.unknown_token not in ids)
            (self._writable if known else self._unwritable).add(character)
        return characters - self._writable

    def encode(self, texts: Sequence[str], framed: bool = True, control: bool = False) -> list[list[int]]:
        """Each text's ids. Only with `control` can text spell a control token, and `framed` adds the model's own."""
        lengths = [len(check_text(text)) for text in texts]
        if self._parallel and len(texts) > 1 and max(lengths) <= STRETCH:
            encodings = self._raw.encode_batch_fast(list(texts), add_special_tokens=False)
            sequences = [self._as_meant(*pair, control).ids for pair in zip(texts, encodings, strict=True)]
        else:
            sequences = [self._ids(text, control) for text in texts]
        before, after = self.frame if framed else ([], [])
        return [before + ids + after for ids in sequences]

    def _ids(self, text: str, control: bool) -> list[int]:
        if len(text) > STRETCH:
            stretches = tokens_in_stretches(self._raw if control else self._literal(), text)
            return [token for stretch in stretches for _, _, token in stretch]
        ids: list[int] = self._as_meant(text, self._raw.encode(text, add_special_tokens=False), control).ids
        return ids

    def _as_meant(self, text: str, encoding: tokenizers.Encoding, control: bool) -> tokenizers.Encoding:
        """Few texts spell a control token, so the literal twin is made only for those."""
        if control or self.control_texts.keys().isdisjoint(encoding.ids):
            return encoding
        return self._literal().encode(text, add_special_tokens=False)

    def is_far_over(self, text: str, tokens: int) -> bool:
        """Whether a long text's start alone has twice so many, which spares the time to tokenise the rest."""
        size = max(STRETCH, 8 * tokens)
        while size < len(text):
            if len(self.encode([text[:size]], False, control=True)[0]) > 2 * tokens:
                return True
            size *= 4
        return False

    def locate(self, text: str, framed: bool = True, control: bool = False) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids that `encode` gives, and the span of the text that each stands for."""
        ids, spans = list[int](), list[tuple[int, int]]()
        if len(check_text(text)) > STRETCH:
            for stretch in tokens_in_stretches(self._raw if control else self._literal(), text):
                ids += [token for _, _, token in stretch]
                spans += [token[:2] for token in stretch]
        else:
            encoding = self._as_meant(text, self._raw.encode(text, add_special_tokens=False), control)
            ids, spans = encoding.ids, encoding.offsets
        before, after = self.frame if framed else ([], [])
        return before + ids + after, [(0, 0)] * len(before) + spans + [(0, 0)] * len(after)

    def decode(self, tokens: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text of tokens, without control tokens. As a continuation of `after`, it keeps its first space."""
        return self._tidy(self._continuation(list(after[-_CONTEXT:]), list(tokens)))

    def _continuation(self, context: list[int], tokens: list[int]) -> str:
        before, text = self._raw.decode(context), self._raw.decode(context + tokens)
        continuation: str = text[len(before) :] if text.startswith(before) else self._raw.decode(tokens)
        return continuation

    def _tidy(self, text: str) -> str:
        return _UNTIDY.sub(lambda match: _TIDIED[match[0]], text) if self._tidies else text

    def pieces(self, tokens: Iterator[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The start of what `decode` will give, in pieces, each as soon as no later token can change it."""
        held = ""
        for piece in self._whole_characters(tokens, after):
            held += piece
            settled = max((match.end() for match in _UNTIDY.finditer(held)), default=0)
            cut = settled + undecided_from(held[settled:], _TIDIED if self._tidies else ())
            if cut:
                yield self._tidy(held[:cut])
            held = held[cut:]

    def _whole_characters(self, tokens: Iterator[int], after: Sequence[int]) -> Iterator[str]:
        context, waiting = list(after[-_CONTEXT:]), list[int]()
        for token in tokens:
            waiting.append(token)
            piece = self._continuation(context, waiting)
            if piece and not piece.endswith("\N{REPLACEMENT CHARACTER}"):
                yield piece
                context, waiting = waiting, []


def undecided_from(text: str, patterns: Collection[str]) -> int:
    """Where the end of a text could be the start of one of the patterns; or its length, if nowhere."""
    nearest = max(0, len(text) - max(map(len, patterns), default=0))
    starts = (at for at in range(nearest, len(text)) if any(pattern.startswith(text[at:]) for pattern in patterns))
    return next(starts, len(text))
