"""The engine on a GPU, real or pretended, against the engine on the CPU."""

import functools
import os
from dataclasses import replace

import gpu
import numpy as np
import pytest
import test_variants as variants
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import regard
from regard import RegardError
from regard.engine import ahead, cache, runner
from regard.engine.passes import Signal
from regard.engine.scheduler import Budget
from regard.ops.cuda import fused
from regard.ops.cuda.device import choose_gpu
from regard.tasks.generate import Generation

OPTIONS = [
    {},
    {"beams": 3},
    {"temperature": 1.2, "top_p": 0.9, "top_k": 40, "seed": 3},
    {"min_tokens": 7},
    {"beams": 2, "min_tokens": 5, "stop": ["e"]},
    {"speculate": 3},
    {"repetition_penalty": 1.3, "temperature": 0.8, "seed": 1},
    {"beams": 2, "no_repeat_ngram": 2},
    {"beams": 2, "require": ["fox"]},
]
FORESEEN = 5  # of those, the first so many need no host
PROMPTS = tiny.token_lists(1, 5, 40)
close = functools.partial(torch.testing.assert_close, atol=1e-3, rtol=1e-3)


@pytest.fixture(autouse=True)
def events(monkeypatch, caplog):
    with gpu.pretend(monkeypatch) as events:
        yield events
    assert [
        record.message for record in caplog.get_records("call") if "GPU" in record.message or "CUDA" in record.message
    ] == []


def generate(model, batch, tokens=12, struck=()):
    options = [OPTIONS[choice] | {"max_tokens": tokens, "logprobs": True} for _, choice in batch]
    decodings = [
        each if each.temperature else replace(each, banned_tokens=struck)
        for each in map(model.usage.decoding.override, options)
    ]
    ways = [Generation(model.runtime, decoding) for decoding in decodings]
    requests = [way.request(PROMPTS[prompt]) for way, (prompt, _) in zip(ways, batch, strict=True)]
    return [hypotheses[0] for hypotheses in model.runtime.engine.generate(requests)]


def agree(ours, theirs):
    assert [each.tokens for each in ours] == [each.tokens for each in theirs]
    close([list(each.logprobs) for each in ours], [list(each.logprobs) for each in theirs])


@pytest.mark.parametrize("name", ["t5", "llama", "bart"])
@settings(max_examples=5)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, len(OPTIONS) - 1)), min_size=1, max_size=4), st.booleans())
def test_any_mix_of_searches(saved, name, batch, cramped):
    ours, theirs = gpu.both(saved(name)[1])
    if cramped:
        ours.runtime.engine.set_budget(Budget(120_000, step_tokens=24, preempts=True))
    agree(generate(ours, batch), generate(theirs, batch))
    assert ours.runtime.engine.scheduler.held_bytes == 0


@pytest.mark.parametrize("name", ["t5", "gpt2"])
def test_the_device_s_choices_are_the_searches(saved, name, monkeypatch):
    """Greedy, sampled and beams in one batch, while the cache grows. Only a stop string is news to the device."""
    verdicts, was_right = [], ahead.Outcome.was_right
    monkeypatch.setattr(ahead.Outcome, "was_right", lambda *given: verdicts.append(was_right(*given)) or verdicts[-1])
    monkeypatch.setattr(cache.GpuCache, "_first_bytes", 1)
    batch, (ours, theirs) = [(choice, choice) for choice in range(FORESEEN - 1)], gpu.both(saved(name)[1])
    struck = ((generate(theirs, batch, 24)[3].tokens[3],),)
    agree(generate(ours, batch, 24, struck), generate(theirs, batch, 24, struck))
    assert len(verdicts) > 20 and all(verdicts)


def test_a_wrong_choice_by_the_device_changes_nothing(saved, monkeypatch):
    def careless(*arguments):
        fed, parents, costs = foresee(*arguments)
        return fed.where(fed % 3 > 0, 5), parents, costs

    foresee, batch = fused.FusedBackend.foresee, [(choice, choice) for choice in range(FORESEEN)]
    monkeypatch.setattr(fused.FusedBackend, "foresee", staticmethod(careless))
    agree(*(generate(model, batch, 8) for model in gpu.both(saved("llama")[1])))


