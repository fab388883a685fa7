"""Training on a GPU, real or pretended, against the plain ops and the CPU's trainer."""

import copy

import gpu
import numpy as np
import pytest
import rules
import test_variants as variants
import torch
from gpu import DEVICE
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from test_training_steps import lessons
from torch.utils._python_dispatch import _disable_current_modes
from training_data import ENCODER, TRANSLATOR, logged, pairs, parallel, write_lines

import regard
from regard import RegardError, ops
from regard.engine.processes import Processes, joining
from regard.kernels.cpu import isa
from regard.ops.cuda import library, loss, packed
from regard.ops.cuda.device import Gpu
from regard.ops.cuda.library import LibraryBackend
from regard.ops.cuda.trials import Trials
from regard.ops.dispatch import using
from regard.ops.layout import Layout
from regard.ops.training.launcher import Launcher
from regard.training.learner import Learner, count_targets
from regard.training.objectives import Lesson
from regard.training.optimiser import Optimiser
from regard.training.recipe import IMAGE_TASKS, Recipe
from regard.training.stepper import Stepper

TOLERANCES = {"float32": 2e-3, "bfloat16": 0.1}  # of a tensor's size
FLASHED = [ops.Rule(0.3), ops.Rule(0.3, True), ops.Rule(0.3, True, 2), ops.Rule(0.3, False, 2)]


@pytest.fixture(autouse=True)
def _pretending(monkeypatch, caplog):
    torch.manual_seed(0)
    with gpu.pretend(monkeypatch):
        yield
    assert not any("failed its check" in record.message for record in caplog.get_records("call"))


def near(found, wanted, precision="float32"):
    for ours, theirs in zip(found, wanted, strict=True):
        ours, theirs = ours.detach().cpu().float(), theirs.detach().cpu()
        assert ours.shape == theirs.shape and (ours - theirs).norm() <= TOLERANCES[precision] * theirs.norm() + 1e-4


def against_the_plain_op(precision, operation, *leaves):
    def outcome():
        result = operation(*leaves).float()
        return result, *variants.gradients(result, [leaf for leaf in leaves if leaf is not None])

    with using(LibraryBackend(Trials(DEVICE, getattr(torch, precision)))):
        found = outcome()
    near(found, outcome(), precision)


def leaf(*shape):
    return torch.randn(shape, device=DEVICE, requires_grad=True)


@given(
    st.sampled_from(["float32", "bfloat16"]),
    rules.varied(0.3) | st.sampled_from(FLASHED),
    st.lists(st.tuples(st.sampled_from([1, 5, 7, 20]), st.sampled_from([0, 0, 0, 4])), min_size=1, max_size=4),
    st.booleans(),
)
def test_attention(precision, rule, lengths, biased):
    queries, keys = [new for new, _ in lengths], [new + old for new, old in lengths]
    segments = Layout.of(queries, keys, DEVICE).source
    leaves = leaf(sum(queries), 4, 8), leaf(sum(keys), 2, 8), leaf(sum(keys), 2, 8), leaf(4, 9) if biased else None
    against_the_plain_op(precision, lambda q, k, v, bias: ops.attention(q, k, v, segments, rule, bias), *leaves)


@pytest.mark.parametrize("rule", FLASHED)
def test_flash_attention_serves_sequences_of_unlike_length(rule, monkeypatch):
    monkeypatch.setattr(library, "padded_attention", None)
    segments = Layout.of([9, 1, 30], device=DEVICE).own
    leaves = leaf(40, 4, 16), leaf(40, 2, 16), leaf(40, 2, 16)
    against_the_plain_op("bfloat16", lambda *given: ops.attention(*given, segments, rule), *leaves)


def test_pytorch_takes_the_call_of_flash_attention(monkeypatch):
    """On tensors with no values, its own code checks the arguments, forward and backward."""
    monkeypatch.undo()
    x = torch.empty(40, 4, 16, dtype=torch.bfloat16, device="meta", requires_grad=True)
    packing = packed.Packing(Layout.of([9, 1, 30]).own.table)
    packing.bounds = tuple(each.to("meta") for each in packing.bounds)
    mixed = packed.flash_attention(x, x, x, packing, ops.Rule(0.3, True, 2))
    assert mixed.shape == torch.autograd.grad(mixed.sum(), x)[0].shape == x.shape


