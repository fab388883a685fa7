"""What every variant of attention, positions, mixer and feed-forward has to satisfy."""

import copy
import functools
from dataclasses import replace

import naive
import pytest
import torch
import transformers

import regard
from regard import RegardError, nn, spec
from regard.engine.scheduler import Budget

WIDTH, NONE = 24, spec.Positions()
FORWARD = spec.FeedForward(20)


def attention(**changes):
    return spec.Attention(4, 12, kv_heads=2, **changes)


VARIANTS = {
    "dot": (attention(score="dot"), NONE),
    "cosine": (attention(score="cosine"), spec.Rotary()),
    "euclidean": (attention(score="euclidean"), spec.Rotary(interleaved=True)),
    "alibi": (attention(), spec.Alibi(400)),
    "window": (attention(pattern=spec.Window(5)), spec.Rotary()),
    "dilated": (attention(pattern=spec.Window(4, dilation=3)), spec.Alibi(400)),
    "longformer": (attention(pattern=spec.Window(4, global_tokens=2)), NONE),
    "blocks": (attention(pattern=spec.Blocks(4)), spec.Alibi(400)),
    "lone-blocks": (attention(pattern=spec.Blocks(4, summaries=False)), NONE),
    "linformer": (attention(pattern=spec.Linformer(3, 400)), NONE),
    "performer": (attention(pattern=spec.Performer(20)), spec.Rotary()),
    "rnn": (spec.Recurrent("rnn", 10), NONE),
    "gru": (spec.Recurrent("gru", 10), NONE),
    "lstm": (spec.Recurrent("lstm", 10), NONE),
    "mamba": (spec.StateSpace(40, state=3), NONE),
    "experts": (spec.Experts(FORWARD, 4), NONE),
    "switch": (spec.Experts(FORWARD, 3, top=1), NONE),
}
DECODERS = [name for name in VARIANTS if name != "linformer"]
ENCODERS = [name for name in VARIANTS if name != "mamba"]
PLACES = [(name, True) for name in DECODERS if name not in ("experts", "switch")] + [(name, False) for name in ENCODERS]
PROMPTS = [[(7 * at + length) % 13 + 3 for at in range(length)] for length in (1, 6, 45, 150)]
close = functools.partial(torch.testing.assert_close, atol=2e-4, rtol=2e-4, check_dtype=False)


def randomised(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape)
    return module


def stack(name, **changes):
    part, positions = VARIANTS[name]
    layer = spec.Layer(attention(), part) if isinstance(part, spec.Experts) else spec.Layer(part, FORWARD)
    return spec.Stack((replace(layer, **changes),) * 2, positions)


def loaded(model_spec, folder):
    """The module that was built, and the model that loads from what it saves."""
    torch.manual_seed(0)
    built = regard.build(model_spec)
    module = randomised(built.module)
    built.save(folder)
    return module, regard.load(folder)


def decoder(name):
    if name == "hybrid":
        layers = (spec.Layer(VARIANTS["mamba"][0], None), spec.Layer(attention(), FORWARD))
        return spec.Spec(30, WIDTH, decoder=spec.Stack(layers, spec.Rotary()), head=spec.Head(tied=False))
    return spec.Spec(30, WIDTH, decoder=stack(name), head=spec.Head(tied=False))


def gradients(outputs, leaves):
    weights = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(1))
    return torch.autograd.grad(outputs, leaves, weights.to(outputs))


@pytest.mark.parametrize(("name", "causal"), PLACES)
def test_a_padded_batch_and_its_gradients_equal_the_formula(name, causal):
    kind, positions = VARIANTS[name]
    torch.manual_seed(0)
    fast = randomised(nn.Padded(kind, WIDTH, causal, None if positions is NONE else positions))
    exact = copy.deepcopy(fast).double()
    mask = torch.tensor([[1] * 11, [0] * 11, [0, 0, 0, 1, 1, 1, 1, 1, 1, 0, 0], [1] + [0] * 10]).bool()
    x = torch.randn(4, 11, WIDTH, requires_grad=True)
    rows = [naive.part(exact.part, kind, x[at, mask[at]].double(), causal, positions) for at in (0, 2, 3)]
    wanted = [torch.cat(rows), *gradients(torch.cat(rows), [x, *exact.parameters()])]
    for layer, given in ((fast, x), (exact, x.double())):
        out = layer(given, mask)
        assert not out[~mask].any()
        close([out[mask], *gradients(out[mask], [x, *layer.parameters()])], wanted)