@gpu.only_pretended
@pytest.mark.parametrize("options", OPTIONS[:3])
def test_steps_are_replayed_and_queued_ahead_of_the_host(saved, options, events):
    model = regard.load(saved("llama")[1], "float32", "cuda", prefix_cache=False)
    for _ in range(2):
        events.clear()
        model.generate(PROMPTS[1][:9], **options, max_tokens=10)
    steps = events.count("replay") - 1
    assert steps > ahead.LEAD and "capture" not in events
    assert events[:6] == ["replay", "wait", "replay", "replay", "replay", "wait"]


@pytest.mark.parametrize("name", [*variants.DECODERS, "hybrid"])
def test_every_variant(name, tmp_path):
    module, _ = variants.loaded(variants.decoder(name), tmp_path)
    model, prompts = gpu.both(tmp_path)[0], variants.PROMPTS[1:3]
    model.runtime.engine.set_budget(Budget(step_tokens=37))
    for prompt, output in zip(prompts, model.generate(prompts, beams=2, max_tokens=6, logprobs=True), strict=True):
        with torch.no_grad():
            whole = module([[*prompt, *output.tokens]]).log_softmax(-1)
        close(torch.tensor(output.logprobs), whole[len(prompt) - 1 : -1][range(6), output.tokens])
    close(model.logits([*prompt, *output.tokens]).log_softmax(-1), whole)


@pytest.mark.parametrize("name", ["bert-classifier", "bert-tokens", "mpnet", "vit", "clip", "whisper", "gpt-neox"])
def test_passes(saved, name):
    def results(model):
        inputs, values = model.runtime.engine.module.partner or model.runtime.engine.module, np.random.default_rng(0)
        inputs, sequences = (inputs.encoder or inputs.decoder).inputs, tiny.token_lists(0, 3)
        signals = inputs and [Signal(inputs, values.normal(size=[size or 20 for size in inputs.shape])) for _ in "abc"]
        with model.runtime.engine.passes() as passes:
            found = [passes.embed(signals or sequences, mode) for mode in ("mean", "max", "first")]
            if model.spec.classifier:
                found.append(passes.classify(signals or sequences))
            if model.spec.head:
                found += passes.score([[2, *each] for each in sequences], signals)
        return found

    close(*map(results, gpu.both(saved(name)[1])))


