"""`regard generate`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from regard.cli import arguments
from regard.cli.inputs import given_or_read
from regard.cli.loading import load
from regard.cli.terminal import as_json, note

if TYPE_CHECKING:
    from regard.spec import Options
    from regard.tasks.generate import Output
    from regard.tasks.streaming import Stream


def generate(
    model: arguments.ModelName,
    prompt: Annotated[str | None, Argument(metavar="[PROMPT]", help="By default, standard input.")] = None,
    max_tokens: arguments.MaxTokens = None,
    min_tokens: Annotated[int | None, Option(help="The fewest tokens to write.")] = None,
    beams: arguments.Beams = None,
    n: Annotated[int | None, Option("--n", help="How many outputs: the best beams, or separate samples.")] = None,
    length_penalty: Annotated[float | None, Option(help="Higher values favour longer beams.")] = None,
    temperature: arguments.Temperature = None,
    top_k: arguments.TopK = None,
    top_p: arguments.TopP = None,
    min_p: arguments.MinP = None,
    seed: arguments.Seed = None,
    repetition_penalty: arguments.RepetitionPenalty = None,
    presence_penalty: Annotated[float | None, Option(help="Taken off a token once it has been written.")] = None,
    frequency_penalty: Annotated[float | None, Option(help="Taken off a token each time it is written.")] = None,
    no_repeat_ngram: Annotated[int | None, Option(help="No run of this many tokens may come twice.")] = None,
    stop: Annotated[list[str] | None, Option(help="End before this text. Repeatable.")] = None,
    ban: Annotated[list[str] | None, Option(help="Never write this phrase. Repeatable.")] = None,
    require: Annotated[list[str] | None, Option(help="This phrase must appear. Repeatable.")] = None,
    logprobs: Annotated[bool, Option("--logprobs", help="With --json, give each token's log-probability.")] = False,
    speculate: arguments.Speculate = None,
    encoding: arguments.Encoding = None,
    precision: arguments.Precision = None,
    device: arguments.Device = None,
    threads: arguments.Threads = None,
    json: arguments.Json = False,
) -> None:
    """Continue a prompt. For an encoder-decoder, the prompt is the source."""
    options: Options = {
        "max_tokens": max_tokens,
        "min_tokens": min_tokens,
        "beams": beams,
        "n": n,
        "length_penalty": length_penalty,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "seed": seed,
        "repetition_penalty": repetition_penalty,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "no_repeat_ngram": no_repeat_ngram,
        "stop": stop,
        "ban": ban,
        "require": require,
        "logprobs": logprobs,
        "speculate": speculate,
    }
    loaded = load(model, precision, device, threads)
    prompt = given_or_read(prompt, encoding)
    if json:
        print(as_json(best := loaded.generate(prompt, **options)))
    elif n and n > 1:
        best = loaded.generate(prompt, **options)
        print(*(output.text for output in (best, *best.alternatives)), sep="\n\n")
    else:
        best = print_stream(loaded.stream(prompt, **options))
    if best.unmet:
        note(f"(Could not write: {', '.join(map(repr, best.unmet))}.)")


def print_stream(stream: Stream) -> Output:
    for piece in stream:
        print(piece, end="", flush=True)
    print()
    assert stream.output
    if stream.output.finish_reason == "length":
        note(f"(Stopped at the limit of {len(stream.output.tokens)} tokens.)")
    return stream.output
