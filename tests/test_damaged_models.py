"""Whatever is in a model's folder, a spec, an option or a request, the outcome is a result or a RegardError."""

import contextlib
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import serving
import torch
from damage import NUMBERS, ODD, damaged_bytes, damaged_value, refusable, seeds
from hypothesis import given, settings
from torch.nn import Parameter
from training_data import pairs, parallel

import regard
from regard import ops, spec
from regard.kernels.cpu import isa
from regard.ops.cpu import CpuBackend
from regard.ops.dispatch import using
from regard.ops.tape import Tape
from regard.ops.weights import Weights
from regard.training.stepper import Stepper

FAMILIES = "t5", "gpt2", "llama-yarn", "bert-classifier", "marian", "vit"
OBJECTS = [*ODD, b"a", ("a", "b"), {"a"}, object(), Path("absent"), np.zeros((2, 2)), np.array([]), torch.ones(3)]
FEW = {"max_tokens": 3}
MESSAGES = [{"role": "user", "content": "one"}]
SAMPLING = {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "seed": 1, "n": 2, "stop": ["a"], **FEW}


def exercise(model):
    """Each thing that the model says it can do."""
    text = "one two" if model.tokenizer else [3, 4]
    source = text if model.spec.kind == "encoder-decoder" else None
    if isinstance(patches := model.spec.inputs, spec.Patches) and patches.side < 100:
        from regard.data.images import blank

        text = blank()
    calls = {
        "generate": lambda: [model.generate(text, beams=beams, **FEW) for beams in (1, 2)],
        "chat": lambda: model.chat(MESSAGES, **FEW),
        "translate": lambda: model.translate(text, **FEW),
        "score": lambda: model.score(text, source),
        "embed": lambda: model.embed(text),
        "classify": lambda: model.classify(text),
    }
    for ability in calls.keys() & set(model.abilities):
        with refusable():
            calls[ability]()


def damage_a_file(generator, folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    path = generator.choice(
        files + [each for each in files if each.stem in ("config", "regard", "run", "progress")] * 4
    )
    luck = generator.random()
    if luck < 0.05:
        path.unlink()
    elif path.suffix == ".json" and luck < 0.9:
        path.write_text(json.dumps(damaged_value(generator, json.loads(path.read_bytes()))))
    else:
        path.write_bytes(damaged_bytes(generator, path.read_bytes()))


def copy_of(folder, scratch):
    shutil.rmtree(scratch, ignore_errors=True)
    return shutil.copytree(folder, scratch)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged") / "copy"


@pytest.fixture(scope="module")
def folders(saved, tmp_path_factory):
    theirs = [saved(name)[1] for name in FAMILIES]
    ours = [tmp_path_factory.mktemp("own") for _ in theirs]
    for original, own in zip(theirs, ours, strict=True):
        regard.load(original).save(own)
    return theirs + ours


@given(seeds)
def test_a_models_folder(folders, scratch, seed):
    generator = random.Random(seed)
    damage_a_file(generator, copy_of(generator.choice(folders), scratch))
    with refusable():
        exercise(regard.load(scratch, threads=1))


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """The settings of a run that has one step to go."""
    given, step = parallel(tmp_path_factory.mktemp("stopped"), pairs(40)), Stepper.step
    given |= {"steps": 3, "validate_every": 1, "average": 2, "save_seconds": 0}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            Stepper, "step", lambda self, at, *rest, **more: step(self, at, *rest, **more) if at < 3 else 1 / 0
        )
        regard.train(**given)
    return given


@settings(max_examples=10)
@given(seeds)
def test_a_runs_folder(stopped, scratch, seed):
    damage_a_file(random.Random(seed), copy_of(stopped["out"], scratch))
    with refusable():
        regard.train(**stopped | {"out": scratch})


def random_stack(generator, is_causal, reads_source):
    pick, size = generator.choice, lambda: generator.choice([1, 2, 3, 5, 8, 17, 33, 70])
    groups, head_size = pick([1, 2, 3]), pick([2, 6, 16, 34, size()])

    def attention(patterns):
        score = pick(["scaled_dot", "scaled_dot", "cosine", "euclidean"])
        return spec.Attention(heads, head_size, groups, bias=pick([True, False]), score=score, pattern=pick(patterns))

    heads = groups * pick([1, 2, 5])
    patterns = [None, None, spec.Window(size(), pick([1, 2])), spec.Window(size(), 1, size()), spec.Blocks(size())]
    patterns += [spec.Performer(size())] + [spec.Linformer(size(), 200)] * (not is_causal)
    mixers = [attention(patterns)] * 4 + [spec.Recurrent(pick(["rnn", "gru", "lstm"]), size())]
    mixers += [spec.StateSpace(size(), size(), pick([1, 2, 4]))] * is_causal
    forward = spec.FeedForward(size(), pick(["relu", "gelu", "silu", "tanh"]), pick([True, False]), pick([True, False]))
    forwards = [forward, forward, None, spec.Experts(forward, 3, pick([1, 3]))]
    cross = attention([None, None, spec.Bottleneck()]) if reads_source else None
    layers = tuple(spec.Layer(pick(mixers), pick(forwards), cross) for _ in range(pick([1, 2])))
    positions = [spec.Positions(), spec.Sinusoidal(), spec.Learned(200), spec.Relative(), spec.Alibi(200)]
    positions += [spec.Rotary(channels=pick([None, 2]), interleaved=pick([True, False]))]
    return spec.Stack(layers, pick(positions), spec.Norm(pick(["layer", "rms"])), pick(["before", "after"]))