@pytest.mark.parametrize("precision", list(TOLERANCES))
@pytest.mark.parametrize(("biased", "smoothing"), [(False, 0.0), (True, 0.2)])
def test_the_loss_in_chunks(precision, biased, smoothing, monkeypatch):
    monkeypatch.setattr(loss, "MOST_LOGITS", 4 * 128)
    targets = torch.tensor([3, 69, -100, 0, 7, 7, 1, 2, 50], device=DEVICE)
    leaves = leaf(9, 16), leaf(70, 16), leaf(70) if biased else None
    against_the_plain_op(precision, lambda *given: ops.cross_entropy(*given, 0.5, targets, smoothing, 0.3), *leaves)


def test_each_chain_compiles_as_one_graph():
    x, targets = torch.randn(5, 4, 8), torch.arange(5)
    calls = {"loss": (x[:, 0], x[0, 0], targets, 0.1), "gate": (x, "gelu_tanh"), "rotate": (x, x[:, 0], False)}
    for name, chain in library._CHAINS.items():
        compiled = torch.compile(chain, fullgraph=True, backend="eager")
        with _disable_current_modes():  # under which nothing is compiled
            torch.testing.assert_close(compiled(*calls[name]), chain(*calls[name]))


def stepper(module, **settings):
    plan = Recipe("lm", "out", "data", smoothing=0.1, **{"precision": "float32"} | settings)
    return Stepper(copy.deepcopy(module).train(), plan, Gpu(DEVICE), Processes())


def gradients(stepping, batch):
    return [torch.tensor(stepping.gradients(1, batch)), *(each.grad for each in stepping.trained.values())]


def plain_gradients(module, batch):
    value = Learner(module.train())(batch, 0.1, 1 / count_targets(batch))
    return [value, *torch.autograd.grad(value, list(module.parameters()))]


@pytest.mark.parametrize("precision", list(TOLERANCES))
@pytest.mark.parametrize("name", ["flan-t5", "gpt2", "llama", "bert"])
def test_a_whole_model_s_gradients(saved, name, precision):
    module, batch = regard.load(saved(name)[1], device="cpu").module, lessons([2, 20, 7], sourced="t5" in name)
    batch[1].targets[:5] = -1
    found, wanted = gradients(stepper(module, precision=precision), batch), plain_gradients(module, batch)
    near(*([each[0], torch.cat([part.flatten() for part in each[1:]])] for each in (found, wanted)), precision)


@pytest.mark.parametrize("name", list(variants.VARIANTS))
def test_every_variant_s_gradients(name):
    model = variants.decoder(name) if name in variants.DECODERS else None
    model = model or regard.spec.Spec(30, variants.WIDTH, encoder=variants.stack(name), head=regard.spec.Head())
    module = variants.randomised(regard.build(model, device="cpu").module)
    batch = [Lesson(lesson.sequence % 30, lesson.targets % 30) for lesson in lessons([2, 11, 7])]
    near(gradients(stepper(module), batch), wanted := plain_gradients(module, batch))
    near(gradients(stepper(module, precision="bfloat16"), batch)[:1], wanted[:1], "bfloat16")


def test_dropout_is_seeded_and_survives_recomputing():
    module, batch = regard.build(TRANSLATOR, device="cpu").module, lessons([5, 20])
    quiet = gradients(stepper(module), batch)
    module.set_dropout(0.2, 0.2, 0.2, 0.2)
    near(noisy := gradients(stepper(module), batch), gradients(stepper(module, recompute=True), batch))
    assert abs(noisy[0] - quiet[0]) > 1e-3


def test_running_out_of_memory_cuts_the_batch_or_says_what_to_lower(monkeypatch):
    def forward(self, piece, *rest):
        if sum(len(lesson.sequence) for lesson in piece) > 15:
            raise torch.OutOfMemoryError
        return roomy(self, piece, *rest)

    module, batch, roomy = regard.build(TRANSLATOR, device="cpu").module, lessons([9, 8, 7, 9]), Learner.forward
    wanted = plain_gradients(module, batch)
    monkeypatch.setattr(Learner, "forward", forward)
    near(gradients(stepper(module), batch), wanted)
    with pytest.raises(RegardError, match=r"ran out of memory\. Raise accumulation"):
        stepper(module).gradients(1, lessons([20, 3]))


