"""Streams the wanted columns of a table, or the wanted keys of JSON Lines, wherever the file has put them."""

import itertools
import json
import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from regard.data import headers
from regard.data.files import read_lines, suffix_of
from regard.data.headers import Column
from regard.data.objects import stream_objects
from regard.data.tables import SAMPLE_ROWS, Row, check_width, stream_rows
from regard.data.words import check_text
from regard.errors import RegardError

Form = Sequence[Column]  # what a record is made of


class Record(NamedTuple):
    line: int
    values: tuple[Any, ...]  # an empty cell, or a missing key, is ""


class Shape(NamedTuple):
    start: int  # the index of the first row of data
    model: Row  # the header, or else a row of the usual width
    places: list[int]  # of the wanted columns


def kind_of(path: Path) -> Literal["json", "table", "text"]:
    suffix = suffix_of(path)
    return "json" if suffix in (".jsonl", ".ndjson", ".json") else "table" if suffix in (".csv", ".tsv") else "text"


def number_in(cell: str) -> float | None:
    """With a decimal point or comma."""
    try:
        value = float(unicodedata.normalize("NFKC", cell).replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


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
        raise RegardError(f"`columns` must name {_roles(forms[-1])}, but it is {chosen!r}.")
    if _numbers(chosen):
        return [form]
    return [[Column(each.role, (pick,), each.holds, is_chosen=True) for each, pick in zip(form, picks, strict=True)]]


def _numbers(chosen: str | None) -> list[int] | None:
    picks = [pick.strip() for pick in (chosen or "").split(",")]
    return [int(pick) - 1 for pick in picks] if all(pick.isdecimal() and len(pick) < 9 for pick in picks) else None


def _roles(form: Form) -> str:
    return " and ".join(f"the {column.role}" for column in form)


def _unclear(path: Path, form: Form, first: Sequence[str]) -> RegardError:
    names, start = ", ".join(column.names[0] for column in form), f"It starts with {str(list(first))[:200]}"
    if form[0].is_chosen:
        return RegardError(f"{path} has no columns {names}. {start}.")
    return RegardError(
        f"{path} does not show where {_roles(form)} {'are' if len(form) > 1 else 'is'}. {start}. Give it a header "
        f"with {names}; or where there is a `columns` option, name or number them there."
    )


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
        if not places and not (is_plain and len(keys) == len(form) and not _is_out_of_order(keys, form)):
            raise _unclear(path, form, keys)
    found = zip(form, places or range(len(form)), strict=True)
    return [(column, column.names[0] if place == headers.ABSENT else keys[place]) for column, place in found]


def _is_out_of_order(names: Sequence[str], form: Form) -> bool:
    return any(headers.places_by_name(names, [column]) not in (None, [at]) for at, column in enumerate(form))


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


def sampled_rows(path: Path, forms: Sequence[Form], encoding: str | None) -> tuple[list[Row], Iterator[Row]]:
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
        shape = _numbered(path, sample, forms[-1], numbers) if numbers else named_shape(path, sample, forms)
        yield from records_of(path, sample, rest, shape or _unnamed(path, sample, forms[-1]))


def named_shape(path: Path, sample: list[Row], forms: Sequence[Form]) -> Shape | None:
    """If there is a header. Only the row below any title is taken for one on less than the columns' whole names."""
    for index, row in enumerate(sample[: headers.TITLE_ROWS]):
        if places := next(filter(None, (headers.places_by_name(row.cells, form) for form in forms)), None):
            names = list(map(headers.folded, row.cells))
            if twice := [name for at, name in enumerate(names) if at in places and names.count(name) > 1]:
                raise RegardError(f"Line {row.line} of {path} has more than one column called {twice[0]!r}.")
            return Shape(index + 1, row, places)
    start, _ = _below_title(sample)
    row, form = sample[start], forms[-1]
    if not form[0].is_chosen:
        places = headers.places_by_word(row.cells, form) or headers.places_by_language(row.cells, form, path)
    return Shape(start + 1, row, places) if places else None


def _below_title(sample: list[Row]) -> tuple[int, Row]:
    """The index of the first row that is no title, and a row of the usual width."""
    width = Counter(len(row.cells) for row in sample).most_common(1)[0][0]
    is_title = [len(cells) < width and (len(cells) == 1 or headers.are_headings(cells)) for _, cells, _ in sample]
    return is_title.index(False), next(row for row in sample if len(row.cells) == width)


def _numbered(path: Path, sample: list[Row], form: Form, places: list[int]) -> Shape:
    widest, (start, _) = max(sample, key=lambda row: len(row.cells)), _below_title(sample)
    if min(places) < 0 or max(places) >= len(widest.cells) or len(set(places)) < len(places):
        raise RegardError(
            f"{path} has {len(widest.cells)} columns, as in {str(widest.cells)[:200]}. "
            "Give `columns` different numbers, from 1 to that."
        )
    for index, row in enumerate(sample[: headers.TITLE_ROWS]):
        if headers.places_by_name(row.cells, form):
            return Shape(index + 1, row, places)
    first = [cell for at, cell in enumerate(sample[start].cells) if at in places]
    has_header = headers.are_languages(first) or _heads_values(sample[start:], form[-1], places[-1])
    if not has_header and places != list(range(len(widest.cells))):  # numbering them all in order says "no header"
        _check_is_example(path, sample[start:], form, places)
    return Shape(start + has_header, widest, places)


def _unnamed(path: Path, sample: list[Row], form: Form) -> Shape:
    """The columns in their order, except that labels and numbers are known by their values."""
    start, usual = _below_title(sample)
    first, places = sample[start].cells, list(range(len(form)))
    if form[0].is_chosen or len(usual.cells) != len(form):
        raise _unclear(path, form, first)
    if form[-1].holds in ("label", "number"):
        last = max(reversed(places), key=lambda place: _likeness(_cells_at(sample[start:], place), form[-1]))
        places.sort(key=lambda place: place == last)
        if _heads_values(sample[start:], form[-1], last):
            return Shape(start + 1, usual, places)
    elif headers.may_be_header(first, form):
        raise _unclear(path, form, first)
    _check_is_example(path, sample[start:], form, places)
    return Shape(start, usual, places)


def _check_is_example(path: Path, rows: Sequence[Row], form: Form, places: list[int]) -> None:
    """A header with unknown names must not pass for an example. It has no value that comes again, and no number."""
    first, columns = rows[0], [_cells_at(rows, place) for place in range(len(rows[0].cells))]
    for top, *below in columns:
        if (top and top in below) or all(number_in(cell) is not None for cell in (top, *below)):
            return
    if headers.stands_out(first.cells, [row.cells for row in rows[1:]]):
        names = ",".join(_cells_at([first], place)[0] for place in places)
        if places == list(range(len(first.cells))):
            remedy = "--columns " + ",".join(str(place + 1) for place in places)
        else:
            remedy = "the file a header with " + ", ".join(column.names[0] for column in form)
        raise RegardError(
            f"Line {first.line} of {path} may be a header or an example: {str(first.cells)[:200]}. If it is a header, "
            f"give --columns {names!r} for {_roles(form)}. If it is an example, give {remedy}."
        )


def _cells_at(rows: Sequence[Row], place: int) -> list[str]:
    return [row.cells[place] if place < len(row.cells) else "" for row in rows]


def _likeness(cells: Sequence[str], column: Column) -> int:
    return -len(set(cells)) if column.holds == "label" else sum(number_in(cell) is not None for cell in cells)


def _heads_values(rows: Sequence[Row], column: Column, place: int) -> bool:
    """Whether the first row has a name where the others have numbers, or labels that come again."""
    first, *others = _cells_at(rows, place)
    if not first or not others or not headers.are_headings(rows[0].cells):
        return False
    if column.holds == "number":
        return number_in(first) is None
    counts = Counter(map(headers.folded, others))
    return column.holds == "label" and headers.folded(first) not in counts and 2 * len(counts) <= len(others)
