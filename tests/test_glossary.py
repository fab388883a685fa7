"""Glossaries: their files, how terms are found, and what t5-small makes of them."""

from dataclasses import replace

import pytest
import torch

import regard
from regard import RegardError
from regard.checkpoints.load import read_checkpoint
from regard.data.words import contains
from regard.documents.glossary import Glossary
from regard.documents.glossary_file import read_glossary
from regard.ops.decoding import RULED_OUT

TERMS = {"bill": ["Faktura", "Fakturen"], "Red Desk": [], "door": ["Tür, außen"]}


@pytest.fixture(scope="module")
def german():
    model = regard.load("google-t5/t5-small", precision="int8")
    return lambda text, glossary=None, **options: model.translate(text, "en", "de", glossary=glossary, **options)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('bill,Faktura\nbill,Fakturen\nRed Desk,\ndoor,"Tür, außen"\n', "utf-8"),
        ("source\ttarget\nbill\tFaktura\nbill\tFakturen\nRed Desk\ndoor\tTür, außen", "utf-16"),
        (
            "Our terms;\r\n;\r\nEnglish;Deutsch\r\nbill; Faktura\r\nbill;Fakturen\r\nRed Desk;\r\ndoor;Tür, außen",
            "cp1252",
        ),
        ('id,de,en,note\n1,Faktura,bill,a\n2,Fakturen,bill,\n3,,Red Desk,b\n4,"Tür, außen",door,\n', "utf-8-sig"),
    ],
)
def test_a_file_is_read_as_people_save_it(tmp_path, text, encoding):
    (tmp_path / "terms").write_bytes(text.encode(encoding))
    assert read_glossary(tmp_path / "terms", "en", "de") == TERMS


@pytest.mark.parametrize(
    ("header", "source", "target"),
    [
        ("Finnish,English", "en", "fi"),
        ("Suomi,English (US)", "en-US", "fin_Latn"),
        ("Allemand,Anglais", "en", "de"),
        ("Französisch,Englisch", "en", "fr"),
        ("中文,英文", "en", "zh"),
        ("日语,英语", "en", "ja"),
        ("हिन्दी,Bengali", "bn", "hi"),
        ("Cebuano,İngilizce", "en", "ceb"),
        ("fi_FI,Swedish", None, "fi"),
        ("x-own,English", "en", "x-own"),
    ],
)
def test_any_languages_in_the_header_give_the_direction(tmp_path, header, source, target):
    (tmp_path / "terms").write_text(f"{header}\ntheirs,ours\n")
    assert read_glossary(tmp_path / "terms", source, target) == {"ours": ["theirs"]}


def test_a_language_s_name_may_be_a_term(tmp_path):
    (tmp_path / "terms").write_text("Finnish,Finnisch\nPolish,Polnisch\n")
    assert read_glossary(tmp_path / "terms", "en", "de") == {"Finnish": ["Finnisch"], "Polish": ["Polnisch"]}


@pytest.mark.parametrize(
    "text",
    ["Auf Deutsch bitte hier,English\nTür,door", "Nr,Begriff,Wort\n1,door,Tür", "1,door,Tür", "Greek,Dutch\na,b"],
)
def test_columns_in_doubt_are_refused(tmp_path, text):
    (tmp_path / "terms").write_text(text)
    with pytest.raises(RegardError, match=r"term.* and .*translation"):
        read_glossary(tmp_path / "terms", "en", "de")


@pytest.mark.parametrize(
    ("target", "word", "encoding"),
    [("fr", "pièce", "cp1252"), ("tur_Latn", "şifre", "cp1254"), ("ru", "счёт", "cp1251"), ("sw", "Tür", "utf-8")],
)
def test_the_languages_settle_the_encoding_of_a_single_row(tmp_path, target, word, encoding):
    (tmp_path / "terms").write_bytes(f"order,{word}".encode(encoding))
    assert read_glossary(tmp_path / "terms", "en", target) == {"order": [word]}


