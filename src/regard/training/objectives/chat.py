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
_CONVERSATION = "messages", "conversations", "conversation"
_UNTAUGHT = "tools", "functions", "history", "tool_calls", "function_call", "reasoning_content", "thinking"
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "developer": "system",
    "human": "user",
    "gpt": "assistant",  # OpenAI's other name, and ShareGPT's
}

type Turn = tuple[str, str, bool]


class Chat(Objective):
    """A record's values are its messages, each a role, a content and whether it is learnt."""

    preset, frame = "tiny-decoder", "$A"

    def read(self, paths: Sequence[Path]) -> Iterator[Record]:
        path, recipe = paths[0], self.recipe
        if kind_of(path) != "json" or recipe.columns:
            return map(_exchange, stream_records(path, _FORMS, recipe.columns, recipe.encoding))
        objects = ((line, _plain(values, line, path)) for line, values in stream_objects(path, recipe.encoding))
        first = list(itertools.islice(objects, 1))
        if first and first[0][1].keys() & _CONVERSATION:
            return (Record(line, _messages(values, line, path)) for line, values in itertools.chain(first, objects))
        return map(_exchange, from_objects(path, itertools.chain(first, objects), _FORMS))

    def texts(self, record: Record) -> Sequence[str]:
        return [content for role, content, _ in record.values if content or role != "system"]

    def identity(self, record: Record) -> Sequence[str]:
        return [" ".join(content for role, content, _ in record.values if role == "user")]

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
            for turn in _replies(turns):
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
            asked = turns[: _replies(turns)[0]]
            samples.append(f"{asked[-1][1]}  ->  {model.chat(_as_dicts(asked), max_tokens=SAMPLE_TOKENS, seed=0).text}")
        return Verdict({}, samples)


def _as_dicts(turns: Sequence[Turn]) -> list[dict[str, str]]:
    return [{"role": role, "content": content} for role, content, _ in turns]


def _replies(turns: Sequence[Turn]) -> list[int]:
    return [place for place, (_, _, is_learnt) in enumerate(turns) if place and is_learnt]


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
    asked = "\n\n".join(filter(None, (prompt, context)))
    turns = ("system", system, False), ("user", asked, False), ("assistant", reply, True)
    return Record(line, turns if system else turns[1:])


def _plain(fields: dict[str, Any], line: int, path: Path) -> dict[str, Any]:
    """Without what these fields hold, a model would learn replies to what it has not seen."""
    if names := [name for name in _UNTAUGHT if fields.get(folded(name)) not in (None, "", "[]", [])]:
        raise RegardError(
            f"Line {line} of {path} has {names[0]!r}, which training cannot use. Write it into a message's content, "
            "or take it out."
        )
    return fields


def _messages(values: dict[str, Any], line: int, path: Path) -> tuple[Turn, ...]:
    """From OpenAI's layout or ShareGPT's."""
    listed = next((values[key] for key in _CONVERSATION if key in values), None)
    turns, place = list[Turn](), f"Line {line} of {path}"
    for number, message in enumerate(listed if isinstance(listed, list) else (), 1):
        fields = {folded(key): value for key, value in message.items()} if isinstance(message, dict) else {}
        _plain(fields, line, path)
        role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
        if not (isinstance(role, str) and isinstance(content, str)):
            raise RegardError(f'{place} needs a "role" and a "content" that are text in its message {number}.')
        if folded(role) not in _ROLES:
            raise RegardError(f"{place} has the role {role[:60]!r}. The roles are: {', '.join(_ROLES)}.")
        role = _ROLES[folded(role)]
        turns.append((role, check_text(content, place), role == "assistant" and fields.get("weight") != 0))
    system = next(filter(None, (values.get(folded(name)) for name in _SYSTEM.names)), None)
    if system and ("system", system, False) not in turns:
        turns.insert(0, ("system", check_text(system, place), False))
    if not _replies(turns):
        raise RegardError(f'{place} needs "messages", with one after the first from "assistant" whose weight is not 0.')
    return tuple(turns)
