"""Real checkpoints, from the hub, against transformers. `benchmarks/quality.py` does the same on much more text."""

import numpy as np
import pytest
import tiny
import torch
import transformers

import regard
from regard.compress import compress

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The ferry leaves at six, unless the fog on the river has not lifted by then.",
    "She planted tomatoes, beans and a single apple tree behind the old school.",
    "Most of the library's maps were drawn by hand more than two hundred years ago.",
]


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small", "openai-community/gpt2", SMOL])
def test_text_models(name):
    translates, tokenizer = "t5" in name, transformers.AutoTokenizer.from_pretrained(name)
    kind = transformers.AutoModelForSeq2SeqLM if translates else transformers.AutoModelForCausalLM
    reference, model = kind.from_pretrained(name, dtype=torch.float32), regard.load(name)
    prompts = [f"translate English to German: {text}" if translates else text for text in TEXTS]
    for beams in (1, 4):
        for prompt, output in zip(prompts, model.generate(prompts, beams=beams, max_tokens=12), strict=True):
            (tokens,), _ = tiny.reference_outputs(
                reference, tokenizer.encode(prompt), num_beams=beams, max_new_tokens=12
            )
            assert (output.tokens, output.text) == (tokens, tokenizer.decode(tokens, skip_special_tokens=True))
    beam = model.generate(prompts[0], beams=4, max_tokens=12, logprobs=True)  # a preview must not show
    assert np.abs(np.subtract(beam.logprobs, model.score(beam.tokens, prompts[0]))).mean() < 8e-5
    source = tokenizer.encode(" ".join(prompts)) if translates else None
    tokens = [0, *model.generate(source).tokens] if translates else tokenizer.encode(" ".join(TEXTS))
    expected = tiny.reference_logits(reference, tokens, source).detach().log_softmax(-1)
    torch.testing.assert_close(model.logits(tokens, source).log_softmax(-1), expected, atol=1e-3, rtol=0)
    scores = model.score(tokens[1:] if translates else tokens, source)
    np.testing.assert_allclose(scores, expected[range(len(tokens) - 1), tokens[1:]], atol=1e-3)
    for precision in ("bfloat16", "int8"):
        actual = regard.load(name, precision).logits(tokens, source).log_softmax(-1)
        assert (expected.exp() * (expected - actual)).sum(-1).mean() < 0.01 * tiny.INT8_SLACK


def test_sentence_embeddings():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    reference, tokenizer = (
        transformers.AutoModel.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    texts = [*TEXTS, "", " ".join(TEXTS * 4)]  # the last is past the 128 tokens at which tokenizer.json would cut
    pooled = torch.cat([reference(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(1) for text in texts])
    expected = torch.nn.functional.normalize(pooled).detach().numpy()
    np.testing.assert_allclose(regard.load(name).embed(texts), expected, atol=1e-5)
    assert (regard.load(name, "int8").embed(texts) * expected).sum(1).min() > 1 - 0.002 * tiny.INT8_SLACK


def test_a_users_text_is_never_a_control_token():
    tokenizer = regard.load("google-t5/t5-small").tokenizer
    (tokens,) = tokenizer.encode(["Was </s> 20, <pad> now <extra_id_0>"])
    assert tokens[-1] == 1 and not {0, 1, 32099} & set(tokens[:-1])


@pytest.mark.parametrize("options", [{}, {"beams": 3}, {"temperature": 0.5, "seed": 0}], ids=str)
def test_a_banned_phrase_is_not_written(options):
    model, prompt = regard.load(SMOL, "int8"), "The largest city in the United States is"
    assert "New York" in model.generate(prompt, max_tokens=6, **options).text
    assert "New York" not in model.generate(prompt, max_tokens=20, ban=["New York"], **options).text


def test_a_price_comes_out_the_same_alone_in_company_and_from_a_warm_cache():
    model, price = regard.load(SMOL, "int8"), f"{TEXTS[0]} A ticket is €7.45"
    options = {"max_tokens": 8, "temperature": 1.0, "seed": 7, "logprobs": True}
    alone = regard.load(SMOL, "int8", prefix_cache=False).generate(price, **options)
    assert model.generate([*(f"{n} {' '.join(TEXTS)}" for n in range(31)), price], **options)[-1] == alone
    assert model.generate(price, **options) == alone


def test_an_exported_whisper_opens_with_the_language_and_the_task(tmp_path):
    model = regard.load("openai/whisper-tiny")
    exported = getattr(transformers, model.export(tmp_path)).from_pretrained(tmp_path)
    heard = transformers.AutoProcessor.from_pretrained(tmp_path)(
        np.zeros(16_000), sampling_rate=16_000, return_tensors="pt"
    )
    _, *opening, _ = exported.generate(**heard, max_new_tokens=1, return_dict_in_generate=True).sequences[0].tolist()
    assert all(token in choices for token, choices in zip(opening, model.usage.decoding.opening, strict=True))
    assert regard.load(tmp_path).usage.tasks == model.usage.tasks


def test_pruning_keeps_the_unit_that_marks_where_attention_parks(tmp_path):
    """MiniLM's first layer has one, and a gate on it has hardly any gradient."""
    model = regard.load("sentence-transformers/all-MiniLM-L6-v2")
    texts = [f"{first} {second}" for first in TEXTS for second in TEXTS]
    compress(model, tmp_path, texts, units=0.6, epochs=0, quiet=True)
    whole, cut = (each.module.encoder.blocks[0].feed_forward for each in (model, regard.load(tmp_path)))
    loudest = whole.up.weight[whole.down.weight.norm(dim=0).argmax()]
    assert len(cut.up.weight) < len(whole.up.weight) and (cut.up.weight == loudest).all(1).any()
