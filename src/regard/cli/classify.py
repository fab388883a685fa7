"""`regard classify`."""

import itertools
from pathlib import Path
from typing import Annotated

from typer import Option

from regard.cli import arguments
from regard.cli.inputs import Refusals, lines_or_images, split_pairs
from regard.cli.loading import import_model, load
from regard.cli.terminal import as_json, track
from regard.errors import RegardError


def classify(
    model: arguments.ModelName,
    files: arguments.InputFiles = None,
    labels: Annotated[
        list[str] | None,
        Option("--labels", "--label", help="Your own labels to choose among: with commas between, or repeated."),
    ] = None,
    template: arguments.Template = None,
    multiple: Annotated[bool, Option("--multiple", help="Score each of your labels by itself.")] = False,
    pairs: arguments.Pairs = False,
    top: Annotated[
        int | None, Option(min=1, help="Labels to show.", show_default="1, or all with --json or --multiple")
    ] = None,
    truncate: arguments.Truncate = False,
    encoding: arguments.Encoding = None,
    precision: arguments.Precision = None,
    device: arguments.Device = None,
    threads: arguments.Threads = None,
    json: arguments.Json = False,
) -> None:
    """Label each line, each pair of texts or each image."""
    import_model()
    from regard.tasks import classify

    if labels and len(labels) == 1:
        labels = [label.strip() for label in labels[0].split(",") if label.strip()]
    choices, refusals = classify.Choices.of(labels, template, multiple), Refusals()
    runtime = load(model, precision, device, threads).runtime
    runtime.require("classify")
    inputs = lines_or_images(runtime, files, encoding)
    items, again = itertools.tee(split_pairs(inputs.items) if pairs else inputs.items)
    outcomes = track(classify.classify(runtime, again, choices, truncate), inputs.total)
    top = top or (None if json or multiple else 1)
    for item, outcome in zip(items, outcomes, strict=True):
        named = {"file": str(item)} if isinstance(item, Path) else {}
        if isinstance(outcome, RegardError):
            refusals.add(outcome, item if json else None)
        elif json:
            print(as_json({**named, "labels": [label._asdict() for label in outcome[:top]]}))
        else:
            print(*named.values(), *(f"{name}\t{score:.4f}" for name, score in outcome[:top]), sep="\t")
    refusals.conclude()
