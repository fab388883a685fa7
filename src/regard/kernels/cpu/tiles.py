"""One generator for the innermost loop of every matrix product, in every number format and instruction set.

A tile computes up to 6 rows by 64 columns of `start + rows @ panel` with all its sums in registers. A panel is
`[depth, 64]` 32-bit words, and a word is one float, two 16-bit numbers, four bytes or eight nibbles along the summed
axis. Each output is summed in the order of that axis, whatever the tile's shape.
"""

import enum
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite import ir

from regard.kernels.cpu import objects
from regard.kernels.cpu.isa import InstructionSet
from regard.kernels.cpu.machine import CACHE_LINE, emit_prefetch
from regard.kernels.cpu.nibbles import emit_bytes
from regard.kernels.cpu.runs import RUN_STEPS
from regard.kernels.cpu.vector import F32, I8, I16, I32, I64, LANES, broadcast, call_intrinsic

TILE_ROWS = 6
PANEL = 64
PANEL_VECTORS = PANEL // LANES
STEP_BYTES = 4 * PANEL  # one word of each of a panel's columns

# A tile's `form` is its number of columns in sixteens, from 1 to PANEL_VECTORS, or one of three full-width forms.
STREAMING = PANEL_VECTORS + 1  # prefetches four lines at each step, not one: see `_Tile.hop`
WISHFUL = PANEL_VECTORS + 2  # `ahead` is a list of the addresses to prefetch, which is `pace` long
LISTED = PANEL_VECTORS + 3  # takes only the `depth` steps that are listed, as 32-bit numbers, at `start_stride`
LISTED_ROWS = 4  # at most
PAGE_BYTES = 4096
PAGE_STEPS = PAGE_BYTES // STEP_BYTES

type Cell = tuple[int, int]  # a row, and a register's worth of columns
type Sums = dict[Cell, Any]


class TileCall(NamedTuple):
    """The arguments of a tile, in order. Strides are in bytes."""

    rows: int
    form: int
    left: Any
    left_stride: Any
    panel: Any
    depth: int
    start: Any
    start_stride: int
    out: Any
    out_stride: int  # always STEP_BYTES for runs
    ahead: Any  # at each step a full-width tile prefetches from here, so that the next weights arrive meanwhile,
    pace: int  # and moves on by so many bytes


class Product(enum.Enum):
    """The number formats of a tile's rows and panel."""

    FLOAT = "float32 by float32"
    WIDENED = "float32 by bfloat16"
    BFLOAT = "bfloat16 by bfloat16"
    SHORT = "int16 by int16"
    BYTE = "int8 by int8"
    RUNS = "int8 by unsigned int8, in `runs`"
    NIBBLE = "int8 by int4"

    @property
    def widens(self) -> bool:
        """Whether a word of the panel goes with two words of a row."""
        return self in (Product.WIDENED, Product.NIBBLE)

    @property
    def of_bytes(self) -> bool:
        return self in (Product.BYTE, Product.RUNS, Product.NIBBLE)

    @property
    def is_whole(self) -> bool:
        return self.of_bytes or self is Product.SHORT

    @property
    def listed_rows(self) -> int:
        """That share a list. One row of bytes has too little arithmetic for the weights that it loads."""
        return LISTED_ROWS if self is Product.BYTE else 1

    def forms(self, transposed: bool) -> tuple[int, ...]:
        """Only those that some kernel calls, since each takes time to compile."""
        if self is Product.RUNS:
            return PANEL_VECTORS, STREAMING
        trains = self in (Product.FLOAT, Product.BFLOAT, Product.SHORT)
        infers = (STREAMING,) if self is Product.SHORT else (STREAMING, LISTED)
        return (*range(1, PANEL_VECTORS + 1), *(WISHFUL,) * trains, *infers * (not transposed))


class _BFloatType(ir.Type):
    """llvmlite has no name for this type of LLVM's."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloatType)

    def __hash__(self) -> int:
        return hash(_BFloatType)


@functools.cache
def tile_address(product: Product, isa: InstructionSet, transposed: bool = False) -> int:
    """If `transposed`, the rows' words of one step lie side by side, and `left_stride` leads to the next step."""
    name = f"tile_{product.name.lower()}{'_transposed' * transposed}"
    return objects.load(name, isa, lambda: tile_module(product, isa, transposed))


