"""`regard chat`."""

import contextlib
import io
import itertools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Option

from regard.cli import arguments
from regard.cli.generate import print_stream
from regard.cli.loading import load
from regard.cli.terminal import as_json, note
from regard.data.files import read_lines
from regard.errors import RegardError

if TYPE_CHECKING:
    from regard.spec import Options


def chat(
    model: arguments.ModelName,
    system: Annotated[str | None, Option(help="A system message to begin with.")] = None,
    max_tokens: arguments.MaxTokens = None,
    temperature: arguments.Temperature = None,
    top_k: arguments.TopK = None,
    top_p: arguments.TopP = None,
    min_p: arguments.MinP = None,
    seed: arguments.Seed = None,
    repetition_penalty: arguments.RepetitionPenalty = None,
    speculate: arguments.Speculate = None,
    precision: arguments.Precision = None,
    device: arguments.Device = None,
    threads: arguments.Threads = None,
    json: arguments.Json = False,
) -> None:
    """Talk with a model. Each line is a turn, /clear starts afresh, and Ctrl-D leaves."""
    options: Options = {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    options |= {"min_p": min_p, "seed": seed, "repetition_penalty": repetition_penalty, "speculate": speculate}
    loaded = load(model, precision, device, threads)
    opening = [{"role": "system", "content": system}] if system else []
    loaded.runtime.require("chat")
    loaded.usage.decoding.override(options)  # a bad option is reported before anything has been typed
    messages = opening
    for line in _turns():
        if line.strip() == "/clear":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            if json:
                print(as_json(reply := loaded.chat(asked, **options)), flush=True)
            else:
                reply = print_stream(loaded.stream(loaded.chat_prompt(asked), **options))
        except (RegardError, KeyboardInterrupt) as error:
            if not sys.stdin.isatty():
                raise
            note(f"\n{error} That turn is dropped, and /clear starts afresh.".replace("\n ", "\n"))
        else:
            messages = [*asked, {"role": "assistant", "content": reply.text}]


def _turns() -> Iterator[str]:
    if not sys.stdin.isatty():  # a file's encoding can be told, but a program at a pipe waits for each reply
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="surrogateescape")  # so that a broken character is refused by name
        yield from (
            line.rstrip("\r\n") for line in (read_lines(None) if sys.stdin.seekable() else sys.stdin) if line.strip()
        )
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives `input` line editing and history)
    with contextlib.suppress(EOFError):
        yield from filter(str.strip, map(input, itertools.repeat("> ")))
