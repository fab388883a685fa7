"""Every reader of users' files gives the clean file's result however the file was saved, or names what is unclear."""

import csv
import gzip
import io
import json
import os
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_documents_formats import HTML, MARKDOWN, SRT, VTT, lower_prose, translate
from test_training_data import objective

from regard import RegardError
from regard.data import files, labelled
from regard.data.pairs import read_pairs
from regard.documents.formats import read_document
from regard.documents.glossary_file import read_glossary
from regard.documents.marked import Passage
from regard.training.recipe import Recipe
from regard.training.split import Split

TEXTS = ["Grüß dich, schöne Bäckerin", 'Sie sagte "ja"; früh', "Süße Träume | für Jürgen", "Größe und Maße"]
OTHERS = ["Hello, you", 'She said "yes"', "Sweet dreams", "Size"]
LABELS, SCORES = ["gut", "übel", "gut", "übel"], ["1.5", "4", "0", "2.25"]


def trained(task, **settings):
    return lambda path: [record.values for record in objective(task, **settings).read([path])]


def values(read):
    return lambda path: [record.values for record in read(path, None, None)]


def translated_column(path):
    document = read_document(files.read_ended_lines(path, with_bom=True), "csv", "product_name")
    return [(item.content.render().strip(),) for item in document if isinstance(item, Passage)]


def described(path):
    return [(file.name, text) for file, text in labelled.described_files(path, None, None)]


def asked(path):
    return [(prompt, reply) for (_, prompt, _), (_, reply, _) in trained("chat")(path)]


def glossary(path):
    return [(term, *forms) for term, forms in read_glossary(path, "en", "de").items()]


