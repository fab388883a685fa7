"""What is read, what is kept apart, and how it is cut into tokens and batches."""

import gzip
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from training_data import pairs, parallel, write_lines

import regard
from regard.data.records import Record
from regard.data.tokenizer import Tokenizer
from regard.training import corpus
from regard.training.alignment import slipped_runs
from regard.training.objectives import OBJECTIVES
from regard.training.recipe import Recipe
from regard.training.split import Dropped, Split
from regard.training.vocabulary import train_tokenizer


def objective(task="translation", **settings):
    return OBJECTIVES[task](
        Recipe.of(None, {"task": task, "out": "run", "data": None if "source" in settings else "x"} | settings)
    )


@pytest.fixture(
    scope="module", params=[(False, True), (False, False), (True, False)], ids=["spaced", "bare", "characters"]
)
def tokenizer(request, tmp_path_factory):
    path, texts = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json", [text for pair in pairs() for text in pair]
    path.write_text(
        train_tokenizer([*texts, "<0x41> </s>"] * 2, 400, request.param[0], "$A </s>", request.param[1]), "utf-8"
    )
    return Tokenizer(path)


@given(st.lists(st.text(max_size=9) | st.sampled_from([" ", "\n", "two", "六", "</s>", "<0x41>", "▁", "🙂", "\x00"])))
def test_a_new_tokenizer_loses_nothing(tokenizer, parts):
    (tokens,) = tokenizer.encode(["".join(parts)])
    assert tokenizer.decode(tokens) == "".join(parts)
    assert [token for token in tokens if token in tokenizer.control_tokens.values()] == [1]


PAIRS = [("Good morning, Anna", "Grüß dich; Anna"), ('She said "yes"', "Sie sagte „ja“"), ("Sweet", "Süß")] * 9


def quoted(cells, separator):
    return separator.join('"' + cell.replace('"', '""') + '"' for cell in cells)


@pytest.mark.parametrize(
    ("name", "lines", "settings"),
    [
        ("a.tsv", map("\t".join, PAIRS), {}),
        ("a.tsv", ["My corpus", "", "EN\tDE", *map("\t".join, PAIRS), "\t"], {}),
        ("a.txt", (f"{source}\t{target}\tCC-BY" for source, target in PAIRS), {"columns": "1,2"}),
        ("a.csv", ["Target;Id;Source", *(quoted((b, "7", a), ";") for a, b in PAIRS)], {}),
        (
            "a.csv",
            ["de,en", *(quoted(pair[::-1], ",") for pair in PAIRS)],
            {"source_language": "en", "target_language": "de"},
        ),
        ("a.csv", ["Mine,Yours", *(quoted(pair, ",") for pair in PAIRS)], {"columns": "mine, yours"}),
        ("a.jsonl", (json.dumps({"translation": {"en": a, "de": b}}) for a, b in PAIRS), {}),
        ("a.jsonl", (json.dumps({"id": 1, "output": b, "input": a}) for a, b in PAIRS), {}),
    ],
)
def test_pairs_are_read_however_they_were_saved(tmp_path, name, lines, settings):
    text = "\r\n".join(lines)
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        (path := tmp_path / f"{name}.gz").write_bytes(gzip.compress(text.encode(encoding)))
        assert [record.values for record in objective(**settings).read([path])] == PAIRS


@pytest.mark.parametrize("header", [[], ["Label,Text"], ["Reviews", "stars,opinion"]])
def test_the_label_column_is_found(tmp_path, header):
    path = write_lines(tmp_path / "a.csv", header + [f"{index % 3},text {index}" for index in range(9)])
    assert [each.values for each in objective("classification").read([path])] == [
        (f"text {n}", f"{n % 3}") for n in range(9)
    ]


@pytest.mark.parametrize(
    ("name", "lines", "message"),
    [
        ("a.tsv", ["a\tb\tc"] * 3, "does not show where the source and the target are"),
        ("a.csv", ["a,b", "c,d", "e,f,g"], "Line 3 of .* has 3 cells"),
        ("a.jsonl", ['{"source": "a", "target": "b"}', "{"], "Line 2 of .* is not JSON"),
        ("a.jsonl", ['{"source": "a", "target": [1]}'], "target on line 1 .* is not text"),
    ],
)
def test_a_file_that_is_unclear_is_refused(tmp_path, name, lines, message):
    with pytest.raises(regard.RegardError, match=message):
        list(objective().read([write_lines(tmp_path / name, lines)]))


def test_only_line_ends_end_lines_and_unequal_files_give_both_counts(tmp_path):
    source, target = write_lines(tmp_path / "a", ["a\u2028b\x85c\fd", "e"]), write_lines(tmp_path / "b", "xyz")
    with pytest.raises(regard.RegardError, match=r"has 2 lines and .* has 3"):
        list(objective(encoding="utf-8").read([source, target]))


def test_blank_and_held_out_pairs_are_dropped_together_by_line(tmp_path):
    examples = [(f"source {index}", f"target {index}") for index in range(200)]
    examples[4], examples[150:] = ("source 4", " "), [(f"other {index}", f"TARGET {index}!") for index in range(50)]
    files = {name: path for name, path in parallel(tmp_path, examples).items() if name in ("source", "target")}
    split = Split(objective(**files, exclude=write_lines(tmp_path / "test", ["Source 77."]), validation_share=0.2))
    kept = list(split.training(leaked := Dropped("leaking")))
    assert split.notes == ["Left out, for a blank: 1 (line 5)."]
    assert all(record.values == examples[record.line - 1] for record in kept)
    numbers = [{record.values[1].strip("!").split()[1] for record in side} for side in (kept, split.held)]
    assert numbers[0].isdisjoint(numbers[1] | {"77"})
    assert len(kept) + len(split.held) + leaked.count == 199
    assert 20 < len(split.held) < 60


