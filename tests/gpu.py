"""The GPU that tests run on: a real one if REGARD_TEST_GPU is set, and else the CPU behind a pretended `torch.cuda`.

The pretended graph is as strict as a real one. It replays the very operations that it saw, on the same tensors and
with the same Python numbers, and refuses any that would make the host wait. Its tensors are those of `gpu_memory`.
"""

import contextlib
import functools
import inspect
import os
from types import SimpleNamespace

import gpu_memory
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import register_dataclass, tree_leaves

import regard
from regard import ops
from regard.ops.cuda import fused, library
from regard.ops.cuda.device import Gpu
from regard.ops.dispatch import using
from regard.ops.layout import Segments

IS_REAL = bool(os.environ.get("REGARD_TEST_GPU"))
DEVICE = torch.device("cuda", 0) if IS_REAL else gpu_memory.DEVICE
DTYPES = [torch.float32, torch.bfloat16] if IS_REAL else [torch.float32]  # Triton's interpreter has no bfloat16
only_real = pytest.mark.skipif(not IS_REAL, reason="needs a GPU: `make test-gpu`")
only_pretended = pytest.mark.skipif(IS_REAL, reason="watches the pretended GPU")

_WAITS = {"_local_scalar_dense", "nonzero", "lift_fresh", "equal", "masked_select", "_unique2", "bincount"}
register_dataclass(Segments)  # so that its tensors are found among a kernel's arguments


class _Graph(TorchDispatchMode):
    def __init__(self, events):
        super().__init__()
        self.calls, self._events = [], events

    def __torch_dispatch__(self, function, _types, arguments=(), keywords=None):
        name, operands = gpu_memory.name_of(function), gpu_memory.tensors_in(arguments)
        is_masked = name in gpu_memory.INDEXING and torch.bool in [x.dtype for x in gpu_memory.tensors_in(arguments[1])]
        leaves = (keywords or {}).get("device", DEVICE) != DEVICE or any(x.is_cpu and x.dim() for x in operands)
        if name in _WAITS or is_masked or leaves:
            raise RuntimeError(f"{function} is not permitted while capturing")
        return self.note(functools.partial(function, *arguments, **keywords or {}))

    def note(self, call):
        self.calls.append((call, result := call()))
        return result

    def replay(self):
        self._events.append("replay")
        for call, result in self.calls:
            for kept, fresh in zip(tree_leaves(result), tree_leaves(call()), strict=True):
                if kept is not None and kept.data_ptr() != fresh.data_ptr():
                    kept.copy_(fresh)

    def pool(self):
        return 0, 1


def _attention(queries, keys, values, segments, rule, bias, _narrow):
    mixed = ops.attention(queries, keys, values, segments, rule, bias)
    return torch.cat((mixed, torch.full_like(queries[len(mixed) :], torch.nan)))  # padding may hold anything


def _linear(x, weight, *rest):
    return ops.linear(x.to(weight.dtype).float(), weight.float(), *rest)


def _remember(cache, slots, keys, values):
    ops.remember(cache, slots[slots >= 0], keys[slots >= 0], values[slots >= 0])


def _trace(*arguments):
    ops.trace(*(each.numpy() for each in arguments))


# The interpreter takes some tenths of a second for each step, so most tests of the engine have these in its place.
_STAND_INS = {
    "linear": _linear,
    "norm": ops.norm,
    "rotate": ops.rotate,
    "remember": _remember,
    "trace": _trace,
    "attention": _attention,
    "ranking": lambda logits, count: ops.choose(logits, torch.zeros(len(logits), 5), count),
}


def _flash(query, key, value, query_bounds, key_bounds, most_queries, most_keys, *, scale, window_size):
    """What PyTorch documents of `varlen_attn`, which has no kernel for the CPU."""
    assert query.dtype == torch.bfloat16 and query_bounds.dtype == key_bounds.dtype == torch.int32
    assert (query_bounds.diff().max(), key_bounds.diff().max()) == (most_queries, most_keys)
    runs, (left, right) = [], (size if size >= 0 else most_keys + most_queries for size in window_size)
    splits = query_bounds.diff().tolist(), *[key_bounds.diff().tolist()] * 2
    for q, k, v in zip(*map(torch.split, (query, key, value), splits, strict=True), strict=True):
        visible = q.new_ones(len(q), len(k), dtype=torch.bool).tril(right).triu(-left)
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))
        runs.append(torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, scale=scale).transpose(0, 1))
    return torch.cat(runs)


def _called_as(real, pretended):
    def call(*arguments, **keywords):
        inspect.signature(real).bind(*arguments, **keywords)
        return pretended(*arguments, **keywords)

    return call


@contextlib.contextmanager
def pretend(patch, kernels=None):
    """Makes "cuda" usable. Gives the list to which the pretended GPU adds "capture", "replay" and "wait"."""
    events, capturing = [], []
    if IS_REAL:
        yield events
        return
    from torch.nn.attention import varlen

    @contextlib.contextmanager
    def capture(graph, *_):
        events.append("capture")
        capturing.append(graph)
        try:
            with graph:
                yield
        finally:
            capturing.pop()

    def launch(run, *arguments):
        def call():
            with using(None):
                return gpu_memory.on_contents(run, *arguments)

        assert not any(each.is_cpu for each in gpu_memory.tensors_in(arguments))
        with _disable_current_modes():
            return capturing[0].note(call) if capturing else call()

    table = kernels or {name: SimpleNamespace(run=run, trial=lambda *_: ([], [])) for name, run in _STAND_INS.items()}
    table = {
        name: SimpleNamespace(run=functools.partial(launch, each.run), trial=each.trial) for name, each in table.items()
    }
    event = SimpleNamespace(record=lambda: None, synchronize=lambda: events.append("wait"))
    pretended = {
        "device": lambda _: gpu_memory.placing(),
        "stream": lambda _: contextlib.nullcontext(),
        "Stream": lambda _: None,
        "Event": lambda: event,
        "CUDAGraph": lambda: _Graph(events),
        "graph": _called_as(torch.cuda.graph, capture),
        "synchronize": lambda: None,
    }
    patch.setattr("regard.ops.cuda.device.cuda", SimpleNamespace(**pretended))
    patch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    patch.setattr(varlen, "varlen_attn", _called_as(varlen.varlen_attn, _flash))
    patch.setattr(fused, "_kernels", lambda: table)
    patch.setattr(library, "_compiled", library._CHAINS.get)
    patch.setattr("regard.ops.cuda.weights.gc", SimpleNamespace(collect=lambda: 0))
    for module in ("regard.model", "regard.training.trainer", "regard.training.plan"):
        patch.setattr(f"{module}.choose_gpu", lambda device, _: Gpu(DEVICE) if device == "cuda" else None)
    patch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)  # `.data = ` cannot change a class
    patch.setattr(torch.backends.mkldnn, "enabled", False)  # its LSTM is for the host alone
    with gpu_memory.placing():
        yield events


def both(folder):
    """The model on the GPU and on the CPU, in float32."""
    return regard.load(folder, "float32", "cuda"), regard.load(folder, device="cpu", threads=1)
