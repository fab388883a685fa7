"""The base of every description: frozen, checked when it is made, and convertible to and from JSON."""

import dataclasses
import difflib
import functools
import typing
from collections.abc import Collection, Iterable, Iterator
from typing import Annotated, Any, Self, dataclass_transform

import pydantic
from pydantic_core import core_schema

from regard.errors import RegardError

MAX_SIZE = 1 << 20  # of a tensor along one axis, other than the vocabulary's
MAX_NESTING = 32  # of the JSON form. A spec has about eight levels

Count = Annotated[int, pydantic.Field(ge=1, le=2**31)]
Size = Annotated[int, pydantic.Field(ge=1, le=MAX_SIZE)]
Side = Annotated[int, pydantic.Field(ge=1, le=8192)]  # of an image, in pixels
Index = Annotated[int, pydantic.Field(ge=0, le=2**31)]
Number = Annotated[float, pydantic.Field(allow_inf_nan=False)]
Positive = Annotated[Number, pydantic.Field(gt=0)]


@functools.cache
def _validator(hint: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(hint)


def checked(value: Any, hint: Any, name: str) -> Any:
    """The value, if it is strictly of the hinted type."""
    try:
        return _validator(hint).validate_python(value, strict=True)
    except pydantic.ValidationError as error:
        reason = error.errors()[0]["msg"].replace("Input", "it")
        raise RegardError(f"{name} cannot be {repr(value)[:80]}: {reason}.") from None


def check_names(names: Iterable[str], known: Collection[str], kind: str) -> None:
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(name[:80], known, 1, 0.5)
            raise RegardError(
                f"There is no {kind} {name[:80]!r}." + "".join(f" Did you mean {word!r}?" for word in near)
            )


@dataclass_transform(frozen_default=True)
class Part:
    """Subclasses become frozen dataclasses, so `dataclasses.replace` changes one field of any of them."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)

    def __post_init__(self) -> None:
        for name, hint in self._fields().items():
            checked(getattr(self, name), hint, name)
        self.check()

    @classmethod
    @functools.cache
    def _fields(cls) -> dict[str, Any]:
        return typing.get_type_hints(cls, include_extras=True)

    def check(self) -> None:
        """Refuses fields that are fine one by one but cannot go together."""

    @classmethod
    def __get_pydantic_core_schema__(cls, _source: Any, _handler: Any) -> core_schema.CoreSchema:
        return core_schema.is_instance_schema(cls)  # an instance has checked itself, and users may add subclasses

    def to_json(self) -> dict[str, Any]:
        return {"type": type(self).__name__, **{name: _to_json(getattr(self, name)) for name in self._fields()}}

    @classmethod
    def from_json(cls, data: Any) -> Self:
        return typing.cast(Self, checked(_from_json(data), cls, f"The {cls.__name__}"))


def _to_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_to_json(item) for item in value]
    return value.to_json() if isinstance(value, Part) else value


def _descendants(kind: type[Part]) -> Iterator[type[Part]]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


def _from_json(data: Any, depth: int = 0) -> Any:
    if depth > MAX_NESTING:
        raise RegardError(f"A description is nested past the limit of {MAX_NESTING} levels.")
    if isinstance(data, list):
        return tuple(_from_json(item, depth + 1) for item in data)
    if not isinstance(data, dict):
        return data
    name = data.get("type")
    kind = next((kind for kind in _descendants(Part) if kind.__name__ == name), None)
    if kind is None:
        raise RegardError(f"No part is called {name!r}. Import the code that defines it, or upgrade Regard.")
    try:
        return kind(**{field: _from_json(value, depth + 1) for field, value in data.items() if field != "type"})
    except TypeError as error:
        raise RegardError(f"The fields of a {name} are wrong: {error}.") from None
