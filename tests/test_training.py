"""Each task learns, from nothing and from a base, and gives a model that runs as it is."""

import json
import math
import random

import pytest
import torch
from training_data import DECODER, ENCODER, NUMBERS, logged, pairs, parallel, write_lines
from typer.testing import CliRunner

import regard
from regard.cli import app


def test_a_translator_learns_and_says_what_it_does(tmp_path, capsys):
    settings = parallel(tmp_path, pairs(800)) | {"quiet": False, "source_language": "en", "target_language": "de"}
    model = regard.train(**settings, steps=160, rate=0.01, dropout=0.0, validate_every=80, batch_tokens=256)
    assert model.translate("three one six two").text == "drei eins 六 zwei"
    told = capsys.readouterr().err
    assert told.index("Unknown to the tokenizer: 0.00%") < told.index("</s>  ->  ") < told.index("should take about")
    assert "tok:13a" in told
    assert logged(tmp_path / "run", "validation")[-1]["bleu"] > 80
    layers = logged(tmp_path / "run", "health")[0]["layers"]
    assert 0 < layers["decoder.blocks.0"]["attention_entropy"] < 1
    assert 1e-4 < layers["encoder.blocks.0"]["update_ratio"] < 1

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    losses = [row["loss"] for row in logged(tmp_path / "run", "train")]
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx(losses, rel=1e-4)


def cycle(tmp_path):
    return write_lines(tmp_path / "text.txt", [" ".join(NUMBERS)] * 400)


def test_a_language_model_by_character_goes_on_with_its_text(tmp_path):
    settings = {"spec": DECODER, "characters": True, "steps": 60, "rate": 0.02, "validate_every": 60}
    model = regard.train("lm", data=cycle(tmp_path), out=tmp_path / "run", **settings)
    assert model.generate("one two th", max_tokens=12).text == "ree four fiv"


def test_a_masked_model_fills_a_gap(tmp_path):
    settings = {"spec": ENCODER, "steps": 150, "rate": 0.01, "max_length": 16, "dropout": 0.0, "validate_every": 150}
    model = regard.train("mlm", data=cycle(tmp_path), out=tmp_path / "run", batch_tokens=256, **settings)
    (tokens,) = model.tokenizer.encode(["two three four five"])
    masked = [*tokens[:2], model.tokenizer.control_tokens["<mask>"], *tokens[3:]]
    assert model.logits(masked)[2].argmax() == tokens[2]


def test_a_chat_model_learns_only_replies_and_to_stop(tmp_path):
    rows = [{"prompt": f"{source}?", "response": NUMBERS[source.split()[-1]]} for source, _ in pairs()]
    data = write_lines(tmp_path / "chat.jsonl", map(json.dumps, rows))
    settings = {"spec": DECODER, "steps": 150, "rate": 0.01, "dropout": 0.0, "validate_every": 150}
    model = regard.train("chat", data=data, out=tmp_path / "run", **settings)
    reply = model.chat("two six four?")
    assert (reply.text, reply.finish_reason) == ("vier", "stop")
    assert model.score("?", "user:\ntwo six four")[0] < -4


def labelled(tmp_path):
    return write_lines(tmp_path / "labels.csv", (f"{'six' in source},{source}" for source, _ in pairs()))


def test_a_classifier_through_the_command_and_a_recipe(tmp_path):
    labelled(tmp_path)
    recipe = write_lines(tmp_path / "r.toml", ['task = "classification"', 'data = "labels.csv"', "epochs = 99"])
    flags = ["--out", tmp_path / "run", "--steps", 30, "--validate-every", 30, "--json", "--quiet"]
    result = CliRunner().invoke(app, ["train", "--recipe", *map(str, [recipe, *flags])], catch_exceptions=False)
    assert json.loads(result.stdout).items() >= {"steps": 30, "metric": 100}.items()
    labels = regard.load(tmp_path / "run").classify(["one six two", "one five two"])
    assert [ranked[0].name for ranked in labels] == ["True", "False"]


def test_a_new_classifier_learns_from_both_texts_of_a_pair(tmp_path):
    texts = [source for source, _ in pairs(1200)]
    rows = [f"{a},{b},{'six' in a}-{'two' in b}" for a, b in zip(texts[::2], texts[1::2], strict=True)]
    data = write_lines(tmp_path / "pairs.csv", ["question,sentence,label", *rows])
    model = regard.train("classification", data=data, out=tmp_path / "run", steps=200, validate_every=200)
    labels = model.classify([("one six four", "three two one"), ("three two one", "one six four")])
    assert [ranked[0].name for ranked in labels] == ["True-True", "False-False"]


@pytest.mark.parametrize("name", ["bert-classifier", "xlm-roberta-classifier", "bart-classifier"])
def test_a_pair_is_learnt_with_the_tokens_and_types_that_classifying_gives_it(saved, tmp_path, name):
    base = regard.load(saved(name)[1])
    texts, names = [(source, f"{source} one") for source, _ in pairs(12)], base.spec.classifier.labels
    rows = ["premise,hypothesis,label", *(f"{a},{b},{names[at % 2]}" for at, (a, b) in enumerate(texts))]
    files = {"data": [rows[0], *rows[3:], f"one,{'two ' * 200},{names[0]}"], "validation_data": rows[:3]}
    paths = {key: write_lines(tmp_path / f"{key}.csv", lines) for key, lines in files.items()}
    regard.train("classification", **paths, base=saved(name)[1], out=tmp_path / "run", steps=1)
    losses = [-math.log(dict(ranked)[names[at]]) for at, ranked in enumerate(base.classify(texts[:2]))]
    assert logged(tmp_path / "run", "validation")[0]["loss"] == pytest.approx(sum(losses) / 2, rel=1e-3)


