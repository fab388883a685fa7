"""`regard train`. Its flags are the fields of a recipe, so that each setting is described once."""

import dataclasses
import inspect
import tempfile
import types
import typing
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from regard.cli import arguments
from regard.cli.loading import import_model
from regard.cli.terminal import as_json
from regard.training.recipe import Recipe, TaskName

_SHORT_FLAGS = {"source_language": "--from", "target_language": "--to"}


def train(task: TaskName | None, recipe: Path | None, check: bool, json: bool, **settings: Any) -> None:
    """Train a model from plain files, or resume the run that is in --out."""
    if check:
        _check(recipe, {"task": task, **settings}, json)
        return
    given = Recipe.of(recipe, {"task": task, **settings})
    import_model()
    from regard.training.trainer import run

    progress = run(given)
    if json:
        *metric, loss = progress.best
        facts = {"steps": progress.step, "best_step": progress.best_step, "seconds": progress.seconds}
        print(as_json({"out": given.out, **facts, "validation_loss": -loss, "metric": next(iter(metric), None)}))


def _check(recipe: Path | None, settings: dict[str, Any], json: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        given = Recipe.of(recipe, settings | {"out": folder})
        import_model()
        from regard.training.prepare import prepare

        notes = prepare(given, Path(folder)).notes
    print(as_json({"notes": notes}) if json else "\n".join(notes))


def _flag(field: dataclasses.Field[Any], hint: Any) -> inspect.Parameter:
    """With no default of its own, so that it outranks a recipe only if it is given."""
    kind = typing.get_args(hint)[0] if typing.get_origin(hint) in (typing.Union, types.UnionType) else hint
    kind = list[str] if typing.get_origin(kind) is tuple else kind
    names = [*filter(None, [_SHORT_FLAGS.get(field.name)]), "--" + field.name.replace("_", "-")]
    option = Option(*names, help=field.metadata["about"], show_default=str(field.default) if field.default else False)
    return _parameter(field.name, Annotated[kind | None, option])


def _parameter(name: str, annotation: Any, default: Any = None) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


_HINTS = typing.get_type_hints(Recipe)
train.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [
        _parameter("task", Annotated[TaskName | None, Argument(help="May be left to the recipe.")]),
        _parameter("recipe", Annotated[Path | None, Option(help="A TOML file of these settings. Flags outrank it.")]),
        *(_flag(field, _HINTS[field.name]) for field in dataclasses.fields(Recipe) if field.metadata),
        _parameter("check", Annotated[bool, Option("--check", help="Only say what is found in the data.")], False),
        _parameter("json", arguments.Json, False),
    ]
)
train.__annotations__ = {}
