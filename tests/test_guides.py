"""Each guide is followed from start to end on real models, and what it promises is checked at every step."""

import csv
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import openai
import pytest
from manual import GUIDES, Reader
from serving import until

import regard
from regard.kernels.cpu.objects import cache_folder

# Ends at the first attempt to reach any address, or to write to any file.
SEALED = """
import os, sys

def watch(event, details):
    if event in ("socket.connect", "socket.getaddrinfo") or (event == "open" and details[2] & os.O_CREAT):
        print(event, details, file=sys.stderr, flush=True)
        os._exit(9)

assert os.getuid() and not os.access("site/cache", os.W_OK)
sys.addaudithook(watch)
import regard.__main__
"""
# A user with no name and no home. It may still read everything, since root's Python often lies in root's own home.
NOBODY = (
    "setpriv --reuid 54321 --regid 54321 --clear-groups --inh-caps +dac_read_search --ambient-caps +dac_read_search"
)


@pytest.fixture
def follow(tmp_path, monkeypatch):
    readers = []

    def start(name):
        readers.append(Reader(GUIDES / name))
        return readers[-1]

    monkeypatch.chdir(tmp_path)
    yield start
    subprocess.run(["chmod", "-R", "u+w", tmp_path], check=True)
    assert not readers[0].steps


def is_shown(printed, name):
    """Whether some `text` block of a guide is part of what was printed, but for its numbers and spacing."""
    blocks = re.findall(r"```text\n(.*?)```", (GUIDES / name).read_text("utf-8"), re.DOTALL)
    printed, *blocks = (re.sub(r"[\s\d.-]+", " ", text).strip() for text in (printed, *blocks))
    return any(block in printed for block in blocks)


def test_localising_a_manual(follow, tmp_path):
    shutil.copytree(GUIDES / "coffee", tmp_path, dirs_exist_ok=True)
    guide = follow("localise.md")
    found = guide.run("--check")
    assert "a blank: 1 (line 10)" in found and "held-out data too: 2 (lines 31, 58)" in found
    assert re.search(r"Check lines 9\d to 1[12]\d: .* 1 line ahead", found) and is_shown(found, "localise.md")
    assert not Path("tuned").exists()
    (base,) = map(float, re.findall(r"^BLEU +([\d.]+)", guide.run("evaluate"), re.MULTILINE))

    with subprocess.Popen(
        [sys.executable, "-m", *shlex.split(guide.steps[0][1]), "--save-seconds", "0", "--quiet"]
    ) as run:
        until(lambda: run.poll() is not None or any(Path("tuned").glob("checkpoint-[2-6]")), 600)
        run.kill()
    assert run.returncode == -signal.SIGKILL
    assert re.search(r"Resuming after step [2-7]\b.*The run has ended", guide.run("train"), re.DOTALL)
    int8, float32, _ = map(float, re.findall(r"BLEU +(-?[\d.]+)", guide.run("--compare")))
    assert min(int8, float32) > base + 20

    guide.run("translate")
    page, cues = (Path("manual.de", name).read_bytes().decode() for name in ("care.md", "start.srt"))
    assert all(kept in page for kept in ("Dampfdüse", "**Mahlwerk**", "Entkalker", "`CLEAN`", "](parts.md#seals)"))
    assert "Crema Nova" in cues and "<i>Mahlwerk</i>" in cues and "Welcome" not in cues
    assert re.findall(".* --> .*", cues) == re.findall(".* --> .*", Path("manual/start.srt").read_bytes().decode())
    assert sorted(os.listdir("manual.de")) == sorted(os.listdir("manual"))
    with Path("review.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert rows and all(row["translation"] in Path(row["file"]).read_text("utf-8") for row in rows)

    guide.run("export")
    assert guide.run("transformers") == regard.load("tuned").translate("Clean the lid daily.").text + "\n"


def test_serving_offline_from_a_read_only_folder(follow, monkeypatch):
    guide = follow("serve.md")
    kernels = Path("site/cache/kernels")
    for folder in (kernels.parent, cache_folder()):
        folder.mkdir(parents=True, exist_ok=True)
    kernels.symlink_to(cache_folder())  # so that no kernel is compiled both here and for another test
    while "--check" not in guide.steps[0][1]:
        guide.run("export")
    assert "Ready to serve" in guide.run("--check")
    kernels.unlink()
    shutil.copytree(cache_folder(), kernels, ignore=shutil.ignore_patterns("tmp*"))
    guide.run("chmod")
    variables, arguments = map(shlex.split, guide.steps.pop(0)[1].split(" regard "))
    launcher = [*NOBODY.split() * (os.getuid() == 0), "env", "HOME=/nowhere", *variables, sys.executable, "-B", "-c"]
    line = [*launcher, SEALED, *arguments, "--port", "0", "--json"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            ready = server.stdout.readline()
            assert ready, server.stderr.read()
            monkeypatch.setenv("OPENAI_BASE_URL", json.loads(ready)["url"] + "/v1")
            monkeypatch.setenv("OPENAI_API_KEY", "change-me")
            assert re.fullmatch(r".*Paris.* 384 Das Haus ist wunderbar\.\n", guide.run("openai"), re.DOTALL)
            with openai.OpenAI(api_key="wrong") as stranger, pytest.raises(openai.AuthenticationError):
                stranger.models.list()
        finally:
            server.terminate()
        assert server.communicate()[1] == "" and server.returncode == 0  # it compiled nothing, and warned of nothing
    original = regard.load("sentence-transformers/all-MiniLM-L6-v2", "int8").embed(["A dog runs.", "Rates fell."])
    np.testing.assert_array_equal([item.embedding for item in guide.names["vectors"].data], original)


def test_finding_why_a_sentence_is_mistranslated(follow):
    guide, right = follow("mistranslation.md"), "Die Maus hat den Käse gegessen."
    seen = guide.run("report.html")
    assert "Die Maus hat den Käse essen." in seen and is_shown(seen, "mistranslation.md")
    assert "The mouse ate the cheese." in Path("report.html").read_text("utf-8")
    ranked = guide.run("--rank")
    assert re.search(r"better without:\s+cross\.5\.5 ", ranked) and is_shown(ranked, "mistranslation.md")
    assert right in guide.run("--off")
    guide.run("--remove")
    assert guide.run("translate") == right + "\n"
    assert [layer.cross.heads for layer in regard.load("pruned").spec.decoder.layers] == [8, 8, 8, 8, 8, 7]
    guide.run("head.svg")
    assert ElementTree.parse("head.svg").getroot().tag.endswith("svg")
    assert "Head cross.5.5" in Path("head.svg").read_text("utf-8")