@settings(max_examples=20)
@given(seeds)
def test_a_model_of_any_shape_gives_on_the_kernels_what_its_definition_gives(seed):
    generator, _ = random.Random(seed), torch.manual_seed(seed)
    (reads, writes), vocabulary = generator.choice([(1, 0), (0, 1), (1, 1)]), generator.choice([1, 2, 31, 65, 300])
    try:
        encoder = random_stack(generator, False, False) if reads else None
        decoder = random_stack(generator, True, reads) if writes else None
        whole = spec.Spec(vocabulary, generator.choice([1, 6, 16, 33, 130]), encoder, decoder, spec.Head())
    except regard.RegardError:
        return
    tokens, source = (generator.choices(range(vocabulary), k=generator.choice([1, 2, 7, 130])) for _ in "ab")
    source = source if reads and writes else None
    model = regard.build(whole, threads=generator.randint(1, 3))
    found = model.logits(tokens, source)
    torch.testing.assert_close(found, model.module([tokens], source and [source]).detach(), atol=5e-3, rtol=5e-3)
    rounded = regard.build(whole, generator.choice(["bfloat16", "int8", "int4"]))
    assert rounded.logits(tokens, source).isfinite().all()
    for output in rounded.generate([tokens, tokens[:1]], beams=generator.choice([1, 3]), **FEW) if writes else ():
        assert all(0 <= token < vocabulary for token in output.tokens)


def misshapen(generator, tensor):
    axis = generator.randrange(tensor.dim())
    changes = [
        lambda: tensor.narrow(axis, 0, generator.choice([0, 1, tensor.shape[axis] - 1])),
        lambda: torch.cat([tensor, tensor], axis),
        lambda: tensor.unsqueeze(axis),
        lambda: tensor.select(axis, 0),
        lambda: tensor.transpose(0, axis).contiguous().transpose(0, axis),
        lambda: tensor.narrow(axis, 0, 1).expand(tensor.shape),
        lambda: tensor.repeat_interleave(2, -1)[..., ::2],
        lambda: (
            tensor
            if isinstance(tensor, Parameter)
            else tensor.to(torch.float64 if tensor.is_floating_point() else torch.int32)
        ),
    ]
    changed = generator.choice(changes)()
    return Parameter(changed.detach()) if isinstance(tensor, Parameter) else changed


@settings(max_examples=150)
@given(seeds)
def test_a_kernel_takes_a_tensor_of_the_wrong_form_only_where_the_definition_does(seed):
    generator, new = random.Random(seed), lambda *shape: torch.randn(shape, generator=draws)
    draws, segments = torch.Generator().manual_seed(seed), ops.Layout.of([2, 3]).own
    calls = {
        "lookup": [Parameter(new(9, 6)), torch.arange(5), 1.0, new(5, 6)],
        "linear": [new(5, 6), Parameter(new(8, 6)), new(8), "relu", new(5, 4), True],
        "norm": [new(5, 6), Parameter(new(6)), Parameter(new(6)), 1e-5, True],
        "waves": [torch.arange(5), new(3)],
        "rotate": [new(5, 2, 6), new(5, 6)],
        "attention": [new(5, 4, 6), new(5, 2, 6), new(5, 2, 6), segments, ops.Rule(0.5, True), new(4, 7)],
        "scan": [new(5, 6), new(5, 6).abs(), -new(3, 6).abs(), new(5, 3), new(5, 3), segments, None],
        "pool": [new(5, 6), segments],
        "windows": [new(10, 6), torch.arange(5)],
        "cross_entropy": [new(5, 6), Parameter(new(9, 6)), Parameter(new(9)), 1.0, torch.arange(5)],
    }
    name, arguments = generator.choice(list(calls.items()))
    place = generator.choice([at for at, each in enumerate(arguments) if torch.is_tensor(each)])
    arguments[place] = misshapen(generator, arguments[place])

    def outcome(backend):
        with contextlib.suppress(RuntimeError, IndexError, ValueError, ZeroDivisionError), refusable(), backend:
            return getattr(ops, name)(*arguments).detach()

    plain = outcome(contextlib.nullcontext())
    with torch.no_grad():
        inferred = outcome(using(CpuBackend(Tape(Weights("float32", isa.chosen(), 1)))))
    for found in (inferred, outcome(regard.nn.kernels("float32", 1))):
        torch.testing.assert_close(found, plain, atol=1e-4, rtol=1e-4, equal_nan=True)


