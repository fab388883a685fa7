"""Every `python` and `sh` block of the manual runs, page by page, in an empty folder. Guides have their own tests."""

import re
import runpy

import pytest
from manual import GUIDES, ROOT, Reader, examples

PAGES = [*sorted(ROOT.glob("README*.md")), *sorted((ROOT / "docs").glob("*.md"))]
TRANSLATIONS = {page: page.with_name(page.name.replace(".zh", "")) for page in PAGES if ".zh" in page.suffixes}


@pytest.mark.parametrize("page", TRANSLATIONS, ids=lambda page: page.name)
def test_a_translation_has_the_examples_of_its_original(page):
    assert examples(page) == examples(TRANSLATIONS[page])


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page not in TRANSLATIONS], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reader = Reader(page)
    while reader.steps:
        reader.run()


def _prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", _prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, *sorted(GUIDES.glob("*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\(([^):]+)\)", re.sub(r"`[^`]*`", "", _prose(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / (name or page.name)
        assert target.exists() and (not anchor or anchor in _anchors(target)), link


def test_the_reference_is_that_of_the_code():
    written = runpy.run_path(ROOT / "docs" / "reference.py")["text"]()
    assert (ROOT / "docs" / "reference.md").read_text("utf-8") == written, "Run `python docs/reference.py`."


@pytest.mark.parametrize("page", [*PAGES, *sorted(GUIDES.glob("*.md"))], ids=lambda page: page.name)
def test_a_command_that_is_only_shown_has_real_options(page):
    sections = re.findall(
        r"^## regard (.*)\n([^#]*)", (ROOT / "docs" / "reference.md").read_text("utf-8"), re.MULTILINE
    )
    for name, section in sections:
        for line in re.findall(rf"regard {name} [^`\n]*", page.read_text("utf-8").replace("\\\n", "")):
            assert set(re.findall(r"--[a-z-]+", line)) <= {"--help", *re.findall(r"--[a-z-]+", section)}, line
