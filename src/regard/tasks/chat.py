"""Turns a conversation into a prompt, through the checkpoint's own template."""

import datetime
import functools
import json
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2.sandbox

from regard.data.words import check_text
from regard.errors import RegardError
from regard.tasks.runtime import Runtime

Messages = Sequence[Mapping[str, str]]


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(16)
def _compiled(template: str) -> jinja2.Template:
    """A template comes with the checkpoint, so it runs in a sandbox. The helpers are those that templates expect."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals |= {"raise_exception": _refuse, "tools": None, "documents": None}
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return environment.from_string(re.sub(r"{%(-?)\s*(?:end)?generation\s*(-?)%}", r"{#\1 \2#}", template))


def chat_prompt(runtime: Runtime, messages: Messages | str, invites_reply: bool = True) -> list[int]:
    """Control tokens come from the template alone: it adds the start token, and a message cannot spell one."""
    runtime.require("chat")
    controls, stand_in, spelt = runtime.tokenizer.control_pattern, uuid.uuid4().hex, list[str]()

    def hide(match: re.Match[str]) -> str:
        spelt.append(match[0])
        return f"{stand_in}{len(spelt) - 1}_"

    hidden = [{key: controls.sub(hide, message[key]) for key in ("role", "content")} for message in _checked(messages)]
    try:
        text = _compiled(runtime.usage.chat_template or "").render(
            dict(runtime.usage.template_tokens), messages=hidden, add_generation_prompt=invites_reply
        )
    except (jinja2.TemplateError, TypeError, OverflowError) as error:
        raise RegardError(f"The model's chat template cannot render these messages: {error}") from None
    runtime.plausible(text)
    if not spelt:
        return next(runtime.tokenise([text], framed=False, control=True))
    tokens = []
    for index, part in enumerate(re.split(f"({controls.pattern})", text)):  # text and control tokens alternate
        part = re.sub(rf"{stand_in}(\d+)_", lambda match: spelt[int(match[1])], part)
        tokens += next(runtime.tokenise([part], framed=False, control=index % 2 == 1))
    return tokens


def _checked(messages: Any) -> Messages:
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    if not isinstance(messages, Sequence) or not messages:
        raise RegardError('A conversation is a list of messages, such as [{"role": "user", "content": "Hello"}].')
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or set(message) != {"role", "content"}:
            raise RegardError(f'Message {number} must have a "role" and a "content", and nothing else.')
        check_text(message["role"])
        check_text(message["content"])
    return messages
