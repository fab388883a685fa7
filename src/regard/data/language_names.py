"""What people call languages, from the Unicode CLDR through Babel."""

import functools

# Names are known in these. Theirs are also the only codes that speak for themselves, unlike `id`, `no` or `to`.
COMMON = "ar", "cs", "de", "en", "es", "fr", "it", "ja", "ko", "nl", "pl", "pt", "ro", "ru", "sv", "tr", "uk", "zh"
_LOCALES = *COMMON, "zh_Hant"


@functools.cache
def _written_in(locale: str) -> dict[str, str]:
    """Each language's name, by its code."""
    from babel import localedata  # only tables of two languages need it

    return dict(localedata.load(locale)["languages"]) if localedata.exists(locale) else {}


def _codes(code: str) -> list[str]:
    import langcodes

    has_longer = len(code) == 2 and langcodes.tag_is_valid(code)
    return [code, langcodes.Language.get(code).to_alpha3()] if has_longer else [code]


def names_of(code: str) -> list[str]:
    """A language's codes, and its name in itself and in the common ones."""
    return [*_codes(code), *filter(None, (_written_in(locale).get(code) for locale in (code, *_LOCALES)))]


def all_names() -> dict[str, str]:
    """The code for each name. Languages with no code of two letters are left out: many have a common word for one."""
    names = {name: code for locale in _LOCALES for code, name in _written_in(locale).items() if len(code) == 2}
    return names | {name: code for code in COMMON for name in _codes(code)}
