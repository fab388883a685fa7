"""The routes that answer all at once. Each runs a task of the Python interface in a thread."""

import base64
import dataclasses
import io
import re
from collections.abc import Callable, Iterable
from typing import Any

from regard.errors import RegardError
from regard.server import bodies, lengths
from regard.server.exchange import Exchange, Json
from regard.server.refusals import Refusal
from regard.server.settings import MAX_IMAGE_PIXELS, MAX_PASS_TOKENS, MAX_PROMPT_TOKENS
from regard.spec import Options, Patches
from regard.tasks.classify import Choices, Label
from regard.tasks.classify import classify as classified
from regard.tasks.embed import embed_each, vector_size
from regard.tasks.runtime import Runtime
from regard.tasks.translate import Translator
from regard.tasks.windows import Vectors, image_signal

_DATA_URL = re.compile(r"\Adata:[^,]{0,200};base64,")


def _listing(exchange: Exchange, kind: str, items: Iterable[Json], usage: Json) -> Json:
    data = [{"object": kind, "index": index, **item} for index, item in enumerate(items)]
    return {"object": "list", "data": data, "model": exchange.served.name, "usage": usage}


def _inputs(exchange: Exchange, body: bodies.Embed | bodies.Classify) -> tuple[Iterable[Any], int]:
    """The request's texts, or its images as they are needed, and how many tokens they make."""
    runtime, patches = exchange.served.runtime, exchange.served.runtime.spec.inputs
    if bool(body.input) == bool(body.images):
        raise Refusal("Give either input or images.", code="invalid_value", param="input")
    if body.images and isinstance(patches, Patches):
        return (_image(runtime, at, text) for at, text in enumerate(body.images)), len(body.images) * patches.length
    if body.images or not runtime.reads_text:
        wrong, right = ("images", "input") if body.images else ("input", "images")
        raise Refusal(f"This model reads {runtime.reads}. Give {right}.", code="invalid_value", param=wrong)
    texts = [text for item in body.input for text in ([item] if isinstance(item, str) else item)]
    return body.input, sum(map(len, lengths.tokenised(runtime, texts, MAX_PASS_TOKENS, "input")))


def _image(runtime: Runtime, index: int, text: str) -> object:
    name = f"images.{index}"
    try:
        data = base64.b64decode("".join(_DATA_URL.sub("", text).split()), validate=True)
    except ValueError:
        return RegardError(f"{name} is not base64. Send the file's bytes: no address is fetched and no path is read.")
    return image_signal(runtime, io.BytesIO(data), name, MAX_IMAGE_PIXELS)


def _items[Result](
    outcomes: Iterable[Result | RegardError], name: str, spell: Callable[[Result], object]
) -> list[Json]:
    """An image that cannot be read has an error in its place, and the others are answered."""
    return [{"error": str(each)} if isinstance(each, RegardError) else {name: spell(each)} for each in outcomes]


async def embeddings(exchange: Exchange, body: bodies.Embed) -> Json:
    runtime = exchange.served.runtime
    if body.dimensions not in (None, vector_size(runtime)):
        message = f"dimensions: this model's vectors have {vector_size(runtime)}, and cannot be shortened."
        raise Refusal(message, code="unsupported_parameter", param="dimensions")

    def encoded(vector: Vectors) -> object:
        return (
            vector.tolist() if body.encoding_format == "float" else base64.b64encode(vector.astype("<f4").data).decode()
        )

    def answer() -> Json:
        inputs, tokens = _inputs(exchange, body)
        items = _items(embed_each(runtime, inputs), "embedding", encoded)
        return _listing(exchange, "embedding", items, exchange.usage(tokens))

    return await exchange.in_thread(answer)


async def classify(exchange: Exchange, body: bodies.Classify) -> Json:
    runtime, choices = exchange.served.runtime, Choices.of(body.labels, body.template, body.multiple)

    def spelt(labels: list[Label]) -> object:
        return [label._asdict() for label in labels]

    def answer() -> Json:
        inputs, tokens = _inputs(exchange, body)
        if choices and runtime.reads_text:
            own = sum(map(len, lengths.tokenised(runtime, choices.sentences("{}"), MAX_PASS_TOKENS, "labels")))
            tokens = tokens + own if runtime.spec.partner else tokens * len(choices.names) + own * len(body.input)
            lengths.check_tokens(tokens, MAX_PROMPT_TOKENS, "labels")
        items = _items(classified(runtime, inputs, choices), "labels", spelt)
        return _listing(exchange, "classification", items, exchange.usage(tokens))

    return await exchange.in_thread(answer)


async def translate(exchange: Exchange, body: bodies.Translate) -> Json:
    options: Options = {"beams": body.beams, "max_tokens": body.max_tokens}

    def answer() -> Json:
        translator = Translator(exchange.served.runtime, body.source, body.target, options, body.glossary)
        results = list(translator.texts(body.input, body.format, body.column))
        items = [
            {
                "text": result.text,
                "finish_reason": result.finish_reason,
                "confidence": result.confidence,
                "flags": result.flags,
                "unmet": result.unmet,
                "doubts": list(map(dataclasses.asdict, result.doubts)),
            }
            for result in results
        ]
        usage = exchange.usage(sum(r.prompt_tokens for r in results), sum(len(r.tokens) for r in results))
        return _listing(exchange, "translation", items, usage)

    return await exchange.in_thread(answer)
