"""A model's matrices, packed once into the panels that the CPU kernels read."""

import functools
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from regard.errors import RegardError
from regard.kernels.cpu import packing
from regard.kernels.cpu.blocks import MAX_INPUTS
from regard.kernels.cpu.formats import BFLOAT, BYTE, FLOAT, GROUP, NIBBLE, Matrix
from regard.kernels.cpu.isa import InstructionSet
from regard.kernels.cpu.kernel import Kernel
from regard.kernels.cpu.memory import Slabs, aligned
from regard.kernels.cpu.runs import RUN_STEPS, UNSIGNED
from regard.kernels.cpu.team import Launch, Program
from regard.kernels.cpu.tiles import PANEL, Product, tile_address
from regard.ops.rounded import Rounded, Rounding, levels_of

Precision = Literal["float32", "bfloat16", "int8", "int4"]

Vector = NDArray[np.float32]

_FORMATS = {  # of the rows, of the weights
    Product.FLOAT: (FLOAT, FLOAT),
    Product.WIDENED: (FLOAT, BFLOAT),
    Product.BFLOAT: (BFLOAT, BFLOAT),
    Product.SHORT: (BFLOAT, BFLOAT),
    Product.BYTE: (BYTE, BYTE),
    Product.RUNS: (BYTE, BYTE),
    Product.NIBBLE: (BYTE, NIBBLE),
}
WHOLE_NUMBERS: dict[Precision, Product] = {"int8": Product.BYTE, "int4": Product.NIBBLE}
MOST_FINELY_PREVIEWED = 1 << 25  # weights, since a preview is a second copy
_WIDE = {Product.WIDENED: Product.FLOAT, Product.NIBBLE: Product.BYTE}


def table_of(tensor: Tensor) -> packing.Table:
    return packing.Table(tensor, tensor.element_size(), *tensor.shape, tensor.stride(0))  # type: ignore[call-arg]


