"""`regard summarize`."""

import dataclasses
from typing import Annotated

from typer import Option

from regard.cli import arguments
from regard.cli.loading import load
from regard.cli.terminal import as_json, line_count, note, track
from regard.data.files import read_lines, read_whole


def summarize(
    model: arguments.ModelName,
    file: arguments.InputFile = None,
    lines: Annotated[bool, Option("--lines", help="Summarise each line, and not the whole.")] = False,
    beams: arguments.Beams = None,
    max_tokens: Annotated[int | None, Option(help="The most tokens to write for each part.")] = None,
    min_tokens: Annotated[int | None, Option(help="The fewest tokens to write for each part.")] = None,
    encoding: arguments.Encoding = None,
    precision: arguments.Precision = None,
    device: arguments.Device = None,
    threads: arguments.Threads = None,
    json: arguments.Json = False,
) -> None:
    """Summarise a text. One that is longer than the model reads is covered in parts."""
    file, loaded = arguments.input_path(file), load(model, precision, device, threads)
    loaded.runtime.require("summarize")
    if lines:
        texts, total = read_lines(file, encoding), line_count(file, encoding)
    else:
        texts, total = iter([read_whole(file, encoding)]), 1
    summaries, unfinished = loaded.summarize(texts, beams=beams, max_tokens=max_tokens, min_tokens=min_tokens), 0
    for summary in track(summaries, total):
        parts = [part._asdict() for part in summary.parts]
        print(as_json(dataclasses.asdict(summary) | {"parts": parts}) if json else " ".join(summary.text.split()))
        unfinished += summary.finish_reason == "length"
    if unfinished:
        note(f"(Stopped at the limit of tokens in {unfinished:,}. --max-tokens raises it.)")
