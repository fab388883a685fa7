"""The stages of compression, in order: vocabulary, layers, heads and units, distillation, rounding."""

import json
import math
import os
import sys
import time
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

from regard import nn
from regard.checkpoints import native
from regard.checkpoints.folder import locate
from regard.compress import answers, pruning, rounding, vocabulary
from regard.compress.comparison import Comparison, Judge, sizes
from regard.compress.distillation import best_between, distilled
from regard.compress.material import Material
from regard.compress.parts import Parts
from regard.compress.settings import Settings, StackName, Teaching
from regard.data.files import checked_path
from regard.errors import RegardError
from regard.inspect.findings import Head
from regard.inspect.probe import Example, Probe
from regard.inspect.sites import HeadName
from regard.model import Model, load
from regard.ops.rounded import Rounded, Rounding
from regard.spec import Spec, preset
from regard.spec.presets import PRESETS
from regard.tasks.generate import Prompt
from regard.tasks.languages import Languages, task_for

MENDING_RATE, FRESH_RATE = 0.006, 0.05  # for a student that knows something already, and for one that does not
CALIBRATING_SAMPLES, JUDGING_SAMPLES = 18, 2  # that a decoder writes from each opening, if there is no text
NOTE_SECONDS = 30

Named = Model | str | os.PathLike[str]


def compress(
    model: Named,
    out: str | os.PathLike[str],
    texts: Iterable[Any] | None = None,
    targets: Iterable[Prompt] | None = None,
    *,
    languages: Languages | None = None,
    heads: float = 0.0,
    units: float = 0.0,
    layers: int = 0,
    remove: Iterable[HeadName] = (),
    vocabulary: int | None = None,
    shortlist: int | None = None,
    stack: StackName | None = None,
    student: Named | Spec | None = None,
    distil: Teaching = "probabilities",
    epochs: float = 1.0,
    rate: float | None = None,
    beams: int | None = None,
    precision: Rounding | None = None,
    seed: int = 0,
    threads: int | None = None,
    quiet: bool = False,
) -> Comparison:
    """Writes a smaller model to the new folder `out`, and compares it with the original, which is left as it is.

    `heads` and `units` are the shares to remove, `layers` is the number to remove, `vocabulary` is the number of
    tokens to keep, and `shortlist` is how many of those it may write. What is left, or else a `student`, learns from
    the original on `texts` for so many `epochs`. `precision` saves the weights rounded. The heads that `remove` names
    go before all else, and need no texts.
    """
    cuts = heads, units, layers, vocabulary, shortlist, stack
    settings = Settings(*cuts, bool(remove), student is not None, distil, epochs, rate, precision, seed)
    folder = checked_path(out, "out")
    if folder.exists() and not (folder.is_dir() and not any(folder.glob("[!.]*"))):
        raise RegardError(f"{folder} holds something already. Choose a new or empty folder.")
    if not os.access(next(filter(Path.exists, (folder, *folder.absolute().parents))), os.W_OK | os.X_OK):
        raise RegardError(f"{folder} cannot be written. Choose another folder.")
    if any(isinstance(each, str | bytes) or not isinstance(each, Iterable | None) for each in (texts, targets)):
        raise RegardError("`texts` and `targets` are lists of texts. To use a file, pass its lines.")
    if texts is None and (settings.needs_text or targets is not None):
        raise RegardError(
            "This needs texts like those that the model will see. Give them, or on the command line --data."
        )
    given = None if texts is None else Material.of(texts, targets, languages)
    original = model if isinstance(model, Model) else load(model, device="cpu", threads=threads, prefix_cache=False)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        named = Probe(original.runtime).changes(remove).off if remove else ()
        job = _Job(original, settings, threads or original.threads, quiet)
        return job.run(folder, _stored_bytes(model), given, languages, named, student, beams)


