"""The instruction sets that kernels are generated for, and which of them this processor has."""

import functools
import os
import platform
from dataclasses import dataclass, replace
from typing import Literal

import llvmlite.binding as llvm

from regard.errors import RegardError

MACHINE = {"amd64": "x86_64", "arm64": "aarch64"}.get(platform.machine().lower(), platform.machine().lower())


@dataclass(frozen=True)
class InstructionSet:
    name: str
    features: tuple[str, ...]  # as LLVM spells them
    lanes: int  # 32-bit words in a register
    accumulators: int  # registers that a tile may fill with sums
    byte_dot: Literal["vnni", "pairs", "sdot", "portable"]
    bfloat_dot: bool = False
    hops: bool = False  # whether memory comes faster from several pages at once than in one stream

    @property
    def unsigned_bytes(self) -> bool:
        """Whether a tile's rows are unsigned bytes, as x86 wants one of its operands to be."""
        return self.byte_dot in ("vnni", "pairs")

    @property
    def saturates(self) -> bool:
        """Whether the products of two neighbouring bytes are summed in 16 bits, which the operands must fit."""
        return self.byte_dot == "pairs"

    @property
    def short_dot(self) -> bool:
        """Whether one instruction multiplies and adds pairs of 16-bit integers."""
        return "avx2" in self.features


_AVX2 = ("avx2", "fma", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

INSTRUCTION_SETS = (  # fastest first
    InstructionSet("avx512-bf16", (*_AVX512, "avx512vnni", "avx512bf16"), 16, 24, "vnni", bfloat_dot=True),
    InstructionSet("avx512-vnni", (*_AVX512, "avx512vnni"), 16, 24, "vnni"),
    InstructionSet("avx512", _AVX512, 16, 24, "pairs"),
    InstructionSet("avx2-vnni", (*_AVX2, "avxvnni"), 8, 12, "vnni"),
    InstructionSet("avx2", _AVX2, 8, 12, "pairs"),
    InstructionSet("neon-dot", ("neon", "dotprod"), 4, 24, "sdot"),
    InstructionSet("neon", ("neon",), 4, 24, "portable"),
    InstructionSet("portable", (), 4, 12, "portable"),
)


@functools.cache
def available() -> tuple[InstructionSet, ...]:
    """The instruction sets that this processor runs, fastest first."""
    try:
        present = {name for name, has in llvm.get_host_cpu_features().items() if has}
    except RuntimeError:  # LLVM cannot ask every operating system
        present = set()
    if MACHINE == "aarch64":
        present |= {"neon", "dotprod"} if platform.system() == "Darwin" else {"neon"}
    is_intel = MACHINE == "x86_64" and "sse4a" not in present  # only AMD has that, and hopping costs it 30%
    return tuple(replace(isa, hops=is_intel) for isa in INSTRUCTION_SETS if present.issuperset(isa.features))


def chosen() -> InstructionSet:
    """The fastest instruction set, or the one that REGARD_ISA names."""
    wanted = os.environ.get("REGARD_ISA", "").lower()
    for isa in available():
        if wanted in ("", isa.name):
            return isa
    names = ", ".join(isa.name for isa in available())
    raise RegardError(f"REGARD_ISA is {wanted!r}, which this processor does not run. Unset it, or use one of: {names}.")
