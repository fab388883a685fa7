"""Tokenizers converted from the older files, against SentencePiece and against published tokenizer.json files."""

import json
import shutil

import pytest
import sentencepiece
import transformers
import translators
from hypothesis import example, given
from hypothesis import strategies as st

from regard.checkpoints.folder import Config, locate
from regard.checkpoints.usage import tokenizer_settings
from regard.checkpoints.vocabularies import find_tokenizer
from regard.data.tokenizer import Tokenizer

TEXT = "Émile didn't pay $3.50 for the naïve café's ﬁrst “Straße” map,  東京 or not!"
WORDS = [
    *translators.ENGLISH.split(),
    *translators.GERMAN.split(),
    " ",
    "  ",
    "\t",
    "\u00a0",
    "?",
    "ｈ",
    "u\u0308",
    "ﬆ",
]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("google-t5/t5-small", "T5"),
        ("openai-community/gpt2", "GPT2"),
        ("sentence-transformers/all-MiniLM-L6-v2", "Bert"),
    ],
)
def test_the_older_files_give_what_the_published_tokenizer_does(name, kind, tmp_path):
    folder = locate(name, weights=False)
    shutil.copytree(folder, tmp_path / "older", ignore=shutil.ignore_patterns("tokenizer.json", "model.*"))
    converted = Tokenizer(find_tokenizer(tmp_path / "older", tokenizer_settings(folder), f"{kind}Tokenizer"))
    published = Tokenizer(folder / "tokenizer.json")
    (tokens,) = published.encode([TEXT])
    assert converted.locate(TEXT)[0] == tokens and converted.decode(tokens) == published.decode(tokens)
    assert (converted.control_tokens, converted.pair_frame) == (published.control_tokens, published.pair_frame)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("openai-community/gpt2", {"add_prefix_space": True}),
        ("google/flan-t5-small", {}),
        ("sentence-transformers/all-MiniLM-L6-v2", {"do_lower_case": False}),
        ("sentence-transformers/all-MiniLM-L6-v2", {"strip_accents": False, "tokenize_chinese_chars": False}),
    ],
)
def test_some_settings_outrank_the_published_tokenizer(name, change, tmp_path):
    folder = shutil.copytree(locate(name, weights=False), tmp_path / "copy", ignore=shutil.ignore_patterns("model.*"))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_settings(folder).values | change))
    ours = Tokenizer(find_tokenizer(folder, tokenizer_settings(folder), "GPT2Tokenizer")).encode(
        texts := [TEXT, "Say: \n"]
    )
    assert ours == transformers.AutoTokenizer.from_pretrained(folder)(texts).input_ids
    assert ours != Tokenizer(folder / "tokenizer.json").encode(texts)


@pytest.fixture(scope="module", params=["unigram", "bpe"])
def pieces(request, tmp_path_factory):
    """XLM-R's layout, where each id is one more than SentencePiece's."""
    path = tmp_path_factory.mktemp("pieces") / "sentencepiece.bpe.model"
    texts = translators.sentences(f"{translators.ENGLISH} {translators.GERMAN} Việt")
    translators.train_pieces(path, texts, request.param, size=120)
    converted = Tokenizer(find_tokenizer(path.parent, Config({}, ""), "XLMRobertaTokenizer"))
    return converted, sentencepiece.SentencePieceProcessor(str(path))


@given(st.lists(st.sampled_from(WORDS), max_size=8).map("".join))
@example("Vie\u0323\u0302t 🙂🙂 the")
def test_text_is_cut_as_sentencepiece_cuts_it(pieces, text):
    converted, reference = pieces
    assert converted.encode([text], framed=False) == [[token + 1 if token else 3 for token in reference.encode(text)]]


def test_a_word_list_saved_on_windows_with_added_tokens(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "\u2028", "Hello", "##s"]
    (tmp_path / "vocab.txt").write_bytes("".join(f"{word}\r\n" for word in words).encode("utf-8-sig"))
    (tmp_path / "added_tokens.json").write_text(json.dumps({"covid": 7}))
    tokenizer = Tokenizer(find_tokenizer(tmp_path, Config({"do_lower_case": False}, ""), "BertTokenizer"))
    assert tokenizer.encode(["Hellos covid hello"]) == [[2, 5, 6, 7, 1, 3]]
    assert tokenizer.control_tokens["[PAD]"] == 0


def test_a_class_with_rules_of_its_own_is_not_guessed_at(tmp_path):
    (tmp_path / "vocab.txt").write_text("[UNK]\n[CLS]\n[SEP]\n")
    assert find_tokenizer(tmp_path, Config({"tokenizer_class": "BertJapaneseTokenizer"}, ""), "BertTokenizer") is None
