"""A generation's text in pieces, each as soon as nothing can change it."""

import contextlib
from collections.abc import Generator, Iterator

from regard.data.tokenizer import Tokenizer, undecided_from
from regard.engine.search import Hypothesis, Request
from regard.errors import RegardError
from regard.spec import Decoding
from regard.tasks.generate import Generation, Output, Prompt
from regard.tasks.runtime import Runtime


class Stream(Iterator[str]):
    """Pieces of text, in whole characters, that join to `output.text`. Closing or dropping it stops the work."""

    def __init__(self, runtime: Runtime, prompt: Prompt, decoding: Decoding) -> None:
        generation = Generation(runtime, decoding)
        if decoding.n > 1:
            raise RegardError("A stream is one text. Use `generate` for n outputs.")
        request = generation.request(next(runtime.tokenise([runtime.plausible(prompt)], control=True)))
        self._outputs: list[Output] = []
        self._pieces = _pieces(generation, runtime, runtime.tokenizer, request, self._outputs)

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        self._pieces.close()

    @property
    def output(self) -> Output | None:
        """The whole result, once the last piece has been taken."""
        return self._outputs[0] if self._outputs else None


class TextSoFar:
    """Turns tokens into text as they come, holding back whatever a later token or a stop string could change."""

    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        self._tokenizer, self._request = tokenizer, request
        self._context, self._unsettled = request.prompt, list[int]()
        self._taken = 0  # characters of the unsettled tokens' text
        self._held, self._sent = "", 0

    def add(self, token: int) -> str:
        """The text that this token makes certain, which may be none."""
        return "" if token in self._request.end_tokens else self.add_text(self._settle(token))

    def add_text(self, text: str) -> str:
        """The same, for a caller that can wait for tokens and so lets the tokenizer settle them."""
        stops, self._held = self._request.decoding.stop, self._held + text
        if any(stop in self._held for stop in stops):
            return ""  # the text ends here, and the whole output says exactly where
        cut = undecided_from(self._held, stops)
        piece, self._held, self._sent = self._held[:cut], self._held[cut:], self._sent + cut
        return piece

    def _settle(self, token: int) -> str:
        self._unsettled.append(token)
        settled = "".join(self._tokenizer.pieces(iter(self._unsettled), self._context))
        piece, self._taken = settled[self._taken :], len(settled)
        if settled and settled == self._tokenizer.decode(self._unsettled, self._context):
            self._context, self._unsettled, self._taken = self._unsettled, [], 0
        return piece

    def rest(self, output: Output) -> str:
        return output.text[self._sent :]


def _pieces(
    generation: Generation, runtime: Runtime, tokenizer: Tokenizer, request: Request, outputs: list[Output]
) -> Generator[str]:
    results, transcript = list[Hypothesis](), TextSoFar(tokenizer, request)
    with contextlib.closing(runtime.engine.stream(request, results)) as tokens:
        texts = tokenizer.pieces((token for token in tokens if token not in request.end_tokens), request.prompt)
        yield from filter(None, map(transcript.add_text, texts))
    outputs.append(generation.output(request, results))
    if rest := transcript.rest(outputs[0]):
        yield rest
