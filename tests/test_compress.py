"""Pruning, distillation and rounding, on tiny models in which the right answer is known."""

import json
import random
from dataclasses import replace

import pytest
import tokenizers
import torch
import typer
from typer.testing import CliRunner

import regard
from regard import RegardError, spec
from regard.cli.compress import compress as compress_command
from regard.compress import answers, compress
from regard.compress.parts import Parts
from regard.compress.vocabulary import trimmed

SENTENCE = "one two three four five six seven eight nine ten and the quick brown fox jumps over lazy dog"
WORDS = SENTENCE.split()
DRAWS = random.Random(0)
TEXTS = [" ".join(DRAWS.choices(WORDS, k=DRAWS.randint(3, 9))) for _ in range(60)]
TOKENS, SOURCE = [2, 270, 41, 283, 99, 265, 290], [2, 280, 17, 262]


def logprobs(model, tokens=TOKENS):
    return model.logits(tokens, SOURCE if model.spec.kind == "encoder-decoder" else None).log_softmax(-1)


def divergence(model, original):
    """By the plain formula, on text that neither has seen."""
    (tokens,) = original.runtime.tokenise([" ".join(random.Random(1).choices(WORDS, k=40))])
    ours, theirs = logprobs(model, tokens), logprobs(original, tokens)
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


def smaller(model, folder, texts=TEXTS, **settings):
    targets = texts and (texts[::-1] if model.spec.kind == "encoder-decoder" else None)
    comparison = compress(model, folder, texts, targets, quiet=True, **settings)
    return regard.load(folder), comparison


def short(model):
    """Random models seldom stop, and would be timed on hundreds of tokens."""
    model.usage = replace(model.usage, decoding=replace(model.usage.decoding, max_tokens=6))
    return model


