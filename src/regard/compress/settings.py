"""What a user asks of `compress`."""

from typing import Annotated, Literal

from pydantic import Field

from regard.errors import RegardError
from regard.ops.rounded import Rounding
from regard.spec.part import Count, Index, Number, Part, Positive

StackName = Literal["encoder", "decoder"]
Teaching = Literal["probabilities", "translations"]
Share = Annotated[Number, Field(ge=0, lt=1)]


class Settings(Part):
    heads: Share
    units: Share
    layers: Index
    vocabulary: Count | None
    shortlist: Count | None
    stack: StackName | None
    names_heads: bool
    has_student: bool
    distil: Teaching
    epochs: Annotated[Number, Field(ge=0, le=10_000)]
    rate: Annotated[Positive, Field(le=1)] | None
    precision: Rounding | None
    seed: Index

    @property
    def shares(self) -> dict[str, float]:
        return {"heads": self.heads, "units": self.units}

    @property
    def prunes(self) -> bool:
        return bool(self.heads or self.units or self.layers)

    @property
    def trims(self) -> bool:
        return bool(self.vocabulary or self.shortlist)

    @property
    def trains(self) -> bool:
        return bool(self.epochs) and (self.prunes or self.has_student)

    @property
    def needs_text(self) -> bool:
        return self.prunes or self.has_student or self.trims

    def check(self) -> None:
        if not (self.needs_text or self.names_heads or self.precision):
            raise RegardError(
                "Say what to do: give heads, units, layers, remove, vocabulary, shortlist, student or precision."
            )
        if self.has_student and (self.prunes or self.trims or self.stack):
            raise RegardError("A student is trained as it is. To prune it too, compress the result.")
        if self.has_student and not self.epochs:
            raise RegardError("A student learns nothing in 0 epochs. Give more.")
