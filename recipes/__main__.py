"""`python -m recipes NAME DATA`: trains, scores and draws the curve. Given again, it resumes."""

import argparse
import json
import time
from pathlib import Path

import regard
from recipes.data import sst2_table, tatoeba_split
from regard.data.files import read_lines, read_parallel
from regard.tasks.evaluate import translation_scores

HERE = Path(__file__).parent
Scores = dict[str, object]


def multi30k(data: Path, out: Path) -> Scores:
    from sacrebleu import BLEU
    from sacremoses import MosesPunctNormalizer, MosesTokenizer

    folder, normaliser, tokeniser = data / "multi30k", MosesPunctNormalizer("de"), MosesTokenizer("de")
    files = {
        f"{role}{side}": folder / f"{name}.{language}.gz"
        for role, name in (("", "train"), ("validation_", "val"))
        for side, language in (("source", "en"), ("target", "de"))
    }
    model = regard.train(recipe=HERE / "multi30k.toml", out=out / "multi30k", **files)

    def moses(lines: list[str]) -> list[str]:
        """As the data set's own tokenised files were made."""
        return [tokeniser.tokenize(normaliser.normalize(line.lower()), return_str=True) for line in lines]

    def scores(name: str, length_penalty: float) -> Scores:
        sources, references = read_parallel(folder / f"{name}.en.gz", folder / f"{name}.de.gz")
        texts = [each.text for each in model.translate(sources, bare=True, beams=5, length_penalty=length_penalty)]
        tokenised = BLEU(tokenize="none", force=True).corpus_score(moses(texts), [moses(references)]).score
        cased, signatures = translation_scores(texts, references, "de")
        return {"tokenised lower-cased BLEU": tokenised, "length penalty": length_penalty, **cased, **signatures}

    best = max(
        (scores("val", penalty) for penalty in (1.0, 1.5, 2.0)), key=lambda each: each["tokenised lower-cased BLEU"]
    )
    return {"validation": best, "test2016": scores("test_2016_flickr", best["length penalty"])}


def shakespeare(data: Path, out: Path) -> Scores:
    model = regard.train(
        recipe=HERE / "shakespeare.toml", data=data / "tinyshakespeare/input.txt.gz", out=out / "shakespeare"
    )
    losses = [row["loss"] for row in _metrics(out / "shakespeare", "validation")]
    return {"held-out loss": losses[-1], "parameters": sum(each.numel() for each in model.module.parameters())}


def tatoeba(data: Path, out: Path) -> Scores:
    (training, test), table, scores = tatoeba_split(data), out / "tatoeba.jsonl", Scores()
    table.write_text("".join(json.dumps({"en": english, "zh": chinese}) + "\n" for english, chinese in training))
    for source, target, step in (("zh", "en", -1), ("en", "zh", 1)):
        languages = {"source_language": source, "target_language": target}
        model = regard.train(
            recipe=HERE / "tatoeba.toml", data=table, out=out / f"tatoeba-{source}-{target}", **languages
        )
        sources, references = zip(*(pair[::step] for pair in test), strict=True)
        found, signatures = translation_scores([each.text for each in model.translate(sources)], references, target)
        scores[f"{source} to {target}"] = found | signatures
    return scores


def sst2(data: Path, out: Path) -> Scores:
    model = regard.train(recipe=HERE / "sst2.toml", data=sst2_table(data, out), out=out / "sst2")
    texts, labels = zip(*(line.split("\t") for line in list(read_lines(data / "sst2/dev.tsv"))[1:]), strict=True)
    guesses = [ranked[0].name for ranked in model.classify([text.strip() for text in texts])]
    return {"dev accuracy": 100 * sum(map(str.__eq__, guesses, labels, strict=True)) / len(labels)}


def _metrics(run: Path, kind: str) -> list[dict[str, float]]:
    return [row for row in map(json.loads, read_lines(run / "metrics.jsonl", "utf-8")) if row["kind"] == kind]


def draw(runs: list[Path], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((12, 2.3), layout="constrained")
    for run, axes in zip(runs, figure.subplots(1, len(runs), squeeze=False)[0], strict=True):
        for kind, style in (
            ("train", {"linewidth": 0.8, "color": "#9bb"}),
            ("validation", {"marker": ".", "color": "#136"}),
        ):
            rows = _metrics(run, kind)
            axes.plot([row["step"] for row in rows], [row["loss"] for row in rows], label=kind, **style)
        axes.set(title=run.name, xlabel="steps")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("loss")
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    recipes = {each.__name__: each for each in (multi30k, shakespeare, tatoeba, sst2)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=recipes)
    parser.add_argument("data", type=Path, help="The folder that recipes/data.py describes.")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="curves.png there shows all its runs.")
    arguments, start = parser.parse_args(), time.perf_counter()
    arguments.out.mkdir(parents=True, exist_ok=True)
    scores = recipes[arguments.name](arguments.data, arguments.out)
    print(json.dumps(scores | {"seconds": time.perf_counter() - start, "CPU seconds": time.process_time()}, indent=1))
    draw(sorted(path.parent for path in arguments.out.glob("*/metrics.jsonl")), arguments.out / "curves.png")


if __name__ == "__main__":
    main()
