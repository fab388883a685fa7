"""SRT and WebVTT. Only the text of the cues changes.

pysubs2 tells the timing lines. Its reader and writer are not used, since they drop cue names, cue settings, notes and
styles, and renumber the cues.
"""

import functools
import itertools
import re
from collections.abc import Iterable

from pysubs2.formats.subrip import SubripFormat
from pysubs2.formats.webvtt import WebVTTFormat

from regard.documents import entities
from regard.documents.marked import Document, Marked
from regard.documents.text import blocks, paragraphs
from regard.errors import RegardError

_NEW_SPEAKER = re.compile(r"\s*+(?:<[^<>]{1,100}>|\{[^{}]{1,100}\})*+\s*+[-–—]|<v[ .]")
_NOT_A_CUE = re.compile(r"(?:WEBVTT|NOTE|STYLE|REGION)(?:\s|$)")
_MARKUP_IN_SRT = re.compile(r"<(?=[/A-Za-z])|\{(?=\\)|(?<=--)>")


def read_srt(lines: Iterable[str]) -> Document:
    return _read(lines, "SRT")


def read_vtt(lines: Iterable[str]) -> Document:
    return _read(lines, "WebVTT")


def _is_timing(line: str) -> bool:
    return "-->" in line and any(len(kind.TIMESTAMP.findall(line)) >= 2 for kind in (SubripFormat, WebVTTFormat))


def _read(lines: Iterable[str], name: str) -> Document:
    has_cues = False
    for block in blocks(lines):
        if isinstance(block, str):
            yield block
            continue
        timings = [index for index, (_, line) in enumerate(block) if _is_timing(line)]
        if not timings and name == "WebVTT" and _NOT_A_CUE.match(block[0][1]):
            yield from (line for _, line in block)
            continue
        broken = [number for number, line in block if "-->" in line] if has_cues else [block[0][0]]
        if not timings and broken:
            raise RegardError(f"Line {broken[0]} is not {name}: a cue needs a start and an end time, around '-->'.")
        has_cues = True
        yield from _cues(block, timings, name)


def _cues(block: list[tuple[int, str]], timings: list[int], name: str) -> Document:
    """A block is one cue. Where blank lines are missing it is several, and after a stray one it has no timing."""
    numbers = {index - 1 for index in timings if index and block[index - 1][1].strip().isdigit()}
    copied = {*range(timings[0] if timings else 0), *timings, *numbers}
    for is_copied, group in itertools.groupby(enumerate(block), lambda entry: entry[0] in copied):
        lines = [line for _, line in group]
        if is_copied:
            yield from (line for _, line in lines)
        elif name == "SRT":
            yield from paragraphs(lines, _NEW_SPEAKER, write=_write_srt)
        else:
            write = functools.partial(_write_vtt, entities.spellings("".join(line for _, line in lines)))
            yield from paragraphs(lines, _NEW_SPEAKER, lambda raw: Marked(entities.unescape(raw)), write)


def _write_srt(translation: Marked) -> str:
    """SRT has no escapes, so a space keeps text from reading as a tag or as a timing's arrow."""
    text = _MARKUP_IN_SRT.sub(lambda match: " >" if match[0] == ">" else match[0] + " ", translation.text)
    return translation._replace(text=text).render()


def _write_vtt(spellings: dict[int, str], translation: Marked) -> str:
    text = translation.text.translate({ord("&"): "&amp;", ord("<"): "&lt;"} | spellings).replace("-->", "--&gt;")
    return translation._replace(text=text).render()
