"""The formats, sentence splitting and masking, with simple functions in place of a model."""

import csv
import html.parser
import io
import itertools
import json
import re

import markdown
import pysubs2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from regard import RegardError
from regard.documents import formats, sentences
from regard.documents.dialects import disguised
from regard.documents.glossary import Glossary
from regard.documents.marked import KINDS, Marked, Passage
from regard.documents.masking import MARKER, Masker
from regard.documents.protect import protect
from regard.documents.restoring import restore

quick = settings(derandomize=True, max_examples=300, deadline=None)
MASKER = Masker(
    lambda text: {each for each in text if not each.isspace() and (each > "~" or each in "<{}~`")}, Glossary({})
)


def fragments(*pieces, size=14):
    return st.lists(st.sampled_from(pieces), max_size=size).map("".join)


def translate(source, format="text", model=str.upper, column=None, target=None):
    output = ""
    for item in formats.read_document(io.StringIO(source, newline=""), format, column, target):
        if isinstance(item, Passage):
            masked = map(MASKER.mask, sentences.split(item.content, "en"))
            item = item.write(
                sentences.rejoin(
                    [restore(each, model(each.text) if each.needs_model else each.text) for each in masked]
                )
            )
        output += item
    return output


def shown_to_model(source, format="text"):
    seen = []
    translate(source, format, lambda text: seen.append(text) or text)
    return seen


@pytest.mark.parametrize(
    "expected",
    [
        ["Dr. Smith paid 3.5 dollars. ", "He left! ", "Why?"],
        ["Use pandas.DataFrame here. ", "Then stop."],
        ["你好。", "再见！", "真的？", "是"],
        ['He said: "Go. ', 'Do it now." ', '"Why?" she asked. ', "(No one knew. ", "Not one.)"],
        ["<b>Stop.</b> ", "<i>Wait here.</i>"],
        ["Name\t", "Value    ", "Notes\u2028", "More"],
    ],
)
def test_sentences_end_where_a_reader_would_end_them(expected):
    assert [part.render() for part in sentences.split(protect("".join(expected)), "en")] == expected


@quick
@given(st.text() | fragments("Go", ". ", "。", '"', "'", "é", "🙂", " ", "\n", "<b>", "</b>", "(", ")", "\ufdd2", "?"))
def test_sentences_join_to_their_passage(text):
    assert "".join(part.render() for part in sentences.split(protect(text), "en")) == text


@pytest.mark.parametrize("unit", ["word ", "字", "a, ", "<", "`", "{{", "a_", "/a", "a@", "<b>", "- ", '"', "%", ". "])
def test_a_long_line_with_no_end_is_cut_and_nothing_is_lost(unit):
    text = unit * 20_000 + " x"
    parts = list(sentences.split(protect(text), "en"))
    assert max(len(part.text) for part in parts) <= sentences.MAX_SENTENCE
    assert "".join(part.render() for part in parts) == text


@pytest.mark.parametrize(
    "kept",
    [
        *("https://example.com/a_b?x=1~2", "https://en.wikipedia.org/wiki/A_(b)", "www.example.com", "me@example.org"),
        *("`pip install foo`", "<code>x = y</code>", "{{ user }}", "{name}", "{}", "${home}", "{% if x %}", "$PATH"),
        *("%{name}", "#{name}", ":name", "<%= user %>", "<?= $a ?>", "$t(a.b)", "{n, number, percent}", "{:>4}"),
        *(":warning:", ":+1:", "{: .note }", '{ width="3" }', "src\\main\\app", "\\times", "a\\_b\\_c", "to_text()"),
        *("%s", "%(name)s", "%1$d", "/usr/local/bin", "C:\\temp\\a.txt", "snake_case", "--dry-run", "@bob", "<br>"),
        *(
            "\x1b[32m",
            "setup.py",
            "main()",
            "\\(a + b\\)",
            "&nbsp;",
            "naïve",
            "¥500",
            "m²",
            "👍🏽",
            "👨‍👩‍👧",
            "東京",
            "ab12" * 20,
        ),
    ],
)
def test_protected_text_is_hidden_from_the_model_and_comes_back(kept):
    assert shown_to_model(f"See {kept}, now.") == ["See X1, now."]
    assert translate(f"See {kept}, now.") == f"SEE {kept}, NOW."


