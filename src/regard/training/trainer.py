"""The course of a run: steps, validations and checkpoints."""

import contextlib
import copy
import datetime
import json
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regard.data.batches import batches
from regard.data.records import Record
from regard.engine.processes import Processes, joining
from regard.errors import RegardError
from regard.kernels.cpu import isa
from regard.kernels.cpu.team import MAX_THREADS, default_threads
from regard.model import Model, load
from regard.ops.cuda.device import Gpu, choose_gpu
from regard.ops.dispatch import using
from regard.ops.training import one_torch_thread
from regard.ops.training.launcher import Launcher
from regard.training.corpus import Batches
from regard.training.learner import Learner, checkpoint_of, count_targets, new_module
from regard.training.monitor import Monitor, Silent
from regard.training.objectives import OBJECTIVES, Lesson
from regard.training.objectives.base import SAMPLES
from regard.training.prepare import JUDGED, MOST_JUDGED, TRAINING, VALIDATION, Prepared, runtime_of
from regard.training.recipe import CIRCUMSTANCES, Recipe, TaskName
from regard.training.run_folder import Progress, RunFolder
from regard.training.sharding import own_rows
from regard.training.stepper import LESS_MEMORY, Stepper

LOG_EVERY, HEALTH_EVERY = 10, 50  # steps


def train(task: TaskName | None = None, recipe: str | os.PathLike[str] | None = None, **settings: Any) -> Model:
    """Trains a model into the folder `out`, or resumes the run that is there, and returns the best one.

    The settings are the fields of `regard.training.recipe.Recipe`. They outrank those of the TOML file `recipe`.
    """
    given = Recipe.of(recipe, {"task": task, **settings})
    run(given)
    return load(given.out, device=given.device, threads=given.threads)


def run(recipe: Recipe) -> Progress:
    gpu = choose_gpu(recipe.device, recipe.precision)
    with (
        gpu.working(LESS_MEMORY) if gpu else contextlib.nullcontext(),
        joining(gpu is not None) as processes,
        torch.random.fork_rng([gpu.device.index] if gpu and gpu.device.type == "cuda" else []),
        torch.enable_grad(),
        one_torch_thread(),
    ):
        folder = RunFolder(Path(recipe.out), processes)
        monitor = Monitor(folder.path, recipe.quiet) if processes.leads else Silent()
        with contextlib.closing(folder):
            prepared = processes.once(lambda: folder.open(recipe))
            progress = processes.once(folder.progress)
            if not progress.finished:
                plan = replace(prepared.plan, **{name: getattr(recipe, name) for name in CIRCUMSTANCES})
                if gpu and plan.precision == "int16":
                    raise RegardError("This run began on a CPU, in int16. Go on with the device 'cpu'.")
                progress = Trainer(replace(prepared, plan=plan), progress, folder, monitor, processes, gpu).run()
        if progress.best_step:
            monitor.note(f"The run has ended. {folder.path} holds its best model, from step {progress.best_step:,}.")
        elif processes.leads:
            logging.getLogger("regard").warning(
                "The run has ended, and no step scored better than the base on the validation data. So %s holds the "
                "base's weights, unchanged. Try a lower rate, or more data to train and to validate on.",
                folder.path,
            )
        return progress


