"""What a request may say. Anything else is refused by name."""

import codecs
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
import pydantic_core
from pydantic import BeforeValidator, Field

from regard.documents.formats import Format
from regard.server import settings
from regard.server.refusals import Refusal

_UNSUPPORTED = "unsupported_parameter"


def _listed(value: Any) -> Any:
    """One text, or one list of token ids, stands for a list of one."""
    is_single = isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], int))
    return [value] if is_single else value


def _text_of(content: Any) -> Any:
    """A message's content may come in parts."""
    if not isinstance(content, list):
        return content
    for part in content:
        if isinstance(part, dict) and part.get("type") != "text":
            raise ValueError(f"a part of type {repr(part.get('type'))[:40]} is not supported, only 'text'")
        if not isinstance(part, dict) or part.keys() != {"type", "text"} or not isinstance(part["text"], str):
            raise ValueError("a part must have a 'type' and a 'text', and nothing else")
    return "\n".join(part["text"] for part in content)


type Inputs[Item] = Annotated[list[Item], Field(min_length=1, max_length=settings.MAX_INPUTS, fail_fast=True)]
Texts = Annotated[Inputs[str], BeforeValidator(_listed)]
Pair = Annotated[list[str], Field(min_length=2, max_length=2)]
Tokens = Annotated[int, Field(ge=1, le=2**31)]
Beams = Annotated[int, Field(ge=1, le=settings.MAX_BEAMS)]
Rivals = Annotated[int, Field(ge=0, le=settings.MAX_RIVALS)]
Stop = Annotated[str, Field(min_length=1, max_length=settings.MAX_STOP)]


class Fields(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    # Published options that are not supported, with the values that ask for nothing. Many clients send these.
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_only(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {name: value for name, value in data.items() if value is not None}
        for name, value in given.items():
            if name not in cls.model_fields and value not in cls.NEUTRAL.get(name, ()):
                raise Refusal(
                    f"The option {name[:80]!r} is not supported. Leave it out.", code=_UNSUPPORTED, param=name[:80]
                )
        return given


class Body(Fields):
    model: str | None = None  # needed only if several models could answer
    user: str | None = None  # a label for the client's own use

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            data = pydantic_core.from_json(raw.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False, cache_strings=False)
        except ValueError as error:
            raise Refusal(f"The body is not valid JSON in UTF-8: {error}.", code="invalid_json") from None
        if not isinstance(data, dict):
            raise Refusal("The body must be a JSON object.", code="invalid_json")
        try:
            return cls.model_validate(data)
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False)[0]
            place, reason = ".".join(map(str, first["loc"]))[:200], first["msg"].removeprefix("Value error, ")
            raise Refusal(f"{place}: {reason}.", code="invalid_value", param=str(first["loc"][0])) from None


class StreamOptions(Fields):
    NEUTRAL = {"include_obfuscation": [False]}

    include_usage: bool = False


class Sampling(Fields):
    """The options that `Decoding` has under the same name. It checks their ranges."""

    n: Annotated[int, Field(ge=1, le=settings.MAX_N)] = 1
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: (
        Annotated[list[Stop], Field(max_length=settings.MAX_STOPS, fail_fast=True), BeforeValidator(_listed)] | None
    ) = None
    max_tokens: Tokens | None = None
    # Not in OpenAI's API:
    min_tokens: int | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    beams: Beams | None = None


class Generate(Body, Sampling):
    stream: bool = False
    stream_options: StreamOptions | None = None


class Completion(Generate):
    NEUTRAL = {"best_of": [1], "echo": [False], "logit_bias": [{}], "suffix": [""]}

    prompt: Annotated[Inputs[str | Annotated[list[int], Field(fail_fast=True)]], BeforeValidator(_listed)]
    logprobs: Rivals | None = None


class Message(Fields):
    NEUTRAL = {"annotations": [[]], "tool_calls": [[]]}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_text_of)]


class Chat(Generate):
    NEUTRAL = {
        "logit_bias": [{}],
        "modalities": [["text"]],
        "parallel_tool_calls": [False, True],  # since there are no tools
        "response_format": [{"type": "text"}],
        "service_tier": ["auto", "default"],
        "store": [False],
        "tool_choice": ["none", "auto"],
        "tools": [[]],
    }

    messages: Inputs[Message]
    max_completion_tokens: Tokens | None = None
    logprobs: bool = False
    top_logprobs: Rivals | None = None
    # More of the client's own labels:
    metadata: dict[str, str] | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None


class TextsOrImages(Body):
    images: Annotated[list[str], Field(min_length=1, max_length=settings.MAX_IMAGES), BeforeValidator(_listed)] = []


class Embed(TextsOrImages):
    input: Texts = []
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class Classify(TextsOrImages):
    input: Annotated[Inputs[str | Pair], BeforeValidator(_listed)] = []
    labels: Annotated[list[str], Field(max_length=settings.MAX_LABELS, fail_fast=True)] | None = None
    template: Annotated[str, Field(max_length=settings.MAX_TEMPLATE)] | None = None
    multiple: bool = False


class Translate(Body):
    input: Texts
    source: str | None = None
    target: str | None = None
    glossary: Annotated[dict[str, Any], Field(max_length=settings.MAX_TERMS)] | None = None  # `Glossary` checks it
    format: Format = "text"
    column: str | None = None
    beams: Beams | None = None
    max_tokens: Tokens | None = None


class Inspect(Body):
    input: str | None = None
    messages: Inputs[Message] | None = None
    output: str | None = None  # what the model answered
    source: str | None = None  # the languages, if the answer is a translation
    target: str | None = None