@pytest.mark.parametrize("name", ["t5", "gpt2", "llama"])
@torch.no_grad()
def test_idle_heads_and_units_are_the_ones_removed_and_nothing_changes(saved, tmp_path, name):
    """Covers relative biases, cross-attention, biases, grouped heads and gated units."""
    model = short(regard.load(saved(name)[1]))
    for number, block in enumerate(part for part in model.module.modules() if isinstance(part, regard.nn.Block)):
        block.feed_forward.down.weight[:, number % 2 :: 2] = 0
        for attention in filter(None, (block.mixer, block.cross)):
            attention.out.weight.unflatten(1, (attention.kv_heads, -1))[:, number % 2 :: 2] = 0
    pruned, comparison = smaller(model, tmp_path, heads=0.5, units=0.5, epochs=0)
    torch.testing.assert_close(logprobs(pruned), logprobs(model), atol=1e-4, rtol=0)
    old, new = model.spec.decoder.layers[1], pruned.spec.decoder.layers[1]
    assert (new.mixer.heads, new.feed_forward.hidden) == (old.mixer.heads // 2, old.feed_forward.hidden // 2)
    assert comparison.after["parameters"] < comparison.before["parameters"]
    assert comparison.after["perplexity"] == pytest.approx(comparison.before["perplexity"], rel=1e-3)


@pytest.mark.parametrize(
    ("name", "heads", "left"),
    [
        ("t5", ["encoder.0.0", "0.3", "cross.1.2", "1.0", "1.2"], [3, 2]),
        ("gpt2", ["0.1", "1.0", "1.1", "1.2", "1.3"], [3, 4]),
        ("llama", ["0.0", "0.1", "0.2", "1.3"], [2, 4]),
    ],
)
def test_removing_heads_by_name_is_switching_them_off(saved, tmp_path, name, heads, left):
    """A layer's last head stays in place, and so does one that shares its keys."""
    model, texts = short(regard.load(saved(name)[1])), (SOURCE, TOKENS)
    pruned, _ = smaller(model, tmp_path, None, remove=heads)
    assert [layer.mixer.heads for layer in pruned.spec.decoder.layers] == left
    assert pruned.inspect(*texts).logprob == pytest.approx(model.inspect(*texts, off=heads).logprob, abs=1e-3)
    assert abs(pruned.inspect(*texts).logprob - model.inspect(*texts).logprob) > 0.01


@torch.no_grad()
def test_a_unit_with_a_twin_is_folded_into_it(saved, tmp_path):
    model = regard.load(saved("gpt2")[1])
    for block in model.module.decoder.blocks:
        up = block.feed_forward.up
        up.weight[96:], up.bias[96:] = up.weight[:96], up.bias[:96]
    assert divergence(smaller(model, tmp_path, TEXTS * 2, units=0.25, epochs=0)[0], model) < 2e-3


@torch.no_grad()
def test_the_layer_that_does_nothing_is_removed(saved, tmp_path):
    model = short(regard.load(saved("t5-deep")[1]))
    idle = model.module.decoder.blocks[1]
    for writer in (idle.mixer.out, idle.cross.out, idle.feed_forward.down):
        writer.weight.zero_()
    pruned, _ = smaller(model, tmp_path, layers=1, epochs=0)
    assert (len(pruned.spec.encoder.layers), len(pruned.spec.decoder.layers)) == (2, 2)
    torch.testing.assert_close(logprobs(pruned), logprobs(model), atol=1e-4, rtol=0)


def test_distillation_wins_back_much_of_what_pruning_lost(saved, tmp_path):
    model = regard.load(saved("llama")[1])
    before = logprobs(model)
    texts = [" ".join(random.Random(seed).choices(WORDS, k=40)) for seed in range(2, 66)]
    cut, mended = (smaller(model, tmp_path / str(n), texts, layers=1, epochs=n, rate=0.05)[0] for n in (0, 1))
    assert divergence(mended, model) < 0.9 * divergence(cut, model)
    assert torch.equal(logprobs(regard.load(saved("llama")[1])), before) and torch.equal(logprobs(model), before)


def test_distillation_that_does_harm_is_taken_back(saved, tmp_path):
    model = regard.load(saved("llama")[1])
    texts = [" ".join(random.Random(seed).choices(WORDS, k=40)) for seed in range(2, 34)]
    cut, shaken = (smaller(model, tmp_path / str(n), texts, heads=0.25, epochs=n, rate=1.0)[0] for n in (0, 1))
    assert divergence(shaken, model) < 1.1 * divergence(cut, model)


def test_a_reranker_is_pruned_on_pairs_and_judged_by_its_logit(saved, tmp_path):
    model = regard.load(saved("bert-classifier")[1])
    model.save(tmp_path / "whole")
    manifest = json.loads((path := tmp_path / "whole/regard.json").read_text())
    manifest["spec"]["classifier"]["scores"] = "raw"
    path.write_text(json.dumps(manifest))
    model, pair = regard.load(tmp_path / "whole"), (TEXTS[0], TEXTS[1])
    cut, comparison = smaller(model, tmp_path / "cut", [pair] * 4, units=0.5, vocabulary=280, epochs=0)
    before, after = (dict(each.classify([pair])[0]) for each in (model, cut))
    change = sum(abs(before[label] - after[label]) for label in before) / len(before)
    assert comparison.after["mean change in a logit"] == pytest.approx(change, abs=1e-5) and change > 0


def test_a_new_student_learns_its_teachers_translations(saved, tmp_path):
    teacher, texts = short(regard.load(saved("t5")[1])), TEXTS[:4] * 8
    layer = spec.Layer(spec.Attention(2, 12), spec.FeedForward(48))
    stacks = (spec.Stack((each,), spec.Rotary()) for each in (layer, replace(layer, cross=layer.mixer)))
    shape = spec.Spec(1, 24, *stacks, spec.Head())
    comparison = compress(
        teacher, tmp_path, texts, student=shape, distil="translations", epochs=2, rate=0.2, quiet=True
    )
    student = regard.load(tmp_path)
    assert student.spec.width == 24 and comparison.after["MB"] < comparison.before["MB"]
    assert comparison.after["perplexity"] < 5  # on the teacher's words, where chance would be 300


def test_the_loss_is_the_divergence_with_the_unlisted_tokens_taken_together():
    torch.manual_seed(0)
    logits, (wanted, choices) = torch.randn(5, 30, requires_grad=True), torch.randn(5, 30).softmax(-1).topk(4)
    ours, theirs = (torch.cat([x, 1 - x.sum(-1, True)], 1) for x in (logits.softmax(-1).gather(1, choices), wanted))
    expected = (theirs * (theirs / ours).log()).sum()
    actual = answers.Divergence.apply(logits.clone(), choices, wanted)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(3 * each, logits)[0] for each in (actual, expected)))


