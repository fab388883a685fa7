"""`regard compress`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from regard.cli import arguments
from regard.cli.inputs import split_pairs
from regard.cli.loading import import_model
from regard.cli.terminal import as_json
from regard.data.files import read_lines
from regard.data.folders import images_in


def compress(
    model: arguments.ModelName,
    out: Annotated[Path, Option(help="A new folder for the smaller model.")],
    data: Annotated[
        Path | None, Option(help="Text like what the model will see, a text on each line. Or a folder of images.")
    ] = None,
    targets: Annotated[
        Path | None, Option(help="Their targets, line for line. By default the model writes them.")
    ] = None,
    pairs: arguments.Pairs = False,
    source_language: arguments.Source = None,
    target_language: arguments.Target = None,
    heads: Annotated[float, Option(help="The share of attention heads to remove, such as 0.25.")] = 0.0,
    units: Annotated[float, Option(help="The share of feed-forward units to remove.")] = 0.0,
    layers: Annotated[int, Option(help="The number of layers to remove.")] = 0,
    remove: Annotated[
        list[str] | None, Option(metavar="HEAD", help="Remove this head, such as 4.11 or cross.2.0. Repeatable.")
    ] = None,
    vocabulary: Annotated[int | None, Option(help="The number of tokens to keep.")] = None,
    shortlist: Annotated[int | None, Option(help="How many of the tokens the model may write.")] = None,
    stack: Annotated[Literal["encoder", "decoder"] | None, Option(help="Prune and train only this one.")] = None,
    student: Annotated[str | None, Option(help="A preset, hub name or folder to train, in place of pruning.")] = None,
    distil: Annotated[
        Literal["probabilities", "translations"], Option(help="What the smaller model learns from the original.")
    ] = "probabilities",
    epochs: Annotated[float, Option(help="Passes of distillation over the data. 0 only prunes.")] = 1.0,
    rate: Annotated[float | None, Option(help="The peak learning rate, relative to each weight's size.")] = None,
    beams: Annotated[int | None, Option(help="The beam width with which the original writes targets.")] = None,
    precision: Annotated[Literal["int8", "int4"] | None, Option(help="Save the weights rounded to this.")] = None,
    seed: Annotated[int, Option(help="Fixes the held-out texts, their order and new weights.")] = 0,
    encoding: arguments.Encoding = None,
    threads: arguments.Threads = None,
    json: arguments.Json = False,
) -> None:
    """Prune, distil or round a model, and compare its size, speed and quality before and after."""
    import_model(threads)
    from regard.compress import pipeline

    texts: Any = data and (images_in(data) if data.is_dir() else read_lines(arguments.input_path(data), encoding))
    comparison = pipeline.compress(
        model,
        out,
        split_pairs(texts) if pairs and texts else texts,
        read_lines(targets, encoding) if targets else None,
        languages=(source_language, target_language) if source_language or target_language else None,
        heads=heads,
        units=units,
        layers=layers,
        remove=remove or (),
        vocabulary=vocabulary,
        shortlist=shortlist,
        stack=stack,
        student=student,
        distil=distil,
        epochs=epochs,
        rate=rate,
        beams=beams,
        precision=precision,
        seed=seed,
        threads=threads,
    )
    print(as_json(comparison) if json else comparison)
