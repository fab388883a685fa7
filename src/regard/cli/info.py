"""`regard info`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from regard.cli import arguments
from regard.cli.loading import import_model
from regard.cli.terminal import as_json, show


def info(
    model: Annotated[str | None, Argument(metavar="[MODEL | PRESET]", help="A hub name, a folder or a preset.")] = None,
    precision: arguments.Precision = None,
    json: arguments.Json = False,
) -> None:
    """Show a model's shapes and costs, without loading its weights, and the kernels that this machine uses."""
    import_model()
    from regard.checkpoints.load import Checkpoint, read_outline
    from regard.kernels.cpu import isa, objects, team
    from regard.spec import PRESETS, preset
    from regard.tasks.describe import describe

    facts: dict[str, Any] = {"presets": ", ".join(PRESETS)}
    if model is not None:
        is_preset = model in PRESETS and not Path(model).is_dir()
        outline = preset(model) if is_preset else read_outline(model)
        precision = precision or (outline.rounding if isinstance(outline, Checkpoint) else None)
        facts = {"model": model, **describe(outline, precision or "float32")}
    facts["kernels"] = {
        "instruction set": isa.chosen().name,
        "precision": precision or "float32",
        "threads": team.default_threads(),
        "cache": str(objects.cache_folder()),
    }
    if json:
        print(as_json(facts))
    else:
        show(facts)
