"""Tells from a table's header, or from the keys of an object, where the wanted columns are."""

import functools
import re
import sys
import unicodedata
from collections.abc import Sequence
from typing import Literal, NamedTuple

from regard.data.language_names import all_names, names_of
from regard.errors import RegardError
from regard.spec.languages import short_code

TITLE_ROWS = 20  # that may come before a header
ABSENT = sys.maxsize

_WORD = re.compile(r'(?:[^\W_]|")+')  # a quotation mark shows that the row was not split as it was written
_HEADING = re.compile(r"[\w#()-]*(?: [\w#()-]+){0,2}")  # a few words, and no sentence
_NAME = re.compile(r"(?:[\w#()/:-]|\.(?=\w)){0,40}(?: [\w#()/:-]{1,40}){0,2}")  # also `text.en` and `Question:`
_IDENTIFIER = re.compile(r"_|\w\.\w|\d$")
_TAG = re.compile(r"[-_(]")  # which sets one variety of a language apart from another
_RARE = 0.05


class Column(NamedTuple):
    role: str
    names: tuple[str, ...]  # by which it is known, the likeliest first
    holds: Literal["text", "texts", "label", "number"] = "text"  # for "texts", JSON may give a list
    language: str | None = None  # of its texts, by which it is known too
    is_optional: bool = False  # if it is absent, its place is ABSENT and its values are empty
    is_chosen: bool = False  # whether the user gave the name, so that nothing is to be guessed


Form = Sequence[Column]  # what a record is made of


def roles_of(form: Form) -> str:
    return " and ".join(f"the {column.role}" for column in form)


def unclear(path: object, form: Form, first: Sequence[str]) -> RegardError:
    names, start = ", ".join(column.names[0] for column in form), f"It starts with {str(list(first))[:200]}"
    if form[0].is_chosen:
        return RegardError(f"{path} has no columns {names}. {start}.")
    return RegardError(
        f"{path} does not show where {roles_of(form)} {'are' if len(form) > 1 else 'is'}. {start}. Give it a header "
        f"with {names}; or where there is a `columns` option, name or number them there."
    )


def _words(name: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", name).casefold())


@functools.lru_cache(256)  # each line of JSON has the same keys
def folded(name: str) -> str:
    """The same for `File Name` and `file_name`."""
    return "".join(_words(name)) or name.strip()


def are_headings(cells: Sequence[str]) -> bool:
    return all(map(_HEADING.fullmatch, cells))


def are_languages(cells: Sequence[str]) -> bool:
    return len(cells) > 1 and are_headings(cells) and all(map(_language, cells))


def places_by_name(cells: Sequence[str], columns: Sequence[Column]) -> list[int] | None:
    """Where each column is, if each has one of its names in a cell."""
    names = list(map(folded, cells))
    found = [next((names.index(name) for name in _names(column) if name in names), None) for column in columns]
    return _distinct(
        [ABSENT if at is None and each.is_optional else at for at, each in zip(found, columns, strict=True)]
    )


def places_by_word(cells: Sequence[str], columns: Sequence[Column]) -> list[int] | None:
    """The same for headings such as `Source term` or `en-US`, if each column's name is a word of exactly one."""
    matches = [_mentions(cells, column) for column in columns]
    return _distinct([each[0] if len(each) == 1 else None for each in matches])


def places_by_language(cells: Sequence[str], columns: Sequence[Column], name: object) -> list[int] | None:
    """If the cells name languages, a column whose language is not given takes the one that is left."""
    if len(columns) != 2 or any(column.holds != "text" for column in columns):
        return None
    named = {at: code for at, cell in enumerate(cells) if are_headings([cell]) and (code := _language(cell, columns))}
    is_entry = len(set(named.values())) == 1 and not any(map(_TAG.search, cells))  # as is `Finnish, Finnisch`
    if len(named) < 2 or is_entry:
        return None
    own = [[at for at in named if each.language and named[at] == _code(each.language)] for each in columns]
    left = [at for at in named if not any(at in places for places in own)]
    if len(left) == sum(not column.language for column in columns):
        own = [places if column.language else [left.pop(0)] for places, column in zip(own, columns, strict=True)]
    if found := _distinct([each[0] if len(each) == 1 else None for each in own]):
        return found
    wanted = " and ".join(f"the {each.role}" + f" ({each.language})" * bool(each.language) for each in columns)
    raise RegardError(
        f"{name} has the languages {', '.join(cells[at] for at in named)[:200]}, which leaves open where {wanted} "
        f"are. Check the languages, or name the columns {' and '.join(column.names[0] for column in columns)}."
    )


def may_be_header(cells: Sequence[str], columns: Sequence[Column]) -> bool:
    """Whether a row that does not name all of the columns still names one."""
    return are_headings(cells) and any(_mentions(cells, column) for column in columns)


def is_out_of_order(cells: Sequence[str], columns: Sequence[Column]) -> bool:
    """Whether a row names one of the columns, in a place that is not its own."""
    return any(places_by_name(cells, [column]) not in (None, [at]) for at, column in enumerate(columns))


def stands_out(first: Sequence[str], others: Sequence[Sequence[str]]) -> bool:
    """Whether a row looks like names, as hardly any of the rows below it do."""
    if not (others and all(map(_NAME.fullmatch, first))):
        return False
    look = list(map(_look, first))
    return sum(list(map(_look, cells)) == look for cells in others) <= _RARE * len(others)


def _look(cell: str) -> tuple[bool, ...]:
    """Whether it could be a name, is spelt as in a program, starts with a capital, and starts in a script with case."""
    start = cell[:1]
    return bool(_NAME.fullmatch(cell)), bool(_IDENTIFIER.search(cell)), start.isupper(), start.upper() != start.lower()


@functools.lru_cache(256)
def _names(column: Column) -> tuple[str, ...]:
    spoken = [column.language, *names_of(_code(column.language))] if column.language else []
    return tuple(map(folded, (*spoken, *column.names)))


def _mentions(cells: Sequence[str], column: Column) -> list[int]:
    names, headings = set(_names(column)), {at: _words(cell) for at, cell in enumerate(cells) if are_headings([cell])}
    return [at for at, words in headings.items() if names.intersection(words) and "id" not in words[1:]]


def _language(heading: str, columns: Sequence[Column] = ()) -> str | None:
    """As in `de`, `de_DE`, `German`, `allemand` or `German (formal)`. The columns' own may be any language."""
    name = folded(re.split(r"[-_(#]", heading)[0])
    wanted = [_code(column.language) for column in columns if column.language]
    return next((code for code in wanted if name in map(folded, names_of(code))), _languages().get(name))


def _code(language: str) -> str:
    return _language(language) or short_code(language)


@functools.cache
def _languages() -> dict[str, str]:
    return {folded(name): code for name, code in all_names().items()}


def _distinct(places: Sequence[int | None]) -> list[int] | None:
    found = [place for place in places if place is not None]
    return found if len(set(found) - {ABSENT}) == len(places) - found.count(ABSENT) else None
