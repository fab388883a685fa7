"""`regard translate`."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Argument, Option

from regard.cli import arguments
from regard.cli.inputs import Refusals
from regard.cli.loading import import_model, load
from regard.cli.review import Review
from regard.cli.terminal import as_json, line_count, note, track, writing
from regard.data.files import read_ended_lines, replacing
from regard.data.folders import files_in
from regard.documents.formats import Format, check_format, format_of, known_format
from regard.documents.glossary_file import read_glossary
from regard.errors import RegardError

if TYPE_CHECKING:
    from regard.tasks.journal import Journal
    from regard.tasks.translate import Translator

NAMED = 5  # of the files in a folder that are left out


class _Document(NamedTuple):
    path: Path | None
    output: Path | None
    format: Format
    column: str | None


def translate(
    model: arguments.ModelName,
    file: Annotated[
        Path | None,
        Argument(metavar="[FILE | FOLDER]", readable=False, help="Perhaps gzipped. By default, standard input."),
    ] = None,
    source: arguments.Source = None,
    target: arguments.Target = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A file or folder, with which an interrupted run resumes.")
    ] = None,
    format: Annotated[Format | None, Option(help="By default, as the file's name says, or text.")] = None,
    column: Annotated[str | None, Option(help="The column of a CSV, TSV or JSON Lines file to translate.")] = None,
    glossary: Annotated[
        Path | None, Option(help="A CSV or TSV of terms and translations. A term with none is kept as it is.")
    ] = None,
    review: Annotated[Path | None, Option(help="Write the doubtful sentences to this CSV file, worst first.")] = None,
    bare: Annotated[bool, Option("--bare", help="Give the model each line as it stands, with no splitting.")] = False,
    beams: arguments.Beams = None,
    max_tokens: Annotated[int | None, Option(help="The most tokens to write for a sentence.")] = None,
    encoding: arguments.Encoding = None,
    precision: arguments.Precision = None,
    device: arguments.Device = None,
    threads: arguments.Threads = None,
    json: arguments.Json = False,
) -> None:
    """Translate text, Markdown, HTML, subtitles or a column of a table, and leave all else as it is."""
    file = arguments.input_path(file)
    _check_distinct({"the input": file, "--glossary": glossary, "--review": review, "--output": output})
    format = format or ("text" if bare else None)
    if is_folder := bool(file and file.is_dir()):
        assert file
        documents = _documents_in(file, output, format, column, json or bare)
    else:
        documents = [_Document(file, output, format or format_of(file), column)]
    for document in documents:
        check_format(document.format, document.column)
    import_model()
    from regard.tasks.languages import translation_task
    from regard.tasks.translate import Translator

    runtime = load(model, precision, device, threads).runtime
    task = translation_task(runtime, source, target)
    terms = read_glossary(glossary, task.source, task.target) if glossary else None
    translator = Translator(runtime, source, target, {"beams": beams, "max_tokens": max_tokens}, terms, bare)
    doubts, refusals = Review(review, is_folder), Refusals()
    with translator.across_processes() as leads:
        if not leads:
            return
        with writing(review) as write_review, _journal(output, is_folder, translator) as journal:
            if is_folder:
                for document in track(documents, len(documents)):
                    _one_of_many(_translated(translator, document, encoding, journal, doubts), document, refusals)
            else:
                lines = _translated(translator, documents[0], encoding, journal, doubts, json)
                for _ in track(lines, line_count(file, encoding)):
                    pass
            if review:
                doubts.write(write_review)
    if journal and journal.recalled:
        note(f"Resumed: {journal.recalled:,} sentences were already translated.")
    doubts.conclude()
    refusals.conclude()


def _documents_in(
    folder: Path, output: Path | None, format: Format | None, column: str | None, is_by_line: bool
) -> list[_Document]:
    """Each keeps its place and its name. `format` is that of the .txt files, and tables count if a column is named."""
    if is_by_line:
        raise RegardError("--json and --bare are for one file. Leave them out, or name a file.")
    if output is None or (output.exists() and not output.is_dir()):
        raise RegardError(f"{folder} is a folder, so name another for its translation, with -o FOLDER.")
    if output.resolve().is_relative_to(folder.resolve()) or folder.resolve().is_relative_to(output.resolve()):
        raise RegardError(f"One of {folder} and {output} holds the other. Keep the translation apart.")
    documents, others = [], []
    for path in files_in(folder):
        kind, ending = known_format(path), path.suffix.lower()
        is_table, copy = kind in ("csv", "jsonl"), output / path.relative_to(folder)
        if ending == ".txt":
            documents.append(_Document(path, copy, format or "text", None))
        elif kind and ending != ".gz" and (column or not is_table):
            documents.append(_Document(path, copy, kind, column if is_table else None))
        else:
            others.append(str(path))
    if not documents:
        raise RegardError(f"{folder} holds no .txt, Markdown, HTML or subtitle files, and a table needs --column.")
    if others:
        names = ", ".join(others[:NAMED]) + " and more" * (len(others) > NAMED)
        note(f"Left out, for being of another kind: {len(others):,} ({names}).")
    return documents


def _check_distinct(paths: dict[str, Path | None]) -> None:
    """Only the input may be written over, and only by its translation."""
    seen: dict[Path, str] = {}
    for role, path in paths.items():
        if path and not path.is_char_device():
            other = seen.setdefault(path.resolve(), role)
            if other != role and (other, role) != ("the input", "--output"):
                raise RegardError(f"{path} is given both as {other} and as {role}. Name another file for one.")


def _one_of_many(lines: Iterator[int], document: _Document, refusals: Refusals) -> None:
    assert document.output
    document.output.parent.mkdir(parents=True, exist_ok=True)
    try:
        for _ in lines:
            pass
    except RegardError as error:
        refusals.add(error if str(document.path) in str(error) else RegardError(f"{document.path}: {error}"))


def _translated(
    translator: Translator,
    document: _Document,
    encoding: str | None,
    journal: Journal | None,
    doubts: Review,
    json: bool = False,
) -> Iterator[int]:
    """Writes a document's translation. Yields once for each of its lines, to show progress."""
    lines = read_ended_lines(document.path, encoding, with_bom=document.format == "csv")  # by which Excel knows UTF-8
    with _spooling(document.output) as write:
        for item in translator.lines(lines, document.format, document.column, journal):
            text = item if isinstance(item, str) else item.text
            if not json:
                write(text)
            if not isinstance(item, str):
                if json:
                    write(as_json(item) + "\n")
                doubts.add(str(document.output), item.doubts)
            yield from range(text.count("\n"))


def _is_replaced(output: Path) -> bool:
    """A device or a pipe is written as it is."""
    return output.is_file() or not output.exists()


def _journal(
    output: Path | None, is_folder: bool, translator: Translator
) -> contextlib.AbstractContextManager[Journal | None]:
    from regard.tasks.journal import journal_for

    if output and is_folder:
        output.mkdir(parents=True, exist_ok=True)
        return journal_for(output / "folder", translator.fingerprint())
    return (
        journal_for(output, translator.fingerprint()) if output and _is_replaced(output) else contextlib.nullcontext()
    )


@contextlib.contextmanager
def _spooling(output: Path | None) -> Iterator[Callable[[str], object]]:
    """Text for a file waits in a nameless one until it is whole, so a kill leaves only the journal behind."""
    if output is None or not _is_replaced(output):
        with writing(output) as write:
            yield write
        return
    with tempfile.TemporaryFile(dir=output.parent) as spool:
        yield lambda text: spool.write(text.encode())
        spool.seek(0)
        with replacing(output) as file:
            shutil.copyfileobj(spool, file)