@pytest.mark.parametrize(
    "text",
    ["At 3:30, note: a:b is 1:2.", "Up 5% since May.", "He and/or she paid $5 at AT&T.", "It is 100%sure -- or not."],
)
def test_ordinary_prose_is_not_masked(text):
    assert shown_to_model(text) == [text]


def test_what_is_only_layout_does_not_cut_words_or_join_them():
    assert shown_to_model("A docu\xadment\\nof mine.\\r\\n\\tThe end") == ["A document", "of mine.", "The end"]
    assert translate("One line\\nand more.\\n") == "ONE LINE\\nAND MORE.\\n"


CHOICES = (
    "WE HAVE {count, plural, offset:1 =0 {NONE} one {# FILE OF {name}} "
    "other {{kind, select, big-one {# BIG FILES} other {# FILES}} HERE}} TODAY."
)


def test_each_choice_of_a_message_is_translated_by_itself():
    assert translate(lower_prose(CHOICES)) == CHOICES
    assert shown_to_model(lower_prose(CHOICES))[:3] == ["we have", "none", "X1 file of X2"]


@quick
@given(fragments("X1", "X2", "X3", "[1]", " ", "Wort ", ".", "eins"))
def test_whatever_the_model_writes_a_message_keeps_its_syntax(reply):
    def syntax(message):
        return re.findall(r"\{\w+, \w+,|offset:1|(?:=0|one|other) \{|[{}]", message)

    assert syntax(translate(CHOICES, model=lambda _: reply)) == syntax(CHOICES)


def test_text_that_looks_like_a_marker_is_not_confused_with_one():
    assert translate("The x1 costs {price} or X2 [1].") == "THE x1 COSTS {price} OR X2 [1]."


SOURCE = "Hi {{user}}, <a href='x'>see <b>three</b> items</a> and <i>more</i> at http://a.b/c now."
PIECES = ["{{user}}", "<a href='x'>", "<b>", "</b>", "</a>", "<i>", "</i>", "http://a.b/c"]


@quick
@given(fragments("X1", "[2]", "[3]", "[4]", "[5]", "[6]", "[7]", "X8", "X9", " ", " ", "Wort ", ".", "\ufdd0", size=24))
def test_whatever_the_model_writes_each_piece_comes_out_once_and_tags_nest(reply):
    output = translate(SOURCE, model=lambda _: reply)
    assert [output.count(piece) for piece in PIECES] == [1] * len(PIECES)
    tags = "".join(re.findall(r"</?\w", output))
    assert tags in ("<a<b</b</a<i</i", "<i</i<a<b</b</a")
    assert set(KINDS).isdisjoint(output)


def test_markers_may_change_places():
    reply = "[3] b [4] vor X5 [1] a [2] da"
    assert translate("So <b>a</b> then <i>b</i> at {x} here", model=lambda _: reply) == "<i>b</i> vor {x} <b>a</b> da"


def test_an_address_is_not_joined_to_a_word():
    assert translate("The http://a.b page", model=lambda _: "Die X1-Seite") == "Die http://a.b Seite"
    for enclosed in ("[`a`](http://a.b)", "`http://a.b`", "<http://a.b>"):
        assert translate(f"The {enclosed} page", "markdown", lambda _: "Die X1-Seite") == f"Die {enclosed}-Seite"


def test_sentences_from_a_script_without_spaces_get_them():
    assert sentences.rejoin([Marked("Hello."), Marked("Bye.")]).text == "Hello. Bye."


@quick
@given(fragments("Go on", ". ", " ", "\n", "\r\n", "\t", "- ", "1.", "<b>", "</b>", "🙂", "{a}", "é", "\ufdd3", "\x0c"))
def test_a_model_that_copies_leaves_the_text_as_it_was(text):
    output = translate(text, model=str)
    assert output.replace(" ", "") == text.replace(" ", "")
    assert re.findall(r"(?m)^\s*", output) == re.findall(r"(?m)^\s*", text)


