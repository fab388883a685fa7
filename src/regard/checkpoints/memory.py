"""Refuses to make a model that this computer cannot hold. The system would end the process with no word of why."""

import os

from regard.checkpoints.load import empty_module
from regard.errors import RegardError
from regard.spec import Spec


def check_memory(spec: Spec) -> None:
    needed = sum(parameter.nbytes for parameter in empty_module(spec).parameters())
    if hasattr(os, "sysconf") and needed > (memory := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")):
        raise RegardError(
            f"This model's weights take {needed / 1e9:,.0f} GB, and there are {memory / 1e9:,.0f} GB of memory. "
            "Choose a smaller one. `regard info` describes a model without making it."
        )