@pytest.mark.parametrize(("name", "causal"), PLACES)
def test_a_number_that_is_not_finite_stays_in_its_own_sequence(name, causal):
    kind, positions = VARIANTS[name]
    layer = randomised(nn.Padded(kind, WIDTH, causal, None if positions is NONE else positions))
    x, mask = torch.randn(3, 70, WIDTH), torch.arange(70) < torch.tensor([[70], [66], [9]])
    with torch.no_grad():
        clean = layer(x, mask)
        x[1, 0] = torch.nan
        close(layer(x, mask)[::2], clean[::2])


@pytest.mark.parametrize("name", [*DECODERS, "hybrid"])
def test_cached_decoding_equals_the_whole_pass(name, tmp_path):
    """Through saving, chunked prompts, beams that fork, wrong guesses that roll back, and preemption."""
    module, model = loaded(decoder(name), tmp_path)
    alone = [model.generate(prompt, max_tokens=20, logprobs=True) for prompt in PROMPTS]
    model.runtime.engine.set_budget(Budget(100_000, step_tokens=37, preempts=True))
    for options in ({}, {"speculate": 3}, {"beams": 3}):
        outputs = model.generate(PROMPTS, max_tokens=20, logprobs=True, **options)
        for prompt, output, single in zip(PROMPTS, outputs, alone, strict=True):
            with torch.no_grad():
                whole = module([[*prompt, *output.tokens]])[len(prompt) - 1 : -1].log_softmax(-1)
            close(torch.tensor(output.logprobs), whole[range(20), output.tokens])
            assert "beams" in options or output.tokens == single.tokens
    assert model.runtime.engine.scheduler.held_bytes == 0


@pytest.mark.parametrize("name", [*DECODERS, "hybrid"])
def test_kernels_watching_and_the_future_change_nothing(name, tmp_path):
    module, model = loaded(decoder(name), tmp_path)
    prompt, plain = PROMPTS[-1], module(PROMPTS)
    close(model.logits(prompt), plain[-len(prompt) :])
    close(model.logits(prompt[:70] + [1] * 80)[:70], plain[-len(prompt) :][:70])
    with nn.kernels("float32"):
        fast = module(PROMPTS)
        found = gradients(fast, list(module.parameters()))
    close([fast, *found], [plain, *gradients(plain, list(module.parameters()))], atol=3e-3)
    scores = model.score(prompt)
    assert model.inspect(prompt, diagnose=False).logprob == pytest.approx(sum(scores), abs=1e-3)
    hooked = model.module.decoder.register_forward_hook(lambda *_: None)  # so that nothing is replayed
    assert model.score(prompt) == scores
    hooked.remove()


@pytest.mark.parametrize("name", ["window", "dilated", "longformer", "lone-blocks", "euclidean"])
def test_a_rule_keeps_results_independent_of_the_batch_to_the_bit(name, tmp_path):
    loaded(decoder(name), tmp_path)
    prompts, options = [*PROMPTS, PROMPTS[-1] * 2], {"max_tokens": 30, "logprobs": True, "beams": 2}
    together, single = regard.load(tmp_path, "int8", threads=3), regard.load(tmp_path, "int8", threads=1)
    together.runtime.engine.set_budget(Budget(step_tokens=53))
    assert together.generate(prompts, **options) == [single.generate(prompt, **options) for prompt in prompts]


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_on_the_kernels_equals_the_plain_one(name, tmp_path):
    module, model = loaded(spec.Spec(30, WIDTH, stack(name)), tmp_path)
    close(
        torch.cat([*map(torch.tensor, model.runtime.engine.embed(PROMPTS, "mean"))]),
        torch.stack([module([prompt]).mean(0) for prompt in PROMPTS]),
    )


