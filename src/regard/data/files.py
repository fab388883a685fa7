"""Reads text as people save it, and writes files that are either whole or untouched."""

import codecs
import contextlib
import gzip
import io
import itertools
import os
import shutil
import sys
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple, cast

from regard.errors import RegardError

MAX_LINE = 16 << 20  # characters
MAX_WHOLE = 16 << 20  # characters of a text that is held whole
_SAMPLE = 1 << 20  # bytes from which the encoding is told
_ENCODINGS = (  # that programs still save in. Given all that it knows, chardet takes indented text for MS-DOS's
    *("ascii", "utf-8", "utf-8-sig", *(f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be"))),
    *(f"cp{page}" for page in (*range(1250, 1259), 850, 866, 874, 932, 949)),
    *("gb18030", "big5hkscs", "euc_jis_2004", "iso2022_jp_2"),
    *("koi8-r", "koi8-u", "mac-roman", "iso8859-2", "iso8859-5", "iso8859-7"),
)
_READ_AS = {"ascii": "utf-8"}  # an ASCII start says nothing of the rest
BOM = "\ufeff"
_BOMS = codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
_GZIP_MAGIC = b"\x1f\x8b"


class Spoken(NamedTuple):
    """Stands for an encoding that is to be detected among those of these languages. A few words leave too many open."""

    codes: tuple[str, ...]  # of two letters


Encoding = str | Spoken | None


class _Rewound(io.RawIOBase):
    """A stream with the bytes that were taken off its front put back. A pipe cannot seek."""

    def __init__(self, taken: bytes, rest: Any) -> None:
        self._taken, self._rest = io.BytesIO(taken), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._taken.readinto(buffer) or int(self._rest.readinto(buffer))


def _peek(stream: Any, size: int) -> tuple[bytes, BinaryIO]:
    taken = stream.read(size)
    return taken, io.BufferedReader(_Rewound(taken, stream if len(taken) == size else io.BytesIO()))


def name_of(path: Path | None) -> str:
    return "standard input" if path is None else str(path)


def checked_path(value: Any, name: str) -> Path:
    """A path that the system can look up, whether or not anything is there."""
    try:
        Path(value).exists()  # fails on a name that is too long
        os.access(value, os.F_OK)  # and this on one with a NUL
    except (TypeError, ValueError, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        raise RegardError(f"{name} cannot be the path {ascii(value)[:80]}: {reason}.") from None
    return Path(value)


def suffix_of(path: Path) -> str:
    """In lower case, and before any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextlib.contextmanager
def open_text(path: Path | None, encoding: Encoding = None, newline: str | None = None) -> Iterator[IO[str]]:
    """A file, or standard input, perhaps gzipped, in any encoding. Errors in reading it become clear ones."""
    try:
        with path.open("rb") if path else contextlib.nullcontext(sys.stdin.buffer) as file:
            sample, stream = _peek(file, _SAMPLE)
            if sample.startswith(_GZIP_MAGIC):
                sample, stream = _peek(gzip.GzipFile(fileobj=stream), _SAMPLE)
            if not encoding or isinstance(encoding, Spoken):
                encoding = _encoding_of(sample, path, encoding.codes if encoding else ())
            try:
                text = io.TextIOWrapper(stream, encoding, newline=newline)
            except LookupError, ValueError:
                raise RegardError(f"There is no text encoding called {encoding!r}.") from None
            yield text
    except UnicodeError as error:
        raise RegardError(
            f"{name_of(path)} is not all {encoding} ({error}). Save it as UTF-8, or give its --encoding."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise RegardError(f"{name_of(path)} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _encodings_for(languages: Sequence[str]) -> Sequence[str]:
    """Unicode's and these languages' own, or all if one of them has none. English fits any, so it says nothing."""
    from chardet.registry import REGISTRY, lookup_encoding

    users = {name: REGISTRY[lookup_encoding(name) or "ascii"].languages for name in _ENCODINGS}
    wanted = set(languages) - {"en"}
    if not wanted or wanted.difference(*users.values()):
        return _ENCODINGS
    return [name for name, own in users.items() if not own or wanted.intersection(own)]


def _encoding_of(sample: bytes, path: Path | None, languages: Sequence[str]) -> str:
    import chardet  # slow to import, and most programs read no file

    encoding = chardet.detect(sample, max_bytes=_SAMPLE, include_encodings=_encodings_for(languages))["encoding"]
    if encoding is None:
        raise RegardError(
            f"{name_of(path)} does not look like text. Save a spreadsheet as CSV, and a document as text or HTML. "
            "If it is text, give its --encoding."
        )
    return _READ_AS.get(encoding.lower(), encoding)


def read_whole(path: Path | None, encoding: str | None = None, limit: int = MAX_WHOLE) -> str:
    """All of a text, with LF for each line end."""
    with open_text(path, encoding) as text:
        return joined(iter(lambda: text.read(_SAMPLE), ""), name_of(path), limit).removeprefix(BOM)


def joined(pieces: Iterable[str], name: str, limit: int = MAX_WHOLE) -> str:
    """Stops reading at the limit, since a small gzipped file can hold gigabytes."""
    whole = io.StringIO(newline="")
    for piece in pieces:
        if whole.tell() + len(piece) > limit:
            raise RegardError(f"{name} is over the limit of {limit:,} characters. Split it into several.")
        whole.write(piece)
    return whole.getvalue()


def read_lines(path: Path | None, encoding: str | None = None) -> Iterator[str]:
    """Lines without their ends. Only LF, CRLF and CR end one: U+2028, U+0085 and a form feed are text."""
    return (line.rstrip("\r\n") for line in read_ended_lines(path, encoding))


def read_ended_lines(path: Path | None, encoding: Encoding = None, with_bom: bool = False) -> Iterator[str]:
    """Lines, each with the end that it has in the file. `with_bom` yields a byte-order mark first, if there is one."""
    with open_text(path, encoding, newline="") as text:
        if with_bom and text.buffer.peek().startswith(_BOMS):  # type: ignore[attr-defined]
            yield BOM
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 2), ""), 1):
            if len(line) > MAX_LINE and len(line.rstrip("\r\n")) > MAX_LINE:
                raise RegardError(f"Line {number} of {name_of(path)} is over the limit of {MAX_LINE:,} characters.")
            yield line.removeprefix(BOM)  # files that were joined have one at each start


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block ends well. It is gzipped if its name says so."""
    with _replacing(path) as file:
        if not is_gzip_name(path):
            yield file
            return
        with gzip.GzipFile(path.name, "wb", 6, file, mtime=0) as zipped:
            yield cast(BinaryIO, zipped)


def is_gzip_name(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    target = path.resolve()
    draft = target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex[:8]}.part")
    try:
        if path.exists() and not path.is_file():  # a device or a pipe cannot be replaced
            with path.open("wb") as file:
                yield file
            return
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise RegardError(f"{path} cannot be written: {error.strerror or error}.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def stream_parallel(first: Path, second: Path, encoding: str | None = None) -> Iterator[tuple[str, str]]:
    """The lines of two files that go together. Empty lines at the end of either do not count."""
    pairs = itertools.zip_longest(read_lines(first, encoding), read_lines(second, encoding))
    counts, blank, filled = [0, 0], 0, False
    for left, right in pairs:
        counts = [counts[0] + (left is not None), counts[1] + (right is not None)]
        if not (left or "").strip() and not (right or "").strip():
            blank += 1
        elif left is None or right is None:
            counts[left is None] += sum(1 for _ in pairs)
            raise RegardError(
                f"{first} has {counts[0]:,} lines and {second} has {counts[1]:,}. They must match line by line."
            )
        else:
            yield from itertools.repeat(("", ""), blank)
            yield left, right
            blank, filled = 0, True
    if not filled:
        raise RegardError(f"{first} and {second} hold no text.")


def read_parallel(first: Path, second: Path, encoding: str | None = None) -> tuple[list[str], list[str]]:
    pairs = list(stream_parallel(first, second, encoding))
    return [left for left, _ in pairs], [right for _, right in pairs]
