"""Makes each input into windows that the model can read whole, and averages their results."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from regard import nn, spec
from regard.data.batches import batches
from regard.data.words import check_text
from regard.engine.crews import side_by_side
from regard.engine.passes import Signal
from regard.errors import RegardError
from regard.tasks.runtime import Runtime

if TYPE_CHECKING:
    from regard.data.images import Source

Vectors = NDArray[np.float32]

MOST_DECODERS = 8  # each may hold a large image


class Window(NamedTuple):
    tokens: list[int]  # with the control tokens that frame them; or a `Signal`
    weight: int = 1  # in its input's mean
    types: list[int] | None = None


def even_slices(length: int, room: int, truncate: bool = False) -> list[slice]:
    """The fewest even pieces of at most `room`; or with `truncate`, just the first `room`."""
    if length <= room or truncate:
        return [slice(0, min(length, room))]
    count = -(-length // room)
    return [slice(*ends) for ends in itertools.pairwise(length * part // count for part in range(count + 1))]


class Reader:
    def __init__(self, runtime: Runtime, truncate: bool = False, limit: int | None = None, prefix: str = "") -> None:
        """The `prefix` starts every window of a text."""
        self._runtime, self._truncate, self._prefix = runtime, truncate, prefix
        context = (runtime.spec.encoder or runtime.spec.last_stack).context
        self._limit = min(context, limit or context)

    def read(self, items: Iterable[Any], pairs: bool = False) -> Iterator[list[Window] | RegardError]:
        """Each item's windows. An image that cannot be read gives an error in its place, and costs no other."""
        runtime = self._runtime

        def way_of(item: object) -> Callable[[Iterable[Any]], Iterator[list[Window] | RegardError]]:
            if isinstance(item, str) and runtime.reads_text:
                return self._texts
            if pairs and runtime.reads_text and isinstance(item, tuple | list) and len(item) == 2:
                return self.pairs
            if isinstance(item, os.PathLike) and isinstance(runtime.spec.inputs, spec.Patches):
                return self._files
            return self._signals

        for way, run in itertools.groupby(items, way_of):
            yield from way(run)

    def _texts(self, texts: Iterable[str]) -> Iterator[list[Window]]:
        before, after = self._runtime.tokenizer.frame
        if self._prefix:  # a space at its end becomes part of the text's first token
            before = before + next(self._runtime.tokenise([self._prefix.rstrip(" ")], framed=False))
            if len(before) + len(after) >= self._limit:
                raise RegardError(f"The prefix leaves no room for a text in this model's {self._limit:,} tokens.")
            texts = (self._prefix + text for text in texts)
        room = max(1, self._limit - len(before) - len(after))
        for tokens in self._runtime.tokenise(texts):
            if not tokens:
                raise RegardError("An empty text has no tokens for this model to read. Leave it out.")
            if len(tokens) <= self._limit:
                yield [Window(tokens)]
                continue
            inside = tokens[len(before) : len(tokens) - len(after)]
            pieces = (inside[piece] for piece in even_slices(len(inside), room, self._truncate))
            yield [Window(tokens[: len(before)] + piece + after, len(piece)) for piece in pieces]

    def pairs(self, pairs: Iterable[Sequence[str]]) -> Iterator[list[Window]]:
        sides = self._runtime.tokenise((check_text(text) for pair in pairs for text in pair), framed=False)
        return (self.pair(first, next(sides)) for first in sides)

    def pair(self, first: list[int], second: list[int]) -> list[Window]:
        """The shorter text is whole in every window, if it needs no more than half of one."""
        frame, stack = self._runtime.tokenizer.pair_frame, self._runtime.spec.encoder or self._runtime.spec.last_stack
        room = max(2, self._limit - len(frame) + 2)
        first_room = max(room // 2, room - len(second))
        firsts = even_slices(len(first), first_room, self._truncate)
        seconds = even_slices(len(second), room - min(len(first), first_room), self._truncate)
        count, windows = max(len(firsts), len(seconds)), []
        for index in range(count):
            texts = iter([first[firsts[index * len(firsts) // count]], second[seconds[index * len(seconds) // count]]])
            parts = [(next(texts) if token is None else [token], kind) for token, kind in frame]
            tokens = [token for part, _ in parts for token in part]
            if not tokens:
                raise RegardError("Two empty texts have no tokens for this model to read. Leave them out.")
            types = [min(kind, max(0, stack.token_types - 1)) for part, kind in parts for _ in part]
            windows.append(Window(tokens, len(tokens), types))
        return windows

    def _files(self, paths: Iterable[os.PathLike[str]]) -> Iterator[list[Window] | RegardError]:
        """Decoding a photograph can take as long as the model does, so it too uses every thread."""
        threads = min(self._runtime.engine.weights.threads, MOST_DECODERS)
        for batch in batches(paths, 8 * threads):
            yield from list(side_by_side(threads, lambda _, path: self._image(path), batch))

    def _signals(self, items: Iterable[Any]) -> Iterator[list[Window] | RegardError]:
        kind = self._runtime.spec.inputs
        for item in items:
            if isinstance(item, Signal | RegardError):  # read already
                yield item if isinstance(item, RegardError) else [Window(item)]
            elif isinstance(kind, spec.Patches):
                yield self._image(item)
            elif kind and isinstance(item, np.ndarray | torch.Tensor | list):
                values = _numbers(item)
                pieces = even_slices(len(values), self._limit, self._truncate)
                yield [Window(signal_of(self._runtime, values[at]), at.stop - at.start) for at in pieces]
            else:
                raise self._misfit(item)

    def _image(self, item: Any) -> list[Window] | RegardError:
        from regard.data.images import is_image

        if not is_image(item):
            raise self._misfit(item)
        outcome = image_signal(self._runtime, item)
        return outcome if isinstance(outcome, RegardError) else [Window(outcome)]

    def _misfit(self, item: object) -> RegardError:
        hint = " A str is always text: give a file as a Path." if isinstance(item, str) else ""
        shown = os.fspath(item) if isinstance(item, os.PathLike) else repr(item)[:60]
        return RegardError(f"This model reads {self._runtime.reads}, but got {type(item).__name__}: {shown}.{hint}")


def _numbers(item: Any) -> Vectors:
    try:
        values = np.asarray(item.detach().cpu() if isinstance(item, torch.Tensor) else item, np.float32)
    except ValueError, TypeError:
        raise RegardError(f"Expected a sequence of numeric vectors, but got {repr(item)[:60]}.") from None
    if not values.ndim or not np.isfinite(values).all():
        raise RegardError("An input must be a sequence of vectors, with no NaN or infinity. Fill in missing values.")
    return values


def signal_of(runtime: Runtime, values: Vectors) -> Signal:
    tower: nn.Transformer = runtime.engine.module.partner or runtime.engine.module
    assert tower.encoder and tower.encoder.inputs
    return Signal(tower.encoder.inputs, values)


def image_signal(
    runtime: Runtime, source: Source, name: str | None = None, most_pixels: int | None = None
) -> Signal | RegardError:
    from regard.data import images

    patches, picture = runtime.spec.inputs, runtime.usage.picture
    assert isinstance(patches, spec.Patches)
    try:
        pixels = images.read_pixels(source, patches, picture, name, most_pixels)
    except RegardError as error:
        return RegardError(str(error))  # without the traceback, which holds the decoded image
    return signal_of(runtime, images.normalised(pixels, picture))


def averaged(
    inputs: Iterable[list[Window] | RegardError], run: Callable[[Iterator[Window]], Iterable[Vectors]]
) -> Iterator[Vectors | RegardError]:
    """Blocks with a row for each input: the mean of those that `run` gives for its windows. Errors keep their turn."""
    waiting: deque[list[int] | RegardError] = deque()  # the weights of each input's windows
    rows: deque[Vectors] = deque()

    def windows() -> Iterator[Window]:
        for each in inputs:
            if isinstance(each, RegardError):
                waiting.append(each)
            else:
                waiting.append([window.weight for window in each])
                yield from each

    def finished() -> Iterator[Vectors | RegardError]:
        while waiting and (isinstance(waiting[0], RegardError) or len(waiting[0]) <= len(rows)):
            weights = waiting.popleft()
            if isinstance(weights, RegardError):
                yield weights
            elif len(weights) == 1:
                yield rows.popleft()
            else:
                yield np.average([rows.popleft() for _ in weights], 0, weights).astype(np.float32)

    for block in itertools.chain(run(windows()), [np.empty(0, np.float32)]):
        rows.extend(block)
        for is_error, group in itertools.groupby(finished(), lambda outcome: isinstance(outcome, RegardError)):
            outcomes = list(group)
            yield from outcomes if is_error else [np.array(outcomes)]