@pytest.fixture(scope="module")
def served(saved):
    names = {"chat": "llama", "labels": "bert-classifier", "masks": "bert", "tags": "bert-tokens", "towers": "clip"}
    return {name: saved(kind)[1] for name, kind in names.items()} | {"translator": serving.translator(saved)}


@pytest.fixture(scope="module")
def models(served):
    return {name: regard.load(folder, threads=1) for name, folder in served.items()}


CALLS = [
    ("chat", "generate", {"prompts": ["one", [3, 4]], "logprobs": True, "repetition_penalty": 1.1, **SAMPLING}),
    ("chat", "generate", {"prompts": "one", "beams": 2, "require": ["a", ["b", "c"]], "ban": "d", "n": 2, **FEW}),
    ("chat", "generate", {"prompts": [3], "speculate": 2, "no_repeat_ngram": 2, "length_penalty": 1.0, **FEW}),
    ("chat", "chat", {"messages": MESSAGES, "presence_penalty": 0.5, **FEW}),
    ("chat", "score", {"texts": ["one"], "sources": ["two"], "languages": None}),
    ("chat", "inspect", {"text": "one", "target": "two", "off": ["0.1"], "patch": [], "keep": [], "diagnose": False}),
    ("chat", "diagnose", {"texts": ["one two"], "targets": None, "languages": None}),
    ("translator", "translate", {"texts": ["One."], "source": "en", "target": "de", "glossary": {"one": ["a"]}, **FEW}),
    (
        "translator",
        "translate",
        {"texts": "a\nb", "target": "de", "format": "csv", "column": "a", "bare": False, **FEW},
    ),
    ("translator", "logits", {"token_ids": [3, 4], "source_ids": [5]}),
    ("translator", "score", {"texts": "one", "sources": "two", "languages": ["en", "de"]}),
    ("translator", "align", {"text": "one", "translation": "two", "source": "en", "target": "de"}),
    ("labels", "classify", {"inputs": ["one", "two"], "truncate": False}),
    ("labels", "embed", {"inputs": ["one", [3]], "truncate": True}),
    ("masks", "fill_mask", {"texts": ["a <mask>"], "top": 2}),
    ("tags", "tag", {"texts": ["one two"]}),
    ("towers", "classify", {"inputs": ["one"], "labels": ["a", "b"], "template": "a {}", "multiple": False}),
]


def is_quick(arguments):
    """An untrained model may never stop by itself."""
    return isinstance(arguments, dict) and all(
        not isinstance(arguments.get(name), int) or not arguments[name] > 300 for name in ("max_tokens", "min_tokens")
    )


@settings(max_examples=150)
@given(seeds)
def test_the_arguments_of_a_task(models, seed):
    generator = random.Random(seed)
    name, task, arguments = generator.choice(CALLS)
    key = generator.choice(list(arguments))
    arguments = arguments | {key: damaged_value(generator, arguments[key], OBJECTS)}
    if is_quick(arguments):
        with refusable():
            getattr(models[name], task)(**arguments)


BODIES = [
    ("completions", {"model": "chat", "prompt": ["one", [3]], "logprobs": 2, "stream": False, **SAMPLING}),
    ("completions", {"model": "translator", "prompt": "one", "beams": 2, "min_tokens": 1, "stream": True, **FEW}),
    ("chat/completions", {"model": "chat", "messages": MESSAGES, "logprobs": True, "top_logprobs": 2, **SAMPLING}),
    ("embeddings", {"model": "labels", "input": ["one"], "encoding_format": "base64", "dimensions": 48}),
    ("embeddings", {"model": "towers", "images": ["UDUgMSAxIDI1NSBh"]}),
    ("classify", {"model": "labels", "input": ["one", ["a", "b"]]}),
    ("classify", {"model": "towers", "input": "one", "labels": ["a", "b"], "template": "a {}", "multiple": True}),
    ("translate", {"input": ["One."], "source": "en", "target": "de", "glossary": {"one": ["a"]}, "beams": 2, **FEW}),
    ("translate", {"input": "a\nb", "target": "de", "format": "csv", "column": "a", **FEW}),
    ("inspect", {"model": "translator", "input": "one", "output": "two", "source": "en", "target": "de"}),
    ("inspect", {"model": "chat", "messages": MESSAGES, "output": "two"}),
]


@pytest.fixture(scope="module")
def server(served):
    with serving.Running({name: served[name] for name in ("chat", "labels", "towers", "translator")}) as running:
        yield running


@settings(max_examples=100)
@given(seeds)
def test_the_body_of_a_request(server, seed):
    generator = random.Random(seed)
    route, sound = generator.choice(BODIES)
    body = damaged_value(generator, sound)
    content = json.dumps(body if is_quick(body) else generator.choice(NUMBERS)).encode()
    status, answer = server.ask(f"/v1/{route}", damaged_bytes(generator, content) if seed % 9 == 0 else content)
    assert status in (200, 400, 404) and "server_error" not in str(answer), (route, body, answer)
