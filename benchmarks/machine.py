"""Facts about the machine and the installed engines."""

import os
import platform
from importlib import metadata
from pathlib import Path

_PACKAGES = (
    "regard",
    "torch",
    "numba",
    "transformers",
    "ctranslate2",
    "llama-cpp-python",
    "onnxruntime",
    "openvino",
    "nncf",
)


def proc_field(file: str, name: str) -> str:
    """Read the first `name: value` line of a file under /proc; empty where there is none."""
    path = Path("/proc", file)
    for line in path.read_text().splitlines() if path.exists() else ():
        key, _, value = line.partition(":")
        if key.strip() == name:
            return value.strip()
    return ""


def cores() -> int:
    return os.process_cpu_count() or 1


def instruction_sets() -> list[str]:
    return [flag for flag in proc_field("cpuinfo", "flags").split() if flag.startswith(("avx", "amx"))]


def describe() -> dict[str, str]:
    return {
        "processor": proc_field("cpuinfo", "model name") or platform.machine(),
        "family": proc_field("cpuinfo", "cpu family"),
        "cores": str(cores()),
        "instruction_sets": " ".join(instruction_sets()),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }


def versions() -> dict[str, str]:
    return {name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)}
