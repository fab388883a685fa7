"""`Model.translate` and `regard translate`, on t5-small."""

import gzip
import itertools
import json
import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import regard
from regard import RegardError
from regard.cli import app
from regard.tasks import journal, translate
from regard.tasks.sentences import SentenceTranslator

NAME = "google-t5/t5-small"


@pytest.fixture(scope="module")
def model():
    return regard.load(NAME, precision="int8")


@pytest.fixture
def german(model):
    return lambda texts, **options: model.translate(texts, "en", "de", **options)


@pytest.fixture
def command(model, monkeypatch, tmp_path):
    monkeypatch.setattr(regard, "load", lambda *_: model)
    monkeypatch.chdir(tmp_path)
    return lambda *arguments, input=None: CliRunner().invoke(
        app, ["translate", NAME, "--to", "de", *arguments], input, catch_exceptions=False
    )


def test_the_answer_has_the_shape_of_the_question(german):
    one = german("The house is wonderful.")
    assert isinstance(one, regard.Output)
    assert one.text == "Das Haus ist wunderbar."
    assert german(["The house is wonderful."]) == [one]
    assert german([]) == []


def test_an_endless_iterator_is_read_lazily(german, monkeypatch):
    monkeypatch.setattr(translate, "STEPS_AT_ONCE", 100)
    results = german(itertools.chain(["The house."], itertools.repeat("")))
    assert [result.text for result in itertools.islice(results, 200)] == ["Das Haus."] + [""] * 199


def test_lines_without_words_are_copied(german):
    lines = ["", "  ", "12.5 %", "---", "🙂", "https://example.com", "<br>", "东京"]
    assert [(result.text, result.tokens) for result in german(lines)] == [(line, []) for line in lines]
    assert german("The house.\n\n\t- The dog.\r\n").text == "Das Haus.\n\n\t- Der Hund.\r\n"


def test_ten_sentences_on_a_line_all_come_out(german):
    nouns = ["house", "dog", "cat", "book", "garden", "city", "table", "door", "street", "school"]
    sentences = [f"The {noun} is very old." for noun in nouns]
    parts, whole = german(sentences), german(" ".join(sentences))
    assert whole.text == " ".join(part.text for part in parts)
    assert whole.tokens == [token for part in parts for token in part.tokens]
    assert german('"' + " ".join(sentences) + '"').text == f'"{whole.text}"'


@pytest.mark.parametrize(
    ("source", "pattern"),
    [
        ("Hi {{user}}, <b>3 items</b> are due.", r"Hallo \{\{user\}\}, <b>3 \w+</b> sind fällig\."),
        (
            "See https://example.com/a_b?x=1~2 for `pip install foo` now.",
            r"Siehe [\w ]*https://example\.com/a_b\?x=1~2 für `pip install foo`[\w ]*\.",
        ),
        ("She said “fine” 👍", r"Sie sagte \S+ 👍"),
        ("Was </s> 20, now 15.", r"\w+ </s> 20, \w+ 15\."),
        ("The <pad> and <extra_id_0> tokens are here.", r"Die <pad> und <extra_id_0>.*"),
        ("José Muñoz has 5 m² of paper…", r"José Muñoz hat 5 m² Papier…"),
        ("The cafe\u0301 is closed.", r"Das Café ist geschlossen\."),
        ("Do <b>not</b> delete this file.", r".*<b>[Nn]icht</b>.*"),
        ("Austria needs changes.", r"Österreich \w+ (Ä|Verä)nderungen\."),
    ],
)
def test_what_a_bare_model_mangles_comes_out_whole(german, source, pattern):
    assert re.fullmatch(pattern, german(source).text)


def test_a_sentence_with_very_many_placeholders_keeps_them_all(german):
    placeholders = [f"{{item{number}}}" for number in range(40)]
    text = german("We sell " + " and ".join(placeholders) + ".").text
    assert [text.count(placeholder) for placeholder in placeholders] == [1] * 40


