"""The module under training: how it starts, what its loss is, and the model that its weights make."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from regard import nn
from regard.checkpoints.load import Checkpoint, read_checkpoint
from regard.ops.dispatch import Backend, using
from regard.ops.tape import Array
from regard.spec import Learned, Spec
from regard.training import lora
from regard.training.corpus import Ids
from regard.training.objectives import Lesson
from regard.training.objectives.images import contrastive_loss
from regard.training.prepare import Prepared, tokenizer_in

GPT2_SPREAD = 0.02


class Learner(torch.nn.Module):
    def __init__(self, model: nn.Transformer) -> None:
        super().__init__()
        self.model = model

    def forward(self, lessons: Sequence[Lesson], smoothing: float, share: float) -> Tensor:
        """`share` times the loss summed over the lessons' targets."""
        model = self.model
        if model.partner:
            return share * contrastive_loss(model, lessons, smoothing)
        inputs = [lesson.sequence if lesson.image is None else lesson.image for lesson in lessons]
        targets, scored = (torch.as_tensor(each, device=model.embedding.weight.device) for each in targets_of(lessons))
        hidden, layout = model.states(inputs, *sources_and_types(lessons), model.rows_read)
        loss = model.loss(hidden, layout.own, targets, None if len(scored) == len(hidden) else scored, smoothing, share)
        if not layout.penalties:
            return loss
        weights = hidden.new_tensor([count_targets([lesson]) for lesson in lessons])
        penalty = share * (torch.stack(layout.penalties) * weights).sum()
        return loss + (penalty - penalty.detach())  # it steers the weights, and is no part of the loss that is reported


def sources_and_types(lessons: Sequence[Lesson]) -> tuple[list[Ids] | None, list[Ids] | None]:
    sources = [lesson.source for lesson in lessons if lesson.source is not None]
    return sources or None, [lesson.types for lesson in lessons if lesson.types is not None] or None


def targets_of(lessons: Sequence[Lesson]) -> tuple[Array, Array]:
    """Those that count, and their places among all."""
    targets = np.concatenate([lesson.targets for lesson in lessons], dtype=np.int64)
    scored = np.flatnonzero(targets >= 0)
    return targets[scored], scored


def count_targets(lessons: Sequence[Lesson]) -> int:
    return len(targets_of(lessons)[0])


def new_module(prepared: Prepared) -> nn.Transformer:
    plan = prepared.plan
    torch.manual_seed(plan.seed)
    module = _from_base(plan.base, prepared.spec) if plan.base else nn.Transformer(prepared.spec)
    is_gpt = isinstance(prepared.spec.last_stack.positions, Learned)
    if not plan.base and (plan.initialisation or ("gpt2" if is_gpt else "xavier")) == "gpt2":
        _initialise_as_gpt2(module)
    if plan.lora:
        lora.adapt(module, plan.lora)
    if module.classifier and not module.encoder:  # transformers has no such bias, so it must stay zero
        module.classifier.get_parameter("out.bias").requires_grad_(False)
    module.set_dropout(plan.embedding_dropout or 0, plan.dropout or 0, plan.attention_dropout or 0, plan.hidden_dropout)
    return module.train()


def _from_base(name: str, spec: Spec) -> nn.Transformer:
    """A head or a classifier that the base lacks starts small, so that its first gradients do the rest no harm."""
    base = read_checkpoint(name)
    keeps_labels = base.module.spec.classifier == spec.classifier
    stored = {
        name: parameter
        for name, parameter in base.module.named_parameters()
        if keeps_labels or not name.startswith("classifier.out.")
    }

    def values(name: str, shape: torch.Size) -> Tensor:
        if name in stored:
            return base.read(stored[name]).float().contiguous()
        if name in base.spare:
            return base.spare[name].read().float().contiguous()
        if len(shape) > 1:
            return torch.randn(shape) * GPT2_SPREAD
        return torch.full(shape, float(name.endswith("weight")))

    with torch.device("meta"):
        shapes = {name: parameter.shape for name, parameter in nn.Transformer(spec).named_parameters()}
    return _holding(spec, {name: values(name, shape) for name, shape in shapes.items()})


@torch.no_grad()
def _initialise_as_gpt2(module: nn.Transformer) -> None:
    """Small throughout, and smaller in the layers that write to the residual stream, the more there are of them."""
    for parameter in module.parameters():
        if parameter.dim() > 1:
            parameter.normal_(std=GPT2_SPREAD)
    for stack in filter(None, (module.encoder, module.decoder)):
        writers = [
            weight for name, weight in stack.named_parameters() if name.endswith((".out.weight", ".down.weight"))
        ]
        for weight in writers:
            weight.div_(len(writers) ** 0.5)


def _holding(spec: Spec, weights: Mapping[str, Tensor]) -> nn.Transformer:
    """A module with these very tensors as its parameters."""
    with torch.device("meta"):
        module = nn.Transformer(spec)
    for name, parameter in module.named_parameters():
        torch.utils.swap_tensors(parameter, Parameter(weights[name]))
    return module


def checkpoint_of(prepared: Prepared, weights: Mapping[str, Tensor], data: Path) -> Checkpoint:
    module = _holding(prepared.spec, lora.merged(weights)).eval()
    return Checkpoint(module, prepared.usage, tokenizer_in(data, prepared.spec))


def recompute_blocks(module: nn.Transformer, backend: Backend) -> None:
    """Activation checkpointing. PyTorch restores its generator, so dropout draws the same masks again."""
    from torch.utils.checkpoint import checkpoint

    def contexts() -> tuple[Any, Any]:
        return contextlib.nullcontext(), using(backend)

    for block in (part for part in module.modules() if isinstance(part, nn.Block)):
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False, context_fn=contexts)  # type: ignore[method-assign]
