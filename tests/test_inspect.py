"""What a report says is true: against transformers, against the unwatched model, and against planted faults."""

import dataclasses
import functools
import threading
import weakref

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import regard
from regard import RegardError
from regard.inspect import attended, tokens
from regard.inspect.probe import Probe

TEXT = "one two three four five six, and the quick brown fox jumps over the lazy dog"
IDS, SOURCE = list(range(20, 43)), list(range(100, 117))
close = functools.partial(torch.testing.assert_close, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def loaded(saved):
    return functools.cache(lambda name, precision="float32": regard.load(saved(name)[1], precision))


def eager(saved, name):
    reference, folder = saved(name)
    return type(reference).from_pretrained(folder, attn_implementation="eager").requires_grad_(False)


def alarms(result):
    return {finding.name: finding for finding in result.findings if finding.severity != "note"}


@pytest.mark.parametrize("name", ["t5", "gpt2", "llama", "bert"])
def test_weights_match_transformers(saved, loaded, name, monkeypatch):
    monkeypatch.setattr(attended, "SCORES_AT_ONCE", 1)  # so that the queries come in several runs
    if name == "t5":
        report = loaded(name).inspect(SOURCE, IDS)
        out = eager(saved, name)(torch.tensor([SOURCE]), labels=torch.tensor([IDS]), output_attentions=True)
        expected = {"encoder": out.encoder_attentions, "self": out.decoder_attentions, "cross": out.cross_attentions}
    else:
        report = loaded(name).inspect(IDS)
        expected = {"self": eager(saved, name)(torch.tensor([IDS]), output_attentions=True).attentions}
    for kind, layers in expected.items():
        for layer, weights in enumerate(layers):
            close(report.attention(kind, layer), weights[0])
    first, second = ((weights[0].mean(0) + torch.eye(len(IDS))) / 2 for weights in expected["self"])
    close(report.rollout(), second @ first)
    assert not alarms(report)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("name", ["t5", "llama"])
def test_watching_changes_no_bit(loaded, name, precision):
    model = loaded(name, precision)
    scores = model.score(IDS, SOURCE)
    report = model.inspect(SOURCE, IDS)
    expected = torch.tensor(scores, dtype=torch.float64)
    assert [choice.probability for choice in report.choices if choice.token] == expected.exp().tolist()
    assert report.logprob == float(expected.sum()) and model.score(IDS, SOURCE) == scores
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in model.runtime.engine.module.modules())


@pytest.mark.parametrize("name", ["t5", "gpt2"])
def test_a_report_is_of_the_beam_that_was_chosen(loaded, name):
    options = {"beams": 3, "max_tokens": 7, "min_tokens": 3}
    output, report = loaded(name).generate(TEXT, logprobs=True, **options), loaded(name).inspect(TEXT, **options)
    written = [choice for choice in report.choices if choice.token]
    assert [choice.token.id for choice in written] == output.tokens
    assert np.log([choice.probability for choice in written]) == pytest.approx(output.logprobs, abs=1e-4)
    assert all(choice.probability <= choice.alternatives[0][1] + 1e-6 for choice in written)


def test_a_continuation_may_fill_the_context(loaded):
    report = loaded("gpt2").inspect([5] * 1023, max_tokens=9, min_tokens=9, diagnose=False)
    assert len(report.choices) == 2 and report.attention("self", 0).shape == (4, 1024, 1024)


@given(st.text(st.sampled_from("one two你好，界🙂é\n<>"), min_size=1, max_size=20))
def test_labels_are_spans_of_the_text(loaded, text):
    tokenizer = loaded("llama").tokenizer
    read = tokens.from_text(tokenizer, text, framed=False, control=False)
    decoded = tokens.from_ids(tokenizer, read.ids)
    assert decoded.text == text and read.ids == tokenizer.encode([text], framed=False)[0]
    for spelt in (read, decoded):
        assert all(token.label == text[token.start : token.end] != "" for token in spelt.tokens)
        assert "".join(word.label for word in spelt.words()[0]) == text


def test_tokens_merge_into_words(loaded):
    report = loaded("llama").inspect("zebra 你好")
    assert [token.label for token in report.tokens()[0]][-6:] == list("你你你好好好")
    assert [word.label for word in report.tokens(words=True)[0]] == ["<s>", "zebra", " 你", "好"]
    merged, weights = report.attention("self", 1, words=True), report.attention("self", 1)
    close(merged.sum(-1), torch.ones(4, 4))
    close(merged[:, 3, 3], weights[:, -3:, -3:].sum(-1).mean(-1))