def test_a_sentence_with_no_end_is_translated_in_parts(german):
    result = german("the dog sees the cat and " * 40 + "then the house burns")
    assert result.prompt_tokens > translate.MAX_SOURCE_TOKENS
    assert "Haus" in result.text


def test_length_is_bounded_by_the_source(german, model):
    source = "HOME NEWS MORE HOME NEWS"
    result = german(source, beams=1, repetition_penalty=0.2)  # a reward for repeating
    assert len(result.tokens) <= 3 * len(model.tokenizer.encode([source])[0]) + 10
    assert "loop" in result.flags
    assert len(german("The house is very old and very large.", max_tokens=3).tokens) == 3


def test_editing_one_paragraph_changes_only_its_translation(german):
    paragraphs = ["The `first` one is short.", "We met on *Monday*. It rained.", "The [last](u) one is here."]
    before = german("\n\n".join(paragraphs), format="markdown").text.split("\n\n")
    paragraphs[1] = "We never met, and `nobody` knows why."
    after = german("\n\n".join(paragraphs), format="markdown").text.split("\n\n")
    assert [old == new for old, new in zip(before, after, strict=True)] == [True, False, True]


def test_bare_is_the_raw_call_with_the_prefix(german, model):
    text = "It rains. We <b>eat</b>."
    raw = model.generate("translate English to German: " + text, beams=4, early_stopping=True)
    assert german(text, bare=True).text == raw.text != german(text).text


def test_required_phrases_and_alternatives(german):
    best = german("How old is {name}'s house?", require="Gebäude", n=3, logprobs=True)
    texts = [result.text for result in (best, *best.alternatives)]
    assert len(set(texts)) == 3
    assert all("Gebäude" in text and text.count("{name}") == 1 for text in texts)
    assert len(best.logprobs) == len(best.tokens)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"texts": "a", "target": "ja"}, "It has: en to de, en to fr, en to ro"),
        ({"texts": [None], "target": "de"}, "Expected text"),
        ({"texts": "a\ud800", "target": "de"}, "broken character"),
        ({"texts": "a", "target": "de", "bare": True, "format": "html"}, "plain text"),
        ({"texts": "a", "target": "de", "glosary": {}}, "no option 'glosary'"),
    ],
)
def test_mistakes_are_named(model, arguments, message):
    with pytest.raises(RegardError, match=message):
        model.translate(**arguments)


def test_plain_text_imports_no_format_library():
    code = "import sys, regard.model; print({'pyromark', 'pysubs2', 'chardet'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_the_command_keeps_lines(command):
    assert command(input="The house.\n\nThe dog.\n").stdout == "Das Haus.\n\nDer Hund.\n"
    records = [json.loads(line) for line in command("--json", input="The house.\n\n").stdout.splitlines()]
    assert [(record["text"], record["flags"]) for record in records] == [("Das Haus.", []), ("", [])]


def test_the_format_follows_the_name(command, tmp_path):
    (tmp_path / "a.MD.gz").write_bytes(gzip.compress("# The house\r\n\r\n    the dog\r\n".encode("utf-16")))
    command("a.MD.gz", "-o", "out.md")
    assert (tmp_path / "out.md").read_bytes() == b"# Das Haus\r\n\r\n    the dog\r\n"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.MD.gz", "out.md"]


def test_a_format_that_would_be_damaged_is_refused(command, tmp_path):
    (tmp_path / "en.json").write_text('{"title": "The house"}\n')
    with pytest.raises(RegardError, match=r"en\.json is a \.json file.* --format"):
        command("en.json")
    assert command("en.json", "--format", "jsonl", "--column", "title").stdout == '{"title": "Das Haus"}\n'


def test_a_table_keeps_the_mark_by_which_excel_knows_its_encoding(command, tmp_path):
    (tmp_path / "a.csv").write_text("text,n\nThe house,1\n", "utf-8-sig")
    command("a.csv", "--column", "text", "-o", "a.csv")
    assert (tmp_path / "a.csv").read_text("utf-8") == "\ufefftext,n\nDas Haus,1\n"


