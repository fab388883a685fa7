"""Models that never were transformers checkpoints, and the side files. `test_families.py` exports every family."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import tiny
import tokenizers
import torch
import transformers
from training_data import NUMBERS, parallel, write_lines
from typer.testing import CliRunner

import regard
from regard import RegardError
from regard.checkpoints.export import export
from regard.checkpoints.load import Checkpoint, read_checkpoint
from regard.cli import app
from regard.spec import Classifier, FeedForward, Head, Pooling, Spec, Usage, Vectors, preset


def shrunk(name, **changes):
    """A preset with two narrow layers in each stack."""
    spec = preset(name)

    def stack(whole):
        layer = whole.layers[0]
        mixer, feed_forward = replace(layer.mixer, heads=4, head_size=8), replace(layer.feed_forward, hidden=48)
        layer = replace(layer, mixer=mixer, feed_forward=feed_forward, cross=layer.cross and mixer)
        return replace(whole, layers=(layer,) * 2, embedding_scale=32**0.5 if whole.embedding_scale > 1 else 1.0)

    stacks = {side: stack(getattr(spec, side)) for side in ("encoder", "decoder") if getattr(spec, side)}
    return replace(spec, **{"vocabulary": 330, "width": 32, **stacks, **changes})


def checkpoint_of(spec, usage=None):
    torch.manual_seed(0)
    module = regard.nn.Transformer(spec).eval()
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return Checkpoint(module, usage or Usage())


def loaded(checkpoint, folder):
    model, report = getattr(transformers, export(checkpoint, folder)).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.mark.parametrize(
    ("name", "changes", "architecture"),
    [
        ("base", {}, "MarianMTModel"),
        ("base", {"head": Head(tied=False, bias=True)}, "MarianMTModel"),
        ("tiny-decoder", {}, "LlamaForCausalLM"),
        ("tiny-decoder", {"width": 30}, "MistralForCausalLM"),
        ("tiny-encoder", {}, "EuroBertForMaskedLM"),
        ("gpt2-small", {}, "GPT2LMHeadModel"),
        ("bert-base", {}, "BertForMaskedLM"),
        ("bert-base", {"head": Head(tied=False, transform="gelu")}, "BertForMaskedLM"),
    ],
)
def test_a_preset_gives_the_same_logits(name, changes, architecture, tmp_path):
    checkpoint, (tokens, source) = checkpoint_of(shrunk(name, **changes)), tiny.token_lists(3, 2)
    exported, source = (
        loaded(checkpoint, tmp_path),
        source if checkpoint.module.spec.kind == "encoder-decoder" else None,
    )
    assert type(exported).__name__ == architecture
    expected = checkpoint.module([tokens], source and [source])
    torch.testing.assert_close(tiny.reference_logits(exported, tokens, source), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("task", "name"), [("translation", "base"), ("lm", "tiny-decoder")])
def test_a_trained_model_writes_the_same_text_with_no_settings_given(task, name, tmp_path):
    text = write_lines(tmp_path / "text.txt", [" ".join(NUMBERS)] * 400)
    settings = parallel(tmp_path) if task == "translation" else {"task": task, "data": text, "out": tmp_path / "run"}
    model = regard.train(**settings | {"spec": shrunk(name), "steps": 10, "rate": 0.01, "quiet": True})
    result = CliRunner().invoke(app, ["export", str(tmp_path / "run"), "--out", str(tmp_path / "out"), "--json"])
    exported = getattr(transformers, json.loads(result.stdout)["architecture"]).from_pretrained(tmp_path / "out")
    tokenizer, prompt = transformers.AutoTokenizer.from_pretrained(tmp_path / "out"), "two 六 four"
    ids = tokenizer(prompt, return_tensors="pt")
    written = exported.generate(**ids)[0, 0 if task == "translation" else ids.input_ids.shape[1] :]
    ours = model.translate(prompt, bare=True) if task == "translation" else model.generate(prompt)
    assert tokenizer.decode(written, skip_special_tokens=True).strip() == ours.text.strip()


@pytest.mark.parametrize(
    ("start", "stem"),
    [
        ({}, "EuroBert"),
        ({"spec": shrunk("tiny-decoder")}, "Llama"),
        ({"spec": shrunk("bert-base")}, "Bert"),
        ("bert-tokens", "Bert"),
        ("distilbert", "DistilBert"),
        ("xlm-roberta-classifier", "XLMRoberta"),
        ("mpnet", "MPNet"),
        ("gpt2", "GPT2"),
        ("bart", "Bart"),
        ("flan-t5", "T5"),
        ("mt5", "MT5"),
    ],
)
def test_a_new_classifier_gives_the_same_scores(start, stem, saved, tmp_path):
    if isinstance(start, str):
        start = {"base": shutil.copytree(saved(start)[1], tmp_path / "base")}
        tokenizer, end = tiny.tokenizer(), json.loads((tmp_path / "base/config.json").read_text())["eos_token_id"]
        frame = ("$A </s>", None, [("</s>", 1)]) if end == 1 else ("<s> $A", None, [("<s>", 2)])  # as real ones do
        tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(*frame)
        tokenizer.save_pretrained(tmp_path / "base")
        if stem == "GPT2":  # whose texts then end in its pad token
            config = tmp_path / "base/config.json"
            config.write_text(json.dumps(json.loads(config.read_text()) | {"pad_token_id": end}))
    data = write_lines(tmp_path / "a.tsv", ["text\tlabel", *(f"{a} {b}\t{len(a)}" for a in NUMBERS for b in NUMBERS)])
    model = regard.train("classification", data=data, out=tmp_path / "run", steps=2, rate=0.01, quiet=True, **start)
    assert model.export(tmp_path / "out") == f"{stem}ForSequenceClassification"
    exported = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    texts = ["three four five", "two"]
    batch = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(texts, padding=True, return_tensors="pt")
    for labels, scores in zip(model.classify(texts), exported(**batch).logits.softmax(-1).tolist(), strict=True):
        wanted = dict(zip(exported.config.id2label.values(), scores, strict=True))
        assert dict(labels) == pytest.approx(wanted, abs=1e-5)


def test_the_image_preset_gives_the_same_labels(tmp_path):
    checkpoint = checkpoint_of(shrunk("tiny-vit", vocabulary=0, classifier=Classifier(("cat", "dog"))))
    exported, images = loaded(checkpoint, tmp_path), torch.randn(2, 3, 32, 32)
    assert exported.config.id2label == {0: "cat", 1: "dog"}
    torch.testing.assert_close(exported(images).logits, checkpoint.module(images), atol=1e-4, rtol=0)


def _with_layer(spec, index, **changes):
    layers = [replace(layer, **changes) if at == index else layer for at, layer in enumerate(spec.decoder.layers)]
    return replace(spec, decoder=replace(spec.decoder, layers=tuple(layers)))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (_with_layer(shrunk("tiny-decoder"), 0, feed_forward=None), r"decoder.layers\[0\].feed_forward is none"),
        (preset("tiny-two-tower"), "nearest is CLIP, but encoder is present where that has none"),
        (shrunk("tiny"), "encoder.positions is Rotary where that has Sinusoidal"),
        (
            _with_layer(shrunk("gpt2-small"), 1, feed_forward=FeedForward(40, "gelu_tanh")),
            r"nearest is GPT2, but decoder.layers\[1\].feed_forward.hidden is 40 where that has 48\.$",
        ),
        (shrunk("bert-base", head=None, classifier=Classifier(("a", "b"), "mean", "tanh")), "classifier.reads is mean"),
        (
            shrunk("gpt2-small", head=None, classifier=Classifier(("a", "b"), "last")),
            "no place for .* classifier.out.bias",
        ),
        (
            Spec(0, 32, replace(shrunk("bert-base").encoder, inputs=Vectors(3))),
            "none is encoder-only and reads Vectors",
        ),
    ],
)
def test_what_no_family_can_express_is_named_and_nothing_is_written(spec, message, tmp_path):
    with pytest.raises(RegardError, match=message):
        export(checkpoint_of(spec), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_export_replaces_nothing(saved):
    folder = saved("gpt2")[1]
    with pytest.raises(RegardError, match="not empty"):
        export(read_checkpoint(folder), folder)


def test_weights_in_16_bits_stay_so_until_they_are_changed(saved, tmp_path):
    transformers.AutoModelForCausalLM.from_pretrained(saved("llama")[1], dtype="bfloat16").save_pretrained(
        tmp_path / "a"
    )
    export(checkpoint := read_checkpoint(tmp_path / "a"), tmp_path / "b")
    checkpoint.module.decoder.final_norm.weight.data += 1e-4
    export(checkpoint, tmp_path / "c")
    sizes = [(tmp_path / name / "model.safetensors").stat().st_size for name in "abc"]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.01) and sizes[2] > 1.9 * sizes[0]


def test_the_chat_template_and_the_pooling_go_too(saved, tmp_path):
    checkpoint, messages = read_checkpoint(saved("llama")[1]), [{"role": "user", "content": "one two"}]
    checkpoint.usage = replace(checkpoint.usage, pooling=Pooling("last", True, 7))
    export(checkpoint, tmp_path)
    ours, tokenizer = regard.Model(checkpoint), transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids == ours.chat_prompt(messages)
    assert ours.chat_prompt(messages).count(ours.usage.start_token) == 1
    np.testing.assert_array_equal(regard.load(tmp_path).embed("one two three " * 4), ours.embed("one two three " * 4))


def test_a_new_classifier_starts_from_the_pooler_that_was_pretrained(saved, tmp_path):
    bare = saved("bert-classifier")[0].bert
    bare.save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    data = write_lines(tmp_path / "a.tsv", [f"{a} {b}\t{len(a)}" for a in NUMBERS for b in NUMBERS])
    model = regard.train("classification", data=data, base=tmp_path / "base", out=tmp_path / "run", steps=1, rate=1e-6)
    torch.testing.assert_close(model.module.classifier.transform.weight, bare.pooler.dense.weight, atol=1e-5, rtol=0)