@pytest.mark.parametrize("top", [{}, {"classifier": spec.Classifier(("a", "b", "c"))}])
def test_encoders_are_pruned_and_variants_that_cannot_be_are_named(tmp_path, capsys, top):
    torch.manual_seed(0)
    plain = spec.Layer(spec.Attention(4, 12), spec.FeedForward(64))
    mixed = replace(plain, feed_forward=spec.Experts(spec.FeedForward(16), 2, 1))
    model = regard.build(
        spec.Spec(50, 48, spec.Stack((plain, mixed, replace(plain, feed_forward=None)), spec.Alibi(64)), **top)
    )
    texts = [random.Random(seed).choices(range(50), k=8) for seed in range(20)]
    comparison = compress(model, tmp_path, texts, heads=0.25, units=0.5, epochs=0.5)
    assert "encoder.blocks.1.feed_forward (Experts)" in capsys.readouterr().err
    layers = regard.load(tmp_path).spec.encoder.layers
    assert (sum(layer.mixer.heads for layer in layers), layers[0].feed_forward.hidden) == (9, 32)
    assert list(comparison.after.values())[-1] >= 0.5


@pytest.mark.parametrize("kind", ["BPE", "Unigram", "WordPiece"])
def test_a_trimmed_vocabulary_keeps_the_texts_tokens_and_still_spells_the_rest(saved, kind):
    tokenizer = tokenizers.Tokenizer(getattr(tokenizers.models, kind)())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = getattr(tokenizers.trainers, f"{kind.replace('BPE', 'Bpe')}Trainer")
    tokenizer.train_from_iterator(TEXTS, trainer(special_tokens=["<pad>", "</s>", "<s>", "[UNK]"], show_progress=False))
    tokenizer.add_special_tokens(["<last>"])
    frame = [("<last>", tokenizer.token_to_id("<last>"))]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A <last>", special_tokens=frame)
    parts, seen = replace(Parts.of(regard.load(saved("llama")[1])), tokenizer=tokenizer.to_str()), "quick lazy fox"
    size = tokenizer.get_vocab_size() - 2
    fewer, new = trimmed(parts, size, [tokenizer.encode(seen).ids])
    old_model, new_model = parts.model("float32", 1), fewer.model("float32", 1)
    (old_ids,), (new_ids,) = (model.tokenizer.encode([seen]) for model in (old_model, new_model))
    assert new_ids == [new[token] for token in old_ids] and fewer.spec.vocabulary == size
    torch.testing.assert_close(new_model.logits(new_ids), old_model.logits(old_ids)[:, list(new)])
    spelt = tokenizers.Tokenizer.from_str(fewer.tokenizer).encode(" ".join(WORDS), add_special_tokens=False).tokens
    assert "".join(spelt).replace("##", "") == "".join(WORDS)


@pytest.mark.parametrize("name", ["t5", "gpt2"])
def test_a_shortlist_limits_what_is_written_and_not_what_is_read(saved, name):
    model = regard.load(saved(name)[1])
    read, written = model.runtime.tokenise(["quick lazy fox", "one two three"])
    fewer, new = trimmed(Parts.of(model), model.spec.vocabulary, [read], model.spec.vocabulary - 12, [written])
    listed, olds = fewer.model("float32", 1), list(new)
    assert [olds[token] for token in next(listed.runtime.tokenise([SENTENCE]))] == next(
        model.runtime.tokenise([SENTENCE])
    )
    source = read if model.spec.encoder else None
    ours = listed.logits([new[token] for token in written], source and [new[token] for token in source])
    ruled_out = int((fewer.tensors["head.bias"] < 0).sum())
    assert 0 < ruled_out <= 12 and min(new[token] for token in written) >= ruled_out
    torch.testing.assert_close(ours[:, ruled_out:], model.logits(written, source)[:, olds[ruled_out:]])
    assert ours.softmax(-1)[:, :ruled_out].sum() == 0


