"""`regard evaluate`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from regard.cli import arguments
from regard.cli.inputs import Refusals
from regard.cli.loading import import_model, load
from regard.cli.terminal import as_json, show, track
from regard.data import labelled
from regard.data.files import read_parallel, read_whole
from regard.data.pairs import read_pairs

if TYPE_CHECKING:
    from regard.tasks.evaluate import Evaluation
    from regard.tasks.runtime import Runtime

CHANGES_SHOWN = 5

app = typer.Typer(help="Score a model on your own data.", no_args_is_help=True, rich_markup_mode=None)

Columns = Annotated[str | None, Option(help="The columns to read, by name or number, with commas between.")]
Compare = Annotated[
    arguments.PrecisionName | None, Option(help="Also run at this precision, and show speed, scores and changed lines.")
]
Precision = Annotated[
    arguments.PrecisionName | None, Option(help="The number format.", show_default="as in load, or int8 with --compare")
]


@app.command()
def translation(
    model: arguments.ModelName,
    texts: Annotated[Path, Option("--source", help="The text to translate, a segment on each line.")],
    references: Annotated[Path, Option("--target", "--reference", help="Its translation, line for line.")],
    source: arguments.Source = None,
    target: arguments.Target = None,
    beams: arguments.Beams = None,
    encoding: arguments.Encoding = None,
    compare: Compare = None,
    precision: Precision = None,
    device: arguments.Device = None,
    threads: arguments.Threads = None,
    json: arguments.Json = False,
) -> None:
    """BLEU and chrF, through sacreBLEU."""
    import_model()
    from regard.tasks.evaluate import evaluate_translation

    sides = read_parallel(texts, references, encoding)

    def run(runtime: Runtime) -> Evaluation:
        return evaluate_translation(runtime, *sides, source, target, {"beams": beams}, track)

    _report(run, model, precision, compare, device, threads, json)


@app.command()
def perplexity(
    model: arguments.ModelName,
    data: Annotated[Path, Option(help="A text file.")],
    window: Annotated[
        int | None, Option(min=2, help="Tokens in a window.", show_default="1,024, or the context")
    ] = None,
    encoding: arguments.Encoding = None,
    compare: Compare = None,
    precision: Precision = None,
    device: arguments.Device = None,
    threads: arguments.Threads = None,
    json: arguments.Json = False,
) -> None:
    """Perplexity for each token, in windows that do not overlap."""
    import_model()
    from regard.tasks.evaluate import evaluate_perplexity

    text = read_whole(data, encoding)
    _report(lambda run: evaluate_perplexity(run, text, window, track), model, precision, compare, device, threads, json)


@app.command()
def similarity(
    model: arguments.ModelName,
    data: Annotated[Path, Option(help="A table or JSON Lines of two texts and a score on each row.")],
    columns: Columns = None,
    encoding: arguments.Encoding = None,
    compare: Compare = None,
    precision: Precision = None,
    device: arguments.Device = None,
    threads: arguments.Threads = None,
    json: arguments.Json = False,
) -> None:
    """Spearman's correlation between the cosines of embeddings and the given scores."""
    import_model()
    from regard.tasks.evaluate import evaluate_similarity

    pairs = read_pairs(data, encoding, columns)
    _report(lambda run: evaluate_similarity(run, pairs, track), model, precision, compare, device, threads, json)


@app.command()
def classification(
    model: arguments.ModelName,
    data: Annotated[Path, Option(help="A table of texts, or pairs, and labels; or a folder of images for each label.")],
    columns: Columns = None,
    zero_shot: Annotated[bool, Option("--zero-shot", help="Choose among the data's labels, not the model's.")] = False,
    template: arguments.Template = None,
    encoding: arguments.Encoding = None,
    compare: Compare = None,
    precision: Precision = None,
    device: arguments.Device = None,
    threads: arguments.Threads = None,
    json: arguments.Json = False,
) -> None:
    """Accuracy and F1."""
    import_model()
    from regard.tasks.evaluate_answers import evaluate_classification

    examples: list[tuple[Any, str]]
    if data.is_dir():
        examples = list(labelled.labelled_images(data))
    else:
        rows = (record.values for record in labelled.labelled_texts(data, columns, encoding))
        examples = [(texts[0] if len(texts) == 1 else texts, label) for *texts, label in rows]
    inputs, truths = [item for item, _ in examples], [label for _, label in examples]

    def run(runtime: Runtime) -> Evaluation:
        return evaluate_classification(runtime, inputs, truths, zero_shot, template, track)

    _report(run, model, precision, compare, device, threads, json)


