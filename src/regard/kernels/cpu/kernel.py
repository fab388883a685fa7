"""What a kernel is: a Numba function of one named tuple of arguments, run by every thread of a team."""

import ctypes
import functools
import operator
import struct
import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import llvmlite.binding as llvm
import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from regard.kernels.cpu import objects
from regard.kernels.cpu.isa import InstructionSet
from regard.kernels.cpu.pipeline import OnlyIR
from regard.kernels.cpu.vector import I64

# Typed pointers inside a kernel. The caller passes a tensor, an array, an address or None for each.
Floats = Annotated[Any, types.CPointer(types.float32)]
Ints = Annotated[Any, types.CPointer(types.int64)]
Bytes = Annotated[Any, types.CPointer(types.uint8)]
# A field that is compiled in: each of its values gets its own code, with loops unrolled and branches gone.
Fixed = Annotated[int, types.int64, "fixed"]

_WORD, _DOUBLE = struct.Struct("q"), struct.Struct("d")
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "pipeline_class": OnlyIR}


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """A piece of a kernel: compiled into each kernel that calls it."""
    return typing.cast(Function, numba.njit(forceinline=True, no_cfunc_wrapper=True, **_OPTIONS)(function))


class Kernel:
    """Decorates `def name(call: SomeNamedTuple, worker: Ints)`. Compiled on first use."""

    def __init__(self, function: Callable[[Any, Any], None]) -> None:
        self._name, self._body = function.__name__, inline(function)
        self._call_type = typing.get_type_hints(function)["call"]
        self._fixed = list(_fixed_paths(self._call_type))
        self._addresses: dict[tuple[Any, ...], int] = {}

    def address(self, isa: InstructionSet, call: tuple[Any, ...] = ()) -> int:
        """Of the code for calls that have the same `Fixed` fields as this one."""
        key = isa.name, *(functools.reduce(operator.getitem, path, call) for path in self._fixed)
        if key not in self._addresses:
            constants = dict(zip(self._fixed, map(int, key[1:]), strict=True))  # type: ignore[arg-type]
            generate = functools.partial(_standalone, self._body, _numba_type(self._call_type), constants)
            self._addresses[key] = objects.load("-".join([self._name, *map(str, constants.values())]), isa, generate)
        return self._addresses[key]

    def callable(self, isa: InstructionSet) -> Callable[[int, int], None]:
        """The kernel as a function of two addresses, which releases the GIL."""
        return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(self.address(isa))


def _fixed_paths(call_type: Any) -> Iterator[tuple[int, ...]]:
    for index, hint in enumerate(call_type.__annotations__.values()):
        if hint is Fixed:
            yield (index,)
        elif hasattr(hint, "_fields"):
            yield from ((index, *path) for path in _fixed_paths(hint))


def _standalone(body: Any, call_type: Any, constants: dict[tuple[int, ...], int]) -> llvm.ModuleRef:
    """Numba's IR for a kernel, cut down to one C function that needs nothing of Numba to run."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        call = values[0]
        for path, value in constants.items():
            call = builder.insert_value(call, I64(value), list(path))
        return call

    with_constants = intrinsic(lambda _, call: (call(call), emit))

    def entry(call: Any, worker: Any) -> None:
        body(with_constants(call[0]), worker)

    signature = types.void(types.CPointer(call_type), _numba_type(Ints))
    compiled = numba.cfunc(signature, **_OPTIONS)(entry)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name == compiled.native_name:
            symbol.name = objects.ENTRY
        elif not symbol.is_declaration:
            symbol.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    machine = llvm.Target.from_triple(module.triple).create_target_machine()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    if any(symbol.name.startswith(("numba_", "Py", "NRT")) for symbol in module.functions):
        raise TypeError(f"the kernel {body.__name__} can raise or allocate, which needs the Python runtime")
    return module


def _numba_type(hint: Any) -> Any:
    if typing.get_origin(hint) is Annotated:
        return hint.__metadata__[0]
    if issubclass(hint, tuple):
        fields = typing.get_type_hints(hint, include_extras=True).values()
        return types.BaseTuple.from_types([_numba_type(field) for field in fields], hint)
    return types.float64 if hint is float else types.int64


def words(call: tuple[Any, ...]) -> list[int]:
    """A call's fields as the 64-bit words that the kernel reads."""
    fields = []
    for hint, value in zip(type(call).__annotations__.values(), call, strict=True):
        if hint is float:
            fields.append(_WORD.unpack(_DOUBLE.pack(value))[0])
        elif isinstance(value, int) or value is None:
            fields.append(value or 0)
        elif isinstance(value, tuple):
            fields += words(value)
        elif hasattr(value, "data_ptr"):
            fields.append(value.data_ptr())
        else:
            fields.append(value.ctypes.data if isinstance(value, np.ndarray) else int(value))
    return fields
