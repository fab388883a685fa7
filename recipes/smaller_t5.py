"""`python -m recipes.smaller_t5 DATA`: prunes and distils t5-small for English to German, and scores the result.

Given again, it skips the stages that are done.
It learns from English text alone, none of it from the test sets. The folder holds what recipes/data.py says, and:

- `wikitext-2-raw/wiki.valid.raw.gz`: Merity, Xiong, Bradbury and Socher (2016), "Pointer Sentinel Mixture Models".
- `wikinews/articles.jsonl`: the Wikinews texts of Zeldes (2017), "The GUM Corpus", each as an object with a `text`.
- `wmt/newstest2014.{en,de}.gz`, a test set: Bojar et al. (2014), "Findings of the 2014 Workshop on Statistical
  Machine Translation".
"""

import argparse
import json
import random
import re
import time
from pathlib import Path

import sentencex

import regard
from regard.compress import compress
from regard.data.files import read_lines, read_parallel
from regard.tasks.evaluate import translation_scores

TEACHER = "google-t5/t5-small"
LANGUAGES = "en", "de"
TESTS = "wmt/newstest2014", "multi30k/test_2016_flickr"
TURN = 256  # lines
SHORTEST, LONGEST = 20, 320  # characters in a sentence


def _untokenised(line: str) -> str:
    line = re.sub(r" @(.)@ ", r"\1", line).replace("-lrb-", "(").replace("-rrb-", ")")
    line = re.sub(r'(?:"|``) (.*?) (?:"|\'\')', r'"\1"', line)
    return re.sub(r"(?<=[($£]) | (?=[,.;:!?)%]|n't|'(?:s|re|ve|ll|d|m)?\b)", "", line).strip()


def english(data: Path) -> list[str]:
    """Encyclopedia and news prose, with some conversation, reviews and captions for the voices that those lack."""
    draws = random.Random(0)
    paragraphs = [
        _untokenised(line) for line in read_lines(data / "wikitext-2-raw/wiki.valid.raw.gz") if "=" not in line
    ]
    for article in map(json.loads, read_lines(data / "wikinews/articles.jsonl")):
        paragraphs += article["text"].split("\n")
    sentences = [sentence.strip() for text in paragraphs for sentence in sentencex.segment("en", text)]
    talk = [line.split("\t")[0] for line in read_lines(data / "tatoeba-cmn-eng/cmn.txt.gz")]
    reviews = [_untokenised(line[2:]).capitalize() for line in read_lines(data / "sst2/stsa.binary.train.gz")]
    captions = list(read_lines(data / "multi30k/train.en.gz"))
    sentences += [*talk[-4000:], *draws.sample(reviews, 2500), *draws.sample(captions, 700)]  # the last talk is longest
    return [sentence for sentence in dict.fromkeys(sentences) if SHORTEST <= len(sentence) <= LONGEST]


def translations(teacher: regard.Model, texts: list[str], path: Path) -> list[list[int]]:
    """As token ids, since text would lose the capitals that t5-small can write only as its unknown token."""
    if not path.exists():
        path.write_text(json.dumps([each.tokens for each in teacher.translate(texts, *LANGUAGES, bare=True, beams=1)]))
    return json.loads(path.read_text())


def distil(data: Path, out: Path) -> None:
    """With 4 beams, the decoder and the vocabulary take six sevenths of the time, so the encoder is left alone."""
    teacher, texts = regard.load(TEACHER, "int8", prefix_cache=False), english(data)
    prompts = teacher.runtime.tokenise("translate English to German: " + text for text in texts)
    triples = zip(texts, translations(teacher, texts, out / "t5-translations.json"), prompts, strict=True)
    pairs = [
        (text, target)
        for text, target, prompt in triples
        if target[-1] in teacher.usage.end_tokens and len(target) <= 3 * len(prompt) // 2 + 16  # it did not loop
    ]
    texts, targets = zip(*pairs, strict=True)
    cuts = {"stack": "decoder", "heads": 0.45, "units": 0.55, "vocabulary": 26_112, "shortlist": 16_384}
    print(compress(teacher, out / "smaller-t5", texts, targets, languages=LANGUAGES, epochs=1, **cuts), flush=True)


def score(test: Path, student: Path, precision: str, every: int) -> None:
    """The two models take turns on runs of lines, so that a busy machine slows both alike."""
    sources, references = (side[::every] for side in read_parallel(*(Path(f"{test}.{code}.gz") for code in LANGUAGES)))
    models = {name: regard.load(name, precision, prefix_cache=False) for name in (TEACHER, str(student))}
    lines, seconds = {name: [] for name in models}, dict.fromkeys(models, 0.0)
    for model in models.values():
        model.translate("This compiles the kernels and packs the weights.", *LANGUAGES)
    for first in range(0, len(sources), TURN):
        for name, model in models.items():
            start = time.perf_counter()
            lines[name] += [each.text for each in model.translate(sources[first : first + TURN], *LANGUAGES, beams=4)]
            seconds[name] += time.perf_counter() - start
    for name in models:
        scores = ", ".join(
            f"{metric} {value:.2f}" for metric, value in translation_scores(lines[name], references, "de")[0].items()
        )
        rate, ratio = len(sources) / seconds[name], seconds[TEACHER] / seconds[name]
        print(f"{test.name}, {name} in {precision}: {scores}, {rate:.1f} lines/s, {ratio:.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs"))
    parser.add_argument("--precisions", nargs="*", default=["float32", "int8"], help="To score the models in.")
    parser.add_argument("--every", type=int, default=1, help="Score on every n-th line of the test sets.")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    if not (arguments.out / "smaller-t5").exists():
        distil(arguments.data, arguments.out)
        print(f"That took {time.process_time():.0f} CPU seconds.", flush=True)
    for precision in arguments.precisions:
        for test in TESTS:
            score(arguments.data / test, arguments.out / "smaller-t5", precision, arguments.every)


if __name__ == "__main__":
    main()
