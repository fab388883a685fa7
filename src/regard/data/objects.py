"""Reads JSON Lines, or one JSON array of objects."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from regard.data.files import joined, read_ended_lines
from regard.data.headers import folded
from regard.errors import RegardError

MAX_ARRAY = 1 << 27  # characters. An array is parsed whole


def parse_object(line: str, place: str) -> dict[str, Any]:
    """A blank line gives an empty one."""
    return _as_object(_parsed(line.strip(), place), place) if line.strip() else {}


def stream_objects(path: Path, encoding: str | None) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with its line, or its number in the array. Keys are folded, and an inner object's brought out."""
    for number, value in _objects(path, encoding):
        inner = (pair for each in value.values() if isinstance(each, dict) for pair in each.items())
        outer = (pair for pair in value.items() if not isinstance(pair[1], dict))
        if value:
            yield number, {folded(key): each for key, each in itertools.chain(inner, outer)}


def _objects(path: Path, encoding: str | None) -> Iterator[tuple[int, dict[str, Any]]]:
    lines = ("\n" if line.startswith("```") else line for line in read_ended_lines(path, encoding))  # a code fence
    is_first = True
    for number, line in enumerate(lines, 1):
        if is_first and line.lstrip().startswith("["):
            array = _parsed(joined(itertools.chain([line], lines), f"The array in {path}", MAX_ARRAY), str(path))
            yield from ((at, _as_object(item, f"Item {at} of {path}")) for at, item in enumerate(array, 1))
        elif line.strip():
            is_first = False
            yield number, parse_object(line, f"Line {number} of {path}")


def _parsed(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RegardError(f"{place} is not JSON ({error}). Put one whole object on each line.") from None


def _as_object(value: Any, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise RegardError(f"{place} is not a JSON object. Put one whole object on each line.")
    return value