def tile_module(product: Product, isa: InstructionSet, transposed: bool = False) -> llvm.ModuleRef:
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * len(TileCall._fields)), objects.ENTRY)
    builder = ir.IRBuilder(function.append_basic_block())
    arguments = dict(zip(TileCall._fields, function.args, strict=True))
    done = function.append_basic_block()
    switch = builder.switch(builder.add(builder.mul(arguments["form"], I64(TILE_ROWS)), arguments["rows"]), done)
    for form in product.forms(transposed):
        for rows in range(1, 1 + (product.listed_rows if form == LISTED else TILE_ROWS)):
            builder.position_at_end(function.append_basic_block())
            switch.add_case(I64(form * TILE_ROWS + rows), builder.block)
            _Tile(builder, arguments, product, isa, form, transposed).emit(rows)
            builder.branch(done)
    ir.IRBuilder(done).ret_void()
    return llvm.parse_assembly(str(module))


class _Tile:
    """Emits the code for one shape."""

    def __init__(
        self,
        builder: Any,
        arguments: dict[str, Any],
        product: Product,
        isa: InstructionSet,
        form: int,
        transposed: bool,
    ) -> None:
        self.builder, self.arguments, self.product, self.isa, self.form = builder, arguments, product, isa, form
        self.words, self.floats = ir.VectorType(I32, isa.lanes), ir.VectorType(F32, isa.lanes)
        self.sums = self.words if product.is_whole else self.floats
        self.shorts, self.transposed = ir.VectorType(I16, 2 * isa.lanes), transposed

    def emit(self, rows: int) -> None:
        """Covers the columns in as few strips as the register file allows."""
        registers, budget = min(self.form, PANEL_VECTORS) * LANES // self.isa.lanes, self.isa.accumulators
        if self.product in (Product.BYTE, Product.NIBBLE) and self.isa.byte_dot in ("pairs", "portable"):
            budget = budget * 2 // 3  # these spend registers on intermediate products
        widest = max(1, budget // rows)
        if rows > 1:  # each column's weights take a register too, as do a row's number and an unfused product
            spare = 1 + (self.product in (Product.SHORT, Product.RUNS))
            widest = min(widest, (self.isa.accumulators * 4 // 3 - spare) // (rows + 1))
        strips = -(-registers // widest)
        for strip in range(strips):
            columns = range(registers * strip // strips, registers * (strip + 1) // strips)
            starts = self.load("start", [(row, column) for row in range(rows) for column in columns])
            if self.product is Product.RUNS:
                self.store(starts)
                self.add_runs(rows, columns)
            else:
                self.store(self.add_steps(starts, rows, columns, I64(0))[0])

    def cell(self, name: str, row: int, column: int) -> Any:
        stride = self.arguments[f"{name}_stride"]
        if (name, self.form) == ("start", LISTED):  # a zero that LLVM cannot see, or it would copy sums at each step
            stride = self.builder.ashr(stride, I64(63))
        if (name, self.product) == ("out", Product.RUNS):  # a constant spares registers
            stride = I64(STEP_BYTES)
        return self.pointer(name, self.sums, (I64(row), stride), (I64(column), I64(4 * self.isa.lanes)))

    def load(self, name: str, cells: Iterable[Cell]) -> Sums:
        return {at: self.builder.load(self.cell(name, *at), align=4) for at in cells}

    def store(self, sums: Sums) -> None:
        for at, value in sums.items():
            self.builder.store(value, self.cell("out", *at), align=4)

    def repeat(self, body: Callable[..., list[Any]], firsts: list[Any], end: Any) -> list[Any]:
        """A loop that gives `body` its own results again, until the first of them has counted to the end."""
        builder = self.builder
        before, loop, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
        builder.branch(loop)
        builder.position_at_end(loop)
        carried = [builder.phi(first.type) for first in firsts]
        laters = body(*carried)
        for phi, first, later in zip(carried, firsts, laters, strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(later, builder.block)
        builder.cbranch(builder.icmp_signed("<", laters[0], end), loop, after)
        builder.position_at_end(after)
        return laters

    def add_steps(self, starts: Sums, rows: int, columns: range, place: Any, run: Any = None) -> tuple[Sums, Any]:
        """Goes through the whole depth, or one run. Returns the sums, and `hop`'s place."""
        builder, offsets = self.builder, [column * 4 * self.isa.lanes for column in columns]

        def add_step(count: Any, place: Any, *carried: Any) -> list[Any]:
            sums = dict(zip(starts, carried, strict=True))
            step = turn = builder.add(builder.mul(run, I64(RUN_STEPS)), count) if run else count
            if self.form == LISTED:
                step = builder.zext(builder.load(self.pointer("start_stride", I32, (turn, I64(4)))), I64)
            for part, weights in enumerate(self.weights(step, columns)):
                for row in range(rows):
                    left = self.left(row, step, builder.add(run, I64(1)) if run else I64(part))
                    for column, right in zip(columns, weights, strict=True):
                        sums[row, column] = self.accumulate(sums[row, column], left, right)
            following = builder.add(count, I64(1))
            if self.form == STREAMING and self.isa.hops:
                place = self.hop(place, offsets, rows)
            else:
                self.prefetch(turn, offsets)
            return [following, place, *sums.values()]

        def add_two_steps(*carried: Any) -> list[Any]:
            return add_step(*add_step(*carried))

        body = add_two_steps if run and rows > 1 else add_step  # a tenth faster for four rows, and slower for one
        end = I64(RUN_STEPS) if run else self.arguments["depth"]
        _, place, *totals = self.repeat(body, [I64(0), place, *starts.values()], end)
        return dict(zip(starts, totals, strict=True)), place

    def add_runs(self, rows: int, columns: range) -> None:
        """The registers hold one run's 16-bit sums, so the 32-bit ones stay in `out`."""
        builder = self.builder

        def add_run(run: Any, place: Any) -> list[Any]:
            first = builder.mul(run, I64(RUN_STEPS))
            words = [builder.bitcast(self.left(row, first, run), self.shorts) for row in range(rows)]
            starts = {(row, column): words[row] for row in range(rows) for column in columns}
            sums, place = self.add_steps(starts, rows, columns, place, run)
            for at, value in sums.items():
                self.store({at: self.add_short_products(self.load("out", [at])[at], value, self.shorts(1))})
            return [builder.add(run, I64(1)), place]

        self.repeat(add_run, [I64(0), I64(0)], builder.udiv(self.arguments["depth"], I64(RUN_STEPS)))

    def prefetch(self, turn: Any, offsets: list[int]) -> None:
        """Each strip fetches the lines that match its own columns, which start at these offsets."""
        if self.form == WISHFUL and 0 in offsets:
            within = self.builder.icmp_signed("<", turn, self.arguments["pace"])
            wish = self.pointer("ahead", I8.as_pointer(), (self.builder.select(within, turn, I64(0)), I64(8)))
            emit_prefetch(self.builder, self.builder.load(wish))
        lines = {STREAMING: STEP_BYTES // CACHE_LINE, PANEL_VECTORS: 1, LISTED: 1}.get(self.form, 0)
        for line in filter(offsets.__contains__, range(0, lines * CACHE_LINE, CACHE_LINE)):
            emit_prefetch(self.builder, self.pointer("ahead", I8, (turn, self.arguments["pace"]), (I64(line), I64(1))))

    def hop(self, place: Any, offsets: list[int], rows: int) -> Any:
        """Prefetches from each page of the next stretch in turn, and returns the place to go on from.

        Intel's own prefetcher follows a stream in each page, so several at once draw a quarter more from memory. It
        heeds only requests for the level-1 cache. With few rows there is time to change page at every line.
        Where the stretch is no whole number of pages, each half of a page is a stream.
        """
        builder, hop = self.builder, CACHE_LINE if rows <= 2 else 2 * CACHE_LINE
        size = builder.mul(self.arguments["depth"], I64(STEP_BYTES))
        is_odd = builder.icmp_signed("!=", builder.urem(self.arguments["depth"], I64(PAGE_STEPS)), I64(0))
        gap = builder.select(is_odd, I64(PAGE_BYTES // 2), I64(PAGE_BYTES))
        back = builder.sub(size, builder.udiv(self.arguments["pace"], I64(STEP_BYTES // hop)))
        for first in range(0, STEP_BYTES, hop):
            for line in filter(offsets.__contains__, range(first, first + hop, CACHE_LINE)):  # each strip has its share
                emit_prefetch(builder, self.pointer("ahead", I8, (place, I64(1)), (I64(line - first), I64(1))), level=1)
            place = builder.add(place, gap)
            place = builder.select(builder.icmp_signed("<", place, size), place, builder.sub(place, back))
        return place

    def pointer(self, name: str, kind: Any, *offsets: tuple[Any, Any]) -> Any:
        address = self.arguments[name]
        for count, size in offsets:
            address = self.builder.add(address, self.builder.mul(count, size))
        return self.builder.inttoptr(address, kind.as_pointer())

    def weights(self, step: Any, columns: range) -> Iterator[list[Any]]:
        """The panel's registers for one step. Widening makes two rounds of them from each load."""
        builder = self.builder
        loaded = [
            builder.load(
                self.pointer("panel", self.words, (step, I64(STEP_BYTES)), (I64(column), I64(4 * self.isa.lanes))),
                align=4,
            )
            for column in columns
        ]
        if self.product.widens:
            yield from map(list, zip(*map(self.widen, loaded), strict=True))
        else:
            yield loaded

    def widen(self, pairs: Any) -> tuple[Any, Any]:
        if self.product is Product.NIBBLE:
            return emit_bytes(self.builder, pairs, 0), emit_bytes(self.builder, pairs, 1)
        return self.builder.shl(pairs, self.words(16)), self.builder.and_(pairs, self.words(-0x10000))

    def left(self, row: int, step: Any, word: Any) -> Any:
        """In every lane, the word that lies so many past a step's first. A row of runs has their starts too."""
        size = 8 if self.product.widens else 4
        strides = self.arguments["left_stride"], I64(size)
        offsets = (I64(row), strides[self.transposed]), (step, strides[not self.transposed]), (word, I64(4))
        return broadcast(self.builder, self.builder.load(self.pointer("left", I32, *offsets), align=4), self.isa.lanes)

    def accumulate(self, total: Any, left: Any, right: Any) -> Any:
        builder, lanes = self.builder, self.isa.lanes
        if self.product.of_bytes:
            return self.add_byte_products(total, left, right)
        if self.product is Product.SHORT:
            return self.add_short_products(total, left, right)
        if self.product is Product.BFLOAT and self.isa.bfloat_dot:
            pairs = [builder.bitcast(word, ir.VectorType(_BFloatType(), 2 * lanes)) for word in (left, right)]
            return call_intrinsic(builder, "llvm.x86.avx512bf16.dpbf16ps.512", self.floats, total, *pairs)
        emulated = self.product is Product.BFLOAT
        for words in zip(self.widen(left), self.widen(right), strict=True) if emulated else [(left, right)]:
            factors = [builder.bitcast(word, self.floats) for word in words]
            total = call_intrinsic(builder, f"llvm.fmuladd.v{lanes}f32", self.floats, *factors, total)
        return total

    def add_short_products(self, total: Any, left: Any, right: Any) -> Any:
        if not self.isa.short_dot:
            return self.add_portably(total, left, right, 16)
        pairs = [self.builder.bitcast(word, self.shorts) for word in (left, right)]
        name = "llvm.x86.avx2.pmadd.wd" if self.isa.lanes == 8 else "llvm.x86.avx512.pmaddw.d.512"
        return self.builder.add(total, call_intrinsic(self.builder, name, self.words, *pairs))

    def add_portably(self, total: Any, left: Any, right: Any, bits: int) -> Any:
        builder, words = self.builder, self.words
        for shift in range(0, 32, bits):
            a, b = (builder.ashr(builder.shl(word, words(shift)), words(32 - bits)) for word in (left, right))
            total = builder.add(total, builder.mul(a, b))
        return total

    def add_byte_products(self, total: Any, left: Any, right: Any) -> Any:
        builder, lanes, words = self.builder, self.isa.lanes, self.words
        if self.isa.byte_dot == "portable":
            return self.add_portably(total, left, right, 8)
        octets, shorts = ir.VectorType(I8, 4 * lanes), self.shorts
        left, right = builder.bitcast(left, octets), builder.bitcast(right, octets)
        if self.isa.byte_dot == "vnni":
            return call_intrinsic(builder, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", words, total, left, right)
        if self.isa.byte_dot == "sdot":
            return call_intrinsic(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", words, total, left, right)
        multiply = "llvm.x86.avx2.pmadd.ub.sw" if lanes == 8 else "llvm.x86.avx512.pmaddubs.w.512"
        if self.product is Product.RUNS:
            return builder.add(total, call_intrinsic(builder, multiply, shorts, right, left))
        return self.add_short_products(total, call_intrinsic(builder, multiply, shorts, left, right), shorts(1))
