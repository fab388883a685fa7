"""Reads a glossary from a CSV or TSV file."""

from collections import Counter
from pathlib import Path

from regard.data.files import Spoken
from regard.data.headers import Column, Form, is_out_of_order
from regard.data.records import records_of, sampled_rows
from regard.data.shapes import Shape, named_shape
from regard.data.tables import Row
from regard.data.words import number_in
from regard.documents.glossary import check_forms, check_term
from regard.errors import RegardError
from regard.spec.languages import short_code

_SOURCE_NAMES = "source", "src", "term", "terms", "original", "from"
_TARGET_NAMES = "target", "tgt", "trg", "translation", "translations", "to"


def read_glossary(path: Path, source: str | None = None, target: str | None = None) -> dict[str, list[str]]:
    """Each term's translations: none if it is to be kept, and several if it has several rows.

    The first two columns are read, unless a header names others by their roles or by these languages.
    """
    form = Column("term", _SOURCE_NAMES, language=source), Column("translation", _TARGET_NAMES, language=target)
    sample, rest = sampled_rows(
        path, [form], Spoken((short_code(source), short_code(target))) if source and target else None
    )
    shape = sample and (named_shape(path, sample, [form]) or _bare(path, sample, form))
    glossary: dict[str, list[str]] = {}
    for line, cells in records_of(path, sample, rest, shape) if shape else ():
        place = f"Line {line} of {path}"
        if not cells[0]:
            raise RegardError(f"{place} has no term.")
        term, translation = (cell and check_term(cell, place) for cell in cells)
        if term in glossary and bool(glossary[term]) != bool(translation):
            raise RegardError(f"{place} conflicts with an earlier one: {term!r} is kept and translated.")
        forms = glossary.setdefault(term, [])
        if translation and translation not in forms:
            forms.append(translation)
        check_forms(term, forms)
    if not glossary:
        raise RegardError(f"{path} holds no terms. Give a term and its translation on each row.")
    return glossary


def _bare(path: Path, sample: list[Row], form: Form) -> Shape:
    """With no header, a row of one cell is a term to keep, and no title."""
    width = max(2, Counter(row.width for row in sample).most_common(1)[0][0])
    first, *others = [row.cells for row in sample if len(row.cells) > 1] or [[]]
    is_numbered = width > 2 and all(number_in(cells[0]) is not None for cells in others or [first])
    languages = [column._replace(names=()) for column in form]  # `to` or `target` may well be the first term
    if is_numbered or is_out_of_order(first, languages):
        raise RegardError(
            f"{path} does not show which columns hold the terms and their translations. It starts with "
            f"{str(first)[:200]}. Give it a header that names them `term` and `translation`."
        )
    return Shape(0, Row(0, [""] * width, width), [0, 1])
