import functools
import os
import signal

if not os.environ.get("REGARD_TEST_GPU"):  # both are read on import, by PyTorch and by Triton
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):  # as torchrun's do, they share the cores out
    os.environ |= {"LOCAL_WORLD_SIZE": workers, "OMP_NUM_THREADS": "1"}

import pytest
import tiny
import transformers
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and some tests send it
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """For the name of a tiny model: the transformers original, and the folder that it was saved to."""

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        return tiny.save(name, folder), folder

    return make
