"""How a model is meant to be used: what a checkpoint says beside its weights."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import Field

from regard.errors import RegardError
from regard.spec.part import Count, Index, Number, Part, Positive, Side, check_names, checked

MAX_BEAMS = 256
MAX_DRAFT = 64
MAX_PHRASES = 64
DEFAULT_MAX_TOKENS = 256

Text = Annotated[str, Field(min_length=1)]
Beams = Annotated[int, Field(ge=1, le=MAX_BEAMS)]
Moderate = Annotated[Number, Field(ge=-20, le=20)]


class Options(TypedDict, total=False):
    """The keyword arguments that override a `Decoding`. None means "as the checkpoint says"."""

    max_tokens: int | None
    min_tokens: int | None
    beams: int | None
    n: int | None
    length_penalty: float | None
    early_stopping: bool | Literal["never"] | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    no_repeat_ngram: int | None
    stop: str | Sequence[str] | None
    ban: str | Sequence[str] | None
    require: str | Sequence[str | Sequence[str]] | None
    logprobs: bool | None
    speculate: int | None


class Decoding(Part):
    """How tokens are chosen. Beam search scores hypotheses as transformers does."""

    max_tokens: Count | None = None
    min_tokens: Index = 0
    beams: Beams = 1
    n: Beams = 1  # outputs for each input: the best beams, or separate samples
    length_penalty: Moderate = 1.0  # a finished beam scores its log-probability over length ** length_penalty
    early_stopping: bool | Literal["never"] = False
    temperature: Annotated[Number, Field(ge=0, le=1e6)] = 0.0  # 0 takes the likeliest token
    top_k: Index = 0  # 0 keeps all
    top_p: Annotated[Number, Field(gt=0, le=1)] = 1.0
    min_p: Annotated[Number, Field(ge=0, le=1)] = 0.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    repetition_penalty: Positive = 1.0
    presence_penalty: Moderate = 0.0
    frequency_penalty: Moderate = 0.0
    no_repeat_ngram: Index = 0
    stop: Annotated[tuple[Text, ...], Field(max_length=MAX_PHRASES)] = ()
    ban: tuple[Text, ...] = ()
    banned_tokens: tuple[Annotated[tuple[Index, ...], Field(min_length=1)], ...] = ()
    require: Annotated[  # each phrase as its allowed forms
        tuple[Annotated[tuple[Text, ...], Field(min_length=1, max_length=MAX_PHRASES)], ...],
        Field(max_length=MAX_PHRASES),
    ] = ()
    logprobs: bool = False
    speculate: Annotated[int, Field(ge=0, le=MAX_DRAFT)] = 0  # tokens to draft from earlier text at each step
    opening: tuple[Annotated[tuple[Index, ...], Field(min_length=1)], ...] = ()  # the choices for each first token
    banned_first: tuple[Index, ...] = ()  # straight after the opening
    last_token: Index | None = None  # forced at `max_tokens`

    def check(self) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RegardError(f"min_tokens ({self.min_tokens}) is more than max_tokens ({self.max_tokens}).")
        if self.temperature and (self.beams > 1 or self.require):
            raise RegardError("Beam search, which `require` uses too, does not sample. Set temperature to 0.")
        if not self.temperature and self.n > self.beams:
            raise RegardError(f"n={self.n} outputs need at least {self.n} beams, or a temperature above 0.")

    def override(self, options: Mapping[str, Any]) -> Self:
        """These settings with a user's on top. A default that contradicts what the user asks for gives way."""
        check_names(options, Options.__annotations__, "option")
        given = {name: value for name, value in options.items() if value is not None}
        for name in given.keys() & {"beams", "temperature"}:  # which are looked at before the rest are checked
            checked(given[name], self._fields()[name], name)
        for name in given.keys() & {"stop", "ban", "require"}:
            given[name] = _as_tuple(given[name])
        if isinstance(given.get("require"), tuple):
            given["require"] = tuple(map(_as_tuple, given["require"]))
        yielded: dict[str, Any] = {}
        if given.get("temperature"):
            yielded["beams"] = 1
        elif given.get("beams", 1) != 1 or (isinstance(given.get("require"), tuple) and given["require"]):
            yielded |= {"temperature": 0.0, "beams": self.beams if self.beams > 1 else 4}
        elif given.keys() & {"top_k", "top_p", "min_p"} and not self.temperature:
            yielded |= {} if "temperature" in given else {"temperature": 1.0, "beams": 1}
        if isinstance(given.get("max_tokens"), int):
            yielded["min_tokens"] = max(0, min(self.min_tokens, given["max_tokens"]))
        if isinstance(given.get("min_tokens"), int) and self.max_tokens:
            yielded["max_tokens"] = max(self.max_tokens, given["min_tokens"])
        return dataclasses.replace(self, **yielded | given)


def _as_tuple(value: Any) -> Any:
    return (value,) if isinstance(value, str) else tuple(value) if isinstance(value, list | set) else value


class Task(Part):
    """A task that the model was trained for, in which it writes text."""

    name: Literal["translation", "summarization", "transcription"]
    prefix: str = ""
    source: str | None = None  # language codes
    target: str | None = None
    decoding: Decoding = Decoding()
    # Where the tokenizer has a token for each language: the source starts with the target's, or each side with its own.
    marks: Literal["target", "both"] | None = None
    lead: tuple[Index, ...] = ()  # if given, the source is these tokens, the text's and the end token
    max_source: Count | None = None  # the tokens that it was trained to read, if fewer than its context


class Pooling(Part):
    """How token states become one vector for a text."""

    mode: Literal["mean", "max", "first", "last"] = "mean"
    normalise: bool = False
    max_length: Count | None = None
    lower_case: bool = False
    prefix: str = ""  # goes before each text, unless the caller gives another
    dimensions: Count | None = None  # of the finished vector, that are kept


class Picture(Part):
    """How an image becomes numbers: it is resized, then each channel is `(scale * value - mean) / spread`."""

    shortest: Side | None = None  # resize the shorter side to this and keep the centre; else squeeze the whole
    resample: Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"] = "bilinear"
    scale: Positive = 1 / 255
    mean: Annotated[tuple[Number, ...], Field(min_length=1)] = (0.5,)  # one for each channel, or one for all
    spread: Annotated[tuple[Positive, ...], Field(min_length=1)] = (0.5,)


class Sound(Part):
    """How sound becomes a log-mel spectrogram."""

    rate: Annotated[int, Field(ge=1000, le=192_000)] = 16_000  # samples a second
    window: Annotated[int, Field(ge=2, le=16_384)] = 400  # samples in a frame
    hop: Annotated[int, Field(ge=1, le=16_384)] = 160  # samples from one frame to the next


class Usage(Part):
    start_token: Index | None = None  # what a decoder begins with when it has no prompt
    end_tokens: tuple[Index, ...] = ()
    decoding: Decoding = Decoding()
    tasks: tuple[Task, ...] = ()
    pooling: Pooling = Pooling()
    tidy_spaces: bool = False  # whether decoding removes the spaces before punctuation
    chat_template: str | None = None
    template_tokens: tuple[tuple[str, str], ...] = ()  # such as ("eos_token", "</s>")
    picture: Picture = Picture()
    sound: Sound = Sound()
    pad_token: Index | None = None  # Regard pads nothing, but other libraries ask for it
    origin: str | None = None  # the family that the model was read from, which export tries first