def test_ranking_matches_zeroing_each_head_in_transformers(saved, loaded):
    reference, texts = eager(saved, "gpt2"), [IDS, SOURCE]

    def loss():
        ids = [torch.tensor([text]) for text in texts]
        return sum(reference(x, labels=x).loss * (x.shape[1] - 1) for x in ids) / (len(IDS) + len(SOURCE) - 2)

    whole, ranking = loss(), loaded("gpt2").rank_heads(texts)
    assert len(ranking) == 8 and [effect for _, effect in ranking] == sorted((e for _, e in ranking), reverse=True)
    for head, effect in ranking:
        rows = reference.transformer.h[head.layer].attn.c_proj.weight[12 * head.head : 12 * head.head + 12]
        kept = rows.clone()
        rows.zero_()
        assert effect == pytest.approx(float(loss() - whole), abs=1e-4)
        rows.copy_(kept)


def test_ranking_agrees_with_switching_off(loaded):
    model = loaded("t5")
    ranking, whole = dict(model.rank_heads([SOURCE], [IDS])), model.inspect(SOURCE, IDS).logprob
    assert len(ranking) == 24
    for name in ("encoder.1.2", "cross.0.3", "1.0"):
        report = model.inspect(SOURCE, IDS, off=[name])
        (effect,) = (effect for head, effect in ranking.items() if str(head) == name)
        assert effect == pytest.approx((whole - report.logprob) / len(IDS)) and not alarms(report)


def test_an_encoder_is_ranked_by_its_vectors_and_a_classifier_by_its_labels(loaded):
    (head, effect), *_ = loaded("bert").rank_heads([IDS])
    states = (loaded("bert").inspect(IDS, off=off).activation("encoder.blocks.1").values for off in ([], [head]))
    assert effect == pytest.approx(1 - float(torch.cosine_similarity(*(x.mean(0) for x in states), 0)), abs=1e-5)
    torch.manual_seed(0)
    model = regard.build(
        dataclasses.replace(loaded("bert").spec, head=None, classifier=regard.spec.Classifier(("a", "b")))
    )
    (head, effect), *_ = model.rank_heads([IDS])
    before, after = (model.inspect(IDS, off=off).labels for off in ([], [head]))
    assert effect == pytest.approx(sum(p * np.log(p / after[label]) for label, p in before.items()), abs=1e-5)


@pytest.mark.parametrize("name", ["bert-classifier", "xlm-roberta-classifier", "bart-classifier", "t5-classifier"])
@pytest.mark.parametrize("item", ["one two three", ("one two three", "the quick fox")])
def test_a_classifier_is_inspected_on_a_text_or_a_pair_as_it_classifies_them(loaded, name, item):
    model = loaded(name)
    report, (labels,) = model.inspect(item), model.classify([item])
    assert report.labels == pytest.approx(dict(labels), abs=1e-5)
    assert "".join(token.label for token in report.tokens(report.kinds[0])[1]).count("quick") == (len(item) == 2)
    (head, effect), *_ = model.rank_heads([item])
    after = model.inspect(item, off=[head], diagnose=False).labels
    assert effect == pytest.approx(sum(p * np.log(p / after[label]) for label, p in labels), abs=1e-5)


def test_a_classifier_with_one_logit_is_shown_and_ranked_by_it(loaded):
    torch.manual_seed(0)
    classifier = regard.spec.Classifier(("score",), scores="raw")
    model = regard.build(dataclasses.replace(loaded("bert").spec, head=None, classifier=classifier))
    (head, effect), *_ = model.rank_heads([IDS])
    before, after = (model.inspect(IDS, off=off).labels["score"] for off in ([], [head]))
    assert before == pytest.approx(model.module([IDS]).item(), abs=1e-5)
    assert effect == pytest.approx(abs(before - after), abs=1e-5) and effect > 1e-3


def test_patching_matches_a_hook_in_transformers(saved, loaded):
    model, reference, other = loaded("gpt2"), eager(saved, "gpt2"), IDS[::-1]
    donor = model.inspect(other, keep=["decoder.blocks.0.feed_forward.up"])
    patch = donor.activation("decoder.blocks.0.feed_forward.up", positions=[2, -3])

    def put(_module, _inputs, output):
        output[0, [2, -3]] = patch.values

    reference.transformer.h[0].mlp.act.register_forward_hook(put)
    expected = -reference(torch.tensor([IDS]), labels=torch.tensor([IDS])).loss * (len(IDS) - 1)
    assert model.inspect(IDS, patch=[patch]).logprob == pytest.approx(float(expected), abs=1e-3)
    assert abs(model.inspect(IDS).logprob - expected) > 0.01
    whole = model.inspect(IDS, patch=donor.activation("decoder.blocks.0"))
    assert torch.equal(whole.attention("self", 1), donor.attention("self", 1))
    silence = donor.activation("0.2")
    silence.values.zero_()
    assert model.inspect(IDS, patch=[silence]).logprob == model.inspect(IDS, off=[(0, 2)]).logprob