def test_wrapped_paragraphs_are_translated_whole_and_keep_their_lines():
    source = "The cat sat\n  on the mat. It\nslept.\n\n- one\n- two\n"
    assert shown_to_model(source, "wrapped") == ["The cat sat on the mat.", "It slept.", "one", "two"]
    assert translate(source, "wrapped") == source.upper()


MARKDOWN = """---
title: keep
---
# A TITLE {#keep}

READ THE [BIG *GUIDE*](http://keep.org/a_b "keep") AND RUN **`keep it`**, THEN
WAIT &copy; HERE.[^keep]\\
A NEW LINE WITH <kbd>keep</kbd>, [keep], [keep][] AND <http://keep.org>.

> [!NOTE]
> A QUOTE THAT
> GOES ON, WITH $k + e$.

1. FIRST
   - [x] ~~DONE~~ ![A PICTURE](keep.png)

| ONE | TWO \\| THREE |
|-----|--:|
| `keep` | 12 |

```python
print("keep")
```

    keep this too

<div class="keep">
SOME <b>HTML</b>
</div>

[^keep]: A REMARK.

[keep]: /keep "keep"
"""

SITE = """import Tabs from '@theme/Tabs';

[TOC]

(keep-label)=
:::keep
SOME TEXT :keep: AND [A LINK][keep.module] OR [keep.name][]
:::

::::keep[A **BOLD** TITLE]{#keep}
::: keep ANOTHER TITLE
> :::{keep}
> :class: keep
> QUOTED
> :::

::: {.keep title="keep"}
<b class="keep">TAGGED</b>
:::
::: keep.module
    options: keep

/// keep | A TITLE
![A PICTURE](keep.png){ width="300" }
///

--8<-- "keep this.md"

*[keep]: keep this

A TERM
: ITS MEANING

!!! keep this "A TITLE"
    THE BODY, WHICH
    GOES ON.

    ???+ keep

        - AN ITEM

        ```
        !!! keep "keep"
            keep
        ```

=== "A TAB"

    ITS TEXT

        keep

!!! THIS IS ONLY LOUD
"""

HTML = """<!doctype html>
<html lang=en><head><title>A TITLE</title><script>if (a < b) keep()</script></head>
<body class='keep'><!-- keep -->
  <P>TOM &amp; JERRY&nbsp;ARE <A href="keep?a=1&amp;b=2">GOOD
     FRIENDS</A>.<br/>USE <code>keep &lt; <b>it</b></code> NOW &copy; HERE
  <p translate="no">keep <i>this</i><p>BUT NOT THIS <span class="notranslate">keep</span>
  <pre>keep
    this</pre><img alt="keep"><ul><li translate=no>keep</ul>THE END
</body></html>"""

SRT = """1
00:00:01,000 --> 00:00:04,000 X1:10
{\\an8}<i>I NEVER DRINK
WATER.</i>

7
00:00:05,000 --> 00:00:06,000
- SURE?
- YES.
8
00:00:07,000 --> 00:00:08,000

9
00:00:09,000 --> 00:00:10,000
1984
"""

VTT = """WEBVTT keep
Kind: keep

STYLE
::cue { color: keep }

NOTE keep this

keep-name
00:01.000 --> 00:04.000 align:start
<v Keep>TOM &amp; <00:00:02.000><c.keep>JERRY</c> RUN
"""


def lower_prose(document):
    return re.sub(
        r"(?<![<!/\w])[A-Z]+\b",
        lambda match: match[0] if match[0] in ("WEBVTT", "STYLE", "NOTE", "TOC") else match[0].lower(),
        document,
    )


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("format", "expected"), [("markdown", MARKDOWN), ("markdown", SITE), ("html", HTML), ("srt", SRT), ("vtt", VTT)]
)
def test_all_prose_changes_and_nothing_else_does(format, expected, line_end):
    expected = expected.replace("\n", line_end)
    assert translate(lower_prose(expected), format) == expected


