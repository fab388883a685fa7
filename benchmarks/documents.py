"""Measures the document layer: `python -m benchmarks.documents DATA [SECTION ...]`.

The data folder holds:

- `wmt/newstest2014.{en,de}.gz`: Bojar et al. (2014), "Findings of the 2014 Workshop on Statistical Machine
  Translation". Nothing was tuned on it.
- `tinyshakespeare/input.txt.gz`: plays of William Shakespeare, compiled by Andrej Karpathy for char-rnn.
"""

import argparse
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from sacrebleu import corpus_bleu, corpus_chrf

import regard
from regard.data.files import read_lines
from regard.data.words import contains
from regard.tasks.generate import Generation
from regard.tasks.languages import translation_task

MODEL = "google-t5/t5-small"
TIMED_EVERY = 10  # of the sentences, one in this many is timed
ROUNDS = 3
COMMON_WORDS = 100  # the most frequent, with which no term starts or ends

Words = tuple[str, ...]


class News:
    def __init__(self, data: Path, precision: Any) -> None:
        self.data, self.precision, self.model = data, precision, regard.load(MODEL, precision)
        self.sources, self.references = (
            list(read_lines(data / f"wmt/newstest2014.{side}.gz")) for side in ("en", "de")
        )

    def translate(self, texts: Any, **options: Any) -> Any:
        return self.model.translate(texts, "en", "de", beams=4, **options)


def bleu(texts: Sequence[str], references: Sequence[str]) -> str:
    return f"{corpus_bleu(texts, [references]).score:.2f}"


def appended(text: str, phrases: Sequence[str]) -> str:
    return " ".join([text, *(phrase for phrase in phrases if not contains(text, phrase))])


def share_present(texts: Sequence[str], phrases: Sequence[Sequence[str]]) -> str:
    found = [contains(text, phrase) for text, wanted in zip(texts, phrases, strict=True) for phrase in wanted]
    return f"{sum(found):,} of {len(found):,} ({statistics.mean(found):.2%})"


def median_seconds(runs: Sequence[Callable[[], object]]) -> list[float]:
    """The runs take turns, so that a busy moment slows them alike. The median leaves out the first, cold round."""
    seconds: list[list[float]] = [[] for _ in runs]
    for _ in range(ROUNDS):
        for run, taken in zip(runs, seconds, strict=True):
            start = time.perf_counter()
            run()
            taken.append(time.perf_counter() - start)
    return list(map(statistics.median, seconds))


