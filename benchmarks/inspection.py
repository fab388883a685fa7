"""Checks inspection on real checkpoints: its truth, its speed, the size of its page, and what it finds.

Run as `python -m benchmarks.inspection DATA_FOLDER [--checks NAME...]`. The data, in that folder: WikiText-2 (Merity
et al., 2016), newstest2014 English-German (Bojar et al., 2014) and Karpathy's Tiny Shakespeare. The `page` check needs
Playwright and Chromium.
"""

import itertools
import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers

import regard
from benchmarks.quality import WINDOW, Line, news, run_checks, wikitext
from benchmarks.rows import GPT2, MINILM, SMOLLM2, T5_SMALL
from regard.data.words import WORD
from regard.inspect.health import inspect_run
from regard.inspect.report import Report
from regard.training import health as readings

ROUNDS = 5
HEALTH_STEPS = 200


def _long_text(data: Path, model: regard.Model) -> list[int]:
    return next(model.runtime.tokenise([wikitext(data)[:20_000]]))[:WINDOW]


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _reference() -> Any:
    # MKL 2024.2 chooses its kernels without a lock. If two threads make the first call, one may get a tanh that is 9e-5
    # off, which moves a weight by 3e-4 (https://github.com/pytorch/pytorch/issues/188792).
    torch.ones(1).tanh()
    return transformers.GPT2LMHeadModel.from_pretrained(GPT2, attn_implementation="eager")


def _matrices(report: Report) -> list[torch.Tensor]:
    return [report.attention("self", layer) for layer in report.layers("self")]


def truth(data: Path) -> Iterator[Line]:
    """The largest difference in any of GPT-2's weights for 1,024 tokens."""
    model, reference = regard.load(GPT2), _reference().transformer
    ours = _matrices(model.inspect(tokens := _long_text(data, model), diagnose=False))
    for dtype in (torch.float32, torch.float64):
        theirs = reference.to(dtype)(torch.tensor([tokens]), output_attentions=True, use_cache=False).attentions
        gaps = (float((mine - other[0]).abs().max()) for mine, other in zip(ours, theirs, strict=True))
        yield f"transformers in {dtype}", f"{max(gaps):.1e}"


def speed(data: Path) -> Iterator[Line]:
    """All of those weights, held in memory at once, in alternating rounds.

    Each is timed just after an untimed run of its own, so that all find memory alike: a virtual machine's host may take
    back what has lain free for two seconds, and touching that again costs ten times as much.
    """
    model, int8, reference = regard.load(GPT2), regard.load(GPT2, "int8"), _reference()
    ids = torch.tensor([tokens := _long_text(data, model)])

    def capture(model: regard.Model, predicts: bool = False) -> object:
        report = model.inspect(tokens, diagnose=False)
        return _matrices(report), predicts and report.choices

    works = {
        "transformers": lambda: reference(ids, output_attentions=True, use_cache=False),
        "transformers without its logits": lambda: reference.transformer(ids, output_attentions=True, use_cache=False),
        "regard, with matrices on demand": lambda: model.inspect(tokens, diagnose=False),
        "regard": lambda: capture(model),
        "regard, with each token's probability too": lambda: capture(model, True),
        "regard in int8": lambda: capture(int8),
    }
    rounds = [[[_seconds(work), _seconds(work)] for work in works.values()] for _ in range(ROUNDS)]
    medians = np.median(rounds, 0)
    for name, (first, second) in zip(works, medians, strict=True):
        after_another = f"{first:.2f} s, {medians[0, 0] / first:.2f}x"
        yield name, f"{second:.2f} s, {medians[0, 1] / second:.2f}x; just after another's run, {after_another}"


def page(data: Path) -> Iterator[Line]:
    """The same text's page: its size, and the time from asking for the file to the first frame with all drawn."""
    from playwright.sync_api import sync_playwright

    model = regard.load(GPT2)
    tokens = _long_text(data, model)
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        path = Path(folder, "report.html")
        yield "diagnosing and writing", f"{_seconds(lambda: model.inspect(tokens).save(path)):.1f} s"
        yield "size", f"{path.stat().st_size / 1e6:.1f} MB"
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(ROUNDS):
            tab = browser.new_page()
            tab.goto(path.as_uri())
            opened = tab.evaluate(
                "new Promise((done) => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"
            )
            yield "opens in", f"{opened / 1000:.2f} s"
            notice = tab.inner_text(".notice")
            tab.close()
        yield "says", notice


def findings(data: Path) -> Iterator[Line]:
    """Healthy models on 100 news sentences: GPT-2's published heads should be named, and no alarm raised."""
    english, german = (side[::30][:100] for side in news(data))
    for name in (GPT2, SMOLLM2, MINILM, T5_SMALL):
        model, translates = regard.load(name), name == T5_SMALL
        diagnosis = model.diagnose(
            english, german if translates else None, languages=("en", "de") if translates else None
        )
        yield f"{name}: alarms", str(sum(finding.severity != "note" for finding in diagnosis.findings))
        yield from ((name, str(finding)) for finding in diagnosis.findings)


def alignment(data: Path) -> Iterator[Line]:
    """A word that is spelt alike in a sentence and its reference, once in each, should be linked to itself."""
    model, right, total = regard.load(T5_SMALL), 0, 0
    for english, german in zip(*(side[::10] for side in news(data)), strict=True):
        sides = [WORD.findall(text) for text in (english, german)]
        for link in model.align(english, german, "en", "de").links:
            if len(link.target.text) > 2 and all(words.count(link.target.text) == 1 for words in sides):
                right, total = right + (link.source.text == link.target.text), total + 1
    yield T5_SMALL, f"{right / total:.1%} of {total} shared words"


def health(data: Path) -> Iterator[Line]:
    """The share of a short run that goes to reading its health. Its steps are small, which is the worst case."""
    spent: list[float] = []

    def clocked(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            spent.append(time.perf_counter() - start)
            return result

        return call

    readers = {name: clocked(getattr(readings, name)) for name in ("sampled", "attention_entropies", "layer_health")}
    with tempfile.TemporaryDirectory() as folder, mock.patch.multiple(readings, **readers):
        recipe, text = Path(__file__).parents[1] / "recipes/shakespeare.toml", data / "tinyshakespeare/input.txt.gz"
        regard.train(recipe=recipe, data=text, out=folder, steps=HEALTH_STEPS, validate_every=HEALTH_STEPS, quiet=True)
        rows = map(json.loads, Path(folder, "metrics.jsonl").read_text("utf-8").splitlines())
        ends = [row["seconds"] for row in rows if row["kind"] == "train"]
        typical = statistics.median(later - earlier for earlier, later in itertools.pairwise(ends)) * len(ends)
        yield f"{HEALTH_STEPS} steps at their median time", f"{typical:.1f} s"
        yield "health", f"{sum(spent):.2f} s, {sum(spent) / typical:.1%}"
        yield "findings", str([finding.name for finding in inspect_run(folder).findings])


if __name__ == "__main__":
    run_checks([truth, speed, page, findings, alignment, health], __doc__)