@app.command()
def tagging(
    model: arguments.ModelName,
    data: Annotated[Path, Option(help="A word and its tag on each line, and an empty line between sentences.")],
    encoding: arguments.Encoding = None,
    compare: Compare = None,
    precision: Precision = None,
    device: arguments.Device = None,
    threads: arguments.Threads = None,
    json: arguments.Json = False,
) -> None:
    """F1, precision and recall of whole spans."""
    import_model()
    from regard.tasks.evaluate_answers import evaluate_tagging

    sentences = labelled.tagged_sentences(data, encoding)
    _report(lambda run: evaluate_tagging(run, sentences, track), model, precision, compare, device, threads, json)


@app.command()
def summarization(
    model: arguments.ModelName,
    data: Annotated[Path, Option(help="A table or JSON Lines of texts and their summaries.")],
    columns: Columns = None,
    beams: arguments.Beams = None,
    max_tokens: arguments.MaxTokens = None,
    encoding: arguments.Encoding = None,
    compare: Compare = None,
    precision: Precision = None,
    device: arguments.Device = None,
    threads: arguments.Threads = None,
    json: arguments.Json = False,
) -> None:
    """ROUGE-1, ROUGE-2 and ROUGE-L."""
    import_model()
    from regard.tasks.evaluate_answers import evaluate_summarization

    texts, references = zip(
        *(record.values for record in labelled.summarised_texts(data, columns, encoding)), strict=True
    )

    def run(runtime: Runtime) -> Evaluation:
        return evaluate_summarization(runtime, texts, references, {"beams": beams, "max_tokens": max_tokens}, track)

    _report(run, model, precision, compare, device, threads, json)


@app.command()
def transcription(
    model: arguments.ModelName,
    data: Annotated[Path, Option(help="A table or JSON Lines of sound files and what is said in them.")],
    columns: Columns = None,
    language: arguments.Language = None,
    encoding: arguments.Encoding = None,
    compare: Compare = None,
    precision: Precision = None,
    device: arguments.Device = None,
    threads: arguments.Threads = None,
    json: arguments.Json = False,
) -> None:
    """The word error rate, ignoring case and punctuation."""
    import_model()
    from regard.tasks.evaluate_answers import evaluate_transcription

    examples = list(labelled.described_files(data, columns, encoding))
    paths, truths = [path for path, _ in examples], [text for _, text in examples]

    def run(runtime: Runtime) -> Evaluation:
        return evaluate_transcription(runtime, paths, truths, language, track)

    _report(run, model, precision, compare, device, threads, json)


def _report(
    run: Callable[[Runtime], Evaluation],
    model: str,
    precision: arguments.PrecisionName | None,
    compare: arguments.PrecisionName | None,
    device: str | None,
    threads: int | None,
    json: bool,
) -> None:
    from regard.tasks.evaluate import changes

    def facts_of(evaluation: Evaluation, name: str) -> dict[str, Any]:
        speed = {evaluation.unit: evaluation.count, f"{evaluation.unit} a second": evaluation.rate}
        return {"precision": name, **evaluation.metrics, **speed}

    def scored(name: arguments.PrecisionName | None) -> tuple[Evaluation, arguments.PrecisionName]:
        loaded = load(model, name, device, threads)
        return run(loaded.runtime), loaded.precision

    result, precision = scored(precision or ("int8" if compare else None))
    facts: dict[str, Any] = facts_of(result, precision) | result.notes
    changed = []
    if compare:
        baseline, _ = scored(compare)
        differences = {name: value - baseline.metrics[name] for name, value in result.metrics.items()}
        facts |= {
            "baseline": facts_of(baseline, compare),
            "difference": {"speed-up": result.rate / baseline.rate, **differences},
        }
        if result.lines is not None:
            changed = changes(result, baseline)
            facts["difference"]["lines changed"] = len(changed)
    if json:
        print(as_json(facts | ({"changes": [change._asdict() for change in changed]} if compare else {})))
    else:
        show(facts)
        for change in changed[:CHANGES_SHOWN]:
            show({f"line {change.line}": {str(compare): change.baseline, precision: change.text}})
    refusals = Refusals()
    for error in result.refused:
        refusals.add(error)
    refusals.conclude(" The scores are of those alone.")