def quality(news: News) -> None:
    """BLEU against bare translation, and the chrF of the doubtful lines against the rest."""
    results, bare = news.translate(news.sources), news.translate(news.sources, bare=True)
    for name, outputs in (("bare", bare), ("document layer", results)):
        print(f"BLEU, {name}: {bleu([output.text for output in outputs], news.references)}")
    ranked = sorted(range(len(results)), key=lambda line: results[line].confidence)
    groups = {"least confident tenth": set(ranked[: len(ranked) // 10])}
    groups["flagged"] = {line for line in ranked if results[line].flags}
    for flag, _ in Counter(flag for result in results for flag in result.flags).most_common():
        groups[f"  {flag}"] = {line for line in ranked if flag in results[line].flags}
    for name, lines in groups.items():
        inside, outside = (
            corpus_chrf([results[line].text for line in side], [[news.references[line] for line in side]]).score
            for side in (lines, set(ranked) - lines)
        )
        print(f"{name}: {len(lines)} lines, chrF {inside:.1f}; the rest {outside:.1f}")


def overhead(news: News) -> None:
    """The time of `translate`, against the raw call on the same sentences."""
    task, texts = translation_task(news.model.runtime, "en", "de"), news.sources[::TIMED_EVERY]
    prompts = [task.prefix + text for text in texts]
    raw, bare, layered = median_seconds(
        [
            lambda: news.model.generate(prompts, beams=4, early_stopping=True, max_tokens=task.decoding.max_tokens),
            lambda: news.translate(texts, bare=True),
            lambda: news.translate(texts),
        ]
    )
    print(f"{len(texts)} lines: generate {raw:.2f} s, bare {bare:.2f} s, document layer {layered:.2f} s")
    print(f"document layer over generate: {layered / raw - 1:+.1%}")


def candidate_terms(lines: Sequence[str]) -> list[set[Words]]:
    """Each line's runs of one to three words that come in three lines or more, with no common word at an end."""
    counts = Counter(word for line in lines for word in re.findall(r"\w+", line.lower()))
    common = {word for word, _ in counts.most_common(COMMON_WORDS)}
    found = []
    for line in lines:
        clauses = [clause.split() for clause in re.findall(r"(?<![\w'-])[^\W\d_]+(?: [^\W\d_]+)*(?![\w'-])", line)]
        runs = {tuple(words[at : at + size]) for words in clauses for at in range(len(words)) for size in (1, 2, 3)}
        found.append({run for run in runs if common.isdisjoint((run[0].lower(), run[-1].lower()))})
    totals = Counter(run for runs in found for run in runs)
    return [{run for run in runs if totals[run] >= 3} for runs in found]


def draw_glossaries(sources: Sequence[str], references: Sequence[str]) -> list[dict[str, str]]:
    """For each line, up to two terms and their translations in its reference. The model plays no part.

    Runs of words are paired by the Dice coefficient of the lines that they come in. Of the pairs that reach 0.5, the
    best that share no word are taken, and those whose sides are the same are then passed over.
    """
    sides = candidate_terms(sources), candidate_terms(references)
    source_counts, target_counts = (Counter(run for runs in side for run in runs) for side in sides)
    pairs = [[(term, target) for term in terms for target in targets] for terms, targets in zip(*sides, strict=True)]
    together = Counter(pair for line in pairs for pair in line)
    glossaries = []
    for line in pairs:
        dice = {pair: 2 * together[pair] / (source_counts[pair[0]] + target_counts[pair[1]]) for pair in line}
        chosen: list[tuple[Words, Words]] = []
        for pair in sorted(line, key=lambda pair: (-dice[pair], -len(pair[0] + pair[1]), pair)):
            if dice[pair] >= 0.5 and all(set(pair[side]).isdisjoint(old[side]) for old in chosen for side in (0, 1)):
                chosen.append(pair)
        glossaries.append(
            {" ".join(term): " ".join(target) for term, target in [p for p in chosen if p[0] != p[1]][:2]}
        )
    return glossaries


def glossary(news: News) -> None:
    """How many terms appear, and BLEU against appending the missing ones, on the lines that have terms."""
    lines = zip(news.sources, news.references, draw_glossaries(news.sources, news.references), strict=True)
    sources, references, glossaries = zip(*(line for line in lines if line[2]), strict=True)
    targets = [list(terms.values()) for terms in glossaries]
    plain = [output.text for output in news.translate(sources)]
    with ThreadPoolExecutor(32) as pool:  # each line has its own glossary, and calls from threads share batches
        enforced = list(pool.map(lambda text, terms: news.translate(text, glossary=terms).text, sources, glossaries))
    print(f"{len(sources):,} lines have terms")
    for name, texts in (
        ("plain", plain),
        ("appended", list(map(appended, plain, targets, strict=True))),
        ("glossary", enforced),
    ):
        print(f"{name}: terms {share_present(texts, targets)}, BLEU {bleu(texts, references)}")


def draw_phrases(reference: str, count: int) -> list[str]:
    """Up to `count` runs of one to three words that do not overlap, chosen at random with the line as the seed."""
    chance, words, runs = random.Random(reference), reference.split(), []
    while words:
        size = chance.randint(1, 3)
        runs.append(" ".join(words[:size]).strip('.,:;!?"„“()'))
        del words[:size]
    runs = [run for run in dict.fromkeys(runs) if re.fullmatch(r"[A-Za-zäöüßÜ ]{4,}", run)]  # T5 lacks Ä and Ö
    return chance.sample(runs, min(count, len(runs)))


def constraints(news: News) -> None:
    """The time and BLEU of `require` with phrases of the references, against plain beam search."""
    runtime, references = news.model.runtime, news.references[:: 2 * TIMED_EVERY]
    task = translation_task(runtime, "en", "de")
    prompts = list(runtime.tokenise(task.prefix + text for text in news.sources[:: 2 * TIMED_EVERY]))
    phrases = {count: [draw_phrases(line, count) for line in references] for count in (0, 1, 2, 5)}
    texts: dict[int, list[str]] = {}

    def run(count: int) -> None:  # `generate` would give every prompt the same phrases
        required = [tuple((phrase,) for phrase in line) for line in phrases[count]]
        outputs = Generation(runtime, task.decoding).run(zip(prompts, [None] * len(prompts), required, strict=True))
        texts[count] = [output.text for output in outputs]

    plain, *others = median_seconds([lambda count=count: run(count) for count in phrases])
    print(f"{len(prompts)} lines, no phrases: {plain:.2f} s, BLEU {bleu(texts[0], references)}")
    for count, seconds in zip(list(phrases)[1:], others, strict=True):
        glued = list(map(appended, texts[0], phrases[count], strict=True))
        print(
            f"up to {count}: {seconds / plain:.2f} times as long, "
            f"phrases {share_present(texts[count], phrases[count])}, "
            f"BLEU {bleu(texts[count], references)}, appended {bleu(glued, references)}"
        )


def measure_command(news: News, name: str, text: str) -> None:
    """Runs `regard translate` with greedy search on a quarter of the text and on all of it."""
    with tempfile.TemporaryDirectory() as folder:
        for part in (text[: len(text) // 4], text):
            source, output = Path(folder, "in.txt"), Path(folder, "out.txt")
            source.write_text(part, "utf-8")
            options = ["--to", "de", "--beams", "1", "--precision", news.precision, "-o", output]
            start = time.perf_counter()
            process = subprocess.Popen([sys.executable, "-m", "regard", "translate", MODEL, source, *options])
            _, status, usage = os.wait4(process.pid, 0)
            if status or output.read_text("utf-8").count("\n") != part.count("\n"):
                sys.exit(f"The {name} was not translated line for line.")
            seconds, megabytes = time.perf_counter() - start, source.stat().st_size / 1e6
            print(f"{name}, {megabytes:.2f} MB: {seconds:.1f} s, peak memory {usage.ru_maxrss / 1024:.0f} MiB")


def book(news: News) -> None:
    measure_command(news, "book", "\n".join(read_lines(news.data / "tinyshakespeare/input.txt.gz")))


def line(news: News) -> None:
    measure_command(news, "one line", " ".join(news.sources * 3)[:1_000_000])


def main() -> None:
    sections = {section.__name__: section for section in (quality, overhead, glossary, constraints, book, line)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(sections)}; by default all")
    parser.add_argument("--precision", default="int8")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(sections):
        parser.error(f"there is no section {unknown.pop()!r}")
    news = News(arguments.data, arguments.precision)
    for name in arguments.sections or sections:
        print(f"# {name}", flush=True)
        sections[name](news)


if __name__ == "__main__":
    main()
