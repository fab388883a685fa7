"""Time every feature through Python, the command line and HTTP, and beside its peers.

    python -m benchmarks.features DATA [--features translate embed ...] [--ways python peers http command]

Each runs on a tiny input and on one ten times the usual size, in int8 on one thread. Python and the peers also take the
usual size, which shows how the time grows. The figures are the CPU seconds of the process that does the work: with the
model warm, but for a command from start to end. The inputs are those that data.py names, Multi30k's test captions, and
the English side of `tatoeba-cmn-eng/cmn.txt.gz` (tatoeba.org, through manythings.org/anki). It needs Linux.
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
import wave
from base64 import b64encode
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import regard
from benchmarks import data, feature_peers
from benchmarks.checkpoints import locate
from benchmarks.feature_peers import REPLY_TOKENS, SENTENCE, STORY, WINDOW, cpu_seconds, typical
from benchmarks.rows import BERT, BERT_CLASSIFIER, MINILM, VIT, WHISPER
from benchmarks.rows import SMOLLM2 as CHAT
from benchmarks.rows import T5_SMALL as T5
from benchmarks.serving_client import Client
from regard.compress import compress
from regard.data.files import read_lines
from regard.tasks.evaluate import evaluate_perplexity, evaluate_translation

NER = "dslim/bert-base-NER"
WAYS = "python", "peers", "http", "command"
COLUMNS = "Feature", "Sizes", "Python", "Fastest peer", "Ratio", "HTTP", "Command", "Its peak MB", "A peer's script"
SETTINGS = "--precision int8 --threads 1"
# A child's `ru_maxrss` would start from this process's.
_WITH_PEAK = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read())); import regard.__main__"


@dataclass(frozen=True)
class Feature:
    """`make` gives an input of some size. A command finds it in `{file}`, and may write to `{out}`."""

    model: str
    unit: str
    usual: int
    make: Callable[[int], Any]
    python: Callable[[regard.Model, Any, Path], object]
    command: str | None
    http: Callable[[Any], tuple[str, dict[str, Any]]] | None = None


def features(folder: Path) -> dict[str, Feature]:
    rows = [line.split("\t")[0] for line in read_lines(folder / "tatoeba-cmn-eng/cmn.txt.gz")]
    talk = list(dict.fromkeys(rows))[:8000:-1]  # the longest come last
    captions = list(read_lines(folder / "multi30k/test_2016_flickr.en.gz"))
    news = " ".join(json.loads(line)["text"] for line in read_lines(folder / "wikinews/articles.jsonl")).split()

    classifier = str(locate(BERT_CLASSIFIER))

    def lines(count: int) -> list[str]:
        return talk[::7][:count]

    def words(count: int) -> str:
        return " ".join(news[:count])

    def markdown(count: int) -> str:
        return "".join(f"- **{at}.** {text} See [`a_{at}`](a.md).\n" for at, text in enumerate(lines(count)))

    def subtitles(count: int) -> str:
        return "".join(f"{at}\n00:00:01,000 --> 00:00:02,000\n{text}\n\n" for at, text in enumerate(lines(count), 1))

    def images(count: int) -> list[Path]:
        smallest = sorted(data.image_files(folder), key=os.path.getsize)[:3]  # so that all fit one request
        return list(map(Path, itertools.islice(itertools.cycle(smallest), count)))

    def speech(seconds: int) -> Path:
        path = Path(f"{seconds}.wav").absolute()
        with wave.open(str(path), "wb") as out:
            for index, clip in enumerate(itertools.islice(itertools.cycle(data.clips(folder)), -(-seconds // 30))):
                with wave.open(str(clip)) as part:
                    if not index:
                        out.setparams(part.getparams())
                    out.writeframes(part.readframes(part.getframerate() * (seconds - 30 * index)))
        return path

    def translating(unit: str, usual: int, make: Callable[[int], str], format: Any) -> Feature:
        options: dict[str, Any] = {"target": "de", "beams": 1, "format": format}
        return Feature(
            *(T5, unit, usual, make),
            lambda model, text, _: model.translate(text, **options),
            f"translate {T5} {{file}} --to de --beams 1 --format {format} -o {{out}} {SETTINGS}",
            lambda text: ("translate", {"input": text, **options}),
        )

    def writing(count: int) -> dict[str, Any]:
        return {"min_tokens": count, "max_tokens": count}

    def turn(text: str) -> list[dict[str, str]]:
        return [{"role": "user", "content": text}]

    def attention(model: regard.Model, text: str, _: Path) -> object:
        report = model.inspect(text, diagnose=False)
        return [report.attention("self", layer) for layer in report.layers("self")]

    return {
        "translate": translating("lines", 50, lambda count: "\n".join(lines(count)), "text"),
        "translate-line": translating("words", 300, words, "text"),
        "translate-markdown": translating("items", 30, markdown, "markdown"),
        "translate-subtitles": translating("cues", 30, subtitles, "srt"),
        "beams": Feature(
            *(T5, "beams", 25, int),
            lambda model, beams, _: model.translate(SENTENCE, target="de", beams=beams),
            None,
        ),
        "generate": Feature(
            *(CHAT, "tokens", 40, int),
            lambda model, count, _: list(model.stream(STORY, **writing(count))),
            f"generate {CHAT} Dogs --min-tokens {{input}} --max-tokens {{input}} {SETTINGS}",
            lambda count: ("completions", {"prompt": STORY, "stream": True, **writing(count)}),
        ),
        "chat": Feature(
            *(CHAT, "words", 150, lambda count: " ".join(news[count : 2 * count])),
            lambda model, text, _: model.chat(turn(text), **writing(REPLY_TOKENS)),
            f"chat {CHAT} --max-tokens {REPLY_TOKENS} {SETTINGS}",
            lambda text: ("chat/completions", {"messages": turn(text), "max_tokens": REPLY_TOKENS}),
        ),
        "summarize": Feature(
            *(T5, "words", 400, words),
            lambda model, text, _: model.summarize(text),
            f"summarize {T5} {{file}} {SETTINGS}",
        ),
        "embed": Feature(
            *(MINILM, "lines", 200, lines),
            lambda model, texts, _: model.embed(texts),
            f"embed {MINILM} {{file}} -o {{out}} {SETTINGS}",
            lambda texts: ("embeddings", {"input": texts, "encoding_format": "base64"}),
        ),
        "embed-json": Feature(
            *(MINILM, "lines", 200, lines),
            lambda model, texts, _: model.embed(texts).tolist(),
            f"embed {MINILM} {{file}} --json {SETTINGS}",
            lambda texts: ("embeddings", {"input": texts}),
        ),
        "classify": Feature(
            *(classifier, "lines", 30, lines),
            lambda model, texts, _: model.classify(texts),
            f"classify {classifier} {{file}} {SETTINGS}",
            lambda texts: ("classify", {"input": texts}),
        ),
        "classify-images": Feature(
            *(VIT, "images", 2, images),
            lambda model, paths, _: model.classify(paths),
            f"classify {VIT} {SETTINGS}",
            lambda paths: ("classify", {"images": [b64encode(path.read_bytes()).decode() for path in paths]}),
        ),
        "tag": Feature(NER, "words", 300, words, lambda model, text, _: model.tag(text), f"tag {NER} {SETTINGS}"),
        "fill-mask": Feature(
            *(BERT, "lines", 30, lambda count: [f"[MASK] {text}" for text in lines(count)]),
            lambda model, texts, _: model.fill_mask(texts),
            f"fill-mask {BERT} {SETTINGS}",
        ),
        "transcribe": Feature(
            *(WHISPER, "seconds", 20, speech),
            lambda model, path, _: model.transcribe(path, "en"),
            f"transcribe {WHISPER} {{input}} --language en {SETTINGS}",
        ),
        "perplexity": Feature(
            *(CHAT, "words", 200, lambda count: words(count + 1)),
            lambda model, text, _: evaluate_perplexity(model.runtime, text, WINDOW),
            f"evaluate perplexity {CHAT} --data {{file}} --window {WINDOW} {SETTINGS}",
        ),
        "bleu": Feature(
            *(T5, "lines", 50, lambda count: captions[:count]),
            lambda model, texts, _: evaluate_translation(model.runtime, texts, texts, "en", "de", {"beams": 1}),
            f"evaluate translation {T5} --source {{file}} --target {{file}} --to de --beams 1 {SETTINGS}",
        ),
        "attention": Feature(*(CHAT, "words", 30, words), attention, None),
        "inspect": Feature(
            *(CHAT, "words", 30, words),
            lambda model, text, _: model.inspect(text).html(),
            f"inspect {CHAT} -o {{out}}.html {SETTINGS}",
            lambda text: ("inspect", {"input": text}),
        ),
        "diagnose": Feature(
            *(MINILM, "lines", 100, lines),
            lambda model, texts, _: model.diagnose(texts),
            f"inspect {MINILM} --data {{file}} {SETTINGS}",
        ),
        "rank-heads": Feature(
            *(T5, "words", 4, words),
            lambda model, text, _: model.rank_heads(text, languages=("en", "de")),
            f"inspect {T5} --to de --rank {SETTINGS}",
        ),
        "train": Feature(
            *(T5, "lines", 1500, lambda count: [f"{text}\t{text.upper()}" for text in talk[: count + 30]]),
            lambda _, __, file: regard.train(
                "translation", data=file, out=f"{file}.run", steps=2, threads=1, quiet=True
            ),
            "train translation --data {file} --out {out} --steps 2 --threads 1",
        ),
        "compress": Feature(
            *(MINILM, "lines", 50, lambda count: lines(count + 1)),
            lambda _, texts, file: compress(MINILM, f"{file}.small", texts, heads=0.25, threads=1, quiet=True),
            f"compress {MINILM} --data {{file}} --heads 0.25 --out {{out}} --threads 1",
        ),
        "export": Feature(
            *(T5, "model", 0, str), lambda model, _, file: model.export(f"{file}.hf"), f"export {T5} --out {{out}}"
        ),
    }


def _saved(given: Any) -> Path:
    file = Path(tempfile.mkdtemp(dir=".")).absolute() / "input"
    file.write_text("\n".join(map(str, given)) if isinstance(given, list) else str(given), "utf-8")
    return file


@functools.lru_cache(1)
def _loaded(name: str) -> regard.Model:
    return regard.load(name, "int8", threads=1, prefix_cache=False)


def _python(feature: Feature, inputs: list[Any]) -> list[float]:
    def reading(given: Any) -> float:
        model, file = _loaded(feature.model), _saved(given)
        return cpu_seconds(lambda given: feature.python(model, given, file), given)

    reading(feature.make(2))
    return [typical(functools.partial(reading, given)) for given in inputs]


def _command(command: str, given: Any) -> tuple[float, float]:
    """Its seconds, and its peak in MB."""
    file = _saved(given)
    words = [word.format(file=file, out=file.with_name("out"), input=given) for word in command.split()]
    with file.open() as text, tempfile.TemporaryFile() as said:
        process = subprocess.Popen([sys.executable, "-c", _WITH_PEAK, *words], stdin=text, stdout=said, stderr=said)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        said.seek(0)
        printed = said.read().decode()
    if process.returncode:
        raise RuntimeError(f"{words} failed: {printed[:2000]}")
    return usage.ru_utime + usage.ru_stime, int(printed.rpartition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def _http(feature: Feature, inputs: list[Any]) -> list[float]:
    """One reading of each, since the server would find a second in its prefix cache."""
    command = [sys.executable, "-m", "regard", "serve", feature.model, "--port", "0", "--json", *SETTINGS.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        clock = ~server.pid << 3 | 2  # how Linux names another process's CPU clock

        def reading(given: Any) -> float:
            assert feature.http
            (route, body), start = feature.http(given), time.clock_gettime(clock)
            list(client.stream(route, body)) if body.get("stream") else client.ask(route, body)
            return time.clock_gettime(clock) - start

        try:
            assert server.stdout
            client = Client(int(json.loads(server.stdout.readline())["url"].rpartition(":")[2]))
            reading(feature.make(2))
            return list(map(reading, inputs))
        finally:
            server.terminate()


def _listed(numbers: Iterable[float]) -> str:
    return " / ".join(f"{number:.2g}" if number < 10 else f"{number:.0f}" for number in numbers)


def _row(name: str, feature: Feature, folder: Path, ways: Collection[str]) -> dict[str, str]:
    sizes = [1, feature.usual, 10 * feature.usual] if feature.usual else [1]
    inputs = list(map(feature.make, sizes))
    cells = {"Feature": f"`{name}`", "Sizes": f"{' / '.join(f'{size:,}' for size in sizes)} {feature.unit}"}
    ours = _python(feature, inputs) if "python" in ways else []
    cells["Python"] = _listed(ours)
    if "peers" in ways and (peers := feature_peers.measure(name, folder, inputs)):
        fastest = [min(peers, key=lambda peer: peers[peer].warm[size]) for size in range(len(sizes))]
        theirs = [peers[peer].warm[size] for size, peer in enumerate(fastest)]
        cells["Fastest peer"] = f"{', '.join(dict.fromkeys(fastest))} {_listed(theirs)}"
        cells["Ratio"] = _listed(their / our for their, our in zip(theirs, ours, strict=False))
        cells["A peer's script"] = _listed([min(peer.start for peer in peers.values())])
    if "http" in ways and feature.http:
        cells["HTTP"] = _listed(_http(feature, inputs[::2]))
    if "command" in ways and feature.command:
        seconds, peaks = zip(*(_command(feature.command, given) for given in inputs[::2]), strict=True)
        cells["Command"], cells["Its peak MB"] = _listed(seconds), f"{max(peaks):,.0f}"
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--features", nargs="+")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    options = parser.parse_args()
    known = features(folder := options.data.absolute())
    torch.set_num_threads(1)
    print(f"| {' | '.join(COLUMNS)} |", "| --- " * len(COLUMNS) + "|", sep="\n")
    for name in options.features or known:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            cells = _row(name, known[name], folder, options.ways)
        print(f"| {' | '.join(cells.get(column, '') for column in COLUMNS)} |", flush=True)


if __name__ == "__main__":
    main()
