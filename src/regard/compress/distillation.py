"""Trains a student to give its teacher's answers."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from regard.compress.answers import Lesson, in_batches, loss
from regard.compress.parts import Parts
from regard.engine.processes import Processes
from regard.errors import RegardError
from regard.kernels.cpu import isa
from regard.ops.dispatch import using
from regard.ops.training import kernels, one_torch_thread
from regard.ops.training.backend import TrainingBackend
from regard.ops.training.launcher import Launcher, fastest_precision
from regard.training.optimiser import Optimiser, rate_at

STEP_TOKENS = 2048
LEAST_STEPS = 32  # in an epoch, however little text there is
SMALLEST_SCALE = 0.05  # of a vector, since biases may start from zero
SHARES = 1.0, 0.75, 0.5, 0.25, 0.0  # of what distilling changed, that may be kept

Watcher = Callable[[int, int, float], None]  # is told the step, the number of steps and the loss


def distilled(
    student: Parts,
    lessons: Sequence[Lesson],
    trained: tuple[str, ...],
    epochs: float,
    rate: float,
    seed: int,
    threads: int,
    watch: Watcher,
) -> Parts:
    """`trained` are the starts of the names of the parameters that learn. `rate` is relative to a weight's own size.

    A trained model's matrices differ in scale by a factor of a hundred, even within a fused one. So the optimiser works
    on copies from which the scale of each row and column has been taken out.
    """
    student = replace(
        student, tensors={name: x.clone() if name.startswith(trained) else x for name, x in student.tensors.items()}
    )
    module, launcher = student.module(), Launcher(fastest_precision(isa.chosen()), isa.chosen(), threads)
    weights = {name: each.requires_grad_() for name, each in module.named_parameters() if name.startswith(trained)}
    scales = {name: _scales(weight.detach()) for name, weight in weights.items()}
    copies = {name: weight.detach() / scales[name] for name, weight in weights.items()}
    optimiser, plan = Optimiser(copies, True, 0.0, launcher, Processes()), list(_steps(lessons, epochs, seed))
    with one_torch_thread(), torch.enable_grad(), using(TrainingBackend(launcher)):
        for step, batch in enumerate(plan, 1):
            total, rows = 0.0, sum(len(lesson.values) for lesson in batch)
            for piece in in_batches(batch, STEP_TOKENS // 2):
                value = loss(module, student.usage.pooling, piece)
                value.backward()
                total += float(value.detach())
            for name, weight in weights.items():
                copies[name].grad, weight.grad = None if weight.grad is None else weight.grad.mul_(scales[name]), None
            norm = math.sqrt(sum(optimiser.gradient_squares().values()))
            if not math.isfinite(total + norm):
                raise RegardError(
                    f"The loss is not finite at step {step:,} of distilling. Start again with a lower rate."
                )
            optimiser.step(step, rate_at(step, rate, len(plan) // 20, len(plan), "cosine"), 1 / (norm + 1e-12))
            for name, weight in weights.items():
                torch.mul(copies[name], scales[name], out=weight.detach())
            watch(step, len(plan), total / rows)
    return student


def best_between(before: Parts, after: Parts, lessons: Sequence[Lesson], threads: int) -> tuple[Parts, float]:
    """The model on the line between these that does best on lessons that neither has had, and how far along it lies.

    Each step adds noise of its own. On little text, that can outweigh what a lightly pruned model had to win back.
    """

    def blend(share: float) -> Parts:
        pairs = ((name, x, after.tensors[name]) for name, x in before.tensors.items())
        return replace(after, tensors={name: x if x is y else torch.lerp(x, y, share) for name, x, y in pairs})

    with torch.no_grad(), kernels(threads=threads):
        share = min(SHARES, key=lambda share: float(loss(blend(share).module(), after.usage.pooling, lessons)))
    return blend(share), share


def _scales(weight: Tensor) -> Tensor:
    squares = weight.square()
    if weight.dim() != 2:
        return squares.mean().sqrt().clamp(min=SMALLEST_SCALE)
    squares += 1e-3 * squares.mean() + 1e-12
    return (squares.mean(1, keepdim=True) * squares.mean(0) / squares.mean()).sqrt()


def _steps(lessons: Sequence[Lesson], epochs: float, seed: int) -> Iterator[list[Lesson]]:
    draws, tokens = random.Random(seed), sum(len(lesson.tokens) for lesson in lessons)
    rounds = [lesson for _ in range(math.ceil(epochs)) for lesson in draws.sample(lessons, len(lessons))]
    return in_batches(rounds[: math.ceil(epochs * len(lessons))], min(STEP_TOKENS, tokens // LEAST_STEPS))
