"""Instruction tuning: conversations, of which only the replies are learnt."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from regard.data.headers import Column, folded
from regard.data.objects import stream_objects
from regard.data.records import Record, from_objects, kind_of, stream_records
from regard.data.words import check_text
from regard.errors import RegardError
from regard.model import Model
from regard.spec import Head, Spec, Usage
from regard.tasks.chat import chat_prompt
from regard.tasks.runtime import Runtime
from regard.training.corpus import Example
from regard.training.objectives.base import SAMPLE_TOKENS, SAMPLES, Objective, Verdict, end_token, spelt

PLAIN_TEMPLATE = (  # for a model that has none. It needs no new control token
    "{% for message in messages %}{{ message.role + ':\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\n\n' }}{% endfor %}"
    "{{ 'assistant:\n' if add_generation_prompt else '' }}"
)
_PROMPT = Column("prompt", ("prompt", "instruction", "question", "user", "input"))
_REPLY = Column("reply", ("response", "reply", "answer", "completion", "assistant", "output"))
_SYSTEM = Column("system message", ("system", "system_prompt"), is_optional=True)
_CONTEXT = Column("context", ("input", "context"), is_optional=True)  # as in Alpaca and Dolly
_FORMS = (_SYSTEM, _PROMPT, _CONTEXT, _REPLY), (_PROMPT, _REPLY)
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "developer": "system",
    "human": "user",
    "gpt": "assistant",  # OpenAI's other name, and ShareGPT's
}


class Chat(Objective):
    """A record's values are its messages, each a role and a content."""

    preset, frame = "tiny-decoder", "$A"

    def read(self, paths: Sequence[Path]) -> Iterator[Record]:
        path, recipe = paths[0], self.recipe
        if kind_of(path) != "json" or recipe.columns:
            return map(_exchange, stream_records(path, _FORMS, recipe.columns, recipe.encoding))
        objects = stream_objects(path, recipe.encoding)
        first = list(itertools.islice(objects, 1))
        if first and first[0][1].keys() & {"messages", "conversations"}:
            return (Record(line, _messages(values, line, path)) for line, values in itertools.chain(first, objects))
        return map(_exchange, from_objects(path, itertools.chain(first, objects), _FORMS))

    def texts(self, record: Record) -> Sequence[str]:
        return [content for role, content in record.values if content or role != "system"]

    def identity(self, record: Record) -> Sequence[str]:
        return [" ".join(content for role, content in record.values if role == "user")]

    def spec_from(self, spec: Spec, usage: Usage, labels: tuple[str, ...]) -> Spec:
        return self.with_head(spec, "decoder-only", Head())

    def usage_from(self, runtime: Runtime) -> Usage:
        if runtime.usage.chat_template:
            return runtime.usage
        tokens = dict(runtime.usage.template_tokens) | {"eos_token": spelt(runtime, [end_token(runtime)])}
        return replace(runtime.usage, chat_template=PLAIN_TEMPLATE, template_tokens=tuple(tokens.items()))

    def encode(self, runtime: Runtime, records: Sequence[Record]) -> Iterator[tuple[int, Example]]:
        """Each reply follows the very tokens that serving would give the model.

        A conversation is one example, unless its template rewrites earlier turns.
        """
        for line, turns in records:
            messages, seen, marked = _as_dicts(turns), list[int](), list[int]()
            for turn in (turn for turn in range(1, len(turns)) if turns[turn][0] == "assistant"):
                prompt = chat_prompt(runtime, messages[:turn])
                if prompt[: len(seen)] != seen:
                    yield line, Example(marked)
                    marked = []
                reply = _reply(runtime, prompt, messages[: turn + 1])
                seen, marked = prompt + reply, marked + [~token for token in prompt[len(marked) :]] + reply
            yield line, Example(marked)

    def judge(self, model: Model, records: Sequence[Record], examples: Sequence[Example]) -> Verdict:
        samples = []
        for _, turns in records[:SAMPLES]:
            asked = turns[: next(turn for turn in range(1, len(turns)) if turns[turn][0] == "assistant")]
            samples.append(f"{asked[-1][1]}  ->  {model.chat(_as_dicts(asked), max_tokens=SAMPLE_TOKENS, seed=0).text}")
        return Verdict({}, samples)


def _as_dicts(turns: Sequence[Sequence[str]]) -> list[dict[str, str]]:
    return [{"role": role, "content": content} for role, content in turns]


def _reply(runtime: Runtime, prompt: list[int], messages: list[dict[str, str]]) -> list[int]:
    """The last message's tokens, up to the one that stops generation."""
    whole = chat_prompt(runtime, messages, invites_reply=False)
    if whole[: len(prompt)] == prompt:
        reply = whole[len(prompt) :]
    else:  # the reply's first characters would merge with the prompt's last
        reply = next(runtime.tokenise([messages[-1]["content"]], framed=False))
    ends = [place for place, token in enumerate(reply) if token in runtime.usage.end_tokens]
    return reply[: ends[0] + 1] if ends else [*reply, end_token(runtime)]


def _exchange(record: Record) -> Record:
    line, values = record
    system, prompt, context, reply = values if len(values) == 4 else ("", values[0], "", values[1])
    turns = ("system", system), ("user", "\n\n".join(filter(None, (prompt, context)))), ("assistant", reply)
    return Record(line, turns if system else turns[1:])


def _messages(values: dict[str, Any], line: int, path: Path) -> tuple[tuple[str, str], ...]:
    """From OpenAI's layout or ShareGPT's."""
    listed, turns, place = values.get("messages", values.get("conversations")), [], f"Line {line} of {path}"
    for number, message in enumerate(listed if isinstance(listed, list) else (), 1):
        fields = {folded(key): value for key, value in message.items()} if isinstance(message, dict) else {}
        role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
        if not (isinstance(role, str) and isinstance(content, str)):
            raise RegardError(f'{place} needs a "role" and a "content" that are text in its message {number}.')
        if folded(role) not in _ROLES:
            raise RegardError(f"{place} has the role {role[:60]!r}. The roles are: {', '.join(_ROLES)}.")
        turns.append((_ROLES[folded(role)], check_text(content, place)))
    if not any(role == "assistant" for role, _ in turns[1:]):
        raise RegardError(f'{place} needs "messages", with one after the first from "assistant".')
    return tuple(turns)