READERS = {  # each with its columns
    "parallel": (trained("translation"), {"source_text": OTHERS, "target_text": TEXTS}),
    "languages": (trained("translation", source_language="en", target_language="de"), {"english": OTHERS, "de": TEXTS}),
    "labels": (trained("classification"), {"text": TEXTS, "gold_label": LABELS}),
    "documents": (lambda path: [each[:1] for each in trained("lm")(path)], {"text": TEXTS}),
    "chat": (asked, {"prompt": OTHERS, "response": TEXTS}),
    "entailment": (values(labelled.labelled_texts), {"premise": TEXTS, "hypothesis": OTHERS, "label": LABELS}),
    "similarity": (
        lambda path: [(*pair[:2], f"{pair.similarity:g}") for pair in read_pairs(path)],
        {"sentence_1": TEXTS, "sentence_2": OTHERS, "score": SCORES},
    ),
    "captions": (described, {"file_name": ["a.png", "b.png", "c.png", "d.png"], "caption": TEXTS}),
    "glossary": (glossary, {"source": OTHERS, "target": TEXTS}),
    "column": (translated_column, {"product_name": TEXTS}),
}
few = settings(max_examples=15)
spellings = st.sampled_from([str, str.upper, lambda name: name.replace("_", " ").title() + " "])
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
line_ends = st.sampled_from(["\n", "\r\n", "\r"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("saved")


def saved_as(folder, name, text, encoding="utf-8", zipped=False):
    content, path = text.encode(encoding), folder / (name + ".gz" * zipped)
    path.write_bytes(gzip.compress(content) if zipped else content)
    return path


@pytest.mark.parametrize("name", READERS)
@few
@given(st.data(), spellings, encodings, line_ends, st.sampled_from(",;\t|"), st.tuples(*[st.booleans()] * 6))
def test_a_table(folder, name, data, spelt, encoding, end, separator, flags):
    (read, columns), (has_extra, is_padded, has_gaps, is_quoted, is_fenced, zipped) = READERS[name], flags
    table = data.draw(st.permutations([*columns.items(), *[("remarks", ["", "a", "", "b, c"])] * has_extra]))
    rows = [[spelt(heading) for heading, _ in table], *map(list, zip(*(cells for _, cells in table), strict=True))]
    if has_gaps:
        rows = [*rows[:2], [], *rows[2:], [""] * len(table), []]
    rows = data.draw(st.sampled_from([[], [["Our data"], []], [["Exported", "2027-01-04"]]])) + rows
    if is_padded:
        rows = [row + [""] * (len(table) + 1 - len(row)) for row in rows]
    quoting = csv.QUOTE_ALL if is_quoted else csv.QUOTE_MINIMAL
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator=end, quoting=quoting).writerows(rows)
    whole = f"```csv{end}{text.getvalue()}```" if is_fenced else text.getvalue()
    assert read(saved_as(folder, "table.csv", whole, encoding, zipped)) == list(zip(*columns.values(), strict=True))


@pytest.mark.parametrize("name", [name for name in READERS if name not in ("glossary", "column")])
@few
@given(st.data(), spellings, encodings, line_ends, st.tuples(*[st.booleans()] * 4))
def test_json(folder, name, data, spelt, encoding, end, flags):
    (read, columns), (is_array, is_escaped, is_nested, is_fenced) = READERS[name], flags
    keys = data.draw(st.permutations(list(columns)))
    objects = [{"id": at, **{spelt(key): columns[key][at] for key in keys}} for at in range(4)]
    objects = [{"row": each} if is_nested else each for each in objects]
    lines = ["", *(json.dumps(each, ensure_ascii=is_escaped) for each in objects), " "]
    text = end.join(json.dumps(objects, indent=1, ensure_ascii=is_escaped).split("\n") if is_array else lines)
    text = f"```json{end}{text}{end}```" if is_fenced else text
    assert read(saved_as(folder, "data.json", text, encoding)) == list(zip(*columns.values(), strict=True))


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("languages", "German,English\nTür,door", [("door", "Tür")]),
        ("languages", "id,de-DE,en-US\n1,Tür,door", [("door", "Tür")]),
        ("parallel", "Deutsch;English\nTür;door", [("Tür", "door")]),
        ("parallel", "Target sentence,Source sentence\nTür,door", [("door", "Tür")]),
        ("parallel", "Well, yes;Nun, ja\nNo, sir;Nein, Herr", [("Well, yes", "Nun, ja"), ("No, sir", "Nein, Herr")]),
        ("parallel", '"Go on\tWeiter\nand on"\tSo', [('"Go on', "Weiter"), ('and on"', "So")]),
        ("parallel", '"a\nb"\tc\nd\te', [("a\nb", "c"), ("d", "e")]),
        ("parallel", "door,Tür\nkey,Taste\nGo on.,So.", [("door", "Tür"), ("key", "Taste"), ("Go on.", "So.")]),
        ("labels", "Fine!,rare\na,no\nb,no", [("Fine!", "rare"), ("a", "no"), ("b", "no")]),
        ("documents", "text\nOne, two; three\nFour", [("One, two; three",), ("Four",)]),
        ("documents", 'text\n"One\ntwo"', [("One\ntwo",)]),
        ("chat", "instruction,input,output\nSum,1 2,3\nGreet,,Hi", [("Sum\n\n1 2", "3"), ("Greet", "Hi")]),
        ("entailment", "text,label\na,1\nb,1.0\nc,No\nd,no.", [("a", "1"), ("b", "1"), ("c", "No"), ("d", "No")]),
        ("glossary", "sep=;\ndoor;Tür", [("door", "Tür")]),
        ("glossary", "to,zu\ndoor,Tür", [("to", "zu"), ("door", "Tür")]),
        ("glossary", "Source term,German (formal),Note\ndoor,Tür,x", [("door", "Tür")]),
        ("glossary", "cafe\u0301,Lokal\ncafé,Lokal", [("café", "Lokal")]),
    ],
)  # fmt: skip
def test_what_a_table_leaves_no_doubt_about(folder, name, text, expected):
    assert READERS[name][0](saved_as(folder, "table.csv", text)) == expected