@quick
@given(
    st.lists(st.tuples(st.integers(0, 2), st.sampled_from(['!!! note "a b"', "!!! tip", "c *d*", "- e"])), max_size=6)
)
def test_admonitions_are_read_as_python_markdown_reads_them(lines):
    def page(source):
        return markdown.markdown(source, extensions=["admonition"])

    source, depth = "", 0
    for wanted, line in [*lines, (2, "f")]:
        depth = min(depth, wanted)
        source += "    " * depth + line + "\n\n"
        if line.startswith("!"):
            source += "    " * (depth := depth + 1) + "g\n\n"
    assert page(translate(source, "markdown")) == re.sub(r"\b[a-g]\b", lambda letter: letter[0].upper(), page(source))


@pytest.mark.parametrize("source", ["[a][b](u)", "[^1][^2] a", "a [1][2]"])
def test_brackets_side_by_side_keep_their_meaning(source):
    assert markdown_tokens(translate(source, "markdown", str)) == markdown_tokens(source)


@quick
@given(
    fragments(
        *'é\n\n\r\t >[]"{}', "!!! a", "===", "???+", ":::", "///", " | ", ": ", "    ", "b c", "\\n", "```", size=20
    )
)
def test_a_site_s_syntax_in_any_order_loses_no_letter(source):
    assert len(disguised(source.encode()).decode().encode()) == len(source.encode())
    assert re.sub(r"\W", "", translate(source, "markdown", str)) == re.sub(r"\W", "", source)


def test_passages_know_their_lines():
    def lines(source, format):
        return [item.line for item in formats.read_document(io.StringIO(source), format) if isinstance(item, Passage)]

    assert lines("# A\n\nb\nc\n\n<p>\nd</p>\n\n- e\n", "markdown") == [1, 3, 6, 9]
    assert lines("<p>a</p>\n\n<p>b</p>", "html") == [1, 3]


hostile = fragments(
    *"*_`[]()<>&#|!~\\-+=$:\"'", "a", "b ", " ", "1.", "&amp;", "<b>", "-->", "](x)", "{\\", ";", ",", size=10
)
hostile = hostile.map(lambda text: " ".join(text.split())).filter(lambda text: text and not MARKER.search(text))


def markdown_tokens(source):
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(source)
    tokens = [token for block in blocks for token in block.children or [block]]
    return [token.type for token in tokens if token.type != "text"], "".join(token.content for token in tokens)


@settings(quick, max_examples=1000)
@given(hostile, st.sampled_from(["word", "## word", "- word", "> word", "| word |\n|---|", "[word](u)"]))
def test_a_translation_stays_text_in_markdown(reply, source):
    assert markdown_tokens(translate(source, "markdown", lambda _: reply)) == (markdown_tokens(source)[0], reply)


@quick
@given(
    fragments(*"*_`[]<>#|!\\\n\n", "a", " b ", "é", "](u)", "- ", "\n\n", "<b>", "**", "&lt;", "\r", "[^1]", size=20)
)
def test_markdown_keeps_its_letters_in_order(source):
    try:
        output = translate(source, "markdown", str)
    except RegardError as error:
        assert "HTML tag" in str(error)
    else:
        assert re.sub(r"&\w+;|[\W_]", "", output) == re.sub(r"&\w+;|[\W_]", "", source)


@quick
@given(hostile)
def test_a_translation_stays_text_in_html_and_subtitles(reply):
    output = translate("<p>word</p>", "html", lambda _: reply)
    assert output.count("<") == output.count(">") == 2
    assert html.unescape(output[3:-4]) == reply
    for format, timing in (("srt", "00:00:01,000 --> 00:00:02,000"), ("vtt", "00:01.000 --> 00:02.000")):
        output = translate(f"1\n{timing}\nword\n", format, lambda _: reply)
        assert output.count("-->") == len(pysubs2.SSAFile.from_string(output, format)) == 1
        assert not re.search("<[/a-z]", output)


def test_html_declares_the_encoding_and_language_that_are_written():
    page = """<html LANG=en-US xml:lang='en' data-lang="en"><p lang="fr">"""
    assert translate(page, "html", target="deu_Latn") == page.replace("en-US", "de").replace("'en'", "'de'")
    assert translate(page, "html", target='"><b') == translate(page, "html") == page
    assert translate('<meta charset="ISO-8859-1">', "html") == '<meta charset="utf-8">'
    assert translate("<?xml version='1.0' encoding='GBK'?>", "html") == "<?xml version='1.0' encoding='utf-8'?>"


