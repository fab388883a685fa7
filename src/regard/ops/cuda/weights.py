"""A model's weights on a GPU, and the module that runs on them."""

import contextlib
import copy
import gc
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from regard.ops.cuda.device import Gpu
from regard.ops.cuda.trials import Trials


class GpuWeights:
    """`read` gives a parameter's values, which go from the disk to the device one parameter at a time.

    `head_bytes` and `unrounded` are as in the CPU's `Weights`.
    """

    def __init__(
        self, gpu: Gpu, precision: str, read: Callable[[Tensor], Tensor], head_bytes: int, unrounded: Collection[Tensor]
    ) -> None:
        self.gpu, self._read, self._unrounded = gpu, read, set(unrounded)
        self.attention_dtype = torch.float32 if head_bytes == 4 else torch.bfloat16
        self.dtype = torch.float32 if precision == "float32" else torch.bfloat16
        self.trials = Trials(gpu.device, self.dtype)
        self._parameters: dict[Tensor, Parameter] = {}

    @contextlib.contextmanager
    def working(self, remedy: str = "Use shorter inputs or fewer beams") -> Iterator[None]:
        narrower = ", the precision bfloat16" if self.dtype == torch.float32 else ""
        with self.gpu.working(f"{remedy}{narrower}, or the device 'cpu'."), torch.no_grad():
            yield

    def twin[AnyModule: Module](self, module: AnyModule, matrices: Collection[Tensor]) -> AnyModule:
        """The same layers and hooks, around tensors on the device. Only the matrices are rounded."""
        gc.collect()  # an earlier engine's cache and graphs may be waiting for it

        def placed(parameter: Tensor) -> Parameter:
            if parameter not in self._parameters:
                is_rounded = parameter in matrices and parameter not in self._unrounded
                values = self._read(parameter).to(self.dtype if is_rounded else torch.float32)
                self._parameters[parameter] = Parameter(values.to(self.gpu.device).contiguous(), requires_grad=False)
            return self._parameters[parameter]

        twins: dict[Module, Module] = {part: copy.copy(part) for part in module.modules()}
        with self.working("The weights do not fit. Use a smaller model"):
            for part, twin in twins.items():
                twin._modules = {name: each if each is None else twins[each] for name, each in part._modules.items()}
                twin._parameters = {name: x if x is None else placed(x) for name, x in part._parameters.items()}
                twin._buffers = {name: x if x is None else x.to(self.gpu.device) for name, x in part._buffers.items()}
        return twins[module]  # type: ignore[return-value]
