"""`regard serve`."""

import gc
import os
import signal
from typing import Annotated

from typer import Argument, Option

from regard.cli import arguments
from regard.cli.loading import import_model
from regard.cli.terminal import as_json, note
from regard.errors import RegardError
from regard.server.settings import Settings


def serve(
    models: Annotated[
        list[str],
        Argument(metavar="[NAME=]MODEL...", help="Hub names or folders, each perhaps with the name that clients use."),
    ],
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = Settings.port,
    host: Annotated[str, Option(help="The address to listen on. Any but loopback needs --api-key.")] = Settings.host,
    api_key: Annotated[
        str | None, Option(envvar="REGARD_API_KEY", show_envvar=True, help="What clients must send as a bearer token.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Another name by which clients reach the server. Repeatable.")
    ] = None,
    cache_mib: Annotated[float, Option(help="Memory for each model's keys and values.")] = Settings.cache_mib,
    max_requests: Annotated[
        int, Option(min=1, help="Running or queued. More are answered with 429.")
    ] = Settings.max_requests,
    prefix_cache: Annotated[bool, Option(help="Reuse what earlier prompts have in common with a new one.")] = True,
    check: Annotated[bool, Option("--check", help="Leave once the models are warm and their kernels cached.")] = False,
    precision: arguments.Precision = None,
    device: arguments.Device = None,
    threads: arguments.Threads = None,
    json: arguments.Json = False,
) -> None:
    """Serve models behind the OpenAI API, with a page to try them on."""
    named, settings = (
        _named(models),
        Settings(host, 0 if check else port, api_key, tuple(allow_host or ()), cache_mib, max_requests),
    )
    import_model()
    try:
        from regard.server.server import Server, listen
    except ModuleNotFoundError as error:
        raise RegardError(f"Serving needs {error.name}. Install it with `pip install 'regard[server]'`.") from None
    from regard.model import load

    with listen(settings) as listener:  # first, so that a port in use is known before any download
        loaded = {name: load(model, precision, device, threads, prefix_cache) for name, model in named.items()}
        server = Server(loaded, settings, listener)

        def announce() -> None:
            gc.freeze()  # or each full collection would walk all of PyTorch while clients wait
            if json:
                print(as_json({"url": None if check else server.url, "models": list(loaded)}), flush=True)
            else:
                note(
                    f"Ready to serve {', '.join(loaded)}." if check else f"Serving {', '.join(loaded)} at {server.url}"
                )
            if check:
                server.stop()

        for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn passes these on once it has finished
            signal.signal(number, lambda *_: server.stop())
        server.run(announce)


def _named(models: list[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for given in models:
        name, _, model = given.partition("=")
        if not (name and model) or os.path.isdir(given):  # a folder may be called rate=0.1
            name = model = given
        if named.setdefault(name, model) != model:
            raise RegardError(f"Two models are named {name!r}. Give each a name of its own.")
    return named
