"""Writes a model's folder, so that a failure leaves it as it was."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from torch import Tensor

from regard.errors import RegardError


def is_unused(folder: Path) -> bool:
    """Whether it is new, or holds only hidden files."""
    return not folder.exists() or (folder.is_dir() and not any(folder.glob("[!.]*")))


def write_folder(folder: Path, manifest: str, files: Mapping[str, bytes], tensors: dict[str, Tensor]) -> None:
    """Nothing is replaced until every new file is whole on disk. The file called `manifest` comes last."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as scratch:
            draft = Path(scratch)
            for name, content in files.items():
                (draft / name).parent.mkdir(exist_ok=True)
                (draft / name).write_bytes(content)
            safetensors.torch.save_file(tensors, draft / "model.safetensors", {"format": "pt"})
            shutil.copymode(draft / manifest, draft / "model.safetensors")  # the library makes it private
            for name in (*files, "model.safetensors"):
                with (draft / name).open("rb+") as file:
                    os.fsync(file.fileno())
            for path in sorted(draft.iterdir(), key=lambda path: path.name == manifest):
                path.replace(folder / path.name)
    except (OSError, safetensors.SafetensorError) as error:
        raise RegardError(f"The model could not be saved to {folder}: {error}.") from None
