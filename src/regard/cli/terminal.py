"""Results go to standard output, and progress and notes to standard error."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from regard.data.files import read_lines, replacing


def note(message: str) -> None:
    print(message, file=sys.stderr)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=dataclasses.asdict)


@contextlib.contextmanager
def writing(path: Path | None) -> Iterator[Callable[[str], object]]:
    """A function that writes text to standard output, or to a file that is replaced only if all goes well."""
    if path is None:
        yield lambda text: print(text, end="", flush=True)
    else:
        with replacing(path) as file:
            yield lambda text: file.write(text.encode())


def track[Item](items: Iterable[Item], total: int | None) -> Iterator[Item]:
    """The items, with a progress bar if a person is watching."""
    if not sys.stderr.isatty() or total == 1:
        yield from items
        return
    from rich import console, progress

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    bar = progress.Progress(
        *columns,
        console=console.Console(stderr=True, soft_wrap=True),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=sys.stdout.isatty(),
    )
    with bar:
        task = bar.add_task("", total=total)
        for item in items:
            bar.advance(task)
            yield item


def line_count(path: Path | None, encoding: str | None) -> int | None:
    """The total for a progress bar, if there will be one and the input can be read twice."""
    return sum(1 for _ in read_lines(path, encoding)) if sys.stderr.isatty() and path and path.is_file() else None


def show(facts: Mapping[str, Any], indent: int = 0) -> None:
    """Prints names and values in two columns."""
    for name, value in facts.items():
        label = " " * indent + name
        if isinstance(value, Mapping):
            print(label)
            show(value, indent + 2)
        else:
            print(f"{label:<27} {value:{',' if isinstance(value, int) else '.5g' if isinstance(value, float) else ''}}")