class _Job:
    def __init__(self, original: Model, settings: Settings, threads: int, quiet: bool) -> None:
        self._original, self._settings, self._threads, self._quiet = original, settings, threads, quiet
        self._stacks: list[StackName] = [name for name in get_args(StackName) if getattr(original.spec, name)]
        if settings.stack and settings.stack not in self._stacks:
            raise RegardError(f"This {original.spec.kind} model has no {settings.stack}.")
        if settings.distil == "translations" and "generate" not in original.runtime.abilities:
            raise RegardError(f"This {original.spec.kind} model writes nothing. Distil from its probabilities.")
        self._is_readable = not (original.spec.partner or (original.spec.inputs and original.spec.decoder))
        if settings.needs_text and not self._is_readable:
            raise RegardError("A model with two towers, or one that writes from sound, can be rounded and no more.")
        self._stacks = [settings.stack] if settings.stack else self._stacks
        for text in pruning.check(original.spec, self._stacks, settings.layers, settings.shares):
            self._note(text)
        self._losses, self._noted = list[float](), time.monotonic()

    def run(
        self,
        folder: Path,
        stored_bytes: int,
        given: Material | None,
        languages: Languages | None,
        named: Collection[Head],
        student: Named | Spec | None,
        beams: int | None,
    ) -> Comparison:
        original, settings, parts = self._original, self._settings, Parts.of(self._original)
        task = task_for(original.runtime, languages) if settings.needs_text else None
        if task:  # the other tasks are neither looked after nor judged
            parts = replace(parts, usage=replace(parts.usage, tasks=(task,)))
        whole, parts = parts, pruning.without_heads(parts, named)
        size = settings.vocabulary or original.spec.vocabulary
        if settings.trims:
            vocabulary.trimmed(parts, size, [], settings.shortlist)  # refuses a wrong size before any long work
        pupil = None if student is None else self._pupil(student, parts, languages)
        if not self._is_readable or (original.spec.inputs and not given):
            after = self._saved(folder, parts, [])
            return Comparison(sizes(original, stored_bytes), sizes(after, _stored_bytes(folder)), "size alone")

        learnt, held = given.split(settings.seed) if given else self._improvised(languages)
        judge = Judge([target for target in held.targets or () if isinstance(target, str)])
        learnt, held = self._with_targets(whole, learnt, held, beams)
        before = sizes(original, stored_bytes) | judge.figures(original, held)

        if settings.trims:
            read, written = self._tokens(learnt)
            parts, new_ids = vocabulary.trimmed(parts, size, read, settings.shortlist, written)
            learnt, held = learnt.respelt(original, new_ids), held.respelt(original, new_ids)
        elif pupil and pupil.tokenizer != parts.tokenizer:
            learnt, held = learnt.respelt(original, {}), held.respelt(original, {})
        examples = learnt.examples((pupil or parts).model("int8", self._threads))
        if settings.prunes or pupil:
            parts = self._smaller(parts, pupil, examples, isinstance(student, Spec) or student in PRESETS)
        after = self._saved(folder, parts, examples)
        judged_on = f"{len(held.texts):,} " + ("held-out texts" if given else "stand-in texts, since none were given")
        return Comparison(before, sizes(after, _stored_bytes(folder)) | judge.figures(after, held), judged_on)

    def _improvised(self, languages: Languages | None) -> tuple[Material, Material]:
        """Only a decoder can write enough for int4 to be calibrated on."""
        original, seed = self._original, self._settings.seed
        if self._settings.precision == "int4" and original.spec.head and not original.spec.encoder:
            self._note("The model is writing text to be calibrated on.")
            return Material.improvised(original, languages, seed, CALIBRATING_SAMPLES).split(seed)
        return Material([], None, languages), Material.improvised(original, languages, seed, JUDGING_SAMPLES)

    def _with_targets(
        self, teacher: Parts, learnt: Material, held: Material, beams: int | None
    ) -> tuple[Material, Material]:
        settings = self._settings
        if not settings.needs_text and settings.precision == "int8":  # which learns nothing from text
            learnt = Material([], None, learnt.languages)
        if settings.distil == "probabilities" and (held.targets or teacher.spec.kind != "encoder-decoder"):
            return learnt, held
        self._note("The original is writing its answers.")
        writer = teacher.model("int8", self._threads)
        return learnt.answered(writer, beams), held if held.targets else held.answered(writer, beams)

    def _tokens(self, learnt: Material) -> tuple[list[list[int]], list[list[int]]]:
        """What the model only reads, with the words that its own prompts need; and what it writes."""
        usage, examples = self._original.usage, learnt.examples(self._original)
        own = [usage.chat_template or "", "system user assistant", *(task.prefix for task in usage.tasks)]
        read = [example.source or example.tokens[: example.first_scored + 1] for example in examples]
        written = [list(example.expected) or example.tokens for example in examples]
        return [*read, *self._original.runtime.tokenise(own)], written

    def _pupil(self, student: Named | Spec, teacher: Parts, languages: Languages | None) -> Parts:
        if isinstance(student, Spec) or student in PRESETS:
            shape, tops = student if isinstance(student, Spec) else preset(str(student)), teacher.spec
            _check_alike(shape.kind, tops.kind, "kind")
            head = tops.head and (shape.head or tops.head)
            spec = replace(
                shape, vocabulary=tops.vocabulary, head=head, classifier=tops.classifier, projection=tops.projection
            )
            _check_alike(spec.inputs, tops.inputs, "input")
            pupil = replace(
                teacher, spec=spec, tensors={name: x.detach() for name, x in nn.Transformer(spec).named_parameters()}
            )
        else:
            named = student if isinstance(student, Model) else load(student, device="cpu")
            _check_alike(named.spec.kind, teacher.spec.kind, "kind")
            task_for(named.runtime, languages)
            pupil = Parts.of(named)
        ours, theirs = pupil.spec, teacher.spec
        _check_alike("missing" if ours.head is None else "there", "missing" if theirs.head is None else "there", "head")
        _check_alike(
            ours.classifier and ours.classifier.labels, theirs.classifier and theirs.classifier.labels, "list of labels"
        )
        if not (theirs.classifier or theirs.writes):
            _check_alike(ours.vector_size, theirs.vector_size, "vector size")
        if self._settings.distil == "probabilities" and _pieces(pupil) != _pieces(teacher):
            raise RegardError(
                "The student has other tokens than the teacher. Distil from translations, or choose another."
            )
        return pupil

    def _smaller(self, teacher: Parts, pupil: Parts | None, examples: list[Example], is_fresh: bool) -> Parts:
        settings, threads, parts = self._settings, self._threads, pupil or teacher
        if not examples:
            raise RegardError("The texts are too short to learn from. Give some of two tokens or more.")
        copies_text, epochs = settings.distil == "translations", max(1.0, settings.epochs)
        checked = _for_checking(examples) if settings.trains and not is_fresh else []
        examples = examples[len(checked) :]
        if 0 < settings.epochs < 1:  # the teacher need not read what the student will not
            examples = examples[: math.ceil(settings.epochs * len(examples))]
        surveyed = answers.first_tokens(examples, pruning.SURVEYED_TOKENS) if settings.prunes else []
        asked = examples if settings.trains and not copies_text else surveyed
        if asked:
            self._note(f"The original is reading {sum(len(example.tokens) for example in asked):,} tokens.")
        reader = teacher.model("int8", threads)
        lessons = list(answers.from_teacher(reader, asked))
        checks = answers.from_text(checked) if copies_text else list(answers.from_teacher(reader, checked))
        del reader
        for _ in range(settings.layers):
            parts, path = pruning.without_a_layer(parts, self._stacks, lessons, threads)
            self._note(f"Removed {path}. The layers after it move down by one.")
        if settings.heads or settings.units:
            self._note("Weighing heads and units.")
            parts = pruning.narrowed(parts, self._stacks, settings.shares, lessons, settings.seed, threads)
            for text in pruning.described(parts.spec, self._stacks, settings.shares):
                self._note(text)
        if not settings.trains:
            return parts
        lessons, trained = (
            answers.from_text(examples) if copies_text else lessons,
            ("",) if pupil else tuple(self._stacks),
        )
        rate = settings.rate or (FRESH_RATE if is_fresh else MENDING_RATE)
        student = distilled(parts, lessons, trained, epochs, rate, settings.seed, threads, self._watch)
        student, share = best_between(parts, student, checks, threads) if checks else (student, 1.0)
        if share < 1:
            self._note(f"Keeping {share:.0%} of what distilling changed, which does best on unseen text.")
        return student

    def _saved(self, folder: Path, parts: Parts, examples: list[Example]) -> Model:
        precision, weights = self._settings.precision, dict[str, Tensor | Rounded](parts.tensors)
        if _is_bfloat16(self._original):  # float32 inference then reads half as many bytes, as it did before
            weights = {name: x.bfloat16() for name, x in parts.tensors.items()}
        if precision:
            self._note(f"Rounding to {precision}.")
            weights |= rounding.rounded(parts, precision, examples, self._threads)
        native.write(folder, parts.spec, parts.usage, weights, parts.tokenizer)
        return load(folder, precision or self._original.precision, "cpu", self._threads, prefix_cache=False)

    def _watch(self, step: int, steps: int, loss: float) -> None:
        self._losses.append(loss)
        if step in (1, steps) or time.monotonic() - self._noted > NOTE_SECONDS:
            self._note(f"Distilling: step {step:,} of {steps:,}, loss {sum(self._losses) / len(self._losses):.4f}.")
            self._losses, self._noted = [], time.monotonic()

    def _note(self, text: str) -> None:
        if not self._quiet:
            print(text, file=sys.stderr, flush=True)


def _for_checking(examples: list[Example]) -> list[Example]:
    """The first tenth, or as much of it as a trial takes."""
    return answers.first_tokens(examples[: math.ceil(len(examples) / 10)], pruning.TRIAL_TOKENS) if examples[1:] else []


def _check_alike(ours: object, theirs: object, what: str) -> None:
    if ours != theirs:
        raise RegardError(f"The student's {what} is {ours}, and the teacher's is {theirs}. They must be the same.")


def _pieces(parts: Parts) -> object:
    return parts.spec.vocabulary, parts.tokenizer and json.loads(parts.tokenizer)["model"]["vocab"]


def _stored(model: Model) -> Iterable[Tensor]:
    engine = model.runtime.engine
    return map(engine.weights.read, engine.module.parameters())


def _is_bfloat16(model: Model) -> bool:
    return all(torch.equal(x.bfloat16().to(x.dtype), x) for x in _stored(model))


def _stored_bytes(model: Named) -> int:
    if isinstance(model, Model):
        return sum(x.nbytes for x in _stored(model))
    folder = locate(model)
    return sum(path.stat().st_size for path in list(folder.glob("*.safetensors")) or folder.glob("pytorch_model*.bin"))
