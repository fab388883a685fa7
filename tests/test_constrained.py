"""Constrained beam search: the phrase automaton, the search on a made-up model, and `require=` on t5-small."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import regard
from regard.data.words import contains
from regard.engine.constrained import ConstrainedSearch
from regard.engine.phrases import Phrases, WordParts
from regard.engine.search import Candidates, Request
from regard.spec import Decoding

PREFIX = "translate English to German: "
VOCABULARY, END = 12, 0

forms = st.lists(st.integers(1, VOCABULARY - 1), min_size=1, max_size=3).map(tuple)
phrase_sets = st.lists(st.lists(forms, min_size=1, max_size=2).map(tuple), min_size=1, max_size=5).map(tuple)


@pytest.fixture(scope="module")
def model():
    return regard.load("google-t5/t5-small", precision="int8")


def holds(tokens, phrase):
    return any(tuple(tokens[at : at + len(form)]) == form for form in phrase for at in range(len(tokens)))


def unmet_after(automaton, tokens):
    state = automaton.start(END)
    for token in [*tokens, END]:
        state = automaton.after(state, token)
    return state.unmet


def search(phrases, seed, max_tokens, beams=4):
    """Runs the search on a random bigram model. Returns its results and the model's log-probabilities."""
    logits = np.random.default_rng(seed).normal(0, 4, (VOCABULARY, VOCABULARY))
    table = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    running = ConstrainedSearch(Request([1], None, Decoding(beams=beams), max_tokens, (END,), phrases=phrases))
    last = [1]
    while running.results is None:
        rows = table[last]
        tokens = np.argsort(-rows)[:, : running.wanted]
        scores = np.take_along_axis(rows, tokens, 1).tolist()
        running.advance(Candidates(tokens.tolist(), scores, scores, lambda *at, rows=rows: (rows[at], rows[at])))
        last = running.fed
    return running.results, table


@settings(derandomize=True, max_examples=200, deadline=None)
@given(phrase_sets, st.lists(st.integers(1, VOCABULARY - 1), max_size=30))
def test_the_automaton_agrees_with_looking_for_each_phrase(phrases, tokens):
    expected = {index for index, phrase in enumerate(phrases) if not holds(tokens, phrase)}
    assert unmet_after(Phrases(phrases, WordParts()), tokens) == expected


@pytest.mark.parametrize(("tokens", "met"), [([1, 3], True), ([1, 2], False), ([1, 2, 1, 3], True), ([3, 2], True)])
def test_a_phrase_does_not_count_as_part_of_a_longer_word(tokens, met):
    automaton = Phrases([((1,), (2,))], WordParts(heads=frozenset({1, 2}), tails=frozenset({2})))
    assert (not unmet_after(automaton, tokens)) == met


@settings(derandomize=True, max_examples=200, deadline=None)
@given(phrase_sets, st.integers(0, 1000), st.integers(0, 12), st.integers(1, 6))
def test_every_phrase_appears_whenever_there_is_room(phrases, seed, spare, beams):
    room = sum(min(map(len, phrase)) for phrase in phrases) + spare
    results, table = search(phrases, seed, room, beams)
    for result in results:
        assert all(holds(result.tokens, phrase) for phrase in phrases)
        assert len(result.tokens) <= room
        assert result.logprobs == [table[pair] for pair in zip([1, *result.tokens], result.tokens, strict=False)]
        assert result.score == pytest.approx(math.fsum(result.logprobs) / len(result.tokens))
    assert len({tuple(result.tokens) for result in results}) == len(results) > 0


def test_a_phrase_that_cannot_fit_still_gives_an_output():
    results, _ = search((((2, 3, 4),),), seed=0, max_tokens=2)
    assert 1 <= len(results[0].tokens) <= 2


def test_a_three_word_phrase_lands_where_it_belongs():
    """In float32, since the search meets a near tie here, and int8 rounds differently on each kind of processor."""
    model, phrase = regard.load("google-t5/t5-small"), "am frühen Vormittag"
    output = model.generate(PREFIX + "The children went to school early in the morning with their dog.", require=phrase)
    before, after = output.text.split(phrase)
    assert "Kinder" in before
    assert "Schule" in after
    assert output.unmet == ()


def test_the_n_best_differ_and_all_hold_the_phrase(model):
    best = model.generate(PREFIX + "How old is your house?", require=["Gebäude"], beams=4, n=3)
    texts = [output.text for output in (best, *best.alternatives)]
    assert len(set(texts)) == 3
    assert all(contains(text, "Gebäude") for text in texts)


def test_the_form_that_fits_is_chosen(model):
    require = [["Gebäude", "Gebäuden"]]
    assert contains(model.generate(PREFIX + "They live in old houses.", require=require).text, "Gebäuden")
    assert contains(model.generate(PREFIX + "The house is old.", require=require).text, "Gebäude")


def test_a_phrase_that_would_be_written_anyway_changes_nothing(model):
    prompt = PREFIX + "The house is wonderful."
    assert model.generate(prompt, require="wunderbar").text == model.generate(prompt, beams=4).text


def test_a_phrase_may_follow_a_bracket(model):
    output = model.generate(PREFIX + "He bought a pet (dog) yesterday.", require="Hund")
    assert output.text.count("Hund") == 1
    assert "(Hund)" in output.text


@pytest.mark.parametrize(
    ("phrase", "options"),
    [("👍", {}), ("Gebäude", {"ban": "Gebäude"}), ("ein sehr großes und schönes neues Gebäude", {"max_tokens": 4})],
)
def test_what_cannot_be_met_is_reported(model, phrase, options):
    output = model.generate(PREFIX + "The house is old.", require=[phrase, "alt"], **{"max_tokens": 30} | options)
    assert output.unmet == (phrase,)


def test_constrained_and_plain_requests_do_not_disturb_each_other(model):
    prompts = [PREFIX + text for text in ("The house is old.", "We sold the house last year.", "A red house.")]
    plain = model.generate(prompts, beams=4)
    together = model.generate(prompts, require="Gebäude")
    assert [output.text for output in together] == [model.generate(one, require="Gebäude").text for one in prompts]
    assert model.generate(prompts, beams=4) == plain
