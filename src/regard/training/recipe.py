"""Every setting of a run. The Python keywords, the command's flags and a TOML file's keys are all these fields."""

import dataclasses
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from regard.data.files import checked_path, read_whole
from regard.errors import RegardError
from regard.spec import Spec
from regard.spec.part import Count, Index, Number, Part, Positive, Size, check_names
from regard.spec.usage import Text

TaskName = Literal["translation", "lm", "mlm", "chat", "classification", "images", "captions"]
Share = Annotated[Number, Field(ge=0, lt=1)]
Amount = Annotated[Number, Field(ge=0)]

IMAGE_TASKS = "images", "captions"
TRAINING_FILES = "data", "source", "target"
VALIDATION_FILES = "validation_data", "validation_source", "validation_target"
FILES = *TRAINING_FILES, *VALIDATION_FILES, "exclude"
# These change how a run is carried out, and not what it computes, so they may differ when it resumes.
CIRCUMSTANCES = "out", "device", "threads", "recompute", "shard", "save_seconds", "quiet"
MAX_RECIPE = 1 << 20  # characters
MAX_DOTS = 4096  # tomllib takes time and memory by the square of a key's parts


def _setting(about: str, default: Any = None) -> Any:
    return dataclasses.field(default=default, metadata={"about": about})


class Recipe(Part):
    """A setting that is None is chosen from the task, the model and the amount of data: see `training.plan`."""

    task: TaskName
    out: Text = _setting("The folder for the model and the run.")

    data: Text | None = _setting("The examples: text, TSV, CSV or JSON Lines, perhaps gzipped; or a folder of images.")
    source: Text | None = _setting("The source lines, in place of --data.")
    target: Text | None = _setting("The target lines that go with them.")
    validation_data: Text | None = _setting("Held-out examples. By default, some are set aside.")
    validation_source: Text | None = _setting("Held-out source lines.")
    validation_target: Text | None = _setting("Held-out target lines.")
    validation_share: Annotated[Share, Field(gt=0)] | None = _setting("The share of the data to set aside.")
    exclude: tuple[Text, ...] = _setting("A file, such as a test set, whose texts must not be trained on.", ())
    columns: Text | None = _setting("The columns to read, by name or number, with a comma between.")
    encoding: Text | None = _setting("Of the files. By default it is detected.")
    source_language: Text | None = _setting("The source language, such as en.")
    target_language: Text | None = _setting("The target language, such as de.")
    prefix: str | None = _setting("Text to put before each source. By default, the base model's.")

    base: Text | None = _setting("A hub name or folder to fine-tune.")
    lora: Count | None = _setting("Train only low-rank adapters of this rank, and merge them on saving.")
    preset: Text | None = _setting("The architecture to train from nothing.")
    spec: Spec | None = None
    vocabulary: Annotated[int, Field(ge=300, le=1 << 20)] | None = _setting("The most tokens in a new tokenizer.")
    characters: bool = _setting("Make the new tokenizer's tokens single characters.", False)
    max_length: Annotated[Count, Field(ge=4)] | None = _setting("The most tokens in a sequence.")
    image_size: Annotated[Count, Field(le=2048)] | None = _setting("The side of the square that a new model sees.")
    patch: Count | None = _setting("The side of the patches that a new model cuts it into.")
    initialisation: Literal["xavier", "gpt2"] | None = _setting("How new weights are drawn.")

    steps: Count | None = _setting("Optimiser steps to take.")
    epochs: Positive | None = _setting("Passes over the data, in place of --steps.")
    batch_tokens: Count | None = _setting("Tokens in each step, across all processes.")
    accumulation: Size = _setting("Pieces to cut each step's batch into, to save memory.", 1)
    optimiser: Literal["adamw", "muon"] | None = _setting("Muon moves the layers' matrices, and AdamW the rest.")
    rate: Annotated[Positive, Field(le=10)] | None = _setting("The peak learning rate.")
    warmup: Index | None = _setting("Steps over which the rate rises.")
    schedule: Literal["cosine", "inverse_sqrt"] = _setting("How the rate then falls.", "cosine")
    weight_decay: Amount | None = _setting("Of matrices, as in AdamW.")
    clip: Amount = _setting("The largest gradient norm. 0 clips nothing.", 1.0)
    smoothing: Share | None = _setting("Label smoothing.")
    dropout: Share | None = _setting("The rate of dropout before each residual connection.")
    embedding_dropout: Share | None = _setting("Its rate on embeddings. By default, that of --dropout.")
    attention_dropout: Share | None = _setting("Its rate on attention weights.")
    hidden_dropout: Share = _setting("Its rate inside the feed-forward.", 0.0)
    shift: Annotated[Share, Field(le=0.5)] = _setting("Move each image at random by up to this share of it.", 0.0625)
    flip: bool = _setting("Mirror half of the images, at random.", False)
    precision: Literal["float32", "bfloat16", "int16"] | None = _setting("Of products. By default, the fastest here.")
    seed: Index = _setting("Fixes the weights, the order of the data and dropout.", 0)

    validate_every: Count | None = _setting("Steps between validations.")
    average: Annotated[Count, Field(le=100)] = _setting("Use the mean of the weights at so many validations.", 1)
    patience: Index = _setting("Stop after so many validations with no gain. 0 never stops early.", 8)

    device: Text | None = _setting("cpu, cuda or cuda:N. By default, a GPU if there is one.")
    threads: Count | None = _setting("By default, as many as this process may use.")
    recompute: bool = _setting("Activation checkpointing: redo each block in the backward pass.", False)
    shard: bool = _setting("Under torchrun, share out the weights (FSDP2) and not only the data (DDP).", False)
    save_seconds: Amount = _setting("The longest time between checkpoints.", 300.0)
    quiet: bool = _setting("Print no notes and no progress.", False)

    def check(self) -> None:
        for names in (
            ("base", "preset", "spec"),
            ("steps", "epochs"),
            ("data", "source"),
            ("validation_data", "validation_source", "validation_share"),
        ):
            if len(given := [name for name in names if getattr(self, name) is not None]) > 1:
                raise RegardError(f"Give only one of {' and '.join(given)}.")
        for whole, *pair in (TRAINING_FILES, VALIDATION_FILES):
            given = [name for name in pair if getattr(self, name)]
            if given and self.task != "translation":
                raise RegardError(f"Only translation takes {given[0]}. Give {whole}.")
            if len(given) == 1:
                raise RegardError(f"Give both {' and '.join(pair)}.")
        if not (self.data or self.source):
            raise RegardError("Say what to train on: data, or for translation source and target.")
        if (self.image_size or self.patch) and (self.base or self.task not in IMAGE_TASKS):
            raise RegardError("image_size and patch shape a new model that reads images. A base has its own.")
        if self.task in IMAGE_TASKS and self.exclude:
            raise RegardError("exclude is for text. Keep images out by naming them as validation_data.")
        if self.lora and not self.base:
            raise RegardError("LoRA adapts a trained model. Name one as base.")
        if self.base and (self.vocabulary or self.characters or self.initialisation):
            raise RegardError(
                "A base brings its own tokenizer and weights: drop vocabulary, characters and initialisation."
            )

    @classmethod
    def of(cls, file: str | os.PathLike[str] | None, settings: Mapping[str, Any]) -> Self:
        """The file's settings, if there is a file, with these on top."""
        given = {name: _plain(value) for name, value in settings.items() if value is not None}
        values = {} if file is None else _read(checked_path(file, "recipe"))
        for rivals in ({"steps", "epochs"}, {"base", "preset", "spec"}):
            values = {name: value for name, value in values.items() if not (name in rivals and rivals & given.keys())}
        values |= given
        known = [field.name for field in dataclasses.fields(cls)]
        check_names(values, known, "setting")
        for name, what in {"task": "what kind of model to train", "out": "which folder the model goes in"}.items():
            if name not in values:
                raise RegardError(f"Say {what}: give {name}.")
        if isinstance(values.get("exclude"), str):
            values["exclude"] = (values["exclude"],)
        recipe = cls(**values)
        for name in (*FILES, "out", "base"):
            for path in _as_tuple(getattr(recipe, name)):
                if min(path) < " ":  # TOML and Python read the \t of C:\train.txt as a tab
                    raise RegardError(f"{name} is {path!r}, with a control character. Write a Windows path with /.")
                checked_path(path, name)
        return recipe

    def files(self) -> dict[str, tuple[Path, ...]]:
        return {name: tuple(map(Path, _as_tuple(getattr(self, name)))) for name in FILES if getattr(self, name)}


