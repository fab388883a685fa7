"""Streams the wanted columns of a table, or the wanted keys of JSON Lines, wherever the file has put them."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from regard.data import headers
from regard.data.files import Encoding, read_lines, suffix_of
from regard.data.headers import Column, Form, roles_of, unclear
from regard.data.objects import stream_objects
from regard.data.shapes import Shape, shape_of
from regard.data.tables import SAMPLE_ROWS, Row, check_width, stream_rows
from regard.data.words import check_text
from regard.errors import RegardError


class Record(NamedTuple):
    line: int
    values: tuple[Any, ...]  # an empty cell, or a missing key, is ""


def kind_of(path: Path) -> Literal["json", "table", "text"]:
    suffix = suffix_of(path)
    return "json" if suffix in (".jsonl", ".ndjson", ".json") else "table" if suffix in (".csv", ".tsv") else "text"


def stream_records(path: Path, forms: Sequence[Form], chosen: str | None, encoding: str | None) -> Iterator[Record]:
    """In the first of the forms that the header names, or with no header in the last.

    `chosen` has the user's names or numbers for the columns, with commas between.
    """
    forms = _chosen(forms, chosen)
    if kind_of(path) == "json":
        if _numbers(chosen):
            raise RegardError(f"JSON has no numbered columns. Give `columns` the names of keys in {path}.")
        return from_objects(path, stream_objects(path, encoding), forms)
    return _from_table(path, forms, _numbers(chosen), encoding)


def stream_texts(path: Path, encoding: str | None) -> Iterator[str]:
    """All that may be a text in a file: each line and cell, or each string of JSON."""
    if kind_of(path) == "json":
        waiting: list[Any] = []
        for _, values in stream_objects(path, encoding):
            waiting.append(values)
            while waiting:
                value = waiting.pop()
                waiting += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
                if isinstance(value, str):
                    yield value
    elif kind_of(path) == "table":
        for row in stream_rows(path, encoding, lambda _: False):
            yield from (" ".join(row.cells), *row.cells)
    else:
        for line in read_lines(path, encoding):
            yield from {line, *line.split("\t")}


def _chosen(forms: Sequence[Form], chosen: str | None) -> Sequence[Form]:
    if not chosen:
        return forms
    picks = [pick.strip() for pick in chosen.split(",")]
    form = next((form for form in reversed(forms) if len(form) == len(picks)), None)
    if form is None:
        raise RegardError(f"`columns` must name {roles_of(forms[-1])}, but it is {chosen!r}.")
    if _numbers(chosen):
        return [form]
    return [[Column(each.role, (pick,), each.holds, is_chosen=True) for each, pick in zip(form, picks, strict=True)]]


def _numbers(chosen: str | None) -> list[int] | None:
    picks = [pick.strip() for pick in (chosen or "").split(",")]
    return [int(pick) - 1 for pick in picks] if all(pick.isdecimal() and len(pick) < 9 for pick in picks) else None


def from_objects(path: Path, objects: Iterable[tuple[int, dict[str, Any]]], forms: Sequence[Form]) -> Iterator[Record]:
    keyed: list[tuple[Column, str]] = []
    for line, values in objects:
        keyed = keyed or _keys(path, list(values), forms)
        yield Record(line, tuple(_value(values.get(key), column, line, path) for column, key in keyed))


def _keys(path: Path, keys: list[str], forms: Sequence[Form]) -> list[tuple[Column, str]]:
    for form in forms:
        if places := headers.places_by_name(keys, form):
            break
    else:
        is_plain = not form[0].is_chosen and all(column.holds in ("text", "texts") for column in form)
        places = headers.places_by_language(keys, form, path) if is_plain else None
        if not places and not (is_plain and len(keys) == len(form) and not headers.is_out_of_order(keys, form)):
            raise unclear(path, form, keys)
    found = zip(form, places or range(len(form)), strict=True)
    return [(column, column.names[0] if place == headers.ABSENT else keys[place]) for column, place in found]


def _value(value: Any, column: Column, line: int, path: Path) -> Any:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if column.holds == "texts" and isinstance(value, list):
        return [_value(each, column._replace(holds="text"), line, path) for each in value]
    if column.holds in ("label", "number") and isinstance(value, int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise RegardError(f"The {column.role} on line {line} of {path} is not text: {str(value)[:60]}.")
    return value if value.isascii() else check_text(value, f"The {column.role} on line {line} of {path}")


def sampled_rows(path: Path, forms: Sequence[Form], encoding: Encoding) -> tuple[list[Row], Iterator[Row]]:
    """The first rows, from which a table's shape is told, and the rest."""
    rows = stream_rows(path, encoding, lambda cells: any(headers.places_by_name(cells, form) for form in forms))
    return list(itertools.islice(rows, SAMPLE_ROWS)), rows


def records_of(path: Path, sample: list[Row], rest: Iterator[Row], shape: Shape) -> Iterator[Record]:
    for row in itertools.chain(sample[shape.start :], rest):
        check_width(row, shape.model, path)
        yield Record(row.line, tuple(row.cells[place] if place < len(row.cells) else "" for place in shape.places))


def _from_table(path: Path, forms: Sequence[Form], numbers: list[int] | None, encoding: str | None) -> Iterator[Record]:
    sample, rest = sampled_rows(path, forms, encoding)
    if sample:
        yield from records_of(path, sample, rest, shape_of(path, sample, forms, numbers))
