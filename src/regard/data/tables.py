"""Reads a table as spreadsheets and people save it, and writes cells that stay text."""

import csv
import functools
import itertools
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from regard.data.files import Encoding, read_ended_lines
from regard.data.headers import TITLE_ROWS, folded
from regard.errors import RegardError

SAMPLE_ROWS, _SAMPLE_CHARACTERS = 1000, 1 << 20  # from which a table's shape is told
_SEPARATORS = "\t;,|"  # where several fit, the one that is rarest in prose
_MAY_BE_UNQUOTED = "\t|"  # between these, quotation marks are often plain text
_NOT_A_ROW = re.compile(r"\s*(?:```\w*|sep=.)\s*")  # a code fence, and Excel's note of the separator

IsHeader = Callable[[Sequence[str]], bool]


class Row(NamedTuple):
    line: int
    cells: list[str]  # stripped, and with no empty ones at the end
    width: int  # with those


class _Dialect(NamedTuple):
    separator: str
    quotes: bool


class RawRow(NamedTuple):
    """A row together with its exact text."""

    line: int
    cells: list[str]
    raw: str
    dialect: _Dialect

    def trimmed(self) -> Row:
        cells = [] if _NOT_A_ROW.fullmatch(self.raw) else [cell.strip() for cell in self.cells]
        while cells and not cells[-1]:
            cells.pop()
        return Row(self.line, cells, len(self.cells))

    def span(self, index: int) -> tuple[int, int]:
        """Where a cell is in the text, with its quotation marks."""
        start, end = 0, -1
        for cell in self.cells[: index + 1]:
            start = end + 1
            while self.raw.startswith(" ", start):
                start += 1
            end = start + len(cell) + (2 + cell.count('"') if self._is_quoted(start) else 0)
        return start, end

    def spell(self, index: int, text: str) -> str:
        """Text as it must be written to take a cell's place."""
        separator = self.dialect.separator
        if not self.dialect.quotes:
            return text.replace(separator, " ")
        special = {separator, "\r", "\n"} if separator == "\t" else {separator, "\r", "\n", '"'}
        if len(self.cells) == 1:  # nothing shows which separator the file's other readers take
            special |= set(',;"')
        if self._is_quoted(self.span(index)[0]) or text.startswith('"') or not special.isdisjoint(text):
            return '"' + text.replace('"', '""') + '"'
        return text

    def _is_quoted(self, start: int) -> bool:
        return self.dialect.quotes and self.raw.startswith('"', start)


