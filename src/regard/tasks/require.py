"""Turns required phrases into tokens for the search, and reports those that an output lacks."""

import unicodedata
from dataclasses import replace

from regard.data.words import contains
from regard.engine.phrases import Phrase, WordParts
from regard.engine.search import Request
from regard.tasks.runtime import Runtime

Required = tuple[tuple[str, ...], ...]  # each phrase as its allowed forms


def constrained(request: Request, require: Required, runtime: Runtime) -> Request:
    """The request with its decoding's phrases and these. One that the model cannot write is not searched for."""
    decoding = replace(request.decoding, require=request.decoding.require + require)
    phrases = tuple(filter(None, (_spellings(forms, runtime) for forms in decoding.require)))
    return replace(request, decoding=decoding, phrases=phrases, word_parts=WordParts(*runtime.tokenizer.word_parts))


def is_shortlisted(runtime: Runtime, form: str) -> bool:
    """A token that is ruled out costs more than any detour, so a search for it would put it off to the very end."""
    return not runtime.ruled_out or runtime.ruled_out.isdisjoint(next(runtime.tokenise([" " + form.strip()], False)))


def _spellings(forms: tuple[str, ...], runtime: Runtime) -> Phrase:
    """The tokens of each form after a space, and straight after a bracket, where they often differ."""
    texts = [
        lead + form.strip() for form in forms if form.strip() and is_shortlisted(runtime, form) for lead in (" ", "(")
    ]
    bracket, *encoded = runtime.tokenise(["(", *texts], framed=False)
    attached = [tokens[len(bracket) :] for tokens in encoded[1::2] if tokens[: len(bracket)] == bracket]
    unknown = runtime.tokenizer.unknown_token
    known = (tuple(ids) for ids in encoded[::2] + attached if ids and unknown not in ids)
    return tuple(dict.fromkeys(filter(runtime.ruled_out.isdisjoint, known)))


def unmet(require: Required, text: str) -> tuple[str, ...]:
    return tuple(forms[0] for forms in require if not any(contains(_composed(text), _composed(form)) for form in forms))


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)
