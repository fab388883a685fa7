"""The storage behind the pages: keys and values by slot, and the links that chain slots into sequences.

Each slot names the slot of the token before it, so a sequence is just its last slot. A beam forks, and a wrong
guess is taken back, without copying anything.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regard import ops
from regard.kernels.cpu.heads import rounded_bytes
from regard.kernels.cpu.memory import allocate
from regard.nn.attention import Attention
from regard.nn.mixer import Mixer
from regard.ops.cpu.attention import has_attention_kernel
from regard.ops.cuda.device import Gpu
from regard.ops.tape import Array, Input
from regard.ops.weights import WHOLE_NUMBERS, Precision

_FIRST_BYTES = 256 << 20  # reserved, not touched; room to spare keeps regrowth, and so re-recording, rare
_FIRST_GPU_BYTES = 16 << 20  # where all that is reserved is taken


class Form(NamedTuple):
    """Of one slot of one layer."""

    shape: tuple[int, int, int]
    dtype: torch.dtype

    @classmethod
    def of(cls, layer: Attention, dtype: torch.dtype) -> Form:
        return cls((2, layer.kv_heads, layer.head_size), dtype)

    @classmethod
    def on_cpu(cls, layer: Attention, precision: Precision, head_bytes: int) -> Form:
        heads, size = layer.kv_heads, layer.head_size
        may_round = layer.has_opaque_cache and not layer.rule.euclidean
        if precision in WHOLE_NUMBERS and may_round and has_attention_kernel(layer.heads, heads, size, layer.rule):
            return cls((2, heads, rounded_bytes(size, head_bytes)), torch.int8)
        return cls.of(layer, torch.float32 if head_bytes == 4 else torch.bfloat16)

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * self.dtype.itemsize


class Cache:
    _first_bytes = _FIRST_BYTES

    def __init__(self, forms: Mapping[Attention, Form]) -> None:
        self._forms, self.slot_bytes = forms, sum(form.size for form in forms.values())
        spans = [layer.span or math.inf for layer in forms]
        self.span = max(spans, default=0)  # how many of a sequence's latest tokens are ever read
        self._capacity = max(64, min(1 << 16, self._first_bytes // max(1, self.slot_bytes)))
        self.layers: dict[torch.nn.Module, Tensor] = {layer: self._storage(form) for layer, form in forms.items()}
        self._key_room = 4 * self._capacity
        self.links, self._key_slots = self._integers(self._capacity), self._integers(self._key_room)

    def _storage(self, form: Form) -> Tensor:
        buffer = allocate(self._capacity * form.size)
        return torch.from_numpy(buffer).view(form.dtype).view(self._capacity, *form.shape)

    def _integers(self, count: int) -> Tensor:
        return torch.from_numpy(np.zeros(count, np.int64))

    def _holding(self, old: Tensor, new: Tensor) -> Tensor:
        kept = old.view(torch.uint8).numpy()
        new.view(torch.uint8).numpy()[: len(kept)] = kept  # torch's copy hangs after a fork
        return new

    @functools.cached_property
    def _link_array(self) -> Array:
        """A step leaves PyTorch's code cold, and even taking this view would then cost 1% of the next."""
        return self.links.numpy()

    def link(self, slots: Input, previous: Input) -> None:
        self._link_array[slots] = previous

    def reserve(self, slots: int, keys: int) -> bool:
        """Makes room for so many slots, and for a step that sees so many keys. Says whether anything moved."""
        if slots <= self._capacity and keys <= self._key_room:
            return False
        if keys > self._key_room:
            self._key_room = 2 * keys
            self._key_slots = self._integers(self._key_room)
        if slots > self._capacity:
            self._capacity = max(slots, 2 * self._capacity)
            self.links = self._holding(self.links, self._integers(self._capacity))
            vars(self).pop("_link_array", None)
            for layer, form in self._forms.items():  # a layer at a time, so that the whole is never held twice
                self.layers[layer] = self._holding(self.layers[layer], self._storage(form))
        return True

    def segments(self, table: Tensor, last_slots: Tensor) -> ops.Segments:
        return ops.trace(table, last_slots, self.links, self._key_slots)


class GpuCache(Cache):
    _first_bytes = _FIRST_GPU_BYTES

    def __init__(self, layers: Sequence[Attention], dtype: torch.dtype, gpu: Gpu) -> None:
        self._gpu = gpu
        super().__init__({layer: Form.of(layer, dtype) for layer in layers})

    def _storage(self, form: Form) -> Tensor:
        return torch.zeros(self._capacity, *form.shape, dtype=form.dtype, device=self._gpu.device)

    def _integers(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int64, device=self._gpu.device)

    def _holding(self, old: Tensor, new: Tensor) -> Tensor:
        new[: len(old)] = old
        return new

    def link(self, slots: Input, previous: Input) -> None:
        places, links = self._gpu.send(np.array((slots, previous), np.int64))
        self.links.index_copy_(0, places, links)


class StateStore:
    """The states of recurrent mixers, by slot. Slot 0 is never written: it holds the zeros that all start from."""

    def __init__(self, layers: Sequence[Mixer], device: torch.device | None = None) -> None:
        self.slot_bytes = 4 * sum(layer.state_size for layer in layers)
        self.layers: dict[torch.nn.Module, Tensor] = {
            layer: torch.zeros(1, layer.state_size, device=device) for layer in layers
        }

    def reserve(self, slots: int) -> None:
        for layer, old in self.layers.items():
            if slots > len(old):
                self.layers[layer] = torch.cat((old, old.new_zeros(max(slots - len(old), len(old) // 2), old.shape[1])))
