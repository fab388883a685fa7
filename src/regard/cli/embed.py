"""`regard embed`."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from regard.cli import arguments
from regard.cli.inputs import Refusals, lines_or_images
from regard.cli.loading import import_model, load
from regard.cli.terminal import as_json, track
from regard.data.files import is_gzip_name, replacing
from regard.errors import RegardError

if TYPE_CHECKING:
    from regard.tasks.windows import Vectors


def embed(
    model: arguments.ModelName,
    files: arguments.InputFiles = None,
    output: Annotated[Path | None, Option("--output", "-o", help="The .npy file to write.")] = None,
    truncate: arguments.Truncate = False,
    prefix: Annotated[str | None, Option(help="Text to put before each line. By default, the model's.")] = None,
    encoding: arguments.Encoding = None,
    precision: arguments.Precision = None,
    device: arguments.Device = None,
    threads: arguments.Threads = None,
    json: arguments.Json = False,
) -> None:
    """Turn each line, or each image, into a vector."""
    if output is None and not json:
        raise RegardError("Say where the vectors go: -o FILE.npy, or --json for standard output.")
    if output and is_gzip_name(output):
        raise RegardError(f"The vectors go in a plain .npy file, and {output} would be gzipped. Leave out the .gz.")
    if output and output.is_file() and any(file.is_file() and file.samefile(output) for file in files or ()):
        raise RegardError(f"{output} is given both as an input and as --output. Name another file for the vectors.")
    import_model()
    from regard.engine.processes import sharing
    from regard.tasks.embed import embed_each, vector_size

    runtime, refusals = load(model, precision, device, threads).runtime, Refusals()
    runtime.require("embed")
    with sharing(lambda items: embed_each(runtime, items, truncate, prefix)) as work:
        if work is None:
            return
        inputs, width = lines_or_images(runtime, files, encoding), vector_size(runtime)
        items, again = itertools.tee(inputs.items)
        outcomes = zip(items, track(work(again), inputs.total), strict=True)
        if output is None:
            _print_vectors(outcomes, refusals)
        else:
            rows = _write_rows(output, _rows(outcomes, width, refusals, names_files=not json), width)
            if json:
                print(as_json({"output": str(output), "rows": rows, "width": width}))
    refusals.conclude(f" A refused file's row in {output} is NaN." if output else "")


def _print_vectors(outcomes: Iterable[tuple[object, Vectors | RegardError]], refusals: Refusals) -> None:
    for item, outcome in outcomes:
        named = {"file": str(item)} if isinstance(item, Path) else {}
        if isinstance(outcome, RegardError):
            refusals.add(outcome, item)
        else:
            print(as_json({**named, "embedding": outcome.tolist()}))


def _rows(
    outcomes: Iterable[tuple[object, Vectors | RegardError]], width: int, refusals: Refusals, names_files: bool
) -> Iterator[bytes]:
    """Prints each image's name, since nothing else says which row it has."""
    import numpy as np

    for item, outcome in outcomes:
        if isinstance(item, Path) and names_files:
            print(item)
        if isinstance(outcome, RegardError):
            refusals.add(outcome)
            outcome = np.full(width, np.nan, np.float32)
        yield outcome.tobytes()


def _write_rows(output: Path, rows: Iterable[bytes], width: int) -> int:
    from numpy.lib.format import write_array_header_1_0

    header = {"descr": "<f4", "fortran_order": False, "shape": (0, width)}
    with replacing(output) as out:
        write_array_header_1_0(out, header)
        count = sum(1 for row in rows if out.write(row))
        out.seek(0)  # NumPy pads the header so that the number of rows can be filled in afterwards
        write_array_header_1_0(out, header | {"shape": (count, width)})
    return count
