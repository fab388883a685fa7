"""`regard export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from regard.cli import arguments
from regard.cli.loading import import_model
from regard.cli.terminal import as_json, note


def export(
    model: arguments.ModelName,
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    json: arguments.Json = False,
) -> None:
    """Write a model as a folder that transformers loads, and that gives the same outputs there."""
    import_model()
    from regard.checkpoints import export
    from regard.checkpoints.load import read_checkpoint

    export.check_unused(out)  # before anything is downloaded
    architecture = export.export(read_checkpoint(model), out)
    if json:
        print(as_json({"folder": str(out), "architecture": architecture}))
    else:
        note(f"Wrote {out}. In transformers, it loads as {architecture}.")