@pytest.mark.parametrize("lora", [None, 4])
@pytest.mark.parametrize(
    ("name", "task"), [("t5", "translation"), ("llama", "chat"), ("gpt2", "lm"), ("bert", "classification")]
)
def test_fine_tuning_lowers_the_loss_and_lora_is_merged(saved, tmp_path, name, task, lora):
    data = write_lines(tmp_path / "pairs.tsv", map("\t".join, pairs(80)))
    data = {"lm": cycle(tmp_path), "classification": labelled(tmp_path)}.get(task, data)
    settings = {"base": saved(name)[1], "lora": lora, "steps": 12, "rate": 0.003, "validate_every": 6, "max_length": 64}
    model = regard.train(task, data=data, out=tmp_path / "run", batch_tokens=256, **settings)
    losses = {row["step"]: row["loss"] for row in logged(tmp_path / "run", "validation")}
    assert losses[12] < losses[6] and (0 in losses) == (task != "classification")  # a new classifier has no score yet
    base = dict(regard.load(saved(name)[1]).module.named_parameters())
    for key, parameter in model.module.named_parameters():
        if key.endswith("qkv.weight"):
            assert (torch.linalg.matrix_rank(parameter - base[key], atol=1e-5) == 4) == bool(lora)
        elif key.endswith("embedding.weight"):
            assert torch.equal(parameter, base[key]) == bool(lora)


@pytest.mark.parametrize("lora", [None, 2])
def test_tuning_that_does_harm_leaves_the_base_and_says_so(saved, tmp_path, lora, caplog):
    settings = {"base": saved("gpt2")[1], "lora": lora, "steps": 6, "rate": 0.1, "patience": 1, "validate_every": 2}
    other = write_lines(tmp_path / "other.txt", ["Q" * 2000])
    settings |= {"data": other, "validation_data": cycle(tmp_path), "max_length": 64, "average": 2, "quiet": True}
    model = regard.train("lm", out=tmp_path / "run", **settings)
    base, *tuned = (row["loss"] for row in logged(tmp_path / "run", "validation"))
    assert len(tuned) == 3 and base < min(tuned) and "no step scored better than the base" in caplog.text
    assert torch.equal(model.logits([3, 4, 5]), regard.load(saved("gpt2")[1]).logits([3, 4, 5]))


def test_a_pad_token_that_is_the_end_token_is_still_learnt(saved, tmp_path):
    reference, _ = saved("gpt2")
    reference.save_pretrained(base := tmp_path / "base")
    (base / "tokenizer.json").write_bytes((saved("gpt2")[1] / "tokenizer.json").read_bytes())
    for name in ("config.json", "generation_config.json"):
        (base / name).write_text(json.dumps(json.loads((base / name).read_text()) | {"pad_token_id": 1}))
    data = write_lines(tmp_path / "chat.tsv", (f"{source}\tsix" for source, _ in pairs(80)))
    model = regard.train("chat", data=data, base=base, out=tmp_path / "run", steps=30, rate=0.01, validate_every=30)
    assert model.chat("one two").text == "six"


def test_early_stopping_keeps_the_best_model(tmp_path):
    generator = random.Random(0)
    noise = write_lines(tmp_path / "noise.txt", ["".join(generator.choices("abcdefgh", k=400))])
    settings = {"spec": DECODER, "characters": True, "rate": 0.02, "dropout": 0.0, "validation_share": 0.1}
    model = regard.train(
        "lm", data=noise, out=tmp_path / "run", steps=900, warmup=5, validate_every=10, patience=2, **settings
    )
    losses = [row["loss"] for row in logged(tmp_path / "run", "validation")]
    assert losses.index(min(losses)) == len(losses) - 3
    held = model.score(noise.read_text()[360:])
    assert -sum(held) / len(held) == pytest.approx(min(losses), abs=0.01)


def test_a_number_that_is_not_finite_names_its_layer_and_is_not_saved(saved, tmp_path):
    model = regard.load(saved("gpt2")[1])
    model.module.decoder.blocks[1].feed_forward.up.weight.data[3, 3] = torch.inf
    model.save(tmp_path / "base")
    with pytest.raises(regard.RegardError, match=r"decoder\.blocks\.1\.feed_forward\.up is not finite at step 1\b"):
        regard.train("lm", data=cycle(tmp_path), base=tmp_path / "base", out=tmp_path / "run", save_seconds=0)
    assert not list((tmp_path / "run").rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step": 3}, "Did you mean 'steps'"),
        ({"steps": 0}, "steps cannot be 0"),
        ({"steps": 3, "epochs": 1}, "only one of steps and epochs"),
        ({"lora": 4}, "Name one as base"),
        ({"target": None}, "both source and target"),
        ({"spec": DECODER}, "needs a model that is encoder-decoder"),
        ({"max_length": 65}, "takes at most 64"),
        ({"source": "missing.txt"}, "missing.txt cannot be read"),
        ({"source": "/dev/null"}, "cannot take a pipe"),
    ],
)
def test_a_mistake_is_named(tmp_path, change, message):
    with pytest.raises(regard.RegardError, match=message):
        regard.train(**parallel(tmp_path) | change)
