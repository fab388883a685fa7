"""Running sums of what heads attend to and of how large activations are. Their size does not depend on the corpus."""

from dataclasses import dataclass

import torch
from torch import Tensor

from regard import nn, ops
from regard.inspect.attended import Attended
from regard.inspect.probe import Example, Probe
from regard.inspect.sites import Place

FEWEST_KEYS = 4  # with fewer to choose from, any head looks uniform or parked
RUN, RUNS = 40, 2  # of the random tokens that reveal a head's role


class HeadSums:
    """For the heads of one layer."""

    def __init__(self, heads: int, head_size: int) -> None:
        self.rows, self._tokens, self._greatest_entropy = 0, 0, 0.0
        self._entropy, self._first = torch.zeros(2, heads, dtype=torch.float64).unbind()
        self._overlap = torch.zeros(heads, heads, dtype=torch.float64)
        self._moments = torch.zeros(heads, head_size, head_size, dtype=torch.float64)

    def add(self, attended: Attended) -> None:
        mixed = attended.mixed.transpose(0, 1).double()
        self._moments += mixed.mT @ mixed
        self._tokens += mixed.shape[1]
        for run, weights in attended.in_runs():
            rows, keys = weights.shape[1:]
            visible = attended.rule.mask(torch.arange(run.start, run.stop), keys)
            seen = torch.full((rows,), keys) if visible is None else visible.sum(1)
            judged = (seen >= FEWEST_KEYS) if seen.min() < FEWEST_KEYS else slice(None)
            weights, seen = weights[:, judged], seen[judged]
            self.rows += len(seen)
            self._greatest_entropy += float(seen.log().sum())
            self._entropy -= (weights * weights.clamp(min=1e-30).log()).sum((1, 2))
            self._first += weights[:, :, 0].sum(1)
            # Heads that rest on an end of the text, or spread evenly, are alike in that alone. Compare the rest.
            middle = slice(1, None if attended.rule.causal else -1)
            inner, count = weights[:, :, middle], seen - 2 if visible is None else visible[judged, middle].sum(1)
            flat, evenly = inner.flatten(1), inner.sum(2) / count.sqrt()
            self._overlap += flat @ flat.T - evenly @ evenly.T

    @property
    def entropy(self) -> Tensor:
        """As a share of that of uniform attention."""
        return self._entropy / self._greatest_entropy

    @property
    def first(self) -> Tensor:
        return self._first / self.rows

    @property
    def likeness(self) -> Tensor:
        """`[heads, heads]`: the correlation of two heads' weights. A head with no pattern is like none."""
        spread = self._overlap.diagonal()
        spread = spread.where(spread > 1e-4 * self.rows, torch.inf).sqrt()
        return self._overlap / spread / spread[:, None]

    def output(self, columns: Tensor) -> Tensor:
        """The root mean square length of what each head adds to a token, given the output projection's columns."""
        columns = columns.view(*self._moments.shape[:2], -1)
        return ((self._moments * (columns @ columns.mT)).sum((1, 2)).clamp(min=0) / self._tokens).sqrt()


def output_columns(probe: Probe, layer: torch.nn.Module) -> Tensor | None:
    """A layer's output projection as it is deployed, read by sending each unit vector through it."""
    out = getattr(layer, "out", None)
    if not isinstance(out, nn.Linear):
        return None
    with probe.kernels():
        return ops.linear(torch.eye(out.weight.shape[1]), out.weight)


@dataclass
class StateSums:
    """For the output of one block."""

    tokens: int = 0
    total_size: float = 0.0
    total_typical: float = 0.0
    peak: float = 0.0
    channel: int = 0

    def add(self, states: Tensor) -> None:
        """Medians, since the few outliers are what these are compared with."""
        sizes = states.abs()
        self.tokens += len(states)
        self.total_size += len(states) * float(states.double().norm(dim=1).median())
        self.total_typical += len(states) * float(sizes[:: -(-len(states) // 64)].median())
        peak, channel = sizes.amax(0).max(0)
        if peak > self.peak:
            self.peak, self.channel = float(peak), int(channel)


def on_repeats(probe: Probe) -> dict[Place, list[Attended]]:
    """Attention on runs of random tokens that repeat once (Olsson et al., 2022), where meaning cannot mislead."""
    runtime, generator = probe.runtime, torch.Generator().manual_seed(0)
    tokenizer, spec = runtime.optional_tokenizer, probe.module.spec
    if any(stack.inputs for stack in (spec.encoder, spec.decoder) if stack):
        return {}
    control = set(tokenizer.control_tokens.values() if tokenizer else ())
    shuffled = torch.randperm(spec.vocabulary, generator=generator)[: RUN * RUNS + len(control)].tolist()
    tokens = [token for token in shuffled if token not in control]
    context = min(stack.context for stack in (spec.encoder, spec.decoder) if stack)
    length = min(RUN, (context - 1) // 2, len(tokens) // RUNS)
    if length < FEWEST_KEYS:
        return {}
    start = (tokenizer.frame[0] if tokenizer else [])[:1] or [runtime.usage.start_token or 0]
    runs = [start + 2 * tokens[run * length : (run + 1) * length] for run in range(RUNS)]
    return probe.run([Example(run, run if spec.kind == "encoder-decoder" else None) for run in runs]).attention


def roles(repeats: list[Attended]) -> dict[str, Tensor]:
    """How much each head attends to the previous token, to the same token earlier, and to the one after that."""
    weights = torch.stack([attended.weights() for attended in repeats]).mean(0)
    length = weights.shape[1] // 2
    distances = {"previous": 1, "duplicate": length, "induction": length - 1}
    return {role: weights.diagonal(-distance, 1, 2)[:, 1 - length :].mean(1) for role, distance in distances.items()}