@torch.no_grad()
def test_text_is_generated_with_the_heads_off(saved, loaded):
    model, cut = loaded("llama"), regard.load(saved("llama")[1])
    for block in cut.module.decoder.blocks:
        block.mixer.out.weight.unflatten(1, (4, -1))[:, :2] = 0
    before = model.generate(TEXT, max_tokens=8).text
    report = model.inspect(TEXT, off=["0.0", "0.1", "1.0", "1.1"], max_tokens=8, diagnose=False)
    assert report.output == cut.generate(TEXT, max_tokens=8).text != before
    assert model.inspect(TEXT, max_tokens=8, diagnose=False).output == before


def test_changes_do_not_reach_other_threads(loaded):
    model, results = loaded("gpt2"), []
    expected = model.generate(TEXT, max_tokens=20, logprobs=True)
    worker = threading.Thread(target=lambda: results.extend(model.generate([TEXT] * 3, max_tokens=20, logprobs=True)))
    worker.start()
    while worker.is_alive():
        model.inspect(IDS, off=["0.0", "1.1"], diagnose=False)
    assert results == [expected] * 3


def _head(layer, part, head):
    return layer.qkv.weight.view(3, 4, 12, -1)[part, head], layer.qkv.bias.view(3, 4, 12)[part, head]


def _plant_uniform(blocks):
    for tensor in _head(blocks[1].mixer, 0, 2):
        tensor.zero_()


def _plant_twin(blocks):
    for part in (0, 1):
        for copy, original in zip(_head(blocks[0].mixer, part, 3), _head(blocks[0].mixer, part, 1), strict=True):
            copy.copy_(original)


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize(
    ("name", "plant", "where"),
    [
        ("uniform", _plant_uniform, ["1.2"]),
        ("redundant", _plant_twin, ["0.1", "0.3"]),
        ("dead", lambda blocks: blocks[0].mixer.out.weight[:, 12:24].zero_(), ["0.1"]),
        ("dead", lambda blocks: blocks[1].mixer.out.weight.zero_(), ["1.0", "1.1", "1.2", "1.3"]),
        ("outlier", lambda blocks: blocks[1].feed_forward.down.bias[7].fill_(1e5), ["decoder.blocks.1"]),
        (
            "non-finite",
            lambda blocks: blocks[1].feed_forward.down.bias[7].fill_(np.nan),
            ["decoder.blocks.1.feed_forward.down"],
        ),
    ],
)
def test_a_planted_fault_is_the_only_alarm(saved, name, plant, where, precision):
    model = regard.load(saved("gpt2")[1], precision)
    with torch.no_grad():
        plant(model.module.decoder.blocks)
    for result in (model.inspect(TEXT, max_tokens=2), model.diagnose(iter([TEXT, "", TEXT[::-1]]))):
        (found,) = alarms(result).values()
        assert (found.name, [str(head) for head in found.heads] or [found.layer]) == (name, where)
        assert "NaN," not in result.json() and name in result.html()


def test_gpt2s_published_heads_are_found():
    model = regard.load("openai-community/gpt2")
    report = model.inspect("The ferry leaves at six, unless the fog has not lifted by then.")
    assert not alarms(model.inspect("你好，世界 <script>x</script> hello hello <script>x"))  # here 0.5 is like 0.1
    found = {finding.name: [str(head) for head in finding.heads] for finding in report.findings}
    assert found["previous-token"][0] == "4.11" and "3.0" in found["duplicate-token"]
    assert {"5.5", "6.9"} <= set(found["induction"]) and "5.1" in found["parked"] and not alarms(report)


def test_a_corpus_is_read_as_it_goes(loaded, monkeypatch):
    traces, run, read = [], Probe.run, []

    def counted(*arguments, **keywords):
        assert sum(trace() is not None for trace in traces) == 0
        read.append(next(progress, None))
        traces.append(weakref.ref(trace := run(*arguments, **keywords)))
        return trace

    progress = iter(range(400))
    monkeypatch.setattr(Probe, "run", counted)
    many, one = loaded("gpt2").diagnose(IDS for _ in progress), loaded("gpt2").diagnose([IDS])
    assert len(read) > 10 and read[0] < 100
    assert many.measures["entropy"] == pytest.approx(one.measures["entropy"], abs=1e-5)


def test_alignment_gives_offsets_into_both_texts():
    text = " Yesterday Mary's old dog ate 3 apples."
    alignment = regard.load("google-t5/t5-small").align(
        text, "Marys alter Hund hat gestern 3 Äpfel gefressen.", target="de"
    )
    assert {("Hund", "dog"), ("gestern", "Yesterday"), ("Äpfel", "apples"), ("3", "3")} <= {
        (link.target.text, link.source.text) for link in alignment.links
    }
    for link in alignment.links:
        assert text[link.source.start : link.source.end] == link.source.text
        assert alignment.translation[link.target.start : link.target.end] == link.target.text