@pytest.mark.parametrize(
    ("name", "file", "text", "message"),
    [
        ("languages", "a.csv", "en,fr\ndoor,porte", r"languages en, fr, .* the target \(de\)"),
        ("languages", "a.jsonl", '{"fr": "porte", "en": "door"}', "languages fr, en"),
        ("glossary", "a.csv", "id,English,French\n1,door,porte", "languages English, French"),
        ("glossary", "a.csv", "bill,Faktura\ndoor,Tür, außen\nkey,Taste", "Line 2 .* has 3 cells"),
        ("glossary", "a.csv", "a,b\nc,d\x1b[0m and so on" + " and on" * 20, "Line 2 .* needs printable text"),
        ("parallel", "a.csv", "Ausgabe,Input\nTür,door", "does not show where"),
        ("parallel", "a.csv", "Mine,Yours\nGo on.,Weiter.", "Line 1 .* header or an example.* 'Mine,Yours' .* 1,2"),
        ("parallel", "a.csv", "col_a,col_b\ndoor,Tür\nkey,Taste", "header or an example"),
        ("parallel", "a.csv", "0,1\ndoor,Tür\nkey,Taste", "header or an example"),
        ("parallel", "a.csv", "mine,yours\ndoor,门\nkey,键", "header or an example"),
        ("chat", "a.csv", "Frage:,Antwort:\nWer?,Ich.", "header or an example"),
        ("documents", "a.csv", "story\nIt was late.", "header or an example"),
        ("labels", "a.csv", "Meinung,Art\nGut so!,a\nAch je.,b", "header or an example"),
        ("parallel", "a.jsonl", '{"mine": "Tür", "source": "door"}', "does not show where"),
        ("parallel", "a.csv", 'source,target\na,b\n"c" d,e', "row at line 3 .* is broken"),
        ("parallel", "a.jsonl", '{"source": "\\ud83d", "target": "a"}', "source on line 1 .* broken character"),
        ("parallel", "a.json", '[{"source": "a", "target": "b"}, 1]', "Item 2 .* not a JSON object"),
        ("labels", "a.csv", "text,Text,label\na,b,c", "more than one column called 'text'"),
        ("similarity", "a.csv", "a,b,1\nc,d,2\nTotal,,3", "Line 3 .* no second text"),
        ("entailment", "a.jsonl", '{"text": "a", "label": NaN}', "Line 1 .* no label"),
        ("chat", "a.jsonl", '{"messages": [{"role": "asistant", "content": "a"}]}', "the role 'asistant'"),
    ],
)
def test_what_it_leaves_open_is_named(folder, name, file, text, message):
    with pytest.raises(RegardError, match=message):
        READERS[name][0](saved_as(folder, file, text))


def test_columns_settle_whether_the_first_row_is_a_header(folder):
    path = saved_as(folder, "a.csv", "Hello,Hallo\nGo on.,Weiter.")
    assert trained("translation", columns="Hello,Hallo")(path) == [("Go on.", "Weiter.")]
    assert trained("translation", columns="1,2")(path) == [("Hello", "Hallo"), ("Go on.", "Weiter.")]
    with pytest.raises(RegardError, match=r"--columns 'b,a' .* give the file a header with source, target"):
        trained("translation", columns="3,2")(saved_as(folder, "a.csv", "n,a,b\n1,Go on.,Weiter."))
    assert len(trained("translation", columns="3,2")(saved_as(folder, "a.csv", "0,a,b\n1,Go on.,Weiter."))) == 2


def test_a_table_may_be_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, b"text\tlabel\na\tb\n")
    os.close(writing)
    assert values(labelled.labelled_texts)(files.Path(f"/dev/fd/{reading}")) == [("a", "b")]
    os.close(reading)


def test_a_conversation_may_be_spelt_as_sharegpt_does(folder):
    turns = [{"From": " Human", "Value": "a"}, {"from": "GPT", "value": "b"}]
    assert asked(saved_as(folder, "a.json", json.dumps([{"Conversations": turns}]))) == [("a", "b")]


