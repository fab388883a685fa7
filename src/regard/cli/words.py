"""`regard tag` and `regard fill-mask`."""

from typing import Annotated

from typer import Argument, Option

from regard.cli import arguments
from regard.cli.loading import load
from regard.cli.terminal import as_json, line_count, track
from regard.data.files import read_lines


def tag(
    model: arguments.ModelName,
    file: arguments.InputFile = None,
    encoding: arguments.Encoding = None,
    precision: arguments.Precision = None,
    device: arguments.Device = None,
    threads: arguments.Threads = None,
    json: arguments.Json = False,
) -> None:
    """Find the labelled spans, such as names, in each line. Shows line, start, end, label, score and text."""
    file, loaded = arguments.input_path(file), load(model, precision, device, threads)
    for line, spans in enumerate(track(loaded.tag(read_lines(file, encoding)), line_count(file, encoding)), 1):
        if json:
            print(as_json({"spans": [span._asdict() for span in spans]}))
            continue
        for span in spans:
            print(line, span.start, span.end, span.label, f"{span.score:.4f}", " ".join(span.text.split()), sep="\t")


def fill_mask(
    model: arguments.ModelName,
    text: Annotated[
        str | None, Argument(metavar="[TEXT]", help="With [MASK] for each gap. By default, lines of standard input.")
    ] = None,
    top: Annotated[int, Option(help="Tokens to show for each gap.")] = 5,
    encoding: arguments.Encoding = None,
    precision: arguments.Precision = None,
    device: arguments.Device = None,
    threads: arguments.Threads = None,
    json: arguments.Json = False,
) -> None:
    """Show the likeliest tokens for each gap in a text, on a line of their own."""
    texts = filter(str.strip, read_lines(None, encoding)) if text is None else iter([text])
    for gaps in load(model, precision, device, threads).fill_mask(texts, top):
        if json:
            print(as_json({"gaps": [[label._asdict() for label in gap] for gap in gaps]}))
            continue
        for gap in gaps:
            print(*(f"{name if name.isprintable() else repr(name)}\t{score:.4f}" for name, score in gap), sep="\t")
