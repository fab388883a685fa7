"""`regard inspect`."""

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from regard.cli import arguments
from regard.cli.inputs import given_or_read, lines_or_images, split_pairs
from regard.cli.loading import import_model, load
from regard.cli.terminal import note, show, track
from regard.data.files import read_lines
from regard.data.folders import is_image_name
from regard.errors import RegardError
from regard.inspect.metrics import is_run

if TYPE_CHECKING:
    from regard.inspect.diagnosis import Diagnosis
    from regard.inspect.findings import Finding
    from regard.inspect.report import Report

SHOWN = 5  # tokens, or heads at each end of the ranking. JSON and the page have them all
SURE = 0.9  # a token that is likelier is not listed


def inspect(
    model: Annotated[str, Argument(metavar="MODEL | RUN_FOLDER", help="A hub name, a folder or a training run.")],
    text: Annotated[
        str | None, Argument(metavar="[TEXT]", help="Or a file of an image or of sound. By default, standard input.")
    ] = None,
    output: Annotated[
        list[Path] | None, Option("--output", "-o", help="A .html, .json, .npz, .png or .svg file. Repeatable.")
    ] = None,
    target: Annotated[str | None, Option(help="The text's translation or continuation.")] = None,
    data: Annotated[
        Path | None, Option(help="Diagnose on a corpus, a text on each line or a folder of images.")
    ] = None,
    targets: Annotated[Path | None, Option(help="The corpus's targets, line for line.")] = None,
    pairs: arguments.Pairs = False,
    source_language: arguments.Source = None,
    target_language: arguments.Target = None,
    max_tokens: Annotated[int | None, Option(help="Continue the text by at most this many tokens.")] = None,
    beams: arguments.Beams = None,
    off: Annotated[list[str] | None, Option(help="Switch off a head, such as 4.11 or cross.2.0. Repeatable.")] = None,
    rank: Annotated[bool, Option("--rank", help="Rank all heads by what switching each off costs.")] = False,
    align: Annotated[bool, Option("--align", help="Give the source word of each word of the translation.")] = False,
    kind: Annotated[Literal["self", "encoder", "cross"] | None, Option(help="The attention in a figure.")] = None,
    layer: Annotated[int | None, Option(help="The layer in a figure. By default, all.")] = None,
    head: Annotated[int | None, Option(help="The head in a figure. By default, all.")] = None,
    words: Annotated[bool, Option("--words", help="Merge tokens into words, in figures and arrays.")] = False,
    encoding: arguments.Encoding = None,
    precision: arguments.Precision = None,
    device: arguments.Device = None,
    threads: arguments.Threads = None,
    json: arguments.Json = False,
) -> None:
    """Look inside a model as it reads a text or a corpus, or check the health of a training run."""
    from regard.inspect.page import check_ending, to_json

    paths, is_training = output or [], text is None and data is None and is_run(Path(model))
    of_text = {"TEXT": text, "--target": target, "--max-tokens": max_tokens, "--beams": beams, "--align": align or None}
    of_figure = {"--kind": kind, "--layer": layer, "--head": head}
    if is_training:
        _refuse(of_text | of_figure | {"--off": off or None, "--rank": rank or None}, "needs a TEXT or --data")
    if data is None:
        _refuse({"--targets": targets}, "goes with --data. For one text, use --target")
    else:
        _refuse(of_text | of_figure, "is for one text, and --data gives a corpus. Leave one of them out")
    for path in paths:  # before any long work
        check_ending(path, (".html", ".json") + (() if is_training or data else (".npz", ".png", ".svg")))

    save: Callable[[Path], None]
    diagnosis, links, seen = None, None, None
    if is_training:
        from regard.inspect.health import inspect_run

        run = inspect_run(model)
        result, findings, save = run.as_dict(), run.findings, run.save
    else:
        import_model()
        from regard.inspect import alignment, report
        from regard.inspect.diagnosis import diagnose
        from regard.inspect.examples import Reader, corpus_for
        from regard.inspect.probe import Probe

        runtime = load(model, precision, device, threads).runtime
        name = Path(model).resolve().name if os.path.isdir(model) else model
        languages = (source_language, target_language) if source_language or target_language else None
        if data:
            inputs = lines_or_images(runtime, [data], encoding)
            wanted = read_lines(targets, encoding) if targets else None
            items = track(split_pairs(inputs.items) if pairs else inputs.items, inputs.total)
            probe, examples = corpus_for(runtime, items, wanted, languages)
            diagnosis = diagnose(probe, examples, probe.changes(off or ()), rank, name)
            result, findings, save = diagnosis.as_dict(), diagnosis.findings, diagnosis.save
        else:
            text = given_or_read(text, encoding)
            is_file = runtime.spec.inputs and (not runtime.reads_text or is_image_name(Path(text)))
            item: Any = Path(text) if is_file else next(split_pairs([text])) if pairs else text
            probe = Probe(runtime, item)
            changes = probe.changes(off or ())
            reader = Reader(probe.without(changes.off), languages, {"max_tokens": max_tokens, "beams": beams})
            seen = report.inspect(probe, reader.subject(item, target), changes, rank=rank, name=name)
            seen.check_figure(kind, layer, head)
            result, findings, diagnosis = seen.as_dict(), seen.findings, seen.diagnosis
            save = functools.partial(seen.save, kind=kind, layer=layer, head=head, words=words)
            if align:
                result["alignment"] = links = alignment.from_report(seen, len(reader.prefix))
    for path in paths:
        save(path)
        note(f"Wrote {path}.")
    if json:
        print(to_json(result))
        return
    show(result["facts"])
    if seen:
        _print_answer(seen)
    if links:
        print("\nEach word, and the one that it comes from:", *(f"  {link}" for link in links.links), sep="\n")
    _print_findings(findings, diagnosis)


def _refuse(options: Mapping[str, object], reason: str) -> None:
    for name, value in options.items():
        if value is not None:
            raise RegardError(f"{name} {reason}.")


def _print_answer(report: Report) -> None:
    if report.output:
        show({"output": report.output.strip().replace("\n", "\\n")})
    show({"log-probability": report.logprob} if report.choices else report.labels)
    scored = [(each.probability or 0.0, at, each.token) for at, each in enumerate(report.choices) if each.token]
    if doubted := [each for each in sorted(scored)[:SHOWN] if each[0] < SURE]:
        print("\nThe least likely tokens, and their rivals:")
    for probability, at, token in sorted(doubted, key=lambda each: each[1]):
        rivals = [f"{label!r} {share:.1%}" for label, share in report.choices[at].alternatives if label != token.label]
        print(f"  {f'{token.label!r} {probability:.1%}':<26}{', '.join(rivals[:3])}")


def _print_findings(findings: list[Finding], diagnosis: Diagnosis | None) -> None:
    is_sound = all(finding.severity == "note" for finding in findings)
    print("", *["No fault was found."] * is_sound, *findings, sep="\n")
    if diagnosis and diagnosis.ranking:
        print(f"\nThe heads that are missed most, by the {diagnosis.effect}:")
        show({str(head): effect for head, effect in diagnosis.ranking[:SHOWN]}, indent=2)
        if harmful := {str(head): effect for head, effect in diagnosis.ranking[::-1][:SHOWN] if effect < 0}:
            print("The heads that it does better without:")
            show(harmful, indent=2)
