"""The texts that a request asks for: turns its options into jobs, and their progress into what is new in each."""

import codecs
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from regard.engine.jobs import Caller, Job
from regard.engine.search import Certain, Request
from regard.server import bodies, lengths, settings
from regard.server.refusals import Refusal
from regard.server.served import Served
from regard.server.spelling import bytes_of
from regard.spec import Decoding
from regard.tasks.generate import Generation
from regard.tasks.streaming import TextSoFar

_LEAST_LOGPROB = -9999.0  # stands for minus infinity, as in OpenAI's API


class Rated(NamedTuple):
    spelt: bytes
    logprob: float


class Written(NamedTuple):
    token: Rated
    offset: int  # in characters, from the start of the choice's text
    rivals: list[Rated]


class Delta(NamedTuple):
    choice: int
    text: str
    tokens: list[Written] | None  # if log-probabilities were asked for
    finish_reason: str | None


class Choice:
    def __init__(self, served: Served, generation: Generation, job: Job, rank: int, index: int) -> None:
        self.job, self.index, self.is_finished, self.written = job, index, False, 0
        self._tokenizer, self._generation, self._rank = served.tokenizer, generation, rank
        self._transcript = TextSoFar(served.tokenizer, job.request)
        self._offset, self._characters = 0, codecs.getincrementaldecoder("utf-8")("replace")

    def take(self) -> Delta | None:
        """What has become certain since the last call, if anything has."""
        if self.job.error:
            raise self.job.error
        search, request = self.job.search, self.job.request
        results = search.results  # read before the tokens, since the engine may be adding to them
        rank = min(self._rank, len(results) - 1) if results else self._rank
        fresh = search.certain(self.written, rank)
        tokens = self._rated(fresh) if request.decoding.logprobs else None
        self.written += len(fresh)
        if results:
            output, self.is_finished = self._generation.output(request, [results[rank]]), True
            return Delta(self.index, self._transcript.rest(output), tokens, output.finish_reason)
        text = "".join(self._transcript.add(certain.token) for certain in fresh)
        return Delta(self.index, text, tokens, None) if text or tokens else None

    def _rated(self, fresh: Sequence[Certain]) -> list[Written]:
        request, listed = self.job.request, []
        for place, (token, logprob, rivals) in enumerate(fresh, self.written):
            if token not in request.end_tokens:
                before = None if place else request.prompt
                chosen, *others = (
                    Rated(bytes_of(self._tokenizer, option, before), max(value, _LEAST_LOGPROB))
                    for option, value in [(token, logprob), *rivals]
                )
                listed.append(Written(chosen, self._offset, others))
                self._offset += len(self._characters.decode(chosen.spelt))
        return listed


def longest_prompt(served: Served) -> int:
    spec = served.runtime.spec
    return min(spec.encoder.context, settings.MAX_PASS_TOKENS) if spec.encoder else spec.last_stack.context


def plan(
    served: Served,
    caller: Caller,
    body: bodies.Generate,
    prompts: Sequence[list[int]],
    max_tokens: int | None,
    rivals: int | None,
) -> list[Choice]:
    """`n` choices for each prompt: separate samples, or the best beams of one search."""
    if len(prompts) * body.n > settings.MAX_INPUTS:
        raise Refusal(f"Prompts times n is over the limit of {settings.MAX_INPUTS:,}. Ask for fewer.", param="n")
    lengths.check_tokens(sum(map(len, prompts)) * body.n, settings.MAX_PROMPT_TOKENS, "n")
    generation, choices = Generation(served.runtime, _decoding(served, body, max_tokens, rivals)), list[Choice]()
    samples = body.n if generation.decoding.temperature else 1
    for tokens in prompts:
        for sample in range(samples):
            request = replace(generation.request(tokens, sample=sample), rivals=rivals or 0)
            job = Job(request if max_tokens else _with_all_the_room(served, request), caller)
            for rank in range(body.n // samples):
                choices.append(Choice(served, generation, job, rank, len(choices)))
    return choices


def _decoding(served: Served, body: bodies.Generate, max_tokens: int | None, rivals: int | None) -> Decoding:
    options = {name: getattr(body, name) for name in bodies.Sampling.model_fields}
    if body.top_p == 0:  # which the published range has, and leaves only the best token
        options |= {"top_p": 1.0, "top_k": 1}
    default = served.runtime.usage.decoding
    if body.n > default.beams and body.temperature is None and body.beams is None:
        options["temperature"] = default.temperature or 1.0  # greedy decoding has only one answer
    decoding = default.override(options | {"max_tokens": max_tokens, "logprobs": rivals is not None})
    if rivals and decoding.beams > 1:
        raise Refusal("Beam search does not list top log-probabilities. Set beams to 1.", param="top_logprobs")
    return decoding


def _with_all_the_room(served: Served, request: Request) -> Request:
    """With no limit given, a reply runs to its end: only the context and the cache bound it."""
    slots = served.runtime.engine.scheduler.most_slots(0 if request.source is None else len(request.source))
    in_cache = (slots - len(request.prompt)) // request.decoding.beams
    in_context = served.runtime.spec.last_stack.context - len(request.prompt) + 1
    return replace(request, max_tokens=max(1, min(in_cache, in_context)))
