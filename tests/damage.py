"""Seeded damage to values, text and bytes, for the tests that nothing but a RegardError comes of bad input."""

import contextlib
import copy
import math
import random

from hypothesis import strategies as st

from regard import RegardError

seeds = st.integers(0, 2**32)

NUMBERS = [0, 1, 2, 3, 7, -1, 299, 300, 10**6, 2**31, 2**64, 0.0, 0.5, 1.0, -0.5, 1e-40, 1e300, math.nan, math.inf]
TEXTS = ["", " ", "a", "en", "de", "1", "{}", "{", "\0", "\ud800", "é字🙂", "</s>", "<mask> a", "a\nb", "ab " * 300]
ODD = [
    *NUMBERS,
    *TEXTS,
    None,
    True,
    False,
    [],
    [[]],
    [0],
    [-1],
    [10**6],
    [None],
    [""],
    ["a", "b"],
    [1, "a"],
    {},
    {"a": 1},
]
PIECES = [
    *"\"',;\t|\n\r\\<>[]{}()&#*_`=-:!.%$@ \0",
    *("\n\n", "\r\n", '""', "```", "-->", "<b>", "</b>", "<!--", "<![", "&#0;", "&#1114112;", "&amp;", "](", "[^a]"),
    *(
        "\\ud800",
        "\ufeff",
        "\ufdd0",
        "\ufdd2",
        "\ufdd4",
        "\u2028",
        "\x85",
        "\u0301",
        "é",
        "字",
        "🙂",
        "İ",
        "²",
        "X1",
        "[1]",
    ),
    *("null", "NaN", "1e999", "9" * 5000, "[" * 2000, "text", "label", "source", "en", "de", "word ", "Dr. "),
]


def refusable():
    return contextlib.suppress(RegardError)


def _places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


def damaged_value(generator: random.Random, value, odd=ODD):
    """A copy of nested dicts and lists, with one or two parts changed, moved or missing."""
    holder = [copy.deepcopy(value)]
    for _ in range(generator.choice([1, 1, 2])):
        places = list(_places(holder))
        (parent, key), (other, other_key) = generator.choices(places, k=2)
        luck = generator.random()
        if luck < 0.1 and parent is not holder:
            del parent[key]
        elif luck < 0.25:
            parent[key] = copy.deepcopy(other[other_key])
        else:
            is_number = isinstance(parent[key], int | float) and luck < 0.7
            parent[key] = copy.deepcopy(generator.choice(NUMBERS if is_number else odd))
    return holder[0]


def damaged_text(generator: random.Random, text):
    for _ in range(generator.randint(1, 6)):
        start, source = generator.randint(0, len(text)), generator.randint(0, len(text))
        new = generator.choice([generator.choice(PIECES)] * 3 + ["", text[source : source + 30]])
        text = text[:start] + new + text[start + generator.choice([0, 0, 1, 5, 40, len(text)]) :]
    return text


def damaged_bytes(generator: random.Random, content):
    place = generator.randint(0, min(len(content), generator.choice([16, 200, len(content)])))
    new = generator.randbytes(generator.choice([0, 1, 4, 8]))
    return content[:place] + new + content[place + generator.choice([len(new), len(new), 0, len(content)]) :]
