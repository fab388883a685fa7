"""One optimiser step on a batch of lessons."""

import contextlib
import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from regard import nn
from regard.engine.processes import Processes
from regard.errors import RegardError
from regard.ops.cuda.device import Gpu, OutOfMemory
from regard.ops.cuda.library import LibraryBackend
from regard.ops.cuda.trials import Trials
from regard.ops.dispatch import Backend, using
from regard.ops.training.backend import TrainingBackend
from regard.ops.training.launcher import Launcher
from regard.training import health
from regard.training.corpus import even_runs
from regard.training.learner import Learner, count_targets, recompute_blocks
from regard.training.objectives import Lesson
from regard.training.optimiser import Optimiser, rate_at
from regard.training.recipe import Recipe
from regard.training.replay import StepReplay
from regard.training.sharding import local, spread, whole

LESS_MEMORY = "Raise accumulation, turn on recompute, lower batch_tokens or max_length, or train with lora or shard."


class Outcome(NamedTuple):
    loss: float
    rate: float
    gradient_norm: float
    layers: dict[str, dict[str, float]] | None


class Stepper:
    def __init__(self, module: nn.Transformer, plan: Recipe, place: Launcher | Gpu, processes: Processes) -> None:
        self._module, self._plan, self._processes, self.pieces = module, plan, processes, plan.accumulation
        self._gpu = place if isinstance(place, Gpu) else None
        self.backend: Backend
        if isinstance(place, Gpu):
            self.backend = _gpu_backend(module.to(place.device), plan, place)
        else:
            self.backend = TrainingBackend(place)
        if plan.recompute:
            recompute_blocks(module, self.backend)
        self._learner = spread(processes, Learner(module), plan.shard)
        self._parameters = dict(module.named_parameters())
        self.trained = {name: parameter for name, parameter in self._parameters.items() if parameter.requires_grad}
        launcher = place if isinstance(place, Launcher) else None
        is_one_pass = processes.count == 1 and plan.accumulation == 1 and not plan.recompute
        self._replay = StepReplay(module, launcher, plan.smoothing or 0.0) if launcher and is_one_pass else None
        self._optimiser = Optimiser(self.trained, plan.optimiser == "muon", plan.weight_decay or 0, launcher, processes)

    def state(self) -> dict[str, Tensor]:
        """This process's rows of all that a step changes: the tensors themselves, to be read or written."""
        return {name: local(parameter) for name, parameter in self.trained.items()} | self._optimiser.state

    def weights(self) -> dict[str, Tensor]:
        """On the CPU."""
        return {name: whole(parameter).cpu() for name, parameter in self._parameters.items()}

    def gradients(self, number: int, lessons: Sequence[Lesson]) -> float:
        """Leaves the gradients of the batch's mean loss, and returns that loss.

        Each piece is weighted by the whole batch's number of targets, so the pieces add up exactly. Its dropout
        depends on the seed, the step and its place, and not on which process runs it.
        """
        while self._gpu:
            try:
                with self._gpu.working(LESS_MEMORY):
                    return self._gradients(number, lessons)
            except OutOfMemory:
                # Other processes would be left waiting, and two towers' loss depends on what shares a piece.
                if self.pieces >= len(lessons) or self._processes.count > 1 or self._module.partner:
                    raise
                self.pieces *= 2
                logging.getLogger("regard").warning(
                    "The GPU is full, so each batch now goes in %d pieces.", self.pieces
                )
        return self._gradients(number, lessons)

    def _gradients(self, number: int, lessons: Sequence[Lesson]) -> float:
        plan, rank, count = self._plan, self._processes.rank, self._processes.count
        pieces = even_runs(
            np.array([len(lesson.sequence) for lesson in lessons]), math.ceil(self.pieces / count) * count
        )
        share, total = count / count_targets(lessons), torch.zeros((), device=self._gpu.device if self._gpu else None)
        for parameter in self.trained.values():
            parameter.grad = None
        for place in range(rank, len(pieces), count):
            seed = int(np.random.SeedSequence([plan.seed, number, place]).generate_state(1)[0])
            torch.default_generator.manual_seed(seed)
            if self._gpu:
                torch.cuda.manual_seed(seed)
            if self._replay and (replayed := self._replay.gradients(lessons, share)) is not None:
                return replayed
            piece, waits = lessons[pieces[place]], place + count < len(pieces)
            unsynced: Any = getattr(self._learner, "no_sync", None) if waits else None
            with using(self.backend), (unsynced or contextlib.nullcontext)():
                loss = self._learner(piece or lessons[:1], plan.smoothing, share if piece else 0.0)
                loss.backward()
            total += loss.detach()
        return float(self._processes.total(total)) / count

    def step(self, number: int, lessons: Sequence[Lesson], watched: bool = False) -> Outcome:
        plan, loss = self._plan, self.gradients(number, lessons)
        squares = self._optimiser.gradient_squares()
        norm = math.sqrt(sum(squares.values()))
        if not math.isfinite(loss + norm):
            self._replay = None  # which would run no hook
            with health.faults_in(self._module) as faults:
                self.gradients(number, lessons)
            raise RegardError(
                f"{health.fault_of(faults, loss, squares, list(self.trained))} is not finite at step {number:,}. "
                "Nothing from this step was saved. Start again with a lower rate or a longer warmup."
            )
        before = health.sampled(self.trained) if watched else None
        rate = rate_at(number, plan.rate or 0, plan.warmup or 0, plan.steps or 0, plan.schedule)
        self._optimiser.step(number, rate, plan.clip / norm if 0 < plan.clip < norm else 1.0)
        if before is None:
            return Outcome(loss, rate, norm, None)
        entropies = health.attention_entropies(
            self._module, self.backend, lambda lesson: self._learner([lesson], 0, 1), lessons[0]
        )
        return Outcome(loss, rate, norm, health.layer_health(self.trained, before, squares, entropies, self._processes))


def _gpu_backend(module: nn.Transformer, plan: Recipe, gpu: Gpu) -> LibraryBackend:
    """Results stay in bfloat16 between the ops only where nothing but ops works on them."""
    dtype = torch.float32 if plan.precision == "float32" else torch.bfloat16
    is_all_ops = not module.partner and not any(
        isinstance(part, nn.Experts) or (isinstance(part, nn.Mixer) and not part.has_matrix)
        for part in module.modules()
    )
    # A block that is redone must save the same tensors, which it would not if it were compiled anew meanwhile.
    return LibraryBackend(
        Trials(gpu.device, dtype), dtype if is_all_ops else torch.float32, compiles_layers=not plan.recompute
    )