@pytest.mark.parametrize("muon", [False, True])
def test_updates_are_the_cpu_s(muon):
    shapes = {"x.blocks.0.weight": (40, 90), "x.blocks.1.weight": (70, 30), "y.weight": (9, 5), "y.bias": (7,)}
    start = {name: torch.randn(shape) / 50 for name, shape in shapes.items()}
    ours, theirs = ({name: x.to(device, copy=True) for name, x in start.items()} for device in (DEVICE, "cpu"))
    fused = Optimiser(ours, muon, 0.1, None, Processes())
    reference = Optimiser(theirs, muon, 0.1, Launcher("float32", isa.chosen(), 1), Processes())
    for number in range(1, 4):
        for name, each in theirs.items():
            each.grad = torch.randn_like(each)
            ours[name].grad = each.grad.to(DEVICE, copy=True)
        assert fused.gradient_squares() == pytest.approx(reference.gradient_squares(), rel=1e-5)
        for optimiser in (fused, reference):
            optimiser.step(number, 0.01, 1 / number)
    changes = ([each[name].cpu() - start[name] for name in start] for each in (ours, theirs))
    near(*changes, "bfloat16" if muon else "float32")
    assert list(fused.state) == list(reference.state)
    near(fused.state.values(), reference.state.values())


def test_a_run_begun_on_the_cpu_ends_on_the_gpu_as_it_would_have(tmp_path, monkeypatch):
    def stopping(self, number, *arguments, **keywords):
        if number == 5:
            raise KeyboardInterrupt
        return step(self, number, *arguments, **keywords)

    settings = parallel(tmp_path) | {"steps": 11, "batch_tokens": 256, "validate_every": 11, "dropout": 0.0}
    settings, step = settings | {"precision": "float32", "optimiser": "adamw", "save_seconds": 0}, Stepper.step
    regard.train(**settings | {"out": tmp_path / "whole", "device": "cpu"})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Stepper, "step", stopping)
        regard.train(**settings, device="cpu")
    assert regard.train(**settings, device="cuda").precision == "bfloat16"
    for kind, read in (
        ("validation", lambda row: row["loss"]),
        ("health", lambda row: row["layers"]["decoder.blocks.0"]),
    ):
        ours, theirs = (read(logged(tmp_path / run, kind)[-1]) for run in ("run", "whole"))
        assert ours == pytest.approx(theirs, rel=5e-3)


@pytest.mark.parametrize(
    ("task", "name", "settings"),
    [
        ("translation", "t5", {"lora": 2, "average": 2}),
        ("chat", "llama", {"optimiser": "muon", "accumulation": 2}),
        ("lm", "gpt2", {"recompute": True}),
        ("mlm", None, {"spec": ENCODER}),
        ("classification", "bert", {}),
        ("images", "vit", {"lora": 2}),
        ("captions", "clip", {}),
    ],
)
def test_every_task_trains_as_on_the_cpu(saved, tmp_path, task, name, settings):
    rows = [f"{source}\t{'six' in source if task == 'classification' else target}" for source, target in pairs(12)]
    data = write_lines(tmp_path / ("text.txt" if task.endswith("lm") else "pairs.tsv"), rows * 3)
    if task in IMAGE_TASKS:
        data = tmp_path / "images"
        for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (10, 24, 24, 3), np.uint8)):
            (path := data / "ab"[number % 2] / f"{number}.png").parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)
            path.with_suffix(".txt").write_text(rows[number])
    settings |= {
        "data": data,
        "base": name and saved(name)[1],
        "steps": 2,
        "validate_every": 2,
        "validation_share": 0.2,
    }
    settings |= {"precision": "float32", "dropout": 0.0, "attention_dropout": 0.0, "rate": 1e-3, "quiet": True}
    for device in ("cuda", "cpu"):
        regard.train(task, out=tmp_path / device, device=device, threads=1, **settings)
    ours, theirs = ([row["loss"] for row in logged(tmp_path / device, "validation")] for device in ("cuda", "cpu"))
    assert ours and ours == pytest.approx(theirs, rel=5e-3)


def test_processes_on_gpus_join_by_nccl(monkeypatch):
    backends = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.distributed, "init_process_group", backends.append)
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: None)
    with joining(on_gpu=True):
        mapping = torch.distributed.distributed_c10d.BackendConfig(*backends).get_device_backend_map()
    assert mapping == {"cpu": "gloo", "cuda": "nccl"}
