"""The command, the files that it writes, and the pages in a browser."""

import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import sync_playwright
from test_inspect_runs import changing, write_run
from typer.testing import CliRunner

import regard
from regard import RegardError, cli, spec
from regard.data import images
from regard.inspect import payload
from regard.inspect.health import inspect_run

TEXT = "</script><b>你好 $x$"


def command(*arguments, stdin=None):
    result = CliRunner().invoke(cli.app, ["inspect", *map(str, arguments)], input=stdin, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def opened(browser):
    """Opens a page as a notebook shows it, in a sandboxed frame. It may raise no error and fetch nothing."""
    tab, trouble = browser.new_page(viewport={"width": 1300, "height": 900}), []
    tab.on("pageerror", trouble.append)
    tab.on("console", trouble.append)
    tab.on("request", lambda request: request.url.startswith(("data:", "blob:")) or trouble.append(request))

    def show(page):
        tab.set_content(page._repr_html_())
        tab.frames[1].wait_for_selector("body[data-ready]", timeout=10_000)
        return tab.frames[1]

    yield show
    tab.close()
    assert trouble == []


def press(frame, *labels):
    for label in labels:
        frame.dispatch_event(f"button:text-is('{label}')", "click")


@pytest.mark.parametrize(("name", "kind", "button"), [("t5", "encoder", "Encoder"), ("llama", "self", "Tokens")])
def test_the_steps_lead_to_the_true_weights(saved, opened, name, kind, button):
    report = regard.load(saved(name)[1]).inspect(TEXT, "one two")
    frame = opened(report)
    assert frame.inner_text("h1").startswith(TEXT) and frame.locator("h1 b, .prose b").count() == 0
    press(frame, button, "Token to token", "Words", "Heat map", "Tokens", "Steps")
    frame.dispatch_event("[data-map='1.3']", "click")
    frame.dispatch_event("#detail .prose span:nth-child(6)", "click")
    shown = frame.eval_on_selector_all("[data-weight]", "rows => rows.map((row) => +row.dataset.weight)")
    assert shown == pytest.approx(report.attention(kind, 1)[3, 5].tolist(), abs=1e-4)


def test_the_heat_map_of_words_is_true_and_exports(saved, opened):
    report = regard.load(saved("t5")[1]).inspect("zebra crossing", "yak")
    frame = opened(report)
    press(frame, "Words")
    frame.dispatch_event("[data-map='0.2']", "click")
    cells = frame.locator("#detail .figure .pick")
    cells.hover(position={"x": cells.bounding_box()["width"] - 3, "y": cells.bounding_box()["height"] - 3})
    assert frame.inner_text("#tip") == f"yak → crossing  {report.attention('cross', 0, words=True)[2, -1, -1]:.1%}"
    for format, start in {"SVG": b"<svg", "PNG": b"\x89PNG"}.items():
        with frame.page.expect_download() as download:
            frame.click(f"#overview button:text-is('{format}')")
        assert download.value.path().read_bytes().startswith(start)


def test_a_long_text_says_what_is_summarised(saved, opened, monkeypatch):
    monkeypatch.setattr(payload, "WEIGHT_BYTES", 50_000)
    monkeypatch.setattr(payload, "VECTOR_BYTES", 50_000)
    report = regard.load(saved("gpt2")[1]).inspect(list(range(3, 203)))
    frame = opened(report)
    assert "keeps its 5 largest" in frame.inner_text(".notice") and "first 65 tokens" in frame.inner_text(".notice")
    frame.click("#detail image")
    assert frame.locator("#detail input[type=range]").count() == 2
    press(frame, "Token to token", "Steps")
    assert frame.locator("[data-weight]").count() == 48


def test_a_run_is_drawn_and_named(tmp_path, opened):
    write_run(tmp_path, changing("health", "gradient_norm", lambda *_: None, "decoder.blocks.1"))
    assert "at step 600" in command(tmp_path, "-o", tmp_path / "run.html")
    assert json.loads(command(tmp_path, "--json"))["findings"][0]["layer"] == "decoder.blocks.1"
    frame = opened(inspect_run(tmp_path))
    assert frame.locator(".finding.fault").count() == 1 and frame.locator("polyline").count() == 16


def test_a_corpus_is_ranked(saved, tmp_path, opened):
    lines = ["one two three four five six seven", "", "the quick brown fox jumps over"]
    (tmp_path / "lines.txt").write_text("\n".join(lines), "utf-16")
    heads = json.loads(command(saved("gpt2")[1], "--data", tmp_path / "lines.txt", "--rank", "--json"))["heads"]
    model = regard.load(saved("gpt2")[1])
    assert {(h["kind"], h["layer"], h["head"]): h["effect"] for h in heads} == dict(model.rank_heads(lines))
    assert opened(model.diagnose(lines)).locator("#measures .pick").count() == 8


@pytest.mark.filterwarnings("ignore:Glyph")  # where no font has Chinese
def test_the_command_takes_pairs(saved, tmp_path):
    folder, data = saved("bert-classifier")[1], tmp_path / "pairs.tsv"
    data.write_text("one two\tthree\nfour\tfive six\n")
    (labels,) = regard.load(folder).classify([("one two", "three")])
    assert json.loads(command(folder, "one two\tthree", "--pairs", "--json"))["labels"] == pytest.approx(dict(labels))
    found = json.loads(command(folder, "--data", data, "--pairs", "--json"))
    data.write_text(data.read_text() + "\n\n")
    assert found["heads"] and json.loads(command(folder, "--data", data, "--pairs", "--json")) == found


def test_the_command_writes_every_format(saved, tmp_path):
    files = [part for ending in ("html", "json", "npz", "png", "svg") for part in ("-o", tmp_path / f"a.{ending}")]
    out = command(saved("t5")[1], "--target", "two", "--align", "--layer", 1, "--head", 2, *files, stdin=TEXT + "\n")
    report, arrays = regard.load(saved("t5")[1]).inspect(TEXT, "two"), np.load(tmp_path / "a.npz")
    assert "two [0:3]" in out and json.loads((tmp_path / "a.json").read_bytes())["logprob"] == report.logprob
    assert np.array_equal(arrays["cross.1"], report.attention("cross", 1)) and "好" in arrays["cross.keys"]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG") and TEXT not in (tmp_path / "a.html").read_text(
        "utf-8"
    )
    assert ElementTree.parse(tmp_path / "a.svg").getroot().tag.endswith("svg")
    assert len(report.figure("encoder").axes[0].images) == 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a", "-o", "a.pdf"], r"\.html, \.json, \.npz"),
        (["a", "--layer", "9"], "0 to 1"),
        (["a", "--head", "0"], "which layer"),
        (["a", "--data", "a.txt"], "Leave one of them out"),
        (["--data", "missing.txt"], "cannot be read"),
    ],
)
def test_mistakes_are_explained(saved, arguments, message):
    with pytest.raises(RegardError, match=message):
        command(saved("gpt2")[1], *arguments)