class Weights:
    """Packs each parameter when it is first used, and keeps it.

    `read` gives a parameter's values, which may still be on disk. `tied` are the tables that also serve as
    matrices: those are kept as panels only, and looked up there. They and the `delicate` ones stay in int8 when the
    rest are in int4. `saved` reads a parameter that was stored rounded, which is packed just as it is. It gives None
    if the parameter has changed since. Attention rounds its numbers to `head_bytes` each, and the
    `unrounded` matrices stay in float32. A model `is_peaked` if a few tokens hold most of each prediction.
    `origins` has, for some matrices, the bias that was last added to their inputs.
    """

    def __init__(
        self,
        precision: Precision,
        isa: InstructionSet,
        threads: int,
        read: Callable[[Tensor], Tensor] = Tensor.detach,
        tied: Collection[Tensor] = (),
        delicate: Collection[Tensor] = (),
        saved: Mapping[Tensor, Callable[[], Rounded | None]] | None = None,
        head_bytes: int = 1,
        unrounded: Collection[Tensor] = (),
        is_peaked: bool = True,
        origins: Mapping[Tensor, Tensor] | None = None,
    ) -> None:
        self.precision, self.isa, self.threads, self.head_bytes = precision, isa, threads, head_bytes
        self.read, self._tied, self._unrounded, self._slabs = read, set(tied), set(unrounded), Slabs()
        self._delicate, self._saved = {*tied, *delicate}, saved if saved and precision in WHOLE_NUMBERS else {}
        self._matrices: dict[tuple[Tensor, bool, bool], Matrix] = {}
        self._is_peaked, self._origins = is_peaked, origins or {}
        self._previews: dict[tuple[Tensor, Product], Matrix] = {}
        self.lock = (
            threading.RLock()
        )  # for running the module, which packs and compiles as it goes. A replay needs none
        self._tables: dict[Tensor, packing.Table] = {}

    def run(self, kernel: Kernel, call: tuple[Any, ...]) -> None:
        Program([Launch.of(kernel, self.isa, call)], self.threads).run()

    def is_tied(self, table: Tensor) -> bool:
        return table in self._tied or (table in self._saved and table in self._delicate)

    def table(self, parameter: Tensor) -> packing.Table:
        if parameter not in self._tables:
            self._tables[parameter] = table_of(self._values(parameter))
        return self._tables[parameter]

    def matrix(self, parameter: Tensor, gated: bool = False, rectified: bool = False) -> Matrix:
        if (parameter, gated, rectified) not in self._matrices:
            is_delicate = parameter in self._delicate
            precision = "int8" if self.precision == "int4" and is_delicate else self.precision
            precision = "float32" if parameter in self._unrounded else precision
            saved = self._saved[parameter]() if parameter in self._saved else None
            if saved and saved.rectified == rectified and not (is_delicate and saved.rounding == "int4"):
                matrix = self._pack_rounded(saved, gated)
            else:
                values = self._values(parameter)
                is_exact = precision not in WHOLE_NUMBERS and _is_bfloat(values)
                origin = self._origins.get(parameter) if precision in WHOLE_NUMBERS else None
                product = self._product(precision, is_exact)
                matrix = self._pack(values, product, gated, rectified, centred=not is_exact, origin=origin)
            self._matrices[parameter, gated, rectified] = matrix
        return self._matrices[parameter, gated, rectified]

    def rounded(self, weight: Tensor, rounding: Rounding, rectified: bool, typical: Vector | None = None) -> Rounded:
        """What packing makes of a matrix. The `typical` size of each input, if known, shares the error out better."""
        matrix, rows = self._pack(weight, WHOLE_NUMBERS[rounding], False, rectified, typical), len(weight)
        words = matrix.panels.view(np.int32).reshape(matrix.panel_count, -1, PANEL).transpose(0, 2, 1)
        lines = np.ascontiguousarray(words).reshape(matrix.panel_count * PANEL, -1)[:rows]
        if matrix.in_runs:
            runs = (lines ^ UNSIGNED).view(np.int8).reshape(rows, -1, RUN_STEPS, 2, 2)
            lines = runs.transpose(0, 4, 2, 1, 3).reshape(rows, -1)  # as `place_of` says
        levels = levels_of(lines.view(np.uint8)) if rounding == "int4" else lines.view(np.int8)
        return Rounded(rounding, matrix.inputs, rectified, levels, matrix.scales[:rows], matrix.centre, matrix.balance)

    def preview(self, parameter: Tensor, rough: bool) -> Matrix | None:
        """A vocabulary in int8 if `rough`, and else in int16, where that is enough faster to be worth a first look."""
        if self.precision in WHOLE_NUMBERS or self.isa.byte_dot == "portable":
            return None
        is_paired = self.precision == "bfloat16" and self.isa.bfloat_dot  # which is as fast as int16
        pays = self.isa.short_dot and not is_paired and parameter.numel() <= MOST_FINELY_PREVIEWED
        if not (rough or (pays and self._is_peaked)):  # the tokens that are not redone leave their errors in the sum
            return None
        key = parameter, Product.BYTE if rough else Product.SHORT
        if key not in self._previews:
            self._previews[key] = self._pack(self._values(parameter), key[1], False, False)
        return self._previews[key]

    def _values(self, parameter: Tensor) -> Tensor:
        values = self.read(parameter)
        if values.dtype == torch.bfloat16:
            return values.contiguous()
        return torch.from_numpy(np.ascontiguousarray(values.numpy(), np.float32))  # torch's copy hangs after a fork

    def _product(self, precision: Precision, exact_in_bfloat: bool) -> Product:
        if precision in WHOLE_NUMBERS:
            return WHOLE_NUMBERS[precision]
        if precision == "bfloat16":
            return Product.BFLOAT if self.isa.bfloat_dot else Product.WIDENED
        # Many checkpoints were trained in bfloat16. Keeping them so loses nothing and halves the traffic.
        return Product.WIDENED if exact_in_bfloat else Product.FLOAT

    def _pack(
        self,
        weight: Tensor,
        product: Product,
        gated: bool,
        rectified: bool,
        typical: Vector | None = None,
        centred: bool = True,
        origin: Tensor | None = None,
    ) -> Matrix:
        rows, inputs = weight.shape
        matrix = self._empty(product, rows, inputs, gated, rectified)
        if origin is not None:
            matrix = matrix._replace(origin=aligned(np.pad(self.read(origin).numpy(), (0, -inputs % GROUP))))
        if centred:  # bfloat16 values would not survive the subtraction
            matrix.centre[:], spread = self._moments(weight, matrix.padded_inputs)
            if typical is not None:
                effect = spread[:inputs] * typical
                spread[:inputs] /= (effect / (effect.mean() + 1e-30) + 0.01) ** 0.25
            matrix.balance[:] = spread if rectified else spread * _signs()[: matrix.padded_inputs]
        self.run(
            packing.pack, packing.PackCall(table_of(weight), column_order(rows, gated), 1 / matrix.balance, matrix)
        )
        return matrix

    def _pack_rounded(self, saved: Rounded, gated: bool) -> Matrix:
        rows, levels = len(saved.levels), torch.from_numpy(np.ascontiguousarray(saved.levels))
        matrix = self._empty(WHOLE_NUMBERS[saved.rounding], rows, saved.inputs, gated, saved.rectified)
        order = column_order(rows, gated)
        matrix.scales[:], matrix.centre[:], matrix.balance[:] = saved.scales[order], saved.centre, saved.balance
        self.run(packing.pack, packing.PackCall(table_of(levels), order, None, matrix))
        return matrix

    def _empty(self, product: Product, rows: int, inputs: int, gated: bool, rectified: bool) -> Matrix:
        if inputs > MAX_INPUTS:
            raise RegardError(f"A layer has {inputs:,} inputs, and the CPU kernels take at most {MAX_INPUTS:,}.")
        in_runs = product is Product.BYTE and self.isa.saturates and not rectified  # a ReLU's reader skips steps
        product = Product.RUNS if in_runs else product
        row_format, weight_format = _FORMATS[product]
        columns, padded = len(column_order(rows, gated)), inputs + -inputs % GROUP
        middle = 64 if self.isa.saturates and product is Product.NIBBLE else 128  # nibbles have no room to give
        return Matrix(
            panels=self._slabs.take(columns * padded * row_format >> product.widens).reshape(columns // PANEL, -1),
            panel_count=columns // PANEL,
            inputs=inputs,
            padded_inputs=padded,
            outputs=rows // 2 if gated else rows,
            gated=gated,
            rectified=rectified,
            listed_rows=product.listed_rows,
            weight_format=weight_format,
            row_format=row_format,
            whole=product.is_whole,
            tile=tile_address(product, self.isa),
            wide_tile=tile_address(_WIDE[product], self.isa) if product.widens else 0,
            hops=self.isa.hops,
            byte_zero=middle if self.isa.unsigned_bytes and not (rectified or in_runs) else 0,
            byte_peak=2 * middle - 1 if self.isa.unsigned_bytes and rectified else middle - 1,
            saturates=self.isa.saturates,
            in_runs=in_runs,
            starts=aligned(np.zeros(columns, np.float32)),
            scales=aligned(np.zeros(columns, np.float32)),
            offsets=aligned(np.zeros(columns, np.float32)),
            origin=_zeros(),
            centre=aligned(np.zeros(padded, np.float32)),
            balance=aligned(np.ones(padded, np.float32)),
        )

    def _moments(self, weight: Tensor, padded: int) -> tuple[Vector, Vector]:
        """Each column's mean, and its spread. `kernels.cpu.formats` says what they are for."""
        sums, squares = np.zeros((2, padded), np.float32)
        self.run(packing.moments, packing.MomentsCall(table_of(weight), sums, squares))
        centre = sums / len(weight)
        spread = np.sqrt(np.maximum(squares / len(weight) - centre**2, 0))
        spread = np.maximum(spread, 1e-3 * spread.mean() + 1e-12)  # a constant column has none to divide by
        return centre.astype(np.float32), spread


def column_order(rows: int, gated: bool) -> NDArray[np.int64]:
    """The weight's row for each packed column, or -1 for padding. Gates lie beside the values that they gate."""
    halves = np.arange(rows).reshape(2 if gated else 1, -1)
    width = PANEL // len(halves)
    padded = np.pad(halves, ((0, 0), (0, -halves.shape[1] % width)), constant_values=-1)
    return padded.reshape(len(halves), -1, width).transpose(1, 0, 2).flatten()


def _is_bfloat(weight: Tensor) -> bool:
    if weight.dtype == torch.bfloat16:
        return True
    low_halves = weight.numpy().view(np.uint16)[:, ::2]
    return not (low_halves[0].any() or low_halves.any())


@functools.cache
def _zeros() -> Vector:
    """One origin for all matrices that have none of their own, so that it stays in the cache."""
    return aligned(np.zeros(MAX_INPUTS, np.float32))


@functools.cache
def _signs() -> Vector:
    return np.random.RandomState(0).choice(np.array([-1, 1], np.float32), MAX_INPUTS)  # this generator never changes
