"""Decoding, against transformers' `generate` and its logits processors."""

import collections
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import generation

import regard
from regard import RegardError
from regard.tasks.generate import Generation, generate
from regard.tasks.streaming import TextSoFar

THEIR_NAMES = {"beams": "num_beams", "n": "num_return_sequences", "no_repeat_ngram": "no_repeat_ngram_size"}
THEIR_NAMES |= {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}


@pytest.mark.parametrize("name", tiny.DECODERS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"min_tokens": 12},
        {"repetition_penalty": 1.4},
        {"no_repeat_ngram": 2, "min_tokens": 3},
        {"beams": 4, "n": 4},
        {"beams": 3, "early_stopping": True, "length_penalty": 2.0},
        {"beams": 2, "early_stopping": "never"},
        {"beams": 5, "n": 2, "length_penalty": 0.0, "min_tokens": 4},
        {"beams": 3, "repetition_penalty": 1.5, "no_repeat_ngram": 1},
    ],
    ids=str,
)
def test_a_batch_gives_what_transformers_gives_one_at_a_time(saved, name, options):
    (reference, folder), prompts, options = saved(name), tiny.token_lists(1, 3), options | {"max_tokens": 20}
    for prompt, output in zip(prompts, regard.load(folder).generate(prompts, **options), strict=True):
        theirs = {THEIR_NAMES.get(key, key): value for key, value in options.items()}
        expected, scores = tiny.reference_outputs(reference, prompt, **theirs)
        assert [each.tokens for each in (output, *output.alternatives)] == expected
        assert output.finish_reason == ("stop" if expected[0][-1] == tiny.END else "length")
        if scores is not None:
            np.testing.assert_allclose([each.score for each in (output, *output.alternatives)], scores, atol=2e-4)


@pytest.mark.parametrize("name", ["flan-t5", "llama"])
def test_a_beam_that_ends_early_has_the_log_probabilities_that_score_gives(saved, name):
    model, prompts = regard.load(saved(name)[1]), tiny.token_lists(2, 12)
    outputs = model.generate(prompts, beams=4, n=4, max_tokens=30, length_penalty=0.0, logprobs=True)
    beams = [
        (prompt, each) for prompt, best in zip(prompts, outputs, strict=True) for each in (best, *best.alternatives)
    ]
    assert any(beam.finish_reason == "stop" for _, beam in beams)
    for prompt, beam in beams:
        assert sum(beam.logprobs) == pytest.approx(beam.score)
        assert model.score(beam.tokens, prompt) == beam.logprobs


