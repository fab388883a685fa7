"""Tells from a table's first rows where its data starts, and which columns are wanted."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from regard.data import headers
from regard.data.headers import Column, Form, roles_of, unclear
from regard.data.tables import Row
from regard.data.words import number_in
from regard.errors import RegardError


class Shape(NamedTuple):
    start: int  # the index of the first row of data
    model: Row  # the header, or else a row of the usual width
    places: list[int]  # of the wanted columns


def shape_of(path: Path, sample: list[Row], forms: Sequence[Form], numbers: list[int] | None) -> Shape:
    """`numbers` are the places that the user has chosen."""
    if numbers:
        return _numbered(path, sample, forms[-1], numbers)
    return named_shape(path, sample, forms) or _unnamed(path, sample, forms[-1])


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
        raise unclear(path, form, first)
    if form[-1].holds in ("label", "number"):
        last = max(reversed(places), key=lambda place: _likeness(_cells_at(sample[start:], place), form[-1]))
        places.sort(key=lambda place: place == last)
        if _heads_values(sample[start:], form[-1], last):
            return Shape(start + 1, usual, places)
    elif headers.may_be_header(first, form):
        raise unclear(path, form, first)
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
            f"give --columns {names!r} for {roles_of(form)}. If it is an example, give {remedy}."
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