@pytest.mark.parametrize("pattern", [None, spec.Bottleneck()])
def test_a_recurrent_encoder_decoder_with_and_without_attention(pattern, tmp_path):
    reader = stack("lstm", cross=attention(pattern=pattern))
    module, model = loaded(spec.Spec(30, WIDTH, stack("gru"), reader, spec.Head()), tmp_path)
    for source, output in zip(PROMPTS, model.generate(PROMPTS, max_tokens=5, beams=2, logprobs=True), strict=True):
        whole = module([[0, *output.tokens[:-1]]], [source]).log_softmax(-1)
        close(torch.tensor(output.logprobs), whole[range(5), output.tokens])
    layer, source = nn.Padded(attention(pattern=pattern), WIDTH, cross=True), torch.randn(2, 5, WIDTH).requires_grad_()
    layer(torch.randn(2, 3, WIDTH), source=source).square().sum().backward()
    assert source.grad.any(2).tolist() == [[pattern is None] * 4 + [True]] * 2


@pytest.mark.parametrize(("name", "most_pages"), [("window", 6), ("performer", 5), ("mamba", 5)])
def test_the_cache_of_a_window_or_a_state_does_not_grow(name, most_pages, tmp_path):
    _, model = loaded(decoder(name), tmp_path)
    model.runtime.engine.set_budget(Budget(prefixes=0, step_tokens=32))
    assert len(model.generate(PROMPTS[-1] * 2, max_tokens=200).tokens) == 200
    assert model.runtime.engine.scheduler.pages.count <= most_pages


def test_inspection_shows_a_window_and_says_where_there_is_no_matrix():
    weights = regard.build(decoder("dilated")).inspect(PROMPTS[2], diagnose=False).attention("self", 1)
    assert weights[0, 20].nonzero()[:, 0].tolist() == [11, 14, 17, 20]
    for name in ("performer", "blocks", "lstm"):
        with pytest.raises(RegardError, match="no attention matrix"):
            regard.build(decoder(name)).inspect(PROMPTS[2]).attention("self", 0)


def test_mamba_equals_that_of_transformers():
    config = transformers.MambaConfig(
        hidden_size=WIDTH, state_size=3, time_step_rank=2, num_hidden_layers=1, vocab_size=9
    )
    theirs = randomised(transformers.MambaModel(config).layers[0].mixer).eval()
    ours, (value, gate) = nn.Padded(spec.StateSpace(48, 3, rank=2), WIDTH, True), theirs.in_proj.weight.chunk(2)
    weights = {"value.weight": value, "gate.weight": gate, "select.weight": theirs.x_proj.weight, "skip": theirs.D}
    weights |= {
        "taps": theirs.conv1d.weight[:, 0].T,
        "tap_bias": theirs.conv1d.bias,
        "out.weight": theirs.out_proj.weight,
    }
    weights |= {
        "step.weight": theirs.dt_proj.weight,
        "step_bias": theirs.dt_proj.bias,
        "log_rates": theirs.A_log.T.flatten(),
    }
    ours.part.load_state_dict(weights)
    x = torch.randn(2, 30, WIDTH)
    close(ours(x), theirs(x))


@pytest.mark.parametrize("heads", [1, 6, 8, 12])
def test_alibi_has_the_slopes_of_bloom(heads):
    theirs = transformers.models.bloom.modeling_bloom.build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)
    close(nn.build_positions(spec.Alibi(1), 8, spec.Attention(heads, 2), True).bias[:, 0], -theirs[:, 0, 1])


def test_performer_comes_closer_to_the_softmax_with_more_features():
    def outputs(pattern):
        torch.manual_seed(0)
        return nn.Padded(attention(pattern=pattern), WIDTH)(0.7 * torch.randn(1, 100, WIDTH))

    errors = [(outputs(spec.Performer(count)) - outputs(None)).norm() / outputs(None).norm() for count in (12, 12_000)]
    assert errors[1] < 0.05 < errors[0] / 4