@pytest.mark.parametrize("encoding", [None, "utf8"])
def test_files_that_were_joined_lose_each_byte_order_mark(folder, encoding):
    path = saved_as(folder, "a.txt", "\ufeffone\n\ufefftwo\n")
    assert list(files.read_lines(path, encoding)) == ["one", "two"]
    assert files.read_whole(path, encoding).startswith("one\n")


@pytest.mark.parametrize(
    "text",
    [
        "10\xa0000 B-NUM\ndogs O\n\n# O\n",
        "Word\tTag\r\n10\xa0000\tB-NUM\r\ndogs\tO\r\n\t\r\n#\tO",
        "-DOCSTART- -X- O\n\n# id = 1\n10\xa0000  CD  B-NUM \ndogs NNS O\n\n\n# id 2 b\n# SYM O\n",
    ],
)
def test_tagged_words(folder, text):
    expected = [[("10\xa0000", "B-NUM"), ("dogs", "O")], [("#", "O")]]
    assert labelled.tagged_sentences(saved_as(folder, "a.conll", text), None) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("test.txt", unicodedata.normalize("NFD", "Süß, 7\n")),
        ("test.csv", 'id,source\n1,"Süß, 7"\n'),
        ("test.jsonl", json.dumps({"messages": [{"role": "user", "content": "Süß, 7"}]})),
    ],
)
def test_a_test_set_is_excluded_in_any_format(folder, name, text):
    data = saved_as(folder, "data.tsv", "".join(f"Süß, {at}\tSweet {at}\n" for at in range(10)))
    held = saved_as(folder, "held.tsv", "Other\tpair")
    split = Split(objective(data=data, validation_data=held, exclude=saved_as(folder, name, text)))
    assert [record.line for record in split.training()] == [1, 2, 3, 4, 5, 6, 7, 9, 10]


@pytest.mark.parametrize(("format", "expected"), [("markdown", MARKDOWN), ("html", HTML), ("srt", SRT), ("vtt", VTT)])
def test_a_document_with_old_mac_line_ends(format, expected):
    def lines(text):
        return [item.line for item in read_document(io.StringIO(text, newline=""), format) if isinstance(item, Passage)]

    source = lower_prose(expected)
    assert translate(source.replace("\n", "\r"), format) == expected.replace("\n", "\r")
    assert lines(source.replace("\n", "\r")) == lines(source)


def test_a_column_to_translate():
    assert translate('{"Text": "a"}\n', "jsonl", column="text") == '{"Text": "A"}\n'
    assert translate("text\nhouse\n", "csv", lambda _: "Haus, alt", "text") == 'text\n"Haus, alt"\n'
    late = "text\tn\n" + "1\t1\n" * 1000 + '"a" b\t1\n'
    assert translate(late, "csv", column="text") == late.replace('"a" b', '"A" B')


@given(encodings, line_ends, st.sampled_from([str, str.upper, lambda key: key.replace("_", "-")]))
def test_a_recipe(folder, encoding, end, spelt):
    keys = {"task": '"lm"', "out": '"run"', "data": '"Größe für Bäcker.txt"', "max_length": "64  # früher größer"}
    path = saved_as(folder, "run.toml", end.join(f"{spelt(key)} = {text}" for key, text in keys.items()), encoding)
    assert Recipe.of(path, {}) == Recipe("lm", str(folder / "run"), str(folder / "Größe für Bäcker.txt"), max_length=64)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (r'data = "C:\new\train.txt"', "control character. Write a Windows path with /"),
        (r'data = "C:\Users\a.txt"', "not valid TOML.* Windows path"),
        ("max_length = 8\nMax-Length = 9", "gives a setting twice"),
    ],
)
def test_a_recipe_that_does_not_say_what_it_seems_to(folder, text, message):
    with pytest.raises(RegardError, match=message):
        Recipe.of(saved_as(folder, "run.toml", text), {"task": "lm", "out": "run"})