@pytest.mark.parametrize(
    ("options", "processors"),
    [
        ({"temperature": 1.0}, []),
        ({"temperature": 1.6, "top_k": 12}, [generation.TemperatureLogitsWarper(1.6), generation.TopKLogitsWarper(12)]),
        ({"top_p": 0.7}, [generation.TopPLogitsWarper(0.7)]),
        ({"min_p": 0.1}, [generation.MinPLogitsWarper(0.1)]),
        (
            {"repetition_penalty": 3.0, "temperature": 2.0, "top_k": 40, "top_p": 0.8, "min_p": 0.3},
            [
                generation.RepetitionPenaltyLogitsProcessor(3.0),
                generation.TemperatureLogitsWarper(2.0),
                generation.TopKLogitsWarper(40),
                generation.TopPLogitsWarper(0.8),
                generation.MinPLogitsWarper(0.3),
            ],
        ),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_samples_follow_the_distribution_of_transformers_processors(saved, options, processors):
    (reference, folder), prompt = saved("llama"), list(range(100, 150))
    logits = tiny.reference_logits(reference, prompt)[-1:].detach()
    expected = generation.LogitsProcessorList(processors)(torch.tensor([prompt]), logits)[0].double().softmax(0).numpy()
    model, counts = regard.load(folder), np.zeros(tiny.VOCABULARY)
    for seed in range(16):
        output = model.generate(prompt, max_tokens=1, n=256, seed=seed, **options)
        np.add.at(counts, [each.tokens[0] for each in (output, *output.alternatives)], 1)
    assert not counts[expected == 0].any()
    common = expected * counts.sum() >= 10
    bins = [np.append(values[common], values[~common].sum() + 1e-9) for values in (counts, expected * counts.sum())]
    assert common.sum() > 2 and scipy.stats.chisquare(*bins).pvalue > 1e-3


def test_presence_and_frequency_penalties_count_only_what_was_written(saved):
    (reference, folder), prompt, written = saved("gpt2"), [7, 7, 8], []
    for _ in range(25):
        logits = tiny.reference_logits(reference, prompt + written)[-1].detach()
        for token, count in collections.Counter(written).items():
            logits[token] -= 0.4 + 0.3 * count
        logits[tiny.END] = -torch.inf
        written.append(int(logits.argmax()))
    model, lengths = regard.load(folder), {"min_tokens": 25, "max_tokens": 25}
    assert model.generate(prompt, presence_penalty=0.4, frequency_penalty=0.3, **lengths).tokens == written
    assert model.generate(prompt, **lengths).tokens != written


@pytest.mark.parametrize("logprobs", [False, True])
@pytest.mark.parametrize("count", [2, 30])
def test_sampling_keeps_to_bans_and_the_least_length(saved, count, logprobs):
    model, options = regard.load(saved("llama")[1]), {"temperature": 1.0, "top_k": 3, "n": 40, "seed": 0}
    logits = model.logits([5, 6])[-1].index_fill(0, torch.tensor(tiny.END), -torch.inf)
    ranked = logits.argsort(descending=True).tolist()
    decoding = model.usage.decoding.override(options | {"min_tokens": 30, "max_tokens": 30, "logprobs": logprobs})
    banning = replace(decoding, banned_tokens=tuple((token,) for token in ranked[:count]))
    (output,) = generate(model.runtime, [[5, 6]], banning)
    samples = [each.tokens for each in (output, *output.alternatives)]
    assert {tokens[0] for tokens in samples} == set(ranked[count : count + 3])
    assert all(len(tokens) == 30 and {tiny.END, *ranked[:count]}.isdisjoint(tokens) for tokens in samples)


def test_seeds(saved):
    model = regard.load(saved("llama")[1])
    draws = [
        model.generate([5], temperature=2.0, min_tokens=9, max_tokens=9, seed=seed).tokens
        for seed in (1, 1, 2, None, None)
    ]
    assert draws[0] == draws[1] and len(set(map(tuple, draws))) == 4


def test_the_context_bounds_prompts_and_outputs(saved):
    model = regard.load(saved("llama")[1])
    output = model.generate([5] * 510, min_tokens=50)
    assert (len(output.tokens), output.finish_reason) == (3, "length")
    with pytest.raises(RegardError, match="513 tokens, and this model takes at most 512"):
        model.generate([5] * 513)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beams": 0}, "beams cannot be 0"),
        ({"beams": 10**6}, "beams cannot be"),
        ({"beams": "4"}, "beams cannot be '4'"),
        ({"max_tokens": 0}, "max_tokens cannot be 0"),
        ({"max_tokens": 2, "min_tokens": 3}, "more than max_tokens"),
        ({"temperature": -1}, "temperature cannot be"),
        ({"temperature": float("nan")}, "temperature cannot be"),
        ({"top_p": 0}, "top_p cannot be"),
        ({"temperature": 1, "beams": 2}, "does not sample"),
        ({"n": 3, "beams": 2}, "at least 3 beams"),
        ({"stop": [""]}, "stop cannot be"),
        ({"max_new_tokens": 3}, "Did you mean 'max_tokens'"),
        ({"no_repeat_ngram": 1, "min_tokens": 400, "max_tokens": 400}, "No token is left"),
    ],
)
def test_bad_options_are_named(saved, options, message):
    with pytest.raises(RegardError, match=message):
        regard.load(saved("llama")[1]).generate([5], **options)


@pytest.mark.parametrize("folder", [None, "google-t5/t5-small"])
def test_text_from_tokens_one_at_a_time_is_what_the_tokenizer_streams(saved, folder):
    model = regard.load(folder or saved("llama")[1])
    request = Generation(model.runtime, model.usage.decoding).request([5])
    parts = st.sampled_from(["東", "🙂", " ", " n", "'t", " '", " .", "do", ",", "é"])

    @given(st.lists(parts, max_size=12), st.lists(st.integers(2, tiny.VOCABULARY - 1), max_size=4))
    def check(texts, strays):
        tokens = strays + model.tokenizer.encode(["".join(texts)], framed=False)[0]
        text = "".join(map(TextSoFar(model.tokenizer, request).add, tokens))
        assert text == "".join(model.tokenizer.pieces(iter(tokens), request.prompt))
        assert model.tokenizer.decode(tokens, request.prompt).startswith(text)

    check()