def test_deep_nesting_is_no_trouble():
    assert translate("<div>" * 5000 + "a", "html").endswith("<div>A")
    assert translate("<b>" * 5000 + "a" + "</b>" * 5000, "html") == "<b>" * 5000 + "A" + "</b>" * 5000
    assert translate("> " * 5000 + "a", "markdown").endswith("> A")


def test_only_the_named_column_changes():
    source = 'A title\r\n\r\nid; Text ;note\r\n"01";"a; ""b""\r\nc";keep\r\n2; d ;"keep"\r\n3;=sum(a1)\r\n4\r\n'
    expected = source.replace('a; ""b""\r\nc', 'A; ""B""\r\nC').replace(" d ", " D ")
    assert translate(source, "csv", column="text") == expected


def test_quotation_marks_may_be_plain_text_between_tabs():
    assert translate('text\tn\n"a" b\t1\n', "csv", column="text") == 'text\tn\n"A" B\t1\n'


def test_a_quoted_cell_may_straddle_the_sample():
    source = "n,text\n" + '1,"a\nb"\n' * 600
    assert translate(source, "csv", column="text") == "n,text\n" + '1,"A\nB"\n' * 600


@quick
@given(hostile, st.sampled_from(",;\t"))
def test_a_translation_stays_one_cell_and_is_never_a_formula(reply, separator):
    output = translate(f"text{separator}n\nword{separator}1\n", "csv", lambda _: reply, "text")
    assert list(csv.reader(io.StringIO(output), delimiter=separator))[1] == ["'" * (reply[0] in "=+-@") + reply, "1"]


def test_only_the_named_member_of_json_changes():
    source = '{"n":1.50, "b":{"text":"keep"} ,"text" : "a\\n\\"b\\""}\n\n{"text":null}\n{}\n'
    assert translate(source, "jsonl", column="text") == source.replace('a\\n\\"b', 'A\\n\\"B')


@quick
@given(st.text(), st.text())
def test_json_stays_valid(text, other):
    record = json.loads(translate(json.dumps({"a": other, "text": text, "z": [other]}), "jsonl", column="text"))
    assert (record["a"], record["z"], record["text"].count("\n")) == (other, [other], text.count("\n"))


@pytest.mark.parametrize(
    ("format", "column", "source", "message"),
    [
        ("docx", None, "a", "no format 'docx'"),
        ("csv", None, "a", "Name the column"),
        ("text", "a", "a", "goes with the format"),
        ("csv", "text", "", "empty"),
        ("csv", "text", "id,body\n1,a\n", "no column 'text'. It has: id, body"),
        ("csv", "text", "text,text\n", "more than one column"),
        ("csv", "text", "id,text\n1,a, b\n", "Line 2 of the table has 3 cells"),
        ("csv", "text", 'id,text\n1,a\n2,"b\n', "line 3"),
        ("jsonl", "text", '{"text": "a"}\n{"text": \n', "Line 2 is not JSON"),
        ("jsonl", "text", "[" * 100_000, "Line 1 is not JSON"),
        ("jsonl", "text", "[1]", "not a JSON object"),
        ("jsonl", "text", '{"text": ["a"]}', "a list or an object"),
        ("jsonl", "text", '{"body": "a"}', "The first has: body"),
        ("srt", None, "Just some text.\n", "Line 1 is not SRT"),
        ("vtt", None, "WEBVTT\n\n00:01.000 --> soon\nHi\n", "Line 3 is not WebVTT"),
        ("html", None, "<p>a</p>\n<!-- never closed", "Line 2 has an HTML tag or comment"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_refused_by_its_cause(format, column, source, message):
    with pytest.raises(RegardError, match=message):
        translate(source, format, column=column)


def test_markup_over_the_limit_is_refused():
    with pytest.raises(RegardError, match="over the limit of 16,777,216"):
        list(formats.read_document(itertools.repeat("word " * 100_000), "markdown"))
