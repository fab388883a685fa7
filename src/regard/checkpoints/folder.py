"""Finds a checkpoint's folder, and reads the JSON in it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from regard.errors import RegardError
from regard.spec.part import checked

SENTENCE_SETTINGS, ADAPTER_SETTINGS = "config_sentence_transformers.json", "adapter_config.json"

_SETTINGS = [
    *("config.json", "generation_config.json", "regard.json", "tokenizer.json", "tokenizer_config.json"),
    *("chat_template.jinja", "modules.json", "sentence_bert_config.json", SENTENCE_SETTINGS, "*_Pooling/config.json"),
    *("preprocessor_config.json", "processor_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "source.spm", "target.spm", "spiece.model", "sentencepiece.bpe.model"),
    ADAPTER_SETTINGS,
]
_WEIGHTS = (  # in order of preference
    ["model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors"],
    ["pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*-of-*.bin"],
)


def locate(name: str | os.PathLike[str], weights: bool = True) -> Path:
    """The folder itself, or the cached copy of a hub model, of which only the files that are needed are fetched."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise RegardError(f"{path} is a file. Give the model's folder instead.")
    if not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise RegardError(
            f"There is no folder {path}. Give a model's folder, or a hub name such as google-t5/t5-small."
        )
    for patterns in _WEIGHTS if weights else ([],):
        folder = _download(name, _SETTINGS + patterns)
        if holds_weights(folder):
            break
    return folder


def holds_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for patterns in _WEIGHTS for pattern in patterns)


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download  # slow to import, and a folder does not need it
    from huggingface_hub.utils.tqdm import tqdm

    class Patient(tqdm):
        """Shows itself only if there is something to wait for."""

        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords | {"delay": 2, "leave": False})  # type: ignore[no-untyped-call]

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=Patient))
    except errors.GatedRepoError:
        raise RegardError(f"{name} is gated. Accept its terms on huggingface.co, then run `hf auth login`.") from None
    except errors.RepositoryNotFoundError, errors.HFValidationError:
        raise RegardError(
            f"{name!r} is neither a folder nor a model that the hub will give. Check the spelling; "
            "for a private model, run `hf auth login`."
        ) from None
    except Exception as error:  # from the network, the disk or the HTTP client, which share no narrower base
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise RegardError(
            f"{name!r} is not a folder, is not in the cache, and could not be downloaded ({cause}). "
            "Check the name and the network, or give a folder."
        ) from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise RegardError(f"{path} cannot be read as JSON ({error}). Restore it or download it again.") from None


def read_template(path: Path) -> str:
    """Without the byte-order mark that an editor may add, which would become part of every prompt."""
    try:
        return path.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise RegardError(f"{path} cannot be read as UTF-8 ({error}). Save it as that, or restore it.") from None


class Config:
    """A JSON object from a checkpoint. Real configs omit their defaults, so a family or a look-up brings them."""

    def __init__(self, values: Any, origin: str, defaults: Mapping[str, Any] | None = None) -> None:
        self.values: dict[str, Any] = checked(values, dict[str, Any], origin)
        self._origin, self._defaults = origin, defaults or {}

    @classmethod
    def read(cls, path: Path) -> Config:
        """An absent file reads as an empty object."""
        return cls(read_json(path) if path.exists() else {}, path.name)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Config:
        return Config(self.values, self._origin, defaults)

    def fixed(self, values: Mapping[str, Any]) -> Config:
        """For a family in which these are no settings, whatever its config says."""
        return Config({**self.values, **values}, self._origin, self._defaults)

    def get(self, key: str, hint: Any, default: Any = None) -> Any:
        value, default = self.values.get(key), self._defaults.get(key, default)
        return default if value is None else checked(value, hint, f"{key} in {self._origin}")

    def section(self, key: str) -> Config:
        return Config(self.values.get(key) or {}, f"{key} in {self._origin}")

    def choice(self, key: str, meanings: Mapping[Any, Any], default: Any = None) -> Any:
        """What a setting means. An unknown value would change the mathematics, so it is refused."""
        value = self.get(key, Any, default)
        for known, meaning in meanings.items():
            if value == known:
                return meaning
        supported = ", ".join(map(repr, meanings))
        raise RegardError(f"{key} in {self._origin} is {value!r}, which is not supported. Supported: {supported}.")

    def expect(self, settings: dict[str, Any]) -> None:
        """Refuses any of these settings unless it has the given value, the only one that is implemented."""
        for key, value in settings.items():
            self.choice(key, {value: None}, value)
