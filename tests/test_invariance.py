"""The same input gives the same bits, whatever else is going on."""

import functools

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import regard
from regard.engine import engine
from regard.engine.scheduler import Budget
from regard.tasks.generate import Generation

PRECISIONS = ["float32", "bfloat16", "int8"]
OPTIONS = [
    {},
    {"speculate": 5},
    {"beams": 3},
    {"temperature": 1.2, "top_p": 0.9, "seed": 3},
    {"repetition_penalty": 1.3, "min_tokens": 4},
    {"beams": 2, "no_repeat_ngram": 2, "length_penalty": 2.0},
]
# Prompts share starts, repeat themselves and run over several blocks of keys, so that every shortcut is taken.
STEM = tiny.token_lists(0, 1, 1)[0] + [token for run in tiny.token_lists(3, 5, 9) * 50 for token in run]
PROMPTS = [STEM[:length] + tail for length in (0, 17, 130, 400) for tail in tiny.token_lists(length, 3, 20)]


@functools.cache
def alone(folder, precision, prompt, choice):
    model = regard.load(folder, precision, threads=1, prefix_cache=False)
    return model.generate(PROMPTS[prompt], max_tokens=24, logprobs=True, **OPTIONS[choice] | {"speculate": 0})


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", ["t5", "llama"])
@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.integers(0, len(PROMPTS) - 1), st.integers(0, len(OPTIONS) - 1)), min_size=1, max_size=40),
    st.integers(1, 4),
    st.sampled_from([17, 64, 1024]),
    st.booleans(),
    st.booleans(),
)
def test_generation(saved, name, precision, batch, threads, step_tokens, prefix_cache, preempts):
    """Over the batch, its order and mix of options, threads, the prompt's split, the cache, speculation, preemption."""
    folder = saved(name)[1]
    model = regard.load(folder, precision, threads=threads, prefix_cache=prefix_cache)
    tight = (
        400_000 if precision == "float32" else {"bfloat16": 200_000, "int8": 330_000}[precision]
    )  # the longest just fits
    model.runtime.engine.set_budget(Budget(tight if preempts else 1 << 30, step_tokens=step_tokens, preempts=preempts))
    ways = [
        Generation(model.runtime, model.usage.decoding.override(o | {"max_tokens": 24, "logprobs": True}))
        for o in OPTIONS
    ]
    requests = [ways[choice].request(PROMPTS[prompt]) for prompt, choice in batch]
    for _ in range(1 + prefix_cache):
        for (prompt, choice), request, found in zip(
            batch, requests, model.runtime.engine.generate(requests), strict=True
        ):
            assert ways[choice].output(request, found) == alone(folder, precision, prompt, choice)


@pytest.mark.parametrize("precision", PRECISIONS)
@settings(max_examples=10)
@given(st.lists(st.text(min_size=2, max_size=60), min_size=1, max_size=50), st.integers(1, 4))
def test_embeddings_and_scores(saved, precision, texts, threads):
    for name, task in (("bert", "embed"), ("gpt2", "score")):
        together, single = (getattr(regard.load(saved(name)[1], precision, threads=n), task) for n in (threads, 1))
        for text, result in zip(texts, together(texts), strict=True):
            assert np.array_equal(result, single(text))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_nothing_leaks_from_the_future(saved, precision):
    model = regard.load(saved("llama")[1], precision)
    whole = model.logits(STEM[:300])
    for length in (1, 5, 128, 129, 299):
        assert torch.equal(model.logits(STEM[:length]), whole[:length])


def test_speculation_really_saves_steps(saved, monkeypatch):
    model, steps = regard.load(saved("t5")[1]), []
    step = engine.Scheduler.step
    monkeypatch.setattr(engine.Scheduler, "step", lambda self: steps.append(step(self)))
    assert len(model.generate(PROMPTS[0], min_tokens=60, max_tokens=60, speculate=8).tokens) == 60
    assert len(steps) < 45