def _as_tuple(paths: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (paths,) if isinstance(paths, str) else paths or ()


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _at_home(path: str) -> Path:
    return Path.home() / path[2:] if path.startswith("~/") else Path(path)


def _read(path: Path) -> dict[str, Any]:
    """Files that a recipe names lie relative to it."""
    text = read_whole(path, limit=MAX_RECIPE)
    if text.count(".") > MAX_DOTS:
        raise RegardError(f"{path} is over a recipe's limit of {MAX_DOTS:,} dots. Give so large a spec in Python.")
    try:
        spelt = tomllib.loads(text)
        values = {name.lower().replace("-", "_"): _plain(value) for name, value in spelt.items()}
    except (ValueError, RecursionError) as error:
        hint = " Write a Windows path with /." * ("\\" in text)
        raise RegardError(f"{path} is not valid TOML: {error}.{hint}") from None
    if len(values) < len(spelt):
        raise RegardError(f"{path} gives a setting twice, in two spellings. Keep one.")

    def placed(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(placed, value))
        return str(path.parent / _at_home(value)) if isinstance(value, str) and value else value

    for name in values.keys() & {*FILES, "out"}:
        values[name] = placed(values[name])
    if isinstance(values.get("base"), str) and os.path.isdir(placed(values["base"])):
        values["base"] = placed(values["base"])
    if "spec" in values:
        values["spec"] = Spec.from_json(values["spec"])
    return values