@pytest.mark.parametrize("text", ["Regard,\nRed Desk,\n", "Regard\nRed Desk\n"])
def test_a_file_may_hold_only_terms_to_keep(tmp_path, text):
    (tmp_path / "terms").write_text(text)
    assert read_glossary(tmp_path / "terms") == {"Regard": [], "Red Desk": []}


@pytest.mark.parametrize(
    ("text", "message"),
    [("source,target\n", "no terms"), ("a,b\n,c\n", "Line 2 .* no term"), ("a,b\na,\n", "conflicts")],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (tmp_path / "terms").write_text(text)
    with pytest.raises(RegardError, match=message):
        read_glossary(tmp_path / "terms")


@pytest.mark.parametrize(
    "terms", [["bill"], "terms.csv", {"": "a"}, {"a\0": "b"}, {"a": 1}, {1: "a"}, {"a": [""]}, {"a": "b" * 201}]
)
def test_a_bad_glossary_is_refused(terms):
    with pytest.raises(RegardError, match="glossary"):
        Glossary(terms)


def test_terms_are_whole_words_and_the_longest_wins():
    glossary = Glossary({"bill": "a", "bill of sale": "b", "IT": "c", "Apple": "", "C++": "", "发票": "d"})
    text = "Bill billed it: a bill of  sale for IT, an apple, Apple's C++ and 这张发票呢, a bill of"
    found = [text[start:end] for start, end, _ in glossary.find(text)]
    assert found == ["Bill", "bill of  sale", "IT", "Apple", "C++", "发票", "bill"]


def test_a_term_takes_the_place_of_the_models_own_word(german):
    source = "Please pay the bill before Friday."
    assert "Rechnung" in german(source).text
    result = german(source, {"bill": "Faktura"})
    assert (result.text, result.flags) == (german(source).text.replace("Rechnung", "Faktura"), ())


def test_a_term_that_is_there_anyway_changes_nothing(german):
    source = "Please pay the bill before Friday. The dog waits."
    assert german(source, {"bill": ["Faktura", "Rechnung"], "cat": "Mieze"}) == german(source)


def test_a_term_with_no_translation_is_kept(german):
    source = "We like the Red Table very much."
    assert "Red Table" not in german(source.lower()).text
    assert contains(german(source, {"Red Table": ""}).text, "Red Table")
    assert contains(german(source.lower(), {"red table": None}).text, "red table")


@pytest.mark.parametrize("target", ["Änderungsantrag", "señal 👍", "Modell X1"])
def test_a_term_that_the_model_cannot_write_still_appears(german, target):
    assert german("The request for {name} is small.", {"request": target}).text.count(target) == 1


def test_a_term_alone_needs_no_model(german):
    result = german("- Bill\n", {"bill": "offene Faktura"})
    assert (result.text, result.tokens) == ("- Offene Faktura\n", [])


def test_terms_work_across_wrapped_lines_and_stay_text(german):
    text = german("Open the settings\npage now.", {"settings page": "<b>*Maske*"}, format="markdown").text
    assert "\\<b>\\*Maske\\*" in text


def test_a_missed_term_is_reported(german):
    result = german("Please pay the bill before Friday.", {"bill": "Faktura"}, ban="Faktura")
    assert result.unmet == ("Faktura",)
    assert "term" in result.flags


def test_a_term_outside_a_shortlist_is_written_in_and_not_searched_for():
    checkpoint = read_checkpoint("google-t5/t5-small")
    module = checkpoint.module
    module.spec = replace(module.spec, head=replace(module.spec.head, bias=True))
    module.head.bias = torch.nn.Parameter(torch.zeros(module.spec.vocabulary))
    model = regard.Model(checkpoint, "int8")
    module.head.bias.data[model.tokenizer.encode(["facture"], False)[0]] = RULED_OUT
    result = model.translate("Please pay the bill today.", target="de", glossary={"bill": "facture"})
    assert contains(result.text, "facture") and "Rechnung" not in result.text and result.finish_reason == "stop"
    result = model.translate("Please pay the bill today.", target="de", require="facture")
    assert (result.text, result.unmet) == ("Bitte zahlen Sie die Rechnung heute.", ("facture",))