@pytest.mark.parametrize("shift", [-2, -1, 1])
def test_a_slipped_block_is_found_and_sound_text_is_not_accused(shift):
    generator = np.random.default_rng(0)
    sources = np.exp(generator.normal(4, 0.5, 20_000))
    lengths = np.stack([sources, sources * 1.2 * np.exp(generator.standard_t(4, 20_000) / 10)], 1).astype(int)
    assert list(slipped_runs(lengths)) == []
    lengths[700:760, 1] = np.roll(lengths[:, 1], shift)[700:760]
    assert list(slipped_runs(lengths)) == [(pytest.approx(700, abs=4), pytest.approx(759, abs=4), shift)]


def test_text_that_the_tokenizer_does_not_know_is_refused(tmp_path):
    settings = parallel(tmp_path, [(f"Number {n}", f"今天天气很好 {n}") for n in range(20)]) | {"spec": None}
    with pytest.raises(regard.RegardError, match=r"% of the tokens are unknown"):
        regard.train(**settings, base="google-t5/t5-small", prefix="")


def test_a_conversation_is_learnt_after_the_very_prompts_that_serving_makes(saved):
    model, turns = (
        regard.load(saved("llama")[1]),
        [("user", "one </s>"), ("assistant", "two"), ("user", "?"), ("assistant", " six")],
    )
    ((_, example),) = objective("chat").encode(
        model.runtime, [Record(1, tuple((*turn, turn[0] == "assistant") for turn in turns))]
    )
    tokens, prompt = (
        [max(token, ~token) for token in example.tokens],
        model.chat_prompt([{"role": a, "content": b} for a, b in turns[:3]]),
    )
    assert tokens[: len(prompt)] == prompt
    assert tokens.count(2) == 1
    learnt = [token for token in example.tokens if token >= 0]
    assert (model.tokenizer.decode(learnt), learnt.count(1), learnt[-1]) == (" two  six", 2, 1)


def test_a_conversation_keeps_its_system_message_and_a_reply_of_no_weight_is_only_read(saved, tmp_path):
    said = [("human", "one", None), ("gpt", "two", 0), ("human", "three", None), ("gpt", "four", 1)]
    row = {
        "System_Prompt": "five",
        "tools": [],
        "conversations": [{"from": a, "value": b, "weight": c} for a, b, c in said],
    }
    chat, model = objective("chat"), regard.load(saved("llama")[1])
    ((_, example),) = chat.encode(model.runtime, list(chat.read([write_lines(tmp_path / "a.json", [json.dumps(row)])])))
    turns = ("system", "five"), ("user", "one"), ("assistant", "two"), ("user", "three")
    prompt = model.chat_prompt([{"role": role, "content": content} for role, content in turns])
    assert [~token for token in example.tokens if token < 0] == prompt
    assert model.tokenizer.decode(example.tokens[len(prompt) :]).strip() == "four"


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "And now?", "output": "b", "history": [["First?", "a"]]},
        {"messages": [{"role": "user", "content": "?"}, {"role": "assistant", "content": "Wait.", "tool_calls": [{}]}]},
        {"messages": [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}], "tools": [{}]},
    ],
)
def test_a_part_of_a_conversation_that_cannot_be_learnt_is_not_dropped(tmp_path, row):
    with pytest.raises(regard.RegardError, match=r"Line 1 .* has '(history|tool_calls|tools)', which training cannot"):
        list(objective("chat").read([write_lines(tmp_path / "a.jsonl", [json.dumps(row)])]))


def test_a_labelled_pair_is_excluded_only_if_both_its_texts_are(tmp_path):
    rows = ["id,question,sentence,label", *(f"{at},Why {at % 3}?,Since {at}.,{at % 2}" for at in range(40))]
    files = {"data": rows, "validation_data": [rows[0], "0,Why 0?,Just so.,1"], "exclude": [rows[0], rows[8]]}
    split = Split(
        objective("classification", **{key: write_lines(tmp_path / f"{key}.csv", files[key]) for key in files})
    )
    assert [record.values[1] for record in split.training()] == [f"Since {at}." for at in range(40) if at != 7]


@given(st.lists(st.integers(1, 40), min_size=1, max_size=60), st.integers(1, 200), st.integers(1, 70))
def test_each_epoch_has_every_example_once_in_batches_of_about_the_size(tmp_path_factory, lengths, size, hand):
    path = tmp_path_factory.mktemp("corpus") / "examples"
    corpus.write_corpus(path, (corpus.Example([index] * length) for index, length in enumerate(lengths)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(corpus, "SHUFFLED_AT_ONCE", hand)
        batches = corpus.Batches(corpus.Corpus(path), size, seed=0)
        epoch = [batches[batches.per_epoch + step] for step in range(batches.per_epoch)]
    assert sorted((each.tokens[0], len(each.tokens)) for batch in epoch for each in batch) == list(enumerate(lengths))
    assert all(0 < sum(len(each.tokens) for each in batch) <= size + max(lengths) for batch in epoch)


def test_labels_that_differ_only_in_spelling_are_one(tmp_path):
    labels = ["good", "good", "Good", "ＧＯＯＤ.", "a", "A"]
    table = write_lines(tmp_path / "t.csv", ["text,label", *(f"Text {at},{label}" for at, label in enumerate(labels))])
    split = Split(objective("classification", data=table))
    assert split.labels == {"good": 4, "a": 1, "A": 1} and "'Good' (1) is taken as 'good'" in split.notes[0]