def test_the_balancing_loss_is_one_when_even_and_grows_when_not():
    layer, x, penalties = nn.Padded(spec.Experts(FORWARD, 4, 1, 0.5), WIDTH), torch.eye(WIDTH)[None, :4], []
    layer.part.router.weight.data = 50 * torch.eye(4, WIDTH)
    layer(torch.cat((x, x[:, [0] * 4])), penalties=penalties)
    close(penalties, [0.5 * torch.tensor([1.0, 4.0])])


class Smoothing(spec.Mixer):
    keep: float


@nn.build_mixer.register(Smoothing)
class Smoother(nn.Mixer):
    """A variant that Regard knows nothing of: a fading sum of the tokens so far."""

    def __init__(self, kind, width, causal):
        super().__init__(width, width, True)
        self.keep_share, self.state_size = kind.keep, width

    def mix(self, x, layout, placement):
        rows, ends = [], []
        for state, run in zip(self.recall(layout, x), x.split(layout.own.table[:, 1].tolist()), strict=True):
            rows += [state := self.keep_share * state + token for token in run]
            ends.append(state)
        self.keep(layout, torch.stack(ends))
        return torch.stack(rows)


@pytest.mark.parametrize("name", ["new", "hybrid", "experts", "blocks", "lstm", "performer"])
def test_a_variant_trains_saves_and_generates(name, tmp_path):
    """After an `a`, only what came earlier says which letter is next."""
    own = spec.Stack((spec.Layer(Smoothing(0.6), FORWARD),), NONE)
    model_spec = replace(decoder("dot"), decoder=own) if name == "new" else decoder(name)
    (tmp_path / "text.txt").write_text("abacad" * 500)
    settings = {"steps": 60, "rate": 0.03, "batch_tokens": 128, "max_length": 16, "dropout": 0.0, "validate_every": 60}
    regard.train("lm", data=tmp_path / "text.txt", out=tmp_path / "run", spec=model_spec, characters=True, **settings)
    assert regard.load(tmp_path / "run").generate("bacada", max_tokens=8, temperature=0).text == "bacadaba"


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: spec.Spec(9, 8, decoder=stack("linformer")), "cannot be causal"),
        (lambda: nn.Padded(VARIANTS["linformer"][0], 8, causal=True), "cannot be causal"),
        (lambda: spec.Spec(9, 8, stack("mamba")), "belongs in a decoder"),
        (lambda: replace(stack("performer"), positions=spec.Alibi()), "scores no pair"),
        (lambda: replace(stack("lstm"), positions=spec.Rotary()), "this stack has none"),
        (lambda: stack("dot", cross=VARIANTS["window"][0]), "not for cross-attention"),
        (lambda: spec.Spec(9, 8, stack("dot", mixer=attention(pattern=spec.Bottleneck()))), "layer's `cross`"),
        (lambda: spec.Window(4, 2, 1), "not dilated"),
        (lambda: spec.Experts(FORWARD, 2, 3), "3 of 2 experts"),
        (lambda: stack("alibi", mixer=attention(bias_rows=(0, 1, 2, 4))), "bias_rows under 4"),
        (lambda: regard.build(spec.Spec(30, 8, stack("linformer"))).module([[1] * 401]), "401 tokens.* at most 400"),
        (lambda: nn.Padded(attention(), 8, positions=spec.Learned(4))(torch.zeros(1, 5, 8)), "5 tokens.* at most 4"),
        (lambda: nn.Padded(attention(), 8)(torch.zeros(1, 5, 8), torch.ones(1, 5)), "True for visible"),
        (lambda: nn.Padded(attention(), 8)(torch.zeros(5, 8)), r"\[batch, length, 8\]"),
    ],
)
def test_an_impossible_combination_is_refused_with_the_reason(make, reason):
    with pytest.raises(RegardError, match=reason):
        make()
