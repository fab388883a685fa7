"""Turns the older tokenizer files, which many checkpoints have in place of tokenizer.json, into one."""

import base64
import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from regard.checkpoints.amended import Amended, amended
from regard.checkpoints.folder import Config, read_json
from regard.checkpoints.usage import special_tokens
from regard.errors import RegardError
from regard.spec.part import Index, checked

FOREIGN = -1000.0  # the score, for each character, of a piece that a side's own model lacks
_M2M100_LANGUAGES = {  # in the order of their ids, which follow the vocabulary's and are stored nowhere
    "m2m100": "af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu ha he hi hr "
    "ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr ms my ne nl no ns oc or pa pl ps "
    "pt ro ru sd si sk sl so sq sr ss su sv sw ta th tl tn tr uk ur uz vi wo xh yi yo zh zu",
    "wmt21": "en ha is ja cs ru zh de",
}


def _word_pieces(folder: Path, settings: Config, usual: str = "[CLS] [SEP] [PAD] [MASK] [UNK]") -> Tokenizer:
    lines = (folder / "vocab.txt").read_text("utf-8-sig").removesuffix("\n").split("\n")
    names = dict(zip(("cls_token", "sep_token", "pad_token", "mask_token", "unk_token"), usual.split(), strict=True))
    start, end, *_, unknown = controls = [special_tokens(settings).get(key, text) for key, text in names.items()]
    tokenizer = Tokenizer(models.WordPiece({line: at for at, line in enumerate(lines)}, unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", bool, True),
        strip_accents=settings.get("strip_accents", bool),
        lowercase=settings.get("do_lower_case", bool, True),
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    pair = f"{start} $A {end} $B:1 {end}:1" if start == "[CLS]" else f"{start} $A {end} {end} $B {end}"
    return _framed(tokenizer, controls, f"{start} $A {end}", pair)


def _byte_pairs(folder: Path, settings: Config, framed: bool) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
    spaced = settings.get("add_prefix_space", bool, False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(spaced), decoders.ByteLevel()
    _mark(tokenizer, ["<s>", "<pad>", "</s>", "<unk>", "<mask>"] if framed else ["<|endoftext|>"])
    if framed:
        end, start = (_numbered(tokenizer, text) for text in ("</s>", "<s>"))
        tokenizer.post_processor = processors.RobertaProcessing(end, start, add_prefix_space=spaced)
    return tokenizer


def _t5(folder: Path, settings: Config) -> Tokenizer:
    model = _read_pieces(folder / "spiece.model")
    sentinels = [f"<extra_id_{at}>" for at in reversed(range(settings.get("extra_ids", Index, 100)))]
    tokenizer = _sentence_pieces(model, [piece.piece for piece in model.pieces] + sentinels)
    return _framed(tokenizer, ["<pad>", "</s>", "<unk>", *sentinels], "$A </s>", "$A </s> $B </s>")


def _xlm_roberta(folder: Path, settings: Config) -> Tokenizer:
    model, controls = _read_pieces(folder / "sentencepiece.bpe.model"), ["<s>", "<pad>", "</s>", "<unk>"]
    tokenizer = _sentence_pieces(model, [*controls, *(piece.piece for piece in model.pieces[3:]), "<mask>"])
    return _framed(tokenizer, [*controls, "<mask>"], "<s> $A </s>", "<s> $A </s> </s> $B </s>")


def _marian(folder: Path, settings: Config, side: str = "source") -> Tokenizer:
    settings.expect({"separate_vocabs": False})
    pieces = _listed(folder / "vocab.json")
    marks = [piece for piece in pieces if re.fullmatch(r">>.+<<", piece)]
    tokenizer = _sentence_pieces(_read_pieces(folder / f"{side}.spm"), pieces)
    return _framed(tokenizer, ["</s>", "<unk>", "<pad>", *marks], "$A </s>", "$A $B </s>")


def _m2m100(folder: Path, settings: Config) -> Tokenizer:
    marks = [f"__{code}__" for code in settings.choice("language_codes", _M2M100_LANGUAGES, "m2m100").split()]
    model, first = _read_pieces(folder / "sentencepiece.bpe.model"), f"__{settings.get('src_lang', str, 'en')}__"
    tokenizer = _sentence_pieces(model, _listed(folder / "vocab.json") + marks)
    return _framed(tokenizer, ["<s>", "<pad>", "</s>", "<unk>", *marks], f"{first} $A </s>", f"{first} $A $B </s>")


def _listed(path: Path) -> list[str]:
    """The pieces in the order of their ids. An id that has none gets a stand-in that no text can spell."""
    pieces = {at: piece for piece, at in checked(read_json(path), dict[str, Index], path.name).items()}
    if max(pieces, default=0) > 2 * len(pieces):
        raise ValueError(f"{path.name} has {len(pieces):,} pieces, but ids up to {max(pieces):,}")
    return [pieces.get(at, f" {at}") for at in range(max(pieces) + 1)]


def _read_pieces(path: Path) -> Any:
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    try:
        model = ModelProto.FromString(path.read_bytes())
    except DecodeError:
        model = ModelProto()
    if not model.pieces or not model.HasField("normalizer_spec"):  # which comes last in the file
        raise ValueError(f"{path.name} is truncated, or is not a SentencePiece model")
    if model.trainer_spec.byte_fallback or model.trainer_spec.treat_whitespace_as_suffix:
        raise ValueError(f"{path.name} spells with bytes or ends words with their space, which is not supported")
    return model


def _sentence_pieces(model: Any, pieces: list[str]) -> Tokenizer:
    """Cuts text as the SentencePiece model does, and numbers it by `pieces`, which may be those of several models."""
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type in (piece.NORMAL, piece.USER_DEFINED)}
    cutter: models.Model
    if model.trainer_spec.model_type == model.trainer_spec.BPE:
        known = scores.keys() & set(pieces)
        merges = [
            (piece[:cut], piece[cut:])
            for piece in sorted(known, key=lambda piece: (-scores[piece], piece))
            for cut in range(1, len(piece))
            if piece[:cut] in known and piece[cut:] in known
        ]
        cutter = models.BPE({piece: at for at, piece in enumerate(pieces)}, merges, unk_token="<unk>", fuse_unk=True)
    else:
        scored = [(piece, scores.get(piece, FOREIGN * max(1, len(piece)))) for piece in pieces]
        cutter = models.Unigram(scored, pieces.index("<unk>"))
    tokenizer, rules, steps = Tokenizer(cutter), model.normalizer_spec, []
    if rules.precompiled_charsmap:  # composing comes first, since the library's table look-up drops a second accent
        steps += [normalizers.NFC(), normalizers.Precompiled(rules.precompiled_charsmap)]
    if rules.remove_extra_whitespaces:
        steps += [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
    spacing = "always" if rules.add_dummy_prefix else "never"
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(steps), decoders.Metaspace(prepend_scheme=spacing)
    split = model.trainer_spec.split_by_whitespace
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=spacing, split=split)
    return tokenizer


def _mark(tokenizer: Tokenizer, controls: Iterable[str]) -> None:
    held = (text for text in controls if tokenizer.token_to_id(text) is not None)
    tokenizer.add_special_tokens([AddedToken(text, normalized=False, lstrip=text == "<mask>") for text in held])


def _numbered(tokenizer: Tokenizer, text: str) -> tuple[str, int]:
    if (at := tokenizer.token_to_id(text)) is None:
        raise ValueError(f"it lacks {text}")
    return text, at


def _framed(tokenizer: Tokenizer, controls: list[str], single: str, pair: str) -> Tokenizer:
    _mark(tokenizer, controls)
    special = [_numbered(tokenizer, text) for text in single.split() if text != "$A"]
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, special)
    return tokenizer


def _extended(tokenizer: Tokenizer, folder: Path, settings: Config) -> Tokenizer:
    """With the tokens that were added to it for fine-tuning."""
    added = {at: {"content": text} for text, at in Config.read(folder / "added_tokens.json").values.items()}
    added |= {
        int(at): token for at, token in settings.get("added_tokens_decoder", dict[str, dict[str, Any]], {}).items()
    }
    for at, token in sorted(added.items()):
        if tokenizer.token_to_id(token["content"]) is None:
            tokenizer.add_tokens([AddedToken(**token)])
            if tokenizer.token_to_id(token["content"]) != at:
                raise ValueError(f"the added token {token['content']!r} has the id {at}, which is not the next one")
    return tokenizer


@dataclass(frozen=True)
class _Format:
    files: tuple[str, ...]
    build: Callable[[Path, Config], Tokenizer]
    build_target: Callable[[Path, Config], Tokenizer] | None = None
    is_needed: bool = False  # transformers does all that it should only with these very files, so export returns them


_FORMATS: Mapping[str, _Format] = {  # by tokenizer class
    **dict.fromkeys(("Bert", "DistilBert"), _Format(("vocab.txt",), _word_pieces)),
    "MPNet": _Format(("vocab.txt",), functools.partial(_word_pieces, usual="<s> </s> <pad> <mask> [UNK]")),
    "GPT2": _Format(("vocab.json", "merges.txt"), functools.partial(_byte_pairs, framed=False)),
    **dict.fromkeys(
        ("Roberta", "Bart"), _Format(("vocab.json", "merges.txt"), functools.partial(_byte_pairs, framed=True))
    ),
    **dict.fromkeys(("T5", "MT5"), _Format(("spiece.model",), _t5)),
    "XLMRoberta": _Format(("sentencepiece.bpe.model",), _xlm_roberta),
    "Marian": _Format(
        ("source.spm", "target.spm", "vocab.json"), _marian, functools.partial(_marian, side="target"), True
    ),
    "M2M100": _Format(("sentencepiece.bpe.model", "vocab.json"), _m2m100, is_needed=True),
}


@dataclass(frozen=True)
class Converted:
    """Stands where the path of a tokenizer.json would. What that format has no place for goes inside its `model`."""

    folder: Path
    format: _Format
    settings: Config

    def __str__(self) -> str:
        return f"{' with '.join(self.format.files)} in {self.folder}"

    def read_text(self, encoding: str) -> str:
        if missing := [name for name in self.format.files if not (self.folder / name).exists()]:
            raise RegardError(f"{missing[0]} is missing")
        definition = self._definition(self.format.build)
        if self.format.build_target:
            definition["model"]["target_side"] = self._definition(self.format.build_target)
        if self.format.is_needed:
            paths = (self.folder / name for name in (*self.format.files, "tokenizer_config.json"))
            files = {path.name: base64.b64encode(path.read_bytes()).decode() for path in paths if path.exists()}
            definition["model"]["original_files"] = files
        return json.dumps(definition, ensure_ascii=False)

    def _definition(self, build: Callable[[Path, Config], Tokenizer]) -> Any:
        return json.loads(_extended(build(self.folder, self.settings), self.folder, self.settings).to_str())


type TokenizerFile = Path | Amended | Converted


def find_tokenizer(folder: Path, settings: Config, usual_class: str) -> TokenizerFile | None:
    format = _FORMATS.get(kind := settings.get("tokenizer_class", str, usual_class).partition("Tokenizer")[0])
    present = [(folder / name).exists() for name in format.files] if format else []
    if (folder / "tokenizer.json").exists() and not (format and format.is_needed and all(present)):
        return amended(folder / "tokenizer.json", settings, kind)
    return Converted(folder, format, settings) if format and any(present) else None


def original_files(definition: Mapping[str, Any]) -> dict[str, bytes]:
    """The files that a tokenizer was converted from, if it has kept them."""
    kept, known = definition["model"].get("original_files", {}), {"tokenizer_config.json"}
    known.update(name for format in _FORMATS.values() for name in format.files)
    return {name: base64.b64decode(kept[name]) for name in known & kept.keys()}
