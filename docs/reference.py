"""Writes reference.md from the commands' help and the docstrings: `python docs/reference.py`."""

import inspect
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer.main

import regard
from regard.cli import app
from regard.compress import compress
from regard.inspect.diagnosis import Diagnosis
from regard.inspect.health import inspect_run
from regard.inspect.report import Report

PAGE = Path(__file__).with_suffix(".md")
SHARED = "--precision", "--device", "--threads", "--encoding", "--json"

OPENING = """# Reference

Every command, option and public name. [Commands](commands.md) and the [Python interface](python.md) say how they are
used. `python docs/reference.py` writes this page from the code.
"""


def _table(heading: str, rows: list[tuple[str, str]]) -> str:
    cells = (" | ".join(cell.replace("|", r"\|") for cell in (f"`{name}`", about)) for name, about in rows)
    return "".join(f"| {row} |\n" for row in (f"{heading} | Meaning", "--- | ---", *cells))


def _commands(group: Any, path: str) -> Iterator[tuple[str, Any]]:
    for name, command in group.commands.items():
        yield from (
            _commands(command, f"{path} {name}") if hasattr(command, "commands") else [(f"{path} {name}", command)]
        )


def _choices(hint: Any) -> tuple[str, ...]:
    return get_args(hint) if get_origin(hint) is Literal else sum(map(_choices, get_args(hint)), ())


def _row(command: Any, parameter: Any) -> tuple[str, str]:
    hint = inspect.signature(command.callback).parameters[parameter.name].annotation
    choices = ", ".join(f"`{choice}`" for choice in _choices(hint))
    default = parameter.show_default if isinstance(parameter.show_default, str) else parameter.default
    about = [parameter.help, choices and f"One of {choices}."]
    if parameter.param_type_name == "argument":
        return parameter.metavar or parameter.name.upper(), " ".join(filter(None, about))
    about += ["Required." * parameter.required, f"Default: {default}." * bool(default and default is not True)]
    return ", ".join(parameter.opts + parameter.secondary_opts), " ".join(filter(None, about))


def commands() -> Iterator[str]:
    rows = {
        name: (each, [_row(each, one) for one in each.params])
        for name, each in _commands(typer.main.get_command(app), "regard")
    }
    counts = Counter(row for _, own in rows.values() for row in own)
    shared = [max((row for row in counts if row[0] == flag), key=counts.__getitem__) for flag in SHARED]
    yield from ("## Shared options\n", _table("Option", shared))
    for name, (command, own) in rows.items():
        taken = ", ".join(f"`{row[0]}`" for row in shared if row in own)
        yield from (f"## {name}\n", f"{command.help} It takes {taken}, and:\n")
        yield _table("Argument", [row for row in own if row not in shared])


def _summary(thing: object) -> str:
    return " ".join((inspect.getdoc(thing) or "").partition("\n\n")[0].split())


def _call(name: str, function: Any) -> str:
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return name + str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def _members(kind: type) -> list[tuple[str, str]]:
    names = dict.fromkeys(name for base in kind.__mro__ for name in vars(base) if not name.startswith("_"))
    members = [(name, getattr(kind, name)) for name in names]
    return [(_call(name, each) if callable(each) else name, _summary(each)) for name, each in members]


def _described(name: str, thing: Any) -> tuple[str, str]:
    """A record is shown with its fields. One with no docstring has its signature as that, which is left out."""
    fields = getattr(thing, "__dataclass_fields__", None) or (thing._fields if hasattr(thing, "_asdict") else ())
    about = _summary(thing) if (inspect.isclass(thing) or inspect.isfunction(thing)) and thing.__doc__ else ""
    shown = _call(name, thing) if inspect.isfunction(thing) else f"{name}({', '.join(fields)})" if fields else name
    return shown, "" if about.startswith(f"{name}(") else about


def interface() -> Iterator[str]:
    public = {f"regard.{name}": getattr(regard, name) for name in regard.__all__}
    public |= {"regard.compress.compress": compress, "regard.inspect.health.inspect_run": inspect_run}
    own = [
        _described(name.removeprefix("regard."), each) for name, each in public.items() if not inspect.ismodule(each)
    ]
    yield from ("## regard\n", _table("Name", own))
    for kind in (regard.Model, Report, Diagnosis):
        yield from (f"## {kind.__name__}\n", f"{_summary(kind)}\n", _table("Member", _members(kind)))
    parts = [_described(name, getattr(regard.spec, name)) for name in regard.spec.__all__]
    yield from ("## regard.spec\n", f"{_summary(regard.spec)}\n", _table("Name", parts))
    for module in (regard.nn, regard.ops):
        names = ", ".join(f"`{name}`" for name in module.__all__)
        yield from (f"## {module.__name__}\n", f"{_summary(module)}\n", f"{names}\n")


def text() -> str:
    return "\n".join([OPENING, *commands(), *interface()])


if __name__ == "__main__":
    PAGE.write_text(text(), "utf-8")