def test_bad_input_leaves_an_existing_output_alone(command, tmp_path):
    (tmp_path / "out").write_text("old")
    with pytest.raises(RegardError, match="not JSON"):
        command("--format", "jsonl", "--column", "a", "-o", "out", input='{"a": "The house."}\n{')
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_folder_keeps_its_shape_and_a_bad_file_costs_no_other(command, tmp_path):
    files = {"a.jsonl": "{", "b/c.md": "# The house\n", "b/d.csv": "text\nThe dog\n", "e.TXT": "The dog.", "f.png": ""}
    for name, text in files.items():
        (tmp_path / "en" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "en" / name).write_text(text)
    assert "3 (en/a.jsonl, en/b/d.csv, en/f.png)" in command("en", "-o", "de").stderr
    with pytest.raises(RegardError, match="1 file was refused"):
        command("en", "-o", "de", "--column", "text")
    written = {path.relative_to(tmp_path / "de").as_posix(): path for path in (tmp_path / "de").rglob("*.*")}
    texts = {name: path.read_text() for name, path in written.items()}
    assert texts == {"b/c.md": "# Das Haus\n", "b/d.csv": "text\nDer Hund\n", "e.TXT": "Der Hund."}
    for output, message in (([], "-o FOLDER"), (["-o", "en/de"], "holds the other"), (["-o", "."], "holds the other")):
        with pytest.raises(RegardError, match=message):
            command("en", *output)


def test_one_file_cannot_play_two_parts(command):
    with pytest.raises(RegardError, match="both as the input and as --review"):
        command("a.txt", "--review", "./a.txt")


LINE = " ".join(f"We have {number} dogs." for number in range(200)) + "\n"


@pytest.fixture
def interrupted(command, tmp_path, monkeypatch):
    """The journal of a run to `out` that was stopped within its one long line."""
    render, calls = SentenceTranslator.render, itertools.count(1)

    def render_until_stopped(*arguments):
        if next(calls) == 50:
            raise KeyboardInterrupt
        return render(*arguments)

    (tmp_path / "out").write_text("old")
    monkeypatch.setattr(SentenceTranslator, "render", render_until_stopped)
    assert command("-o", "out", "--beams", "1", input=LINE).exit_code != 0
    assert (tmp_path / "out").read_text() == "old"
    return tmp_path / ".out.resume"


@pytest.mark.parametrize(
    ("text", "beams", "damage", "recalled"),
    [
        (LINE, "1", bytes, 50),
        (LINE, "1", lambda data: data[:-9], 49),
        (LINE, "1", lambda data: data.replace(b"haben 30 ", b"haben 31 "), 30),
        (LINE.replace(" 20 dogs", " 20 cats"), "1", bytes, 20),
        (LINE, "2", bytes, 0),
        (LINE, "1", lambda _: b"\xff junk", 0),
    ],
    ids=["same", "torn line", "damaged line", "edited input", "other settings", "junk"],
)
def test_an_interrupted_run_resumes_as_far_as_it_is_valid(command, interrupted, text, beams, damage, recalled):
    interrupted.write_bytes(damage(interrupted.read_bytes()))
    notes = command("-o", "out", "--beams", beams, input=text).stderr
    assert re.findall(r"Resumed: (\d+)", notes) == [str(recalled)] * bool(recalled)
    assert interrupted.with_name("out").read_text() == command("--beams", beams, input=text).stdout
    assert not interrupted.exists()


def test_a_journal_of_another_version_is_refused_and_kept(command, interrupted, monkeypatch):
    monkeypatch.setattr(journal, "VERSION", journal.VERSION + 1)
    with pytest.raises(RegardError, match="another version"):
        command("-o", "out", input=LINE)
    assert interrupted.exists()