@pytest.mark.parametrize("name", ["t5", "llama-tied"])
def test_saved_int8_loads_directly_and_is_int8_to_the_bit(saved, tmp_path, name):
    rounded, comparison = smaller(short(regard.load(saved(name)[1])), tmp_path, None, precision="int8")
    assert rounded.precision == "int8" and comparison.after["MB"] < 0.6 * comparison.before["MB"]
    assert torch.equal(logprobs(rounded), logprobs(regard.load(saved(name)[1], "int8")))
    torch.testing.assert_close(logprobs(regard.load(tmp_path, "float32")), logprobs(rounded), atol=0.5, rtol=0)


def test_int4_from_text_beats_plain_rounding_and_lasts_until_the_weights_change(saved, tmp_path):
    model = regard.load(saved("llama")[1])
    rounded, _ = smaller(model, tmp_path, precision="int4")
    assert rounded.precision == "int4"
    assert divergence(rounded, model) < 0.8 * divergence(regard.load(saved("llama")[1], "int4"), model)
    before, weight = logprobs(rounded), rounded.module.decoder.blocks[0].mixer.out.weight
    assert torch.equal(logprobs(rounded), before)
    weight.data.zero_()
    assert (logprobs(rounded) - before).abs().max() > 0.5
    manifest = json.loads((tmp_path / "regard.json").read_text())
    manifest["rounded"]["head.weight"]["inputs"] = 4096
    (tmp_path / "regard.json").write_text(json.dumps(manifest))
    with pytest.raises(RegardError, match=r"head\.weight .* is incomplete"):
        regard.load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "Say what to do"),
        ({"heads": 3}, "heads cannot be 3"),
        ({"heads": 0.9}, "The range is 0 to 0.5"),
        ({"layers": 2}, "The range is 0 to 1"),
        ({"vocabulary": 20}, "The range is 2.. to 300"),
        ({"shortlist": 20}, "The shortlist cannot have 20"),
        ({"units": 0.5, "stack": "encoder"}, "has no encoder"),
        ({"units": 0.5, "texts": None}, "needs texts"),
        ({"units": 0.5, "texts": "a file.txt"}, "lists of texts"),
        ({"units": 0.5, "texts": ["one", " "]}, "at least two texts"),
        ({"student": "tiny"}, "kind is encoder-decoder"),
        ({"student": "tiny-decoder", "layers": 1}, "trained as it is"),
        ({"precision": "int3"}, "precision cannot be"),
    ],
)
def test_mistakes_are_refused_and_nothing_is_written(saved, tmp_path, settings, message):
    with pytest.raises(RegardError, match=message):
        compress(saved("llama")[1], tmp_path / "out", **{"texts": TEXTS} | settings)
    assert not (tmp_path / "out").exists()


def test_the_command_prints_before_and_after_and_overwrites_nothing(saved, tmp_path):
    (app := typer.Typer()).command()(compress_command)
    (tmp_path / "texts.txt").write_text("\r\n".join(TEXTS), "utf-16")
    command = [str(saved("gpt2")[1]), "--data", str(tmp_path / "texts.txt"), "--units", "0.5"]
    command += ["--vocabulary", "290", "--epochs", "0.2", "--precision", "int8", "--out"]
    table = CliRunner().invoke(app, [*command, str(tmp_path / "a")], catch_exceptions=False).stdout
    assert all(name in table for name in ("before", "after", "MB", "new tokens a second", "perplexity", "6 held-out"))
    assert regard.load(tmp_path / "a").generate("one two", max_tokens=3).tokens
    with pytest.raises(RegardError, match="holds something already"):
        CliRunner().invoke(app, [*command, str(tmp_path / "a")], catch_exceptions=False)
