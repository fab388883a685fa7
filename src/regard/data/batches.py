"""Cuts a stream into batches without reading ahead more than one."""

from collections.abc import Callable, Iterable, Iterator


def batches[Item](
    items: Iterable[Item], budget: int, size: Callable[[Item], int] = lambda _: 1
) -> Iterator[list[Item]]:
    """Runs of items whose sizes add up to at most `budget`. An item over the budget goes alone."""
    batch, total = list[Item](), 0
    for item in items:
        if batch and total + size(item) > budget:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size(item)
    if batch:
        yield batch
