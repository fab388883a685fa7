"""Raw generation: prompts in, continuations out."""

import functools
import itertools
import math
import random
import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from regard.data.tokenizer import Tokenizer
from regard.engine.search import Hypothesis, Request
from regard.errors import RegardError
from regard.spec import Decoding
from regard.spec.usage import DEFAULT_MAX_TOKENS
from regard.tasks.languages import sides
from regard.tasks.require import Required, constrained, unmet
from regard.tasks.runtime import Runtime

Prompt = str | Sequence[int]


@dataclass(frozen=True)
class Output:
    """What a model wrote for one prompt."""

    text: str
    tokens: list[int]  # the new ones, with the end token if one was written
    finish_reason: str  # "stop" at an end token or a stop string, "length" at max_tokens or the end of the context
    score: float | None = None  # of a beam, after the length penalty; else the sum of `logprobs`, if asked for
    logprobs: list[float] | None = None  # by token, if asked for
    prompt_tokens: int = 0
    alternatives: tuple[Output, ...] = ()  # the other n - 1
    unmet: tuple[str, ...] = ()  # the required phrases that are not in the text, each by its first form
    confidence: float = 1.0  # the geometric mean of the tokens' probabilities


class Generation:
    """One call's settings: turns prompts into requests, and their results into outputs."""

    def __init__(self, runtime: Runtime, decoding: Decoding, ability: str = "generate") -> None:
        runtime.require(ability)
        runtime = sides(runtime)[1]  # phrases to ban or require are spelt as the model writes them
        self._runtime, self._tokenizer = runtime, runtime.optional_tokenizer
        last = () if decoding.last_token is None else (decoding.last_token,)
        for tokens in (
            *decoding.banned_tokens,
            *decoding.opening,
            decoding.banned_first,
            last,
            runtime.usage.end_tokens,
        ):
            runtime.ids(tokens)
        if decoding.ban:
            decoding = replace(decoding, banned_tokens=decoding.banned_tokens + self._spellings(decoding.ban))
        self.decoding = decoding
        self._stops = functools.partial(_ends_in_stop, runtime.tokenizer, decoding.stop) if decoding.stop else None

    def _spellings(self, phrases: Sequence[str]) -> tuple[tuple[int, ...], ...]:
        """The tokens of each phrase, as it is written after a space and as it is at the start of a text."""
        texts = [text for phrase in phrases for text in (" " + phrase.lstrip(" "), phrase)]
        return tuple(dict.fromkeys(tuple(ids) for ids in self._runtime.tokenise(texts, framed=False) if ids))

    def request(
        self, tokens: list[int], max_tokens: int | None = None, require: Required = (), sample: int = 0
    ) -> Request:
        spec, usage, decoding = self._runtime.spec, self._runtime.usage, self.decoding
        start = [] if usage.start_token is None else self._runtime.ids([usage.start_token])
        prompt, source = (start or [0], tokens) if spec.encoder else (tokens or start, None)
        if not prompt or source == []:
            raise RegardError("The prompt is empty, and this model has no start token to begin from.")
        (spec.encoder or spec.last_stack).check_length(len(tokens), "A prompt")
        wanted = max_tokens or decoding.max_tokens or max(DEFAULT_MAX_TOKENS, decoding.min_tokens)
        room = spec.last_stack.context - len(prompt) + 1  # the last token is written but never read
        seed = 0
        if decoding.temperature:
            seed = (
                secrets.randbits(64)
                if decoding.seed is None
                else random.Random(f"{decoding.seed} {sample}").getrandbits(64)
            )
        request = Request(prompt, source, decoding, min(wanted, room), usage.end_tokens, seed, self._stops)
        return constrained(request, require, self._runtime) if require or decoding.require else request

    def run(self, prompts: Iterable[tuple[list[int], int | None, Required]]) -> Iterator[Output]:
        """An output for each prompt, which comes with its own limit on new tokens, or None, and required phrases."""
        samples = self.decoding.n if self.decoding.temperature else 1
        requests, asked = itertools.tee(
            self.request(*prompt, sample) for prompt in prompts for sample in range(samples)
        )
        results = zip(self._runtime.engine.generate(requests), asked, strict=True)
        while group := list(itertools.islice(results, samples)):
            yield self.output(group[0][1], [hypothesis for found, _ in group for hypothesis in found])

    def output(self, request: Request, hypotheses: Sequence[Hypothesis]) -> Output:
        outputs = (self._single(request, hypothesis) for hypothesis in hypotheses)
        best, *others = itertools.islice(_distinct(outputs) if request.phrases else outputs, self.decoding.n)
        return replace(best, alternatives=tuple(others)) if others else best

    def _single(self, request: Request, hypothesis: Hypothesis) -> Output:
        tokens, text = hypothesis.tokens, ""
        if self._tokenizer:
            text = self._tokenizer.decode(tokens[:-1] if tokens[-1] in request.end_tokens else tokens, request.prompt)
        logprobs = hypothesis.logprobs if self.decoding.logprobs else None
        text, length = _before_stop(text, self.decoding.stop), len(request.source or request.prompt)
        score = hypothesis.score if self.decoding.logprobs or self.decoding.beams > 1 or request.phrases else None
        missing, confidence = unmet(request.decoding.require, text), math.exp(sum(hypothesis.logprobs) / len(tokens))
        was_forced = tokens[-1] == self.decoding.last_token and len(tokens) == request.max_tokens
        reason = "length" if was_forced else hypothesis.finish_reason
        return Output(text, tokens, reason, score, logprobs, length, (), missing, confidence)


def _distinct(outputs: Iterable[Output]) -> Iterator[Output]:
    """A required phrase can be spelt with different tokens, so two beams may hold one text."""
    seen = set[str]()
    for output in outputs:
        if output.text not in seen:
            seen.add(output.text)
            yield output


def _ends_in_stop(tokenizer: Tokenizer, stops: Sequence[str], tokens: Sequence[int]) -> bool:
    reach = max(len(stop.encode()) for stop in stops) + 4  # a token is at least a byte; a few more give context
    text = tokenizer.decode(tokens[-reach:]).strip("\N{REPLACEMENT CHARACTER}")  # either end may be part of a character
    return any(stop in text for stop in stops)


def _before_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


def generate(runtime: Runtime, prompts: Iterable[Prompt], decoding: Decoding) -> Iterator[Output]:
    """This is the raw call, so a prompt may spell control tokens, as one from a template does."""
    tokenised = runtime.tokenise(map(runtime.plausible, prompts), control=True)
    return Generation(runtime, decoding).run((tokens, None, ()) for tokens in tokenised)