def as_text_cell(text: str) -> str:
    """A spreadsheet would run a cell that starts with one of these as a formula."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def check_width(row: Row, model: Row, name: object) -> None:
    """A row that is wider than the header has had a text cut in two."""
    if len(row.cells) > len(model.cells) and row.width > model.width:
        raise RegardError(
            f"Line {row.line} of {name} has {len(row.cells)} cells, and should have {len(model.cells)}. "
            "Put a text that holds the separator in double quotation marks."
        )


def stream_rows(path: Path, encoding: Encoding, is_header: IsHeader) -> Iterator[Row]:
    """The rows that are not empty. A file may be read twice, first to see whether its quotation marks are its own."""
    lines: Callable[[], Iterator[str]] = functools.partial(read_ended_lines, path, encoding)
    if not path.is_file():  # a pipe can be read only once
        lines = list(lines()).__iter__
    dialect, _ = _dialect_of(*_sample(lines()), is_header)
    if dialect.quotes and dialect.separator in _MAY_BE_UNQUOTED:
        dialect = dialect._replace(quotes=_is_sound(lines(), dialect))
    return (row for row in map(RawRow.trimmed, _rows(lines(), dialect, path)) if row.cells)


def stream_column(lines: Iterable[str], column: str) -> Iterator[tuple[RawRow, int | None]]:
    """Every row of a stream, with the index of a named column in those that follow the header."""

    def places(cells: Sequence[str]) -> list[int]:
        exact = [at for at, cell in enumerate(cells) if cell.strip() == column]
        return exact or [at for at, cell in enumerate(cells) if folded(cell) == folded(column)]

    rest = iter(lines)
    sample, is_whole = _sample(rest)
    dialect, first = _dialect_of(sample, is_whole, lambda cells: bool(places(cells)))
    header = next((row for row in first[:TITLE_ROWS] if places(row.cells)), None)
    if not "".join(sample).strip():
        raise RegardError(f"The table is empty. It needs a header with a column {column!r}.")
    if not first:
        deque(_rows(iter(sample), dialect, "the table"), 0)  # which names what is broken
    if header is None:
        widest = max((row.cells for row in first[:TITLE_ROWS]), key=len, default=[])
        raise RegardError(f"The table has no column {column!r}. It has: {', '.join(widest)[:200]}.")
    index, *others = places(header.cells)
    if others:
        raise RegardError(f"Line {header.line} has more than one column called {column!r}. Rename one.")
    for raw in _rows(itertools.chain(sample, rest), dialect, "the table"):
        row = raw.trimmed()
        if row.line > header.line:
            check_width(row, header, "the table")
        yield raw, index if row.line > header.line and row.cells else None


def _sample(lines: Iterator[str]) -> tuple[list[str], bool]:
    """The first lines, and whether they are all."""
    sample, size = [], 0
    for line in lines:
        sample.append(line)
        if (size := size + len(line)) > _SAMPLE_CHARACTERS or len(sample) == SAMPLE_ROWS:
            return sample, False
    return sample, True


def _dialect_of(sample: list[str], is_whole: bool, is_header: IsHeader) -> tuple[_Dialect, list[Row]]:
    """That which shows a header and gives the most rows one width, and the sample's rows as it reads them."""
    found = []
    for separator in _SEPARATORS:
        quoted, plain = _Dialect(separator, True), _Dialect(separator, False)
        rows = _tried(sample, quoted) or (None if is_whole else _tried([*sample, '"'], quoted))  # it may end in a cell
        if rows:
            found.append((_fit(rows, is_header), True, quoted, rows))
        may_have_swallowed = rows and any(separator in cell and "\n" in cell for row in rows for cell in row.cells)
        if (not rows or (may_have_swallowed and separator in _MAY_BE_UNQUOTED)) and (rows := _tried(sample, plain)):
            is_sound = separator in _MAY_BE_UNQUOTED  # if another fits best, reading it will name the broken line
            found.append((_fit(rows, is_header), is_sound, plain if is_sound else quoted, rows))
    return max(found, key=lambda entry: entry[:2])[2:] if found else (_Dialect(",", True), [])


def _fit(rows: list[Row], is_header: IsHeader) -> tuple[int, int]:
    header = next((row for row in rows[:TITLE_ROWS] if is_header(row.cells)), None)
    widths = Counter(row.width for row in rows)
    if header:
        return (2, widths[header.width]) if header.width > 1 else (1, widths[1] - len(rows))
    return 0, max((count for width, count in widths.items() if width > 1), default=0)


def _tried(lines: list[str], dialect: _Dialect) -> list[Row] | None:
    if _is_sound(lines, dialect):
        return [row for row in map(RawRow.trimmed, _rows(iter(lines), dialect, "")) if row.cells]
    return None


def _is_sound(lines: Iterable[str], dialect: _Dialect) -> bool:
    try:
        deque(_reader(lines, dialect), 0)
    except csv.Error:
        return False
    return True


def _reader(lines: Iterable[str], dialect: _Dialect) -> Iterator[list[str]]:
    quoting = csv.QUOTE_MINIMAL if dialect.quotes else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=dialect.separator, quoting=quoting, skipinitialspace=True, strict=True)  # type: ignore[arg-type]


def _rows(lines: Iterator[str], dialect: _Dialect, name: object, line: int = 1) -> Iterator[RawRow]:
    held = list[str]()

    def holding() -> Iterator[str]:
        for text in lines:
            held.append(text)
            yield text

    try:
        for cells in _reader(holding(), dialect):
            yield RawRow(line, cells, "".join(held), dialect)
            line += len(held)
            held.clear()
    except csv.Error as error:
        if not dialect.quotes or dialect.separator not in _MAY_BE_UNQUOTED:
            raise RegardError(
                f"The row at line {line} of {name} is broken: {error}. Check its quotation marks, or use JSON Lines."
            ) from None
        yield from _rows(itertools.chain(held, lines), dialect._replace(quotes=False), name, line)
