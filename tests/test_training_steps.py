"""One step: its gradients and its update, against PyTorch and transformers."""

import copy

import numpy as np
import pytest
import tiny
import torch
from training_data import TRANSLATOR

import regard
from regard.engine.processes import Processes
from regard.kernels.cpu import isa
from regard.ops.training.launcher import Launcher
from regard.training.objectives import Lesson
from regard.training.optimiser import Optimiser, rate_at
from regard.training.recipe import Recipe
from regard.training.stepper import Stepper


def lessons(lengths, sourced=True):
    def ids(count):
        return generator.integers(3, tiny.VOCABULARY, count, np.int32)

    generator = np.random.default_rng(0)
    return [Lesson(ids(length), ids(length), ids(length + 3) if sourced else None) for length in lengths]


def gradients(module, batch, **settings):
    module, plan = copy.deepcopy(module), Recipe("lm", "out", "data", smoothing=0.1, **settings)
    loss = Stepper(module, plan, Launcher("float32", isa.chosen(), 2), Processes()).gradients(1, batch)
    return loss, [parameter.grad for parameter in module.parameters()]


@pytest.mark.parametrize("name", ["t5", "flan-t5", "gpt2", "llama", "bert"])
def test_a_whole_model_has_the_plain_form_s_gradients(saved, name):
    module = regard.load(saved(name)[1]).module.train()
    module.set_dropout(0.1, 0.1, 0.1, 0.1)
    batch = lessons([2, 20, 7], sourced="t5" in name)
    loss, found = gradients(module, batch)
    torch.manual_seed(int(np.random.SeedSequence([0, 1, 0]).generate_state(1)[0]))
    sequences, targets, sources, *_ = zip(*batch, strict=True)
    logits = module.double()(sequences, sources if "t5" in name else None)
    wanted = torch.nn.functional.cross_entropy(
        logits, torch.tensor(np.concatenate(targets)).long(), label_smoothing=0.1
    )
    assert loss == pytest.approx(wanted.item(), rel=1e-5)
    for ours, plain in zip(found, torch.autograd.grad(wanted, list(module.parameters())), strict=True):
        torch.testing.assert_close(ours.double(), plain, atol=1e-4 * plain.abs().max() + 1e-7, rtol=0)


@pytest.mark.parametrize("name", ["translator", "gpt2", "llama", "bert", "bert-classifier"])
def test_a_replayed_step_has_the_bits_of_one_that_runs_in_python(saved, name):
    """As batches grow past the record's room, shrink, turn long, and leave some tokens unscored."""
    module = (regard.build(TRANSLATOR) if name == "translator" else regard.load(saved(name)[1])).module.train()
    module.set_dropout(0.1, 0.1, 0.1, 0.1)
    plan = Recipe("lm", "out", "data", smoothing=0.1, steps=10, warmup=1, rate=1e-3)
    launcher = Launcher("int16", isa.chosen(), 2)
    replayed, eager = (Stepper(copy.deepcopy(module), plan, launcher, Processes()) for _ in range(2))
    eager._replay = None
    batches = [
        [9, 20],
        [20, 8],
        [3],
        [30] * 20,
        [1, 2, 40],
        [25] * 21,
        [60 if name == "translator" else 120] * 2,
        [5, 5],
        [6, 7],
        [9, 2],
    ]
    for number, lengths in enumerate(batches, 1):
        batch = lessons(lengths, sourced=name == "translator")
        batch[0].targets[: 3 * (number > 8)] = -1
        if module.classifier:
            batch = [lesson._replace(targets=lesson.sequence[:1] % 2, types=lesson.sequence % 2) for lesson in batch]
        assert replayed.step(number, batch)[:3] == eager.step(number, batch)[:3]
        for ours, theirs in zip(replayed.trained.values(), eager.trained.values(), strict=True):
            assert torch.equal(ours.grad, theirs.grad)
    assert replayed._replay.recordable


def test_tensor_work_outside_the_ops_is_never_left_out_of_a_step():
    module, batch = regard.build(TRANSLATOR).module, lessons([5, 20])
    plain = gradients(module, batch)
    for register, hook in (
        ("register_forward_hook", lambda _, __, out: out + out),
        ("register_full_backward_hook", lambda _, given, __: (given[0] + given[0],)),
    ):
        hooked = copy.deepcopy(module)
        getattr(hooked.decoder.final_norm, register)(hook)
        found = gradients(hooked, batch)
        torch.testing.assert_close(found, gradients(hooked, batch, accumulation=2), atol=1e-5, rtol=1e-4)
        assert not torch.allclose(found[1][0], plain[1][0])


@pytest.mark.parametrize("pieces", [2, 3])
def test_accumulation_is_exact(pieces):
    module, batch = regard.build(TRANSLATOR).module, lessons([2, 20])
    torch.testing.assert_close(
        gradients(module, batch, accumulation=pieces), gradients(module, batch), atol=1e-6, rtol=1e-5
    )


def test_recomputing_blocks_changes_no_bit():
    module, batch = regard.build(TRANSLATOR).module.train(), lessons([5, 20])
    module.set_dropout(0.2, 0.2, 0.2, 0.2)
    torch.testing.assert_close(gradients(module, batch, recompute=True), gradients(module, batch), atol=0, rtol=0)


@pytest.mark.parametrize("shape", [(40, 500), (70, 30)])
@pytest.mark.parametrize("muon", [False, True])
def test_updates_are_pytorch_s(muon, shape):
    torch.manual_seed(0)
    ours = {"x.blocks.0.weight": torch.randn(shape) / 50, "x.blocks.0.bias": torch.randn(7) / 50}
    matrix, bias = theirs = [each.clone() for each in ours.values()]
    optimiser = Optimiser(ours, muon, 0.1, Launcher("float32", isa.chosen(), 2), Processes())
    references = [
        torch.optim.AdamW([bias], 0.01, (0.9, 0.98), weight_decay=0),
        torch.optim.Muon([matrix], 0.01, 0.1, adjust_lr_fn="match_rms_adamw")
        if muon
        else torch.optim.AdamW([matrix], 0.01, (0.9, 0.98), weight_decay=0.1),
    ]
    for number in range(1, 5):
        for one, other in zip(ours.values(), theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad / number
        assert optimiser.gradient_squares() == pytest.approx(
            {name: float(each.grad.square().sum()) for name, each in ours.items()}, rel=1e-5
        )
        optimiser.step(number, 0.01, 1 / number)
        for reference in references:
            reference.step()
    torch.testing.assert_close(list(ours.values()), theirs, rtol=0, atol=1e-3 if muon else 1e-6)  # its Muon is bfloat16


def test_schedules():
    assert [rate_at(step, 1, 2, 6, "cosine") for step in (1, 2, 3, 5)] == pytest.approx([0.5, 1, 1, 0.5])
    assert [rate_at(step, 1, 4, 99, "inverse_sqrt") for step in (1, 4, 16)] == [0.25, 1, 0.5]