@pytest.mark.parametrize("name", ["t5", "llama"])
def test_bfloat16_even_with_no_triton(saved, name, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(fused, "_kernels", lambda: __import__("triton_is_missing"))
        model, reference = regard.load(saved(name)[1], device="cuda"), gpu.both(saved(name)[1])[1]
        output = model.generate(PROMPTS[0], beams=2, max_tokens=5, logprobs=True)
        assert model.precision == "bfloat16" and "failed its check" in caplog.text
        close(list(output.logprobs), reference.score(list(output.tokens), PROMPTS[0]), atol=0.3, rtol=0)
    caplog.clear()


@gpu.only_real
@pytest.mark.parametrize("name", ["t5", "llama", "bart", "gpt2"])
def test_bfloat16(saved, name):
    model, reference = regard.load(saved(name)[1]), gpu.both(saved(name)[1])[1]
    assert (model.device, model.precision) == ("cuda:0", "bfloat16")
    close(model.score(PROMPTS, PROMPTS), reference.score(PROMPTS, PROMPTS), atol=0.5, rtol=0)
    for output in model.generate([PROMPTS[0]] * 40, beams=3, min_tokens=9, max_tokens=9, logprobs=True):
        close(list(output.logprobs[1:-1]), reference.score(list(output.tokens), PROMPTS[0])[1:-1], atol=0.5, rtol=0)


def test_hooks_changed_weights_and_inspection(saved):
    ours, theirs = gpu.both(saved("llama")[1])
    assert ours.inspect(PROMPTS[0], diagnose=False).logprob == pytest.approx(sum(ours.score(PROMPTS[0])), abs=1e-2)
    seen = []
    for model in (ours, theirs):
        model.module.decoder.final_norm.weight.data.neg_()
    ours.module.decoder.register_forward_hook(lambda _, __, hidden: seen.append((len(hidden), hidden.device)))
    agree(*([model.generate([5, 6, 7], min_tokens=5, max_tokens=5, logprobs=True)] for model in (ours, theirs)))
    assert seen == [(3, gpu.DEVICE), *[(1, gpu.DEVICE)] * 4]


@pytest.mark.parametrize(
    "slip",
    [
        lambda x: x + torch.arange(3),
        lambda x: torch.cat((x, torch.tensor([1.0]))),
        lambda x: torch.ones(3)[x.long()],
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: x.numpy(),
    ],
)
def test_the_device_refuses_the_host_s_tensors(slip):
    """On a GPU, this shows that the pretended one has the right rules."""
    slip(torch.ones(3))
    with pytest.raises((RuntimeError, TypeError)):
        slip(torch.tensor([1.0, 1.0, 1.0], device=gpu.DEVICE))


@gpu.only_pretended
def test_a_graph_that_goes_wrong_is_not_used(saved, monkeypatch, caplog):
    monkeypatch.setattr(
        gpu._Graph, "replay", lambda self: [x.zero_() for x in gpu.tree_leaves(self.calls[-9:]) if torch.is_tensor(x)]
    )
    agree(*(generate(model, [(0, 1)], 5) for model in gpu.both(saved("llama")[1])))
    assert "runs eagerly" in caplog.text
    caplog.clear()


def test_running_out_of_memory_shrinks_the_batch_or_says_what_to_lower(saved, monkeypatch):
    def prepare(self, step, *rest):
        if len(step.tokens) > 20 or max(step.lengths) > 45:
            raise torch.OutOfMemoryError
        roomy(self, step, *rest)

    batch, (ours, theirs), roomy = [(at, 1) for at in range(5)], gpu.both(saved("llama")[1]), runner.Runner.prepare
    wanted = generate(theirs, batch, 4)
    monkeypatch.setattr(runner.Runner, "prepare", prepare)
    agree(generate(ours, batch, 4), wanted)
    with pytest.raises(RegardError, match=r"ran out of memory\. Use shorter inputs or fewer beams"):
        ours.generate([5] * 60)
    agree(generate(ours, batch[:1], 4), wanted[:1])


def test_a_fork_is_refused_by_name(saved, monkeypatch):
    model = gpu.both(saved("llama")[1])[0]
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(RegardError, match="does not survive a fork"):
        model.generate([5])


@pytest.mark.parametrize(
    ("cards", "device", "precision", "rank", "outcome"),
    [
        ([], None, None, "", None),
        ([9], None, None, "", "cuda:0"),
        ([9], "cpu", None, "", None),
        ([9], None, "int8", "", None),
        ([7], None, None, "", None),
        ([8, 9], torch.device("cuda", 1), "float32", "", "cuda:1"),
        ([8, 9], None, None, "1", "cuda:1"),
        ([], "cuda", None, "", "'cuda' is not available: .*(without CUDA|no NVIDIA GPU)"),
        ([9], "cuda:1", None, "", "numbered from 0 to 0"),
        ([9], None, None, "1", "no more processes than there are GPUs"),
        ([7], "cuda", None, "", "compute capability 7.0"),
        ([9], "cuda", "int8", "", "bfloat16 or float32"),
        ([9], "mps", None, "", "runs on 'cpu', 'cuda' or 'cuda:N'"),
    ],
)
def test_the_choice_of_device(cards, device, precision, rank, outcome, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("LOCAL_RANK", rank)
    monkeypatch.setattr("regard.ops.cuda.device.cuda", torch.cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cards))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index=0: (cards[index], 0))
    if outcome is None or outcome.startswith("cuda:"):
        chosen = choose_gpu(device, precision)
        assert (chosen and str(chosen.device)) == outcome
    else:
        with pytest.raises(RegardError, match=outcome):
            choose_gpu(device, precision)
