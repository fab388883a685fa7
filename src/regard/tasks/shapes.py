"""Tasks answer in the shape that they are asked in: one result, a list, or an iterator."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from regard.errors import RegardError


class Incomplete(RegardError):
    """Some files of a list were refused. `results` has the others' in their places, and None where `errors` says."""

    def __init__(self, outcomes: Sequence[Any]) -> None:
        super().__init__(outcomes)
        self.errors = {at: outcome for at, outcome in enumerate(outcomes) if isinstance(outcome, RegardError)}
        self.results = [None if at in self.errors else outcome for at, outcome in enumerate(outcomes)]

    def __str__(self) -> str:
        first = " ".join(map(str, list(self.errors.values())[:5]))
        kept = f"{len(self.results) - len(self.errors):,} of {len(self.results):,}"
        return f"{first} This error's `results` has the other results ({kept}), and `errors` each refusal."


def is_single(inputs: object, dimensions: int | None = None) -> bool:
    """Whether this is one input, and not a collection. `dimensions` are those of one, where it is not token ids."""
    if isinstance(inputs, np.ndarray | torch.Tensor):
        is_numeric = isinstance(inputs, torch.Tensor) or inputs.dtype.kind in ("iuf" if dimensions else "iu")
        return inputs.ndim == 0 or (is_numeric and inputs.ndim <= (dimensions or 1))
    if isinstance(inputs, str) or not isinstance(inputs, Iterable):
        return True
    return isinstance(inputs, Sequence) and any(isinstance(x, int | np.integer) for x in inputs[:1])


def each_of(inputs: Any, dimensions: int | None = None) -> Iterable[Any]:
    if inputs is None or isinstance(inputs, bytes | dict | int | float):
        raise RegardError(f"Expected an input or a list of inputs, but got {type(inputs).__name__}.")
    return [inputs] if is_single(inputs, dimensions) else inputs


def in_kind[Result](
    inputs: Any, task: Callable[[Iterable[Any]], Iterator[Result]]
) -> Result | list[Result] | Iterator[Result]:
    results = task(each_of(inputs))
    if isinstance(inputs, Iterator):
        return results
    listed = list(results)
    return listed[0] if is_single(inputs) else listed


def accepted[Result](outcome: Result | RegardError) -> Result:
    if isinstance(outcome, RegardError):
        raise outcome
    return outcome


def in_kind_with_refusals[Result](
    inputs: Any, task: Callable[[Iterable[Any]], Iterator[Result | RegardError]], dimensions: int | None
) -> Result | list[Result] | Iterator[Result]:
    """For a task that gives an error in the place of a file that it cannot read. An iterator goes on after one."""
    outcomes = task(each_of(inputs, dimensions))
    if isinstance(inputs, Iterator):
        return map(accepted, outcomes)  # a generator would end at the first error
    listed = list(outcomes)
    if is_single(inputs, dimensions):
        return accepted(listed[0])
    if any(isinstance(outcome, RegardError) for outcome in listed):
        raise Incomplete(listed)
    return [outcome for outcome in listed if not isinstance(outcome, RegardError)]
