"""`regard transcribe`."""

import contextlib
import dataclasses
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from regard.cli import arguments
from regard.cli.inputs import Refusals
from regard.cli.loading import import_model, load
from regard.cli.terminal import as_json, note, track
from regard.errors import RegardError

if TYPE_CHECKING:
    from regard.tasks.transcribe import Transcriber


def transcribe(
    model: arguments.ModelName,
    files: Annotated[
        list[Path] | None,
        Argument(metavar="[AUDIO...]", readable=False, help="Sound or video files. By default, standard input."),
    ] = None,
    language: arguments.Language = None,
    translate: Annotated[bool, Option("--translate", help="Write the speech's meaning in English.")] = False,
    times: Annotated[bool, Option("--times", help="Start each line with its first and last second.")] = False,
    beams: arguments.Beams = None,
    precision: arguments.Precision = None,
    device: arguments.Device = None,
    threads: arguments.Threads = None,
    json: arguments.Json = False,
) -> None:
    """Write down the speech in recordings of any length, a line for about every half minute."""
    import_model()
    from regard.tasks.transcribe import Transcriber

    runtime, refusals = load(model, precision, device, threads).runtime, Refusals()
    transcriber = Transcriber(runtime, language, translate, {"beams": beams})
    with contextlib.ExitStack() as stack:
        names = files or [Path("-")]
        paths = [arguments.input_path(name) or stack.enter_context(_standard_input()) for name in names]
        if json:
            _print_json(transcriber, names, paths, refusals)
        else:
            _print_lines(transcriber, names, paths, refusals, times)
    refusals.conclude()


@contextlib.contextmanager
def _standard_input() -> Iterator[Path]:
    """As a file, since most formats cannot be read without seeking."""
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "standard input")).open("wb") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
        yield path


def _print_json(transcriber: Transcriber, names: list[Path], paths: list[Path], refusals: Refusals) -> None:
    for name, outcome in zip(names, track(transcriber.transcripts(paths), len(paths)), strict=True):
        if isinstance(outcome, RegardError):
            refusals.add(outcome, name)
        else:
            segments = [segment._asdict() for segment in outcome.segments]
            print(as_json({"file": str(name), **dataclasses.asdict(outcome), "segments": segments}), flush=True)


def _print_lines(
    transcriber: Transcriber, names: list[Path], paths: list[Path], refusals: Refusals, times: bool
) -> None:
    from regard.tasks.transcribe import Segment

    done, has_speech = 0, False
    for event in transcriber.events(paths):
        if isinstance(event, Segment):
            before = [names[done]] * (len(names) > 1) + [f"{event.start:.2f}\t{event.end:.2f}"] * times
            print(*before, " ".join(event.text.split()), sep="\t", flush=True)
            has_speech = True
            continue
        if isinstance(event, RegardError):
            refusals.add(event)
        elif not has_speech:
            note(f"No speech was heard in {names[done]}.")
        done, has_speech = done + 1, False
