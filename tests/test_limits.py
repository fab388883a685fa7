"""Past a limit, the refusal comes before the work. An input here is endless, or else far more than would be done."""

import gzip
import itertools
import random
from dataclasses import replace

import pytest
import serving
from training_data import DECODER, pairs, parallel

import regard
from regard import RegardError, spec
from regard.data import files, long_texts, objects
from regard.data.tokenizer import Tokenizer
from regard.documents import sentences
from regard.documents.formats import read_document
from regard.documents.marked import Marked
from regard.training.recipe import Recipe


@pytest.mark.parametrize("format", ["wrapped", "srt", "vtt"])
def test_a_paragraph_with_no_end(format):
    with pytest.raises(RegardError, match="from line 2 runs past the limit of 4,194,304"):
        list(read_document(itertools.chain("\n", itertools.repeat("word " * 100 + "\n")), format))


def test_a_small_gzipped_file_of_gigabytes(tmp_path, monkeypatch):
    (path := tmp_path / "a.json.gz").write_bytes(gzip.compress(b"[") + gzip.compress(b'{"a": 1},\n' * 10**5) * 4000)
    with pytest.raises(RegardError, match="over the limit of 16,777,216"):
        files.read_whole(path)
    monkeypatch.setattr(objects, "MAX_ARRAY", 1000)
    with pytest.raises(RegardError, match=r"The array in .* over the limit of 1,000"):
        list(objects.stream_objects(path, None))


def test_a_subtitle_of_spaces_is_read():
    source = ["00:00:01,000 --> 00:00:02,000\n", "a\n", " " * 10**6 + "b\n"]
    assert sum(not isinstance(item, str) for item in read_document(source, "srt")) == 1


def test_a_long_line_is_cut_into_the_sentences_that_short_ones_are():
    expected = [f"Dr. Smith paid {at}.5 dollars{' again' * (at % 7)}. " for at in range(1000)]
    assert [part.text for part in sentences.split(Marked("".join(expected)), "en")] == expected


def test_endless_nesting(tmp_path):
    nested = {"type": "Positions"}
    for _ in range(600):
        nested = {"type": "Combined", "parts": [nested]}
    with pytest.raises(RegardError, match="nested past the limit"):
        spec.Positions.from_json(nested)
    (path := tmp_path / "run.toml").write_text("a." * 5000 + "a = 1")
    with pytest.raises(RegardError, match="limit of 4,096 dots"):
        Recipe.of(path, {})


@pytest.mark.parametrize(
    "make",
    [
        lambda: spec.Relative(max_distance=2**31),
        lambda: spec.Attention(2**20, 2**20),
        lambda: spec.Patches(2**20, 16),
        lambda: replace(DECODER, width=2**31),
        lambda: replace(DECODER.decoder, layers=DECODER.decoder.layers * 5000),
    ],
)
def test_a_size_that_no_model_has(make):
    with pytest.raises(RegardError, match=r"less than or equal|over the limit|at most"):
        make()


@pytest.mark.parametrize("name", ["llama", "google-t5/t5-small", "sentence-transformers/all-MiniLM-L6-v2"])
def test_a_long_text_is_tokenised_in_stretches_as_it_would_be_whole(name, saved, monkeypatch):
    tokenizer, draws = regard.load(saved(name)[1] if name == "llama" else name).tokenizer, random.Random(0)
    words = ["the ", "Quick", " fox's", "\n", "東京", "🙂", "e\u0301", "</s>", "[SEP]", "1234567", "ﬁ", "   ", ". "]
    runs = ["", "", "", " " * 700, "-" * 700, "7" * 700, "x" * 700]
    texts = ["".join([*draws.choices(words, k=600), run, *draws.choices(words, k=600)]) for run in runs]
    whole = [tokenizer.locate(text, control=control) for text in texts for control in (False, True)]
    for name, value in (("long_texts.STRETCH", 512), ("tokenizer.STRETCH", 512), ("long_texts.OVERLAP", 256)):
        monkeypatch.setattr(f"regard.data.{name}", value)
    assert [tokenizer.locate(text, control=control) for text in texts for control in (False, True)] == whole
    assert tokenizer.encode(texts) == [ids for ids, _ in whole[::2]]
    stretches = list(long_texts.tokens_in_stretches(tokenizer._raw, texts[0]))
    assert len(stretches) >= len(texts[0]) // 512 - 1


def test_text_that_is_folded_into_a_control_token_stays_text():
    tokenizer = regard.load("google-t5/t5-small").tokenizer
    assert 1 not in tokenizer.locate("a \uff1c/s\uff1e b", framed=False)[0]


@pytest.fixture
def nothing_long_is_tokenised(monkeypatch):
    def short_only(self, texts, *arguments, encode=Tokenizer.encode, **keywords):
        assert all(len(text) < 10**5 for text in texts)
        return encode(self, texts, *arguments, **keywords)

    monkeypatch.setattr(Tokenizer, "encode", short_only)


def test_a_huge_example_is_left_out(tmp_path, saved, nothing_long_is_tokenised, capsys):
    settings = parallel(tmp_path, [("one " * 10**5, "eins"), *pairs(40)]) | {"steps": 1, "quiet": False}
    regard.train(**settings | {"spec": None, "base": saved("t5")[1], "prefix": ""})
    assert "tokens: 1 (line 1)" in " ".join(capsys.readouterr().err.split())


def test_a_model_that_no_memory_holds(tmp_path):
    huge = replace(DECODER, vocabulary=2**24, width=2**20)
    with pytest.raises(RegardError, match="GB of memory"):
        regard.train("lm", data=parallel(tmp_path)["source"], spec=huge, out=tmp_path / "run")
    with pytest.raises(RegardError, match="GB of memory"):
        regard.build(huge)


@pytest.mark.parametrize("task", ["generate", "stream", "chat", "score", "inspect"])
def test_a_huge_prompt(saved, nothing_long_is_tokenised, task):
    with pytest.raises(RegardError, match=r"4,000,0.. characters, and this model takes at most 512 tokens"):
        getattr(regard.load(saved("llama")[1]), task)("one " * 10**6)


def test_a_huge_passage_with_required_phrases(saved):
    with pytest.raises(RegardError, match="Line 2 is over the limit of 8,192"):
        regard.load(serving.translator(saved)).translate("1\n" + "one " * 10**5, target="de", require="a")