def test_a_recording_s_weights_and_probabilities_match_transformers(saved, loaded):
    reference = transformers.WhisperForConditionalGeneration.from_pretrained(
        saved("whisper")[1], attn_implementation="eager"
    )
    model, samples = loaded("whisper"), np.random.default_rng(0).normal(0, 0.1, 12_000).astype(np.float32)
    report = model.inspect(samples, max_tokens=5)
    assert report.output.strip() == model.transcribe(samples, max_tokens=5).text
    read, heard = report.tokens("self")[0], report.tokens("cross")[1]
    features = transformers.WhisperFeatureExtractor(10, chunk_length=1)(
        samples, sampling_rate=16_000, return_tensors="pt"
    )
    theirs = reference(
        **features, decoder_input_ids=torch.tensor([[token.id for token in read]]), output_attentions=True
    )
    for kind, layers in (("encoder", theirs.encoder_attentions), ("cross", theirs.cross_attentions)):
        torch.testing.assert_close(report.attention(kind, 0), layers[0][0], atol=1e-4, rtol=0)
    assert [token.label for token in heard[:2]] == ["0.00", "0.02"] and "<html" in report.html()
    assert model.inspect(samples, "one two").output.strip() == "one two"
    assert len(model.rank_heads([samples], ["one two"])) == len(model.diagnose([samples]).measures["output"])
    with pytest.raises(RegardError, match="up to 1 s of sound"):
        model.inspect(np.tile(samples, 3), max_tokens=5)


def test_a_variant_without_a_matrix_says_so(saved):
    class Mean(torch.nn.Module):
        def forward(self, x, layout, placement, residual):
            return residual + x.mean(0)

    model = regard.load(saved("bert")[1])
    model.module.encoder.blocks[0].mixer = Mean()
    report = model.inspect(TEXT)
    for ask in (lambda: report.attention("self", 0), report.rollout, lambda: model.inspect(TEXT, off=["0.0"])):
        with pytest.raises(RegardError, match="no attention matrix"):
            ask()
    assert "no-matrix" in [finding.name for finding in report.findings] and "no-matrix" in report.html()
    assert len(report.attention("self", 1)) == 4


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m: m("gpt2").inspect(IDS).attention("self", 2), "no layer 2 .* 0 to 1"),
        (lambda m: m("gpt2").inspect(IDS).attention("cross", 0), "It has: self"),
        (lambda m: m("gpt2").inspect(IDS, off=["1.4"]), "no head 4 .* 0 to 3"),
        (lambda m: m("gpt2").inspect(IDS, off=[4]), "names no head"),
        (lambda m: m("gpt2").inspect(IDS).activation("0.0", [23]), "no position 23 .* 0 to 22"),
        (lambda m: m("gpt2").inspect(IDS, keep=["decoder.blocks.2"]), r"decoder.blocks.0 to decoder.blocks.1\."),
        (lambda m: m("gpt2").inspect(IDS).activation("decoder.final_norm"), "keep="),
        (lambda m: m("gpt2").inspect(SOURCE, patch=[m("gpt2").inspect(IDS).activation("0.0")]), "as many tokens"),
        (lambda m: m("gpt2").inspect([5] * 1025), "at most 1,024"),
        (lambda m: m("t5").inspect([5] * 4097), "1 to 4,096"),
        (lambda m: m("gpt2").inspect([]), "empty"),
        (lambda m: m("gpt2").inspect(IDS, IDS, beams=2), "nothing is generated"),
        (lambda m: m("gpt2").diagnose(["", " "]), "no text"),
        (lambda m: m("gpt2").rank_heads([[5]]), "two tokens"),
        (lambda m: m("gpt2").align(TEXT), "encoder-decoder"),
        (lambda m: m("bert").inspect(IDS, IDS), "no target"),
        (lambda m: m("t5").diagnose([IDS, IDS], [IDS]), "as many of each"),
        (lambda m: m("t5").inspect(IDS, IDS).rollout("cross"), "self-attention"),
    ],
)
def test_mistakes_are_explained(loaded, mistake, message):
    with pytest.raises(RegardError, match=message):
        mistake(loaded)


def test_a_report_stays_true_when_the_weights_change_before_it_is_read(saved):
    model = regard.load(saved("gpt2")[1])
    report = model.inspect("one two three", diagnose=False)
    for parameter in model.module.parameters():
        parameter.data.zero_()
    assert report.logprob == pytest.approx(sum(regard.load(saved("gpt2")[1]).score("one two three")))
