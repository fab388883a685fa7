"""A run on disk. Whenever the process dies, the folder holds a whole checkpoint, or none yet, and never a broken one.

run.json        the format version, the recipe as given, its files' hashes, what was prepared from them, and its hash
data/           the tokenizer and the tokenised examples
checkpoint-N/   progress.json, and from each process that holds rows of the state, state-RANK.safetensors
averaged/       the weights at the last validations, if their mean is used
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from regard.checkpoints import native
from regard.checkpoints.folder import Config
from regard.checkpoints.load import Checkpoint
from regard.checkpoints.writing import is_unused
from regard.data.files import replacing
from regard.data.folders import files_in
from regard.engine.processes import Processes
from regard.errors import RegardError
from regard.spec import Part
from regard.spec.part import Index, Number
from regard.training.prepare import Prepared, prepare
from regard.training.recipe import CIRCUMSTANCES, Recipe

FORMAT_VERSION = 1
MANIFEST = "run.json"


class Progress(Part):
    step: Index = 0
    seconds: Number = 0.0
    logged_bytes: Index = 0
    best: tuple[Number, ...] = ()  # the task's metric, if it has one, and minus the loss
    best_step: Index = 0
    stale: Index = 0  # validations since the best
    averaged: tuple[Index, ...] = ()  # the steps whose weights are kept for the mean
    finished: bool = False


class RunFolder:
    def __init__(self, path: Path, processes: Processes) -> None:
        self.path, self.data, self._processes = path, path / "data", processes
        self._lock = filelock.FileLock(path / ".lock", timeout=0)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, safetensors.SafetensorError) as error:
            raise RegardError(
                f"The run could not be saved in {self.path}: {error}. What was saved before is whole, so put that "
                "right and give the same command."
            ) from None

    def open(self, recipe: Recipe) -> Prepared:
        """Claims the folder, and prepares the data unless an earlier start has. Only the first process calls this."""
        for folder in (path for paths in recipe.files().values() for path in paths):
            if self.path.resolve().is_relative_to(folder.resolve()) and folder.is_dir():
                raise RegardError(f"{self.path} lies inside the data, {folder}. Choose a folder outside it.")
        identity = _identity(recipe)
        manifest = Config.read(self.path / MANIFEST).values if self.path.is_dir() else {}
        is_run = manifest.keys() >= {"format_version", "recipe"}
        if not (is_run or is_unused(self.path)):
            raise RegardError(f"{self.path} holds something other than a training run. Choose a new or empty folder.")
        if is_run and manifest["format_version"] != FORMAT_VERSION:
            raise RegardError(
                f"{self.path} is a run in format {manifest['format_version']}. Upgrade Regard to open it."
            )
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise RegardError(f"Another process is training in {self.path}.") from None
            if is_run and "prepared" in manifest:
                stored = Recipe.from_json(manifest["recipe"]).to_json()  # which fills in settings newer than the run
                changed = [name for name, value in identity.to_json().items() if value != stored[name]]
                if not changed:
                    if not self.progress().finished and manifest.get("data") != _hash(self.data):
                        raise RegardError(f"{self.data} is damaged. Restore it, or start again in a new folder.")
                    return Prepared.from_json(manifest["prepared"])
                if self._latest() or native.holds_model(self.path):
                    raise RegardError(
                        f"{self.path} holds a run with another {', '.join(changed)}. Give the same to resume it, or "
                        "another folder. To train its model further, name it as base."
                    )
            self._describe(identity, {})
            self.data.mkdir(exist_ok=True)
            prepared = prepare(recipe, self.data)
            _flush(self.data)
            self._describe(identity, {"prepared": prepared.to_json(), "data": _hash(self.data)})
        return prepared

    def close(self) -> None:
        self._lock.release()

    def _describe(self, identity: Recipe, more: dict[str, Any]) -> None:
        with replacing(self.path / MANIFEST) as file:
            file.write(json.dumps({"format_version": FORMAT_VERSION, "recipe": identity.to_json(), **more}).encode())

    def _checkpoints(self) -> list[Path]:
        found = [path for path in self.path.iterdir() if re.fullmatch(r"checkpoint-\d+", path.name)]
        return sorted(found, key=lambda path: int(path.name.partition("-")[2]))

    def _latest(self) -> Path | None:
        return next(reversed(self._checkpoints()), None)

    def progress(self) -> Progress:
        latest = self._latest()
        return Progress.from_json(Config.read(latest / "progress.json").values) if latest else Progress()

    def stored(self, name: str) -> Tensor:
        """One tensor of the latest checkpoint, joined from however many processes wrote it."""
        latest, parts = self._latest(), []
        assert latest
        try:
            for path in sorted(latest.glob("state-*.safetensors")):
                with safetensors.safe_open(path, "pt") as file:
                    parts.append(file.get_tensor(name))
            return torch.cat(parts)
        except (OSError, RuntimeError, ValueError, safetensors.SafetensorError) as error:
            raise RegardError(f"{latest} is damaged ({error}). Restore it, or start again in a new folder.") from None

    def save(self, progress: Progress, state: Mapping[str, Tensor]) -> None:
        """Every process calls this, with the rows that it alone is to write. The old checkpoint goes last."""
        draft = self.path / ".draft"

        def start() -> None:
            with self._writing():
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()
                (draft / "progress.json").write_text(json.dumps(progress.to_json()), "utf-8")

        def write() -> None:
            with self._writing():
                if state:
                    _write_tensors(draft / f"state-{self._processes.rank:05}.safetensors", state)

        def finish() -> None:
            with self._writing():
                old = self._checkpoints()
                _flush(draft)
                draft.rename(self.path / f"checkpoint-{progress.step}")
                for path in old:
                    shutil.rmtree(path)
                for path in self.path.glob("averaged/*"):
                    if path not in map(self._averaged, progress.averaged):
                        path.unlink()

        try:
            self._processes.once(start)
            self._processes.each(write)
            self._processes.once(finish)
        finally:
            if self._processes.leads:
                shutil.rmtree(draft, ignore_errors=True)

    def _averaged(self, step: int) -> Path:
        return self.path / "averaged" / f"{step}.safetensors"

    def mean(self, steps: tuple[int, ...], latest: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Of the weights at these steps. Those at the last of them are given, and are kept for later."""
        totals = {name: tensor.clone() for name, tensor in latest.items()}
        with self._writing():
            self._averaged(0).parent.mkdir(exist_ok=True)
            _write_tensors(self._averaged(steps[-1]), latest)
            for step in steps[:-1]:
                for name, tensor in safetensors.torch.load_file(self._averaged(step)).items():
                    totals[name] += tensor
        return {name: total.div_(len(steps)) for name, total in totals.items()}

    def publish(self, checkpoint: Checkpoint) -> None:
        """Makes the folder load as this model."""
        draft, module = self.path / ".model", checkpoint.module
        weights = {name: parameter.detach() for name, parameter in module.named_parameters()}
        _check_finite(weights)
        tokenizer = checkpoint.tokenizer.read_text("utf-8") if checkpoint.tokenizer else None
        try:
            shutil.rmtree(draft, ignore_errors=True)
            native.write(draft, module.spec, checkpoint.usage, weights, tokenizer)
            with self._writing():
                for path in sorted(draft.iterdir(), key=lambda path: path.name == native.MANIFEST):
                    path.replace(self.path / path.name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _identity(recipe: Recipe) -> Recipe:
    """What must be the same for a run to go on: the files by their contents, wherever they now lie."""
    fixed: dict[str, Any] = {name: getattr(Recipe, name) for name in CIRCUMSTANCES} | {"out": "."}
    for name, paths in recipe.files().items():
        hashes = tuple(map(_hash, paths))
        fixed[name] = hashes if name == "exclude" else hashes[0]
    return replace(recipe, **fixed)


def _hash(path: Path) -> str:
    if path.is_dir():
        hashes = [(str(file.relative_to(path)), _hash(file)) for file in files_in(path) if file.is_file()]
        return xxhash.xxh3_128_hexdigest(ascii(hashes).encode())
    if path.exists() and not path.is_file():
        raise RegardError(f"{path} is not a file. Training reads its data more than once, so it cannot take a pipe.")
    try:
        with path.open("rb") as file:
            return str(hashlib.file_digest(file, xxhash.xxh3_128).hexdigest())
    except OSError as error:
        raise RegardError(f"{path} cannot be read: {error.strerror}.") from None


def _check_finite(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if not tensor.sum().isfinite():
            raise RegardError(f"{name} is no longer finite, so it was not saved. Start again with a lower rate.")


def _write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    _check_finite(tensors)
    safetensors.torch.save_file(dict(tensors), path)
    _flush(path)


def _flush(path: Path) -> None:
    """Waits until a file, or a folder's files, would outlive a power cut."""
    for each in path.iterdir() if path.is_dir() else [path]:
        with each.open("rb+") as file:
            os.fsync(file.fileno())
