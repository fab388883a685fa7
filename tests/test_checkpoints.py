"""Checkpoints that are damaged, mismatched or odd: each loads rightly, or is refused with the cause."""

import json
import os
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import tiny
import torch
import transformers

import regard
from regard import RegardError
from regard.checkpoints.export import export
from regard.checkpoints.load import read_checkpoint
from regard.spec import Picture


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda name: shutil.copytree(saved(name)[1], tmp_path / name)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    tensors = {name: value.clone() for name, value in safetensors.torch.load_file(folder / "model.safetensors").items()}
    change(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"rope_parameters": {"rope_type": "spiral"}}, "rope_type .* 'spiral'"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic', which is not supported"),
        ("llama", {"hidden_act": "mish"}, "hidden_act .* 'mish'"),
        ("llama", {"model_type": "mamba", "auto_map": {"AutoModel": "own.Model"}}, "'mamba' is not supported.*llama"),
        ("llama", {"num_hidden_layers": 3}, "lack layers.2"),
        ("llama", {"num_hidden_layers": 1}, "hold layers.1"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers in config.json cannot be"),
        ("llama", {"intermediate_size": 99}, r"gate_proj.* \(99, 48\)"),
        ("llama", {"hidden_size": "48"}, "hidden_size in config.json cannot be '48'"),
        ("llama", {"num_key_value_heads": 3}, "cannot share"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantised"),
        ("llama-tied", {"tie_word_embeddings": False}, "lack lm_head.weight"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("gpt2", {"is_causal": False}, "is_causal"),
        ("gpt2", {"n_head": 5}, "not a multiple"),
        ("gpt-neox", {"rope_parameters": {"rope_type": "longrope"}}, "'longrope', which is not supported"),
        ("qwen2", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types in config.json cannot be"),
        ("bert-tokens", {"architectures": None}, 'Set its `architectures` to .*"BertForTokenClassification"'),
        ("bert-classifier", {"id2label": {"0": "no", "1": "yes"}}, r"classifier.weight is stored as \(3, 48\)"),
        ("bert-classifier", {"id2label": {"0": "a", "1": "b", "7": "c"}}, "each label from 0 to 2"),
        ("roberta", {"max_position_embeddings": 198}, r"position_embeddings.weight is stored as \(200, 48\)"),
        ("marian", {"share_encoder_decoder_embeddings": False}, "share_encoder_decoder_embeddings"),
        ("whisper", {"num_mel_bins": 12}, r"conv1.weight .* calls for \(48, 12, 3\)"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_by_name(copy_of, name, changes, message):
    folder = copy_of(name)
    edit_json(folder / "config.json", **changes)
    with pytest.raises(RegardError, match=message):
        regard.load(folder)


@pytest.mark.parametrize(
    ("name", "output"), [("llama", "lm_head"), ("marian", "lm_head"), ("bert", "cls.predictions.decoder")]
)
def test_a_distinct_output_matrix_outranks_a_config_that_says_tied(copy_of, name, output):
    folder, matrix = copy_of(name), torch.randn(tiny.VOCABULARY, 48)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_weights(folder, lambda tensors: tensors.update({f"{output}.weight": matrix}))
    module = regard.load(folder).module
    assert torch.equal(module.head.weight, matrix) and not torch.equal(module.embedding.weight, matrix)


def test_a_missing_head_is_never_left_random(copy_of):
    """The config still claims one. What is stored is an encoder, and that is all that is offered."""
    folder = copy_of("bert-classifier")
    edit_weights(folder, lambda tensors: [tensors.pop(f"classifier.{part}") for part in ("weight", "bias")])
    assert regard.load(folder).runtime.abilities == ["embed"]


@pytest.mark.parametrize(
    ("changes", "scores"),
    [
        ({}, "softmax"),
        ({"problem_type": "multi_label_classification"}, "sigmoid"),
        ({"problem_type": "regression"}, "raw"),
    ],
)
def test_a_classifier_has_the_configs_labels_and_kind_of_score(copy_of, tmp_path, changes, scores):
    edit_json((folder := copy_of("distilbert-classifier")) / "config.json", **changes)
    export(read_checkpoint(folder), tmp_path / "out")
    for model in map(regard.load, (folder, tmp_path / "out")):
        assert (model.spec.classifier.labels, model.spec.classifier.scores) == (("no", "maybe", "yes"), scores)


@pytest.mark.parametrize("side", [16, 56])
def test_another_image_size_resamples_the_positions(saved, copy_of, side):
    edit_json((folder := copy_of("vit")) / "config.json", image_size=side)
    image = torch.randn(1, 3, side, side)
    expected = saved("vit")[0](image, interpolate_pos_encoding=True).logits
    torch.testing.assert_close(regard.load(folder).module(image), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "settings", "picture"),
    [
        (
            "vit",
            {"size": 24, "image_mean": [0.1, 0.2, 0.3], "image_std": 0.4},
            Picture(mean=(0.1, 0.2, 0.3), spread=(0.4,)),
        ),
        (
            "vit",
            {"size": 24, "resample": 1, "do_normalize": False, "do_rescale": False},
            Picture(None, "lanczos", 1, (0,), (1,)),
        ),
        ("clip", {"size": 28, "crop_size": 24, "image_mean": 0.5, "image_std": 0.5}, Picture(28, "bicubic")),
    ],
)
def test_an_image_processors_settings_are_read_and_written(copy_of, tmp_path, name, settings, picture):
    ((folder := copy_of(name)) / "preprocessor_config.json").write_text(json.dumps(settings))
    assert regard.load(folder).usage.picture == picture
    export(read_checkpoint(folder), tmp_path / "out")
    kind = {"vit": "ViTImageProcessorPil", "clip": "CLIPImageProcessorPil"}[name]
    image = np.random.default_rng(0).integers(0, 255, (40, 60, 3), np.uint8)
    before, after = (getattr(transformers, kind).from_pretrained(path)(image) for path in (folder, tmp_path / "out"))
    np.testing.assert_array_equal(before.pixel_values, after.pixel_values)


@pytest.mark.parametrize("beams", [1, 3])
def test_forced_first_and_last_tokens(saved, copy_of, beams):
    settings = {
        "forced_bos_token_id": 9,
        "min_length": 6,
        "max_length": 9,
        "no_repeat_ngram_size": 2,
        "num_beams": beams,
    }
    edit_json((folder := copy_of("bart")) / "generation_config.json", **settings)
    model, sources = regard.load(folder), tiny.token_lists(0, 4)
    for source, output in zip(sources, model.generate(sources), strict=True):
        assert [output.tokens] == tiny.reference_outputs(saved("bart")[0], source, **settings)[0]


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("model.safetensors", "model.safetensors is truncated"),
        ("config.json", "config.json cannot be read as JSON"),
        ("tokenizer.json", "not a valid tokenizer"),
    ],
)
def test_a_truncated_file_is_named(copy_of, file, message):
    folder = copy_of("gpt2")
    os.truncate(folder / file, (folder / file).stat().st_size // 2)
    with pytest.raises(RegardError, match=message):
        regard.load(folder)


def test_a_missing_shard_is_named(saved, tmp_path):
    saved("gpt2")[0].save_pretrained(tmp_path, max_shard_size="40KB")
    (shard := sorted(tmp_path.glob("model-*"))[1]).unlink()
    with pytest.raises(RegardError, match=f"{shard.name} is missing"):
        regard.load(tmp_path)


def test_what_is_not_a_model(tmp_path):
    (tmp_path / "file").touch()
    for name, message in [(tmp_path, "no config.json"), (tmp_path / "file", "is a file"), ("./nowhere", "no folder")]:
        with pytest.raises(RegardError, match=message):
            regard.load(name)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickled_code_never_runs(copy_of, tmp_path):
    folder = copy_of("gpt2")
    (folder / "model.safetensors").unlink()
    torch.save({"wte.weight": Payload(str(tmp_path / "ran"))}, folder / "pytorch_model.bin")
    with pytest.raises(RegardError, match="could run code"):
        regard.load(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_weights_that_are_not_numbers_give_an_error_and_no_text(copy_of, precision):
    folder = copy_of("gpt2")
    edit_weights(folder, lambda tensors: tensors["transformer.h.0.mlp.c_fc.weight"][3].fill_(torch.nan))
    model = regard.load(folder, precision)
    for task in (model.generate, model.embed, model.score, lambda text: model.generate(text, beams=2)):
        with pytest.raises(RegardError, match="NaN"):
            task("one two")


def test_without_a_network_a_cached_model_works_and_another_names_the_cause():
    regard.load("google-t5/t5-small")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "NO_PROXY": "127.0.0.1",
        }
        code = "import regard; print(regard.load('google-t5/t5-small').spec.width); regard.load('nobody/nothing')"
        result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert result.stdout == "512\n"
    assert "RegardError: 'nobody/nothing' is not a folder, is not in the cache, and could not be" in result.stderr


def test_save_keeps_what_is_not_its_own(saved, copy_of, tmp_path):
    model, other = regard.load(saved("gpt2")[1]), copy_of("llama")
    with pytest.raises(RegardError, match="something other than a Regard model"):
        model.save(other)
    model.save(out := tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    first = regard.load(out)
    regard.load(other).save(out)
    assert regard.load(out).spec == regard.load(other).spec and (out / "notes.txt").read_text() == "mine"
    assert torch.equal(first.logits([4, 5]), model.logits([4, 5]))  # it still reads the file that it opened


def test_a_later_format_asks_for_an_upgrade(saved, tmp_path):
    regard.load(saved("gpt2")[1]).save(tmp_path)
    edit_json(tmp_path / "regard.json", format_version=2)
    with pytest.raises(RegardError, match="Upgrade"):
        regard.load(tmp_path)


def test_generation_settings_are_the_defaults(copy_of):
    folder = copy_of("llama")
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.6, max_new_tokens=5, eos_token_id=[1, 7])
    model = regard.load(folder)
    assert (model.usage.decoding.temperature, model.usage.decoding.top_k, model.usage.end_tokens) == (0.6, 50, (1, 7))
    assert len({tuple(model.generate([9], min_tokens=5).tokens) for _ in range(9)}) > 1
    assert len(model.generate([9], beams=2, min_tokens=5).tokens) == 5


def test_the_activation_that_t5_saved_outranks_the_one_that_it_came_from(saved, copy_of):
    edit_json((folder := copy_of("flan-t5")) / "config.json", dense_act_fn="relu")
    wanted = tiny.reference_logits(type(saved("flan-t5")[0]).from_pretrained(folder), [0, 5, 6], [7, 8, 9])
    torch.testing.assert_close(regard.load(folder).logits([0, 5, 6], [7, 8, 9]), wanted, atol=1e-3, rtol=0)


def test_a_checkpoint_s_stop_strings_hold_and_are_exported(copy_of, tmp_path):
    whole = regard.load(folder := copy_of("t5")).generate([5, 9, 17, 33, 9, 17], max_tokens=12).text
    edit_json(folder / "generation_config.json", stop_strings=whole[2])
    regard.load(folder).export(tmp_path / "out")
    for model in map(regard.load, (folder, tmp_path / "out")):
        assert model.generate([5, 9, 17, 33, 9, 17], max_tokens=12).text == whole.partition(whole[2])[0]


@pytest.mark.parametrize(
    "setting", [{"guidance_scale": 3.0}, {"watermarking_config": {"bias": 2}}, {"eta_cutoff": 0.1}, {"typical_p": 0.9}]
)
@pytest.mark.parametrize("samples", [False, True])
def test_decoding_that_is_not_implemented_is_refused(copy_of, setting, samples):
    edit_json((folder := copy_of("llama")) / "generation_config.json", do_sample=samples, **setting)
    with pytest.raises(RegardError, match=next(iter(setting))):
        regard.load(folder)


def test_an_adapter_is_not_left_out_in_silence(copy_of):
    ((folder := copy_of("llama")) / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(RegardError, match="PEFT adapter"):
        regard.load(folder)


def test_a_chat_template_is_given_what_transformers_gives(copy_of):
    template = (
        "{% if tools is not none %}six{% endif %}{% if documents is defined %}ten{% endif %}{{ messages|tojson }}"
    )
    ((folder := copy_of("llama")) / "chat_template.jinja").write_text(template)
    messages = [{"role": "user", "content": "é <b>"}]
    wanted = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(messages)["input_ids"]
    assert regard.load(folder).chat_prompt(messages) == wanted


def sentence_model(folder, mode="mean_tokens"):
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{mode}": True}))
    (folder / "config_sentence_transformers.json").write_text("{}")
    return folder


@pytest.mark.parametrize("mode", ["mean_tokens", "max_tokens", "cls_token", "lasttoken"])
def test_sentence_transformers_pooling(saved, copy_of, mode):
    folder = sentence_model(copy_of("bert"), mode)
    texts, tokenizer = (
        ["one two three", "the lazy dog jumps over ten"],
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    for text, vector in zip(texts, regard.load(folder).embed(texts), strict=True):
        states = saved("bert")[0].bert(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0].detach()
        pooled = {"mean_tokens": states.mean(0), "max_tokens": states.amax(0), "cls_token": states[0]}.get(
            mode, states[-1]
        )
        np.testing.assert_allclose(vector, pooled / pooled.norm(), atol=1e-5)


def test_a_default_prompt_and_fewer_dimensions_hold_and_are_exported(copy_of, tmp_path):
    plain = regard.load(folder := sentence_model(copy_of("bert")))
    settings = {"prompts": {"query": "one two: ", "document": ""}, "default_prompt_name": "query", "truncate_dim": 8}
    edit_json(folder / "config_sentence_transformers.json", **settings)
    regard.load(folder).export(tmp_path / "out")
    for model in map(regard.load, (folder, tmp_path / "out")):
        assert np.array_equal(model.embed(["the dog"]), plain.embed(["one two: the dog"])[:, :8])
        assert np.array_equal(model.embed("the dog", prefix=""), plain.embed("the dog")[:8])
        assert model.embed([]).shape == (0, 8)
    edit_json(folder / "1_Pooling/config.json", include_prompt=False)
    with pytest.raises(RegardError, match=r"include_prompt .* not supported"):
        regard.load(folder)


def test_a_prefix_starts_every_window(copy_of):
    folder = sentence_model(copy_of("bert"))
    length = len(regard.load(folder).tokenizer.encode(["one two the dog"])[0])
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": length}))
    model = regard.load(folder)
    np.testing.assert_allclose(
        model.embed("the dog the dog", prefix="one two "), model.embed("one two the dog"), 0, 1e-6
    )
    with pytest.raises(RegardError, match="no room"):
        model.embed("a", prefix="one two " * 9)


@pytest.mark.parametrize("activation", ["linear.Identity", "activation.Sigmoid", "activation.Tanh"])
def test_a_reranker_s_activation(saved, copy_of, activation):
    folder = copy_of("bert-classifier")
    settings = {"activation_fn": f"torch.nn.modules.{activation}"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))
    if "Tanh" in activation:
        with pytest.raises(RegardError, match="'Tanh', which is not supported"):
            regard.load(folder)
        return
    model = regard.load(folder)
    logits = saved("bert-classifier")[0](torch.tensor(model.tokenizer.encode(["the dog"]))).logits[0]
    wanted = getattr(torch.nn, activation.split(".")[1])()(logits).sort(descending=True).values
    assert [label.score for label in model.classify("the dog")] == pytest.approx(wanted.tolist(), abs=1e-4)
