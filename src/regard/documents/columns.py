"""A named column of a table or of JSON Lines. Every other character of each record is copied."""

import functools
import json
import re
from collections.abc import Iterable, Iterator

from regard.data.headers import folded
from regard.data.objects import parse_object
from regard.data.tables import RawRow, as_text_cell, stream_column
from regard.data.words import check_text, has_words
from regard.documents.marked import Document, Marked, Passage
from regard.documents.protect import protect
from regard.errors import RegardError

_BETWEEN_VALUES = re.compile(r"[\s:,]*")


def read_table(lines: Iterable[str], column: str) -> Document:
    for row, index in stream_column(lines, column):
        cell = row.cells[index] if index is not None and index < len(row.cells) else ""
        if index is None or not has_words(cell) or cell.startswith("="):  # a formula is not text
            yield row.raw
            continue
        start, end = row.span(index)
        yield row.raw[:start]
        yield Passage(protect(cell), row.line, functools.partial(_write_cell, row, index))
        yield row.raw[end:]


def _write_cell(row: RawRow, index: int, translation: Marked) -> str:
    text = translation.render()
    return row.spell(index, text if text[:1] == row.cells[index][:1] else as_text_cell(text))


def read_json_lines(lines: Iterable[str], column: str) -> Document:
    found, keys = False, list[str]()
    for number, line in enumerate(lines, 1):
        record, start = parse_object(line, f"Line {number}"), 0
        name = column if column in record else next((key for key in record if folded(key) == folded(column)), column)
        if isinstance(record.get(name), str):
            found = True
            value_start, value_end = [span for key, span in _members(line) if key == name][-1]
            yield line[:value_start]
            yield Passage(protect(check_text(record[name], f"The text on line {number}")), number, _write_json)
            start = value_end
        elif isinstance(record.get(name), list | dict):
            raise RegardError(f"In line {number}, {column!r} is a list or an object. Only a string can be translated.")
        keys = keys or list(record)
        yield line[start:]
    if keys and not found:
        raise RegardError(f"No line has text under {column!r}. The first has: {', '.join(keys)[:200]}.")


def _members(line: str) -> Iterator[tuple[str, tuple[int, int]]]:
    """Each key of a valid JSON object, and where its value is."""
    decoder, end = json.JSONDecoder(), line.index("{") + 1
    while line[start := _skip(line, end)] != "}":
        key, end = decoder.raw_decode(line, start)
        start = _skip(line, end)
        end = decoder.raw_decode(line, start)[1]
        yield key, (start, end)


def _skip(line: str, place: int) -> int:
    match = _BETWEEN_VALUES.match(line, place)
    return match.end() if match else place


def _write_json(translation: Marked) -> str:
    return json.dumps(translation.render(), ensure_ascii=False)