@pytest.mark.parametrize("name", ["vit", "clip"])
def test_attention_is_laid_over_a_picture(saved, opened, tmp_path, name):
    (reference, folder), path = saved(name), tmp_path / "<b>.png"
    model = regard.load(folder)
    side, patch = model.spec.inputs.side, model.spec.inputs.patch
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)).save(path)
    report, tower = model.inspect(path), reference.vit if name == "vit" else reference.vision_model
    pixels = images.normalised(images.read_pixels(path, model.spec.inputs, model.usage.picture), model.usage.picture)
    tower.set_attn_implementation("eager")
    expected = tower(torch.from_numpy(pixels)[None], output_attentions=True).attentions[1][0].detach()
    torch.testing.assert_close(report.attention("self", 1), expected, atol=1e-4, rtol=0)
    assert report.tokens()[1][2].label == "0,1" and len(model.rank_heads([path, path])) == 2 * len(expected)

    frame = opened(report)
    assert frame.inner_text("h1") == "<b>.png"
    frame.dispatch_event("[data-map='1.2']", "click")
    picture = frame.locator("[data-peak]")
    assert float(picture.get_attribute("data-peak")) == pytest.approx(float(expected[2, 0, 1:].max()), abs=1e-4)
    picture.click(
        position={"x": 3, "y": picture.bounding_box()["height"] * 1.5 * patch / side}
    )  # the second row's first
    peak = float(expected[2, 1 + side // patch, 1:].max())
    assert float(picture.get_attribute("data-peak")) == pytest.approx(peak, abs=1e-4)
    press(frame, "Heat map", "Token to token", "Steps")
    command(folder, path, "--layer", 1, "--head", 0, "-o", tmp_path / "a.png")
    assert json.loads(command(folder, "--data", tmp_path, "--json"))["heads"] and report.figure().axes[0].images


def test_the_steps_follow_a_window_with_gaps_and_euclidean_scores(opened):
    attention = spec.Attention(2, 8, score="euclidean", pattern=spec.Window(3, 2))
    stack = spec.Stack((spec.Layer(attention, spec.FeedForward(16)),), spec.Alibi())
    report = regard.build(spec.Spec(50, 16, stack)).inspect(list(range(20)))
    assert len(report.html()) < 200_000
    frame = opened(report)
    press(frame, "Steps")
    shown = frame.eval_on_selector_all("[data-weight]", "rows => rows.map((row) => +row.dataset.weight)")
    assert 0 in shown and shown == pytest.approx(report.attention("self", 0)[0, 14].tolist(), abs=1e-4)