class Trainer:
    def __init__(
        self,
        prepared: Prepared,
        progress: Progress,
        folder: RunFolder,
        monitor: Silent,
        processes: Processes,
        gpu: Gpu | None = None,
    ) -> None:
        self._prepared, self._plan, self._progress = prepared, prepared.plan, progress
        self._folder, self._monitor, self._processes = folder, monitor, processes
        plan = prepared.plan
        self._threads = min(plan.threads or default_threads(), MAX_THREADS)
        self._runtime, self._objective = (
            runtime_of(prepared.spec, prepared.usage, folder.data),
            OBJECTIVES[plan.task](plan),
        )
        corpus, self._held = self._objective.corpora(self._runtime, folder.data / TRAINING, folder.data / VALIDATION)
        self._batches = Batches(corpus, plan.batch_tokens or 0, plan.seed)
        self._device = str(gpu.device) if gpu else "cpu"
        place = gpu or Launcher(plan.precision or "float32", isa.chosen(), self._threads)
        self.stepper = Stepper(new_module(prepared), plan, place, processes)
        self._sharded, self._told = plan.shard and processes.count > 1, set[str]()
        for name, tensor in self.stepper.state().items() if progress.step else ():
            stored = folder.stored(name)
            tensor.copy_(stored[own_rows(processes, len(stored))] if self._sharded else stored)

    def run(self) -> Progress:
        self._introduce()
        plan, steps = self._plan, self._plan.steps or 0
        started = logged = saved = time.perf_counter()
        earlier, losses, tokens = self._progress.seconds, list[float](), 0
        with (
            self._monitor.watching(self._progress.step, steps, self._progress.logged_bytes),
            _deferring_stops() as stops,
        ):
            if self._prepared.starts_whole and not self._progress.step:
                self._validate()
                logged = time.perf_counter()
            for step in range(self._progress.step + 1, steps + 1):
                lessons = self.lessons(step)
                outcome = self.stepper.step(step, lessons, watched=step % HEALTH_EVERY == LOG_EVERY)
                losses, tokens = [*losses, outcome.loss], tokens + sum(len(lesson.sequence) for lesson in lessons)
                now = time.perf_counter()
                self._progress = replace(
                    self._progress, step=step, seconds=earlier + now - started, finished=step == steps
                )
                self._monitor.advance(step, outcome.loss)
                if step % LOG_EVERY == 0 or step == steps:
                    values = {
                        "loss": math.fsum(losses) / len(losses),
                        "rate": outcome.rate,
                        "gradient_norm": outcome.gradient_norm,
                    }
                    self._log("train", values | {"tokens_per_second": tokens / (now - logged)})
                    logged, losses, tokens = now, [], 0
                if outcome.layers:
                    self._log("health", {"layers": outcome.layers})
                if step % (plan.validate_every or 1) == 0 or step == steps:
                    self._validate()
                    logged += time.perf_counter() - now
                stopping, due = self._processes.total(
                    torch.tensor([len(stops), now - saved >= plan.save_seconds])
                ).tolist()
                if self._progress.finished and not self._progress.best_step:
                    self._processes.once(self._publish_base)
                if stopping or due or self._progress.finished:
                    self._save()
                    saved = time.perf_counter()
                if self._progress.finished:
                    break
                if stopping:
                    self._monitor.note(f"Saved at step {step:,}. The same command resumes.")
                    raise KeyboardInterrupt
        return self._progress

    def lessons(self, step: int) -> list[Lesson]:
        return self._objective.lessons(
            self._runtime, self._batches[step - 1], np.random.default_rng([self._plan.seed, step])
        )

    def _log(self, kind: str, values: Mapping[str, Any]) -> None:
        self._monitor.log(kind, self._progress.step, {"seconds": self._progress.seconds, **values})

    def _introduce(self) -> None:
        """The time is estimated from a trial of one batch, which changes no weight."""
        plan, step, note = self._plan, self._progress.step, self._monitor.note
        if plan.quiet:
            return
        for text in self._prepared.notes:
            note(text)
        for example in self._batches[0][:SAMPLES]:
            self._monitor.sample(self._objective.shown(self._runtime, example))
        lessons, left = self.lessons(step + 1), (plan.steps or 0) - step
        self.stepper.gradients(0, lessons)  # compiles, and records a step of this size
        start = time.perf_counter()
        self.stepper.gradients(0, lessons)
        estimate = datetime.timedelta(seconds=round((time.perf_counter() - start) * left))
        note(
            f"Training {sum(map(Tensor.numel, self.stepper.trained.values())):,} parameters with {plan.optimiser} in "
            f"{plan.precision} on {self._device}: {plan.steps:,} steps of {plan.batch_tokens:,} tokens, which is "
            f"{(plan.steps or 0) / self._batches.per_epoch:.3g} epochs."
        )
        note(f"{f'Resuming after step {step:,}. ' if step else ''}The steps should take about {estimate}.")

    def _validate(self) -> None:
        weights = self.stepper.weights()
        self._progress = self._processes.once(lambda: self._judged(weights))

    def _judged(self, weights: dict[str, Tensor]) -> Progress:
        """Scores the weights, or their mean with earlier ones, and publishes them if they are the best so far.

        Step 0 is the base, which is the model to beat. Patience counts only once it has been beaten, since tuning
        often does harm before it helps.
        """
        plan, progress = self._plan, self._progress
        if plan.average > 1 and progress.step:
            progress = replace(progress, averaged=(*progress.averaged, progress.step)[-plan.average :])
            weights = weights | self._folder.mean(
                progress.averaged, {name: weights[name] for name in self.stepper.trained}
            )
        checkpoint = checkpoint_of(self._prepared, weights, self._folder.data)
        module = checkpoint.module if self._device == "cpu" else copy.deepcopy(checkpoint.module).to(self._device)
        if not math.isfinite(loss := self._held_loss(Learner(module))):
            if not progress.step:
                return progress  # the first step will name the layer
            raise RegardError(
                f"The validation loss is not finite at step {progress.step:,}. Start again with a lower rate."
            )
        records = [
            Record(line, tuple(values)) for line, values in json.loads((self._folder.data / JUDGED).read_bytes())
        ]
        examples = self._held.examples(np.arange(min(len(self._held), MOST_JUDGED)))
        model = Model(checkpoint, device=self._device, threads=self._threads)
        scores, samples, notes = self._objective.judge(model, records, examples)
        self._log("validation", {"loss": loss, **scores})
        self._log("sample", {"texts": samples})
        for text in set(notes) - self._told:
            self._monitor.note(text)
            self._told.add(text)
        told = "".join(f", {name} {score:.2f}" for name, score in scores.items())
        name = f"Step {progress.step:,}" if progress.step else "The base"
        self._monitor.note(f"{name}: validation loss {loss:.4f}{told}.")
        for text in samples[:1]:
            self._monitor.sample(text)
        if (standing := (*scores.values(), -loss)) > progress.best:
            if progress.step:
                self._folder.publish(checkpoint)
            return replace(progress, best=standing, best_step=progress.step, stale=0)
        if not progress.best_step:
            return progress
        if progress.stale + 1 == plan.patience:
            self._monitor.note(f"Stopping early: {plan.patience} validations have brought no gain.")
        return replace(
            progress, stale=progress.stale + 1, finished=progress.finished or progress.stale + 1 == plan.patience
        )

    def _publish_base(self) -> None:
        """Only at the end: until a folder holds a model or a checkpoint, a run may start there with other settings."""
        weights = {name: parameter.detach() for name, parameter in new_module(self._prepared).named_parameters()}
        self._folder.publish(checkpoint_of(self._prepared, weights, self._folder.data))

    def _held_loss(self, learner: Learner) -> float:
        """The mean over every held-out target, with no dropout and no smoothing."""
        draws, total, count = np.random.default_rng(0), 0.0, 0
        examples = (example for index in range(len(self._held)) for example in self._held.examples(np.array([index])))
        budget = max(1, (self._plan.batch_tokens or 0) // self.stepper.pieces)
        with torch.no_grad(), using(self.stepper.backend):
            for batch in batches(examples, budget, lambda example: max(len(example.tokens), len(example.source))):
                lessons = self._objective.held_lessons(self._runtime, batch, draws)
                total, count = total + float(learner(lessons, 0.0, 1.0)), count + count_targets(lessons)
        return total / count

    def _save(self) -> None:
        """A finished run keeps no state: its model is all that is needed of it."""
        progress = replace(self._progress, logged_bytes=self._monitor.logged_bytes)
        writes = not progress.finished and (self._sharded or self._processes.leads)
        self._folder.save(
            replace(progress, averaged=()) if progress.finished else progress, self.stepper.state() if writes else {}
        )


@contextlib.contextmanager
def _deferring_stops() -> Iterator[list[int]]:
    """Notes Ctrl-C and SIGTERM, so that the step can end and be saved. A second Ctrl-C stops at once."""
    stops: list[int] = []

    def defer(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in stops and "LOCAL_RANK" not in os.environ:  # torchrun repeats it
            raise KeyboardInterrupt
        stops.append(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, defer))
        yield stops
