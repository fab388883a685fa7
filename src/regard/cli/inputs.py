"""The lines or the images that a command is given, and what it does about files that it cannot read."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from regard.cli.arguments import input_path
from regard.cli.terminal import as_json, line_count, note
from regard.data.files import read_lines, read_whole
from regard.data.folders import images_in, is_image_name
from regard.errors import RegardError

if TYPE_CHECKING:
    from regard.tasks.runtime import Runtime


class Inputs(NamedTuple):
    items: Iterator[str] | Iterator[Path]
    total: int | None  # for a progress bar


def lines_or_images(runtime: Runtime, files: list[Path] | None, encoding: str | None) -> Inputs:
    """A model with two towers reads either, and the files' names say which."""
    from regard.spec import Patches

    paths = [input_path(file) for file in files or ()] or [None]
    pictured = [path for path in paths if path and (path.is_dir() or is_image_name(path))]
    if runtime.reads_text and not pictured:
        lines = itertools.chain.from_iterable(read_lines(path, encoding) for path in paths)
        return Inputs(lines, line_count(paths[0], encoding) if len(paths) == 1 else None)
    if not isinstance(runtime.spec.inputs, Patches):
        given = f", and {pictured[0]} is {'a folder' if pictured[0].is_dir() else 'an image'}" if pictured else ""
        raise RegardError(f"This model reads {runtime.reads}{given or ', which it takes only in Python'}.")
    if paths == [None]:
        return Inputs((Path(line) for line in read_lines(None, encoding) if line.strip()), None)
    images = [image for path in filter(None, paths) for image in (images_in(path) if path.is_dir() else [path])]
    if not images:
        raise RegardError(f"There are no images in {', '.join(map(str, paths))}.")
    return Inputs(iter(images), len(images))


def split_pairs(lines: Iterable[object]) -> Iterator[list[str]]:
    for number, line in enumerate(lines, 1):
        if len(texts := str(line).split("\t") if line else ["", ""]) != 2:
            raise RegardError(f"Line {number} has {len(texts) - 1} tabs. With --pairs, put one between the two texts.")
        yield texts


def given_or_read(text: str | None, encoding: str | None) -> str:
    """An argument, or else all of standard input but its last line end."""
    return read_whole(None, encoding).removesuffix("\n") if text is None else text


class Refusals:
    """Names each file that cannot be read, and fails the command only once the others are done."""

    def __init__(self) -> None:
        self._count = 0

    def add(self, error: RegardError, as_result_of: object = None) -> None:
        """With `as_result_of`, a file's name, the error also takes that file's place among the JSON results."""
        self._count += 1
        note(f"regard: {error}")
        if as_result_of:
            print(as_json({"file": str(as_result_of), "error": str(error)}))

    def conclude(self, more: str = "") -> None:
        if self._count:
            files = "1 file was" if self._count == 1 else f"{self._count:,} files were"
            raise RegardError(f"{files} refused. Any others are done.{more}")
