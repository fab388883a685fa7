"""/v1/completions and /v1/chat/completions, which differ only in their prompts and in how an answer is worded."""

import time
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import NamedTuple

from regard.server import bodies, lengths
from regard.server.choices import Choice, Delta, Rated, Written, longest_prompt, plan
from regard.server.driver import Follower
from regard.server.exchange import Answer, Exchange, Json
from regard.server.refusals import Refusal

COMPLETION_TOKENS = 16  # the published default. A chat has none


class _Wording(NamedTuple):
    id_prefix: str
    whole_kind: str
    chunk_kind: str
    whole: Callable[[Delta], Json]
    chunk: Callable[[Delta], Json]
    opening: Json | None  # what a stream says of each choice before its first token


def _shown(spelt: bytes) -> str:
    try:
        return spelt.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)


def _text_logprobs(tokens: Sequence[Written]) -> Json:
    return {
        "tokens": [_shown(token.spelt) for token, _, _ in tokens],
        "token_logprobs": [token.logprob for token, _, _ in tokens],
        "top_logprobs": [{_shown(spelt): value for spelt, value in [*rivals, token]} for token, _, rivals in tokens],
        "text_offset": [offset for _, offset, _ in tokens],
    }


def _chat_logprobs(tokens: Sequence[Written]) -> Json:
    def entry(rated: Rated) -> Json:
        return {"token": _shown(rated.spelt), "logprob": rated.logprob, "bytes": list(rated.spelt)}

    content = [entry(token) | {"top_logprobs": list(map(entry, rivals))} for token, _, rivals in tokens]
    return {"content": content, "refusal": None}


def _choice(delta: Delta, content: Json, listing: Callable[[Sequence[Written]], Json]) -> Json:
    logprobs = None if delta.tokens is None else listing(delta.tokens)
    return {"index": delta.choice, **content, "logprobs": logprobs, "finish_reason": delta.finish_reason}


def _text(delta: Delta) -> Json:
    return _choice(delta, {"text": delta.text}, _text_logprobs)


def _message(delta: Delta) -> Json:
    return _choice(delta, {"message": {"role": "assistant", "content": delta.text, "refusal": None}}, _chat_logprobs)


def _message_part(delta: Delta) -> Json:
    return _choice(delta, {"delta": {"content": delta.text} if delta.text else {}}, _chat_logprobs)


_TEXT = _Wording("cmpl", "text_completion", "text_completion", _text, _text, None)
_CHAT = _Wording(
    "chatcmpl",
    "chat.completion",
    "chat.completion.chunk",
    _message,
    _message_part,
    {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None},
)


async def complete(exchange: Exchange, body: bodies.Completion) -> Answer:
    served = exchange.served

    def prompts() -> list[list[int]]:
        return lengths.tokenised(served.runtime, body.prompt, longest_prompt(served), "prompt", control=True)

    max_tokens = body.max_tokens or max(COMPLETION_TOKENS, body.min_tokens or 0)
    return await _Reply(exchange, body, _TEXT).start(prompts, max_tokens, body.logprobs)


async def chat(exchange: Exchange, body: bodies.Chat) -> Answer:
    if body.top_logprobs and not body.logprobs:
        raise Refusal("top_logprobs needs logprobs to be true.", param="top_logprobs")
    if body.max_tokens and body.max_completion_tokens not in (None, body.max_tokens):
        raise Refusal("max_tokens and max_completion_tokens disagree. Give one of them.", param="max_tokens")

    def prompts() -> list[list[int]]:
        return [lengths.chat_tokens(exchange.served.runtime, body.messages, longest_prompt(exchange.served))]

    rivals = (body.top_logprobs or 0) if body.logprobs else None
    return await _Reply(exchange, body, _CHAT).start(prompts, body.max_completion_tokens or body.max_tokens, rivals)


class _Reply:
    def __init__(self, exchange: Exchange, body: bodies.Generate, wording: _Wording) -> None:
        if body.stream_options and not body.stream:
            raise Refusal("stream_options needs stream to be true.", param="stream_options")
        self._exchange, self._body, self._wording = exchange, body, wording
        self._head = {
            "id": f"{wording.id_prefix}-{uuid.uuid4().hex}",
            "object": wording.chunk_kind if body.stream else wording.whole_kind,
            "created": int(time.time()),
            "model": exchange.served.name,
        }
        self._choices: list[Choice] = []
        self._prompt_tokens = 0

    async def start(self, prompts: Callable[[], list[list[int]]], max_tokens: int | None, rivals: int | None) -> Answer:
        """All that can be refused is refused here, while the status can still say so."""
        exchange, body = self._exchange, self._body

        def submit() -> Follower:
            assert exchange.served.driver
            sequences = prompts()
            self._prompt_tokens = sum(map(len, sequences))
            self._choices = plan(exchange.served, exchange.caller, body, sequences, max_tokens, rivals)
            return exchange.served.driver.follow(list(dict.fromkeys(c.job for c in self._choices)), body.stream)

        follower = await exchange.in_thread(submit)
        if body.stream:
            return self._chunks(follower)
        await follower.news.wait()
        return self._whole() if rivals is None else await exchange.in_thread(self._whole)

    def _whole(self) -> Json:
        deltas = filter(None, map(Choice.take, self._choices))
        return self._head | {"choices": list(map(self._wording.whole, deltas)), "usage": self._usage()}

    def _usage(self) -> Json:
        return self._exchange.usage(self._prompt_tokens, sum(choice.written for choice in self._choices))

    async def _chunks(self, follower: Follower) -> AsyncGenerator[Json]:
        exchange, wording, unfinished = self._exchange, self._wording, self._choices
        with_usage = bool(self._body.stream_options and self._body.stream_options.include_usage)
        head = self._head | ({"usage": None} if with_usage else {})
        await follower.news.wait()
        exchange.service.metrics.first_token.labels(exchange.served.name).observe(time.perf_counter() - exchange.began)
        for choice in unfinished if wording.opening else ():
            yield head | {"choices": [{"index": choice.index, **(wording.opening or {})}]}
        while unfinished:
            await follower.news.wait()
            follower.news.clear()
            for delta in filter(None, map(Choice.take, unfinished)):
                if delta.text or delta.tokens:
                    yield head | {"choices": [wording.chunk(delta._replace(finish_reason=None))]}
                if delta.finish_reason:  # in a chunk of its own, since some clients read no text from the last
                    yield head | {"choices": [wording.chunk(delta._replace(text="", tokens=None))]}
            unfinished = [choice for choice in unfinished if not choice.is_finished]
        usage = self._usage()
        if with_usage:
            yield head | {"choices": [], "usage": usage}
