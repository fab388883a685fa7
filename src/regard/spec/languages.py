"""Language codes. Checkpoints spell one language as `de`, `deu` or `deu_Latn`, and users may give any of them."""

import functools
import re
from collections.abc import Collection, Mapping

_MARK = re.compile(r">>(.+)<<|__([a-z]{2,3})__|([a-z]{3}_[A-Z][a-z]{3})")  # Marian's, M2M100's and NLLB's


def language_marks(control_tokens: Mapping[str, int]) -> dict[str, int]:
    """The token of each language that has one, by its code as the tokenizer spells it."""
    found = ((_MARK.fullmatch(text), token) for text, token in control_tokens.items())
    return {match[match.lastindex or 0]: token for match, token in found if match}


def _parts(code: str) -> tuple[str, ...]:
    """The shortest code of the language, its script and its region, with the likeliest where they are not given."""
    import langcodes  # only translation needs its tables

    try:
        language = langcodes.Language.get(code).prefer_macrolanguage()
    except ValueError:
        return code.lower(), "", ""
    usual = language.maximize()
    return language.language or "und", usual.script or "", usual.territory or ""


def short_code(code: str) -> str:
    return code.lower() if len(code) == 2 else _parts(code)[0]


def standard_tag(code: str) -> str | None:
    """As the web spells it, such as `de` or `zh-Hant`. A model's own name for a language may have none."""
    import langcodes

    return langcodes.standardize_tag(code) if langcodes.tag_is_valid(code) else None


def single_language(code: str) -> str | None:
    """The shortest code of a language, or None for a group such as `gem`, `mul`, `ROMANCE` or `es+pt`."""
    is_code = re.fullmatch(r"[a-z]{2,3}([_-]\w+)?", code) and short_code(code) not in _groups()
    return short_code(code) if is_code else None


@functools.cache
def _groups() -> frozenset[str]:
    from langcodes.registry_parser import parse_registry

    return frozenset(entry["Subtag"] for entry in parse_registry() if entry.get("Scope") in ("collection", "special"))


def matching(code: str, offered: Collection[str]) -> list[str]:
    """The offered codes that fit best: as spelt, or else in language, script and region, as far as any does."""
    if spelt := [other for other in offered if other.lower() == code.lower()]:
        return spelt
    wanted, parts = _parts(code), {other: _parts(other) for other in offered}
    names_script = re.search(r"[_-][A-Za-z]{4}\b", code)
    for depth in (3, 2) if names_script else (3, 2, 1):
        if fitting := [other for other in offered if parts[other][:depth] == wanted[:depth]]:
            return fitting
    return []
