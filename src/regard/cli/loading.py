"""Brings in PyTorch and the model, once a command has checked its arguments."""

import gc
import importlib
import sys
from typing import TYPE_CHECKING

import regard
from regard.cli.arguments import PrecisionName

if TYPE_CHECKING:
    from regard.model import Model


def import_model(threads: int | None = None) -> None:
    """Importing makes objects that last. Hiding them from the collector saves a fifth of a short command's time."""
    if "regard.model" not in sys.modules:
        gc.disable()
        importlib.import_module("regard.model")
        gc.freeze()
        gc.enable()
    if threads and 0 < threads < (torch := importlib.import_module("torch")).get_num_threads():
        torch.set_num_threads(threads)  # for the tensor work between the kernels


def load(name: str, precision: PrecisionName | None, device: str | None, threads: int | None) -> Model:
    import_model(threads)
    return regard.load(name, precision, device, threads)
