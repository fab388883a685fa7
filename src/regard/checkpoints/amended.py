"""The few settings in tokenizer_config.json, and of its class, that transformers lets outrank tokenizer.json."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from regard.checkpoints.folder import Config

_WORD_PIECES = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_AT_SPACES = [{"type": "WhitespaceSplit"}, {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}]


@dataclass(frozen=True)
class Amended:
    """Stands where the path of a tokenizer.json would, with some fields of one of its steps changed."""

    path: Path
    step: str
    kind: str  # which that step must be
    changes: dict[str, Any]

    def __str__(self) -> str:
        return str(self.path)

    def read_text(self, encoding: str) -> str:
        definition = json.loads(text := self.path.read_text(encoding))
        step = definition.get(self.step) or {}
        if step.get("type") != self.kind or self.changes.items() <= step.items():
            return text
        return json.dumps(definition | {self.step: step | self.changes}, ensure_ascii=False)


def amended(path: Path, settings: Config, tokenizer_class: str) -> Path | Amended:
    if tokenizer_class in ("Bert", "DistilBert", "MPNet"):
        given = {field: settings.get(key, bool) for key, field in _WORD_PIECES.items()}
        changes = {field: on for field, on in given.items() if on is not None}
        return Amended(path, "normalizer", "BertNormalizer", changes) if changes else path
    if tokenizer_class in ("GPT2", "GPTNeoX", "Roberta", "Bart") and settings.get("add_prefix_space", bool):
        return Amended(path, "pre_tokenizer", "ByteLevel", {"add_prefix_space": True})
    if tokenizer_class in ("T5", "XLMRoberta"):  # as in SentencePiece, a space at the end is no token
        return Amended(path, "pre_tokenizer", "Metaspace", {"type": "Sequence", "pretokenizers": _AT_SPACES})
    return path
