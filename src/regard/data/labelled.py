"""Reads inputs together with their right answers: labels, tags, summaries, captions or transcripts."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from regard.data.files import read_lines
from regard.data.folders import entries, images_in, is_image_name
from regard.data.headers import Column, Form, folded
from regard.data.records import Record, stream_records
from regard.data.words import number_in
from regard.errors import RegardError

_LABEL = Column("label", ("label", "class", "category", "sentiment", "intent", "target", "gold_label"), "label")
_LABELLED_TEXT = Column("text", ("text", "sentence", "review", "content", "message", "document", "input")), _LABEL
PAIRED_TEXTS = [
    (Column("first text", (first,)), Column("second text", (second,)))
    for first, second in (
        ("premise", "hypothesis"),
        ("question1", "question2"),
        ("text1", "text2"),
        ("text_a", "text_b"),
        ("sentence_a", "sentence_b"),
        ("text", "text_pair"),
        ("question", "sentence"),
        ("sentence1", "sentence2"),
    )
]
LABELLED_FORMS = [*((*two, _LABEL) for two in PAIRED_TEXTS), _LABELLED_TEXT]  # two texts, if the header names them
_SUMMARISED = (
    Column("text", ("text", "article", "document", "dialogue", "source")),
    Column("summary", ("summary", "summaries", "highlights", "abstract", "target", "reference"), "texts"),
)
_FILE = Column("file", ("file_name", "file", "file_path", "path", "image", "audio"))
_WORDING = Column("text", ("caption", "text", "sentence", "transcript", "transcription", "description"), "texts")
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}
_WHOLE_NUMBER = re.compile(r"[-+]?\d+(?:[.,]0+|(?:\.\d+)?e\+\d+)")  # as spreadsheets and NumPy write one
_TAG_HEADINGS = "tag", "tags", "label", "ner", "nertag", "nertags"


def meaning_of(label: str) -> str:
    """The same for spellings of one label. The case of a single letter may be the very thing to learn."""
    word = unicodedata.normalize("NFKC", label).strip()
    word = word.removesuffix(".").casefold() if len(word) > 1 else word
    number = number_in(word) if _WHOLE_NUMBER.fullmatch(word) else None
    return str(int(number)) if number is not None and number.is_integer() else word


def labelled_texts(path: Path, columns: str | None, encoding: str | None) -> list[Record]:
    """A text and a label, or two texts and a label where the header or `columns` names so many."""
    records = whole_records(path, LABELLED_FORMS, columns, encoding)
    labels = [label for label, _ in Counter(record.values[-1] for record in records).most_common()]
    usual = {meaning_of(label): label for label in reversed(labels)}
    spelt = {label: usual[meaning_of(label)] for label in labels}
    return [Record(line, (*values[:-1], spelt[values[-1]])) for line, values in records]


def summarised_texts(path: Path, columns: str | None, encoding: str | None) -> list[Record]:
    """A text and a list of its summaries. In JSON Lines, there may be several."""
    records = whole_records(path, [_SUMMARISED], columns, encoding)
    return [Record(line, (text, _listed(summary))) for line, (text, summary) in records]


def _listed(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else value


def whole_records(path: Path, forms: Sequence[Form], columns: str | None, encoding: str | None) -> list[Record]:
    """For evaluating, where an example that was passed over would change the score."""
    records = [record for record in stream_records(path, forms, columns, encoding) if any(record.values)]
    for line, values in records:
        if not all(values):
            form = next(form for form in forms if len(form) == len(values))
            role = next(column.role for column, value in zip(form, values, strict=True) if not value)
            raise RegardError(f"Line {line} of {path} has no {role}. Fill it in, or take the line out.")
    if not records:
        raise RegardError(f"{path} holds no examples.")
    return records


def labelled_images(folder: Path) -> Iterator[tuple[Path, str]]:
    """Each image below each folder, with that folder's name."""
    if not folder.is_dir():
        raise RegardError(f"{folder} is not a folder. Give one that holds a folder of images for each label.")
    classes = [path for path in entries(folder) if path.is_dir()]
    if len(classes) > 1 and {path.name.lower() for path in classes} <= _SPLITS:
        raise RegardError(f"{folder} holds splits of the data, not labels. Give one of them, such as {classes[0]}.")
    if loose := [path for path in entries(folder) if is_image_name(path) and not path.is_dir()]:
        raise RegardError(f"{loose[0]} has no label. Put each image in a folder that is named for its label.")
    return ((image, path.name) for path in classes for image in images_in(path))


def described_files(path: Path, columns: str | None, encoding: str | None) -> Iterator[tuple[Path, str]]:
    """Files with their texts: from a table, a folder's metadata table, or a .txt file beside each image."""
    if path.is_dir():
        tables = [entry for entry in entries(path) if entry.name.lower().startswith("metadata.")]
        if not tables:
            for image in images_in(path):
                beside = image.with_suffix(".txt")
                texts = list(filter(str.strip, read_lines(beside, encoding))) if beside.exists() else []
                yield from ((image, text.strip()) for text in texts or [""])
            return
        path = tables[0]
    for line, (name, text) in stream_records(path, [(_FILE, _WORDING)], columns, encoding):
        if "\0" in name:
            raise RegardError(f"Line {line} of {path} has a NUL in its file's name.")
        if name or text:
            yield from ((path.parent / name.replace("\\", "/"), each) for each in _listed(text))


def tagged_sentences(path: Path, encoding: str | None) -> list[list[tuple[str, str]]]:
    """The CoNLL form: a word first and its tag last on each line, and an empty line between sentences."""
    sentences: list[list[tuple[str, str]]] = [[]]
    rows = [(number, _cells(line)) for number, line in enumerate(read_lines(path, encoding), 1)]
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1 and cells[0] != "#")
    width = max(widths, key=widths.__getitem__, default=2)
    for number, cells in rows:
        if not cells or cells[0] == "-DOCSTART-":
            sentences.append([])
        elif cells[0].startswith("#") and not sentences[-1] and (len(cells) != width or "=" in cells):
            continue  # a comment
        elif len(cells) != width:
            raise RegardError(
                f"Line {number} of {path} is not a word and its tag in {width} columns, with spaces or tabs between."
            )
        elif sentences != [[]] or folded(cells[-1]) not in _TAG_HEADINGS:
            sentences[-1].append((cells[0], cells[-1]))
    if not any(sentences):
        raise RegardError(f"{path} holds no examples.")
    return list(filter(None, sentences))


def _cells(line: str) -> list[str]:
    """Between tabs, a word may have a space in it. A no-break space is always part of one."""
    return [cell.strip() for cell in line.split("\t" if "\t" in line.strip() else " ") if cell.strip()]
