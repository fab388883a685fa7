"""Files as people save them."""

import gzip
import json

import pytest

from regard import RegardError
from regard.data import files
from regard.data.pairs import Pair, read_pairs
from regard.tasks.evaluate import translation_scores

GERMAN = [
    "Größe zählt nicht, sagte die Bäckerin – und ging „früh“ nach Hause.",
    "",
    "Das kostet 5 € für drei Brötchen.",
]
CHINESE = ["今天天气很好，我们一起去公园散步吧。", "", "图书馆里有很多古老的地图。"]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(
    ("lines", "encoding"),
    [
        (GERMAN, "utf-8"),
        (GERMAN, "utf-8-sig"),
        (GERMAN, "utf-16"),
        (GERMAN, "cp1252"),
        (CHINESE, "gbk"),
        (CHINESE, "utf-16"),
    ],
)
def test_any_encoding_and_line_end_gives_the_same_lines(tmp_path, lines, encoding, ending, zipped):
    content = (ending.join(lines) + ending).encode(encoding)
    (path := tmp_path / "text").write_bytes(gzip.compress(content) if zipped else content)
    assert list(files.read_lines(path)) == lines


def test_indented_text_from_windows_is_not_taken_for_ms_dos(tmp_path):
    rows = [{"id": at, "text": word} for at, word in enumerate(["Tür", "Größe", "Menü", "Maß"])]
    (path := tmp_path / "text").write_text(text := json.dumps(rows, indent=1, ensure_ascii=False), "cp1252")
    assert files.read_whole(path) == text


def test_only_line_ends_end_lines(tmp_path):
    (path := tmp_path / "text").write_text("a\u2028b\x85c\x0cd\nlast", "utf-8")
    assert list(files.read_lines(path)) == ["a\u2028b\x85c\x0cd", "last"]


def test_a_long_ascii_start_does_not_hide_later_utf8(tmp_path):
    (path := tmp_path / "text").write_text("plain text\n" * 200_000 + "Größe", "utf-8")
    assert list(files.read_lines(path))[-1] == "Größe"


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        (None, None, "No such file"),
        (gzip.compress(b"some text\n" * 99)[:-9], None, "cannot be read"),
        ("Größe".encode("cp1252"), "utf-8", "not all utf-8"),
        (b"text", "klingon", "no text encoding called 'klingon'"),
        (bytes(range(256)) * 9, None, "does not look like text"),
        (b"x" * (files.MAX_LINE + 1), None, "Line 1 .* over the limit"),
    ],
    ids=range(6),
)
def test_unreadable_files_name_the_cause(tmp_path, content, encoding, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(RegardError, match=message):
        list(files.read_lines(tmp_path / "text", encoding))


def test_unequal_parallel_files_give_both_counts(tmp_path):
    for name, text in {"a": "1\n2\n3\n", "b": "1\n2\n", "c": "1\n2\n\n\n"}.items():
        (tmp_path / name).write_text(text)
    assert files.read_parallel(tmp_path / "b", tmp_path / "c") == (["1", "2"], ["1", "2"])
    with pytest.raises(RegardError, match=r"has 3 lines and .* has 2"):
        files.read_parallel(tmp_path / "a", tmp_path / "b")


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    (path := tmp_path / "out").write_text("old")
    with pytest.raises(KeyboardInterrupt), files.replacing(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "text",
    [
        '"Yes, sir",b,1.5\r\nc,d,4\r\n',
        "id\tSentence1\tSentence2\tScore\tnote\n7\tYes, sir\tb\t１．５\n8\tc\td\t4\tok\n",
        "Yes, sir\tb\t1.5\nc\td\t4\n",
        "First;Second;SCORE\nYes, sir;b;1,5\n;;\nc;d;4\n",
        'Similarity, 2027\n\nscore,one,two\n1.5,"Yes, sir",b\n4,c,d\n\n',
    ],
)
def test_pairs_are_read_however_they_were_saved(tmp_path, text):
    (path := tmp_path / "pairs.csv").write_text(text, newline="")
    assert read_pairs(path) == [Pair("Yes, sir", "b", 1.5), Pair("c", "d", 4.0)]


@pytest.mark.parametrize(
    ("text", "line"),
    [("a,b,1\nc,d,2\ne,f,high\n", 3), ("x,y,z\na,b,n/a\nc,d,2\n", 2), ("It rains.,It pours.,\nc,d,2\ne,f,3\n", 1)],
)
def test_a_bad_pair_is_named_by_its_line_and_never_taken_for_a_header(tmp_path, text, line):
    (path := tmp_path / "pairs.csv").write_text(text)
    with pytest.raises(RegardError, match=f"Line {line}"):
        read_pairs(path)


def test_bleu_follows_the_target_language():
    scores, signatures = translation_scores(["今天天气很好"], ["今天天气很好"], "zh")
    assert scores["BLEU"] == pytest.approx(100) and "tok:zh" in signatures["BLEU signature"]
