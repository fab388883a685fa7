"""A model inside somebody else's program: threads, forks, interrupts, odd machines and odd input."""

import concurrent.futures
import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import regard
from regard import RegardError
from regard.engine import runner
from regard.kernels.cpu import team
from regard.ops import tape

OPTIONS = {"max_tokens": 30, "beams": 2, "logprobs": True}


def test_many_threads_get_the_answers_that_one_gets(saved):
    models = [regard.load(saved(name)[1], "int8") for name in ("t5", "llama")]
    work = [(model, prompt) for prompt in tiny.token_lists(6, 40) for model in models]

    def answer(pair):
        model, prompt = pair
        return (
            model.generate(prompt, **OPTIONS),
            model.embed(str(prompt)).tolist(),
            "".join(model.stream(prompt, max_tokens=9)),
        )

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(answer, work)) == list(map(answer, work))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_child_forked_mid_step_works_and_leaves_the_parent_whole(saved):
    model, prompts, stop = regard.load(saved("llama")[1]), tiny.token_lists(7, 9, 60), threading.Event()
    expected, context = model.generate(prompts, **OPTIONS), multiprocessing.get_context("fork")

    def keep_busy():
        while not stop.is_set():
            assert model.generate(prompts, **OPTIONS) == expected

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_busy)
        try:
            for _ in range(4):
                child = context.Process(
                    target=lambda: os._exit(model.generate(prompts[::-1], **OPTIONS) != expected[::-1])
                )
                child.start()
                child.join(60)
                child.kill()
                assert child.exitcode == 0
        finally:
            stop.set()
        busy.result()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["google/flan-t5-small", "openai-community/gpt2"])
def test_a_model_can_be_first_used_in_a_child_of_a_process_that_used_torch(name):
    torch.ones(1 << 20).sum()  # starts PyTorch's threads, which a child must then do without
    expected, model = regard.load(name, "int8").generate("Hello", max_tokens=3), regard.load(name, "int8")
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(model.generate("Hello", max_tokens=3) != expected)
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_a_long_pass_returns_to_python_after_each_kernel(saved, monkeypatch):
    model, programs, run = regard.load(saved("gpt2")[1]), [], team.Program.run
    expected = model.score("one two three")
    monkeypatch.setattr(tape, "LONG_PASS", 0)
    monkeypatch.setattr(team.Program, "run", lambda *arguments: programs.append(run(*arguments)))
    assert model.score("one two three") == expected and len(programs) > 10


def test_an_interrupted_step_harms_neither_other_requests_nor_later_ones(saved, monkeypatch):
    model, prompts = regard.load(saved("t5")[1]), tiny.token_lists(8, 5)
    expected, text = model.generate(prompts, **OPTIONS), model.generate([9], min_tokens=40, max_tokens=40).text
    stream = model.stream([9], min_tokens=40, max_tokens=40)
    first = next(stream)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner.Runner, "decode", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        model.generate(prompts, **OPTIONS)
    assert first + "".join(stream) == text
    assert model.generate(prompts, **OPTIONS) == expected


def test_workers_fall_asleep_when_idle(saved):
    regard.load(saved("llama")[1], threads=3).generate([5], max_tokens=3)
    workers = [thread.ident for thread in threading.enumerate() if thread.name == "regard-worker"]
    for _ in range(1000):
        if all(sys._current_frames()[worker].f_code.co_name == "wait" for worker in workers):
            break
        time.sleep(0.01)
    assert len(workers) >= 2 and all(sys._current_frames()[worker].f_code.co_name == "wait" for worker in workers)


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({"cpu.max": "150000 100000\n"}, 1),
        ({"cpu.max": "20000 100000\n"}, 1),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
        ({"cpu.max": "6400000 100000\n"}, None),
    ],
)
def test_threads_follow_the_quota(tmp_path, monkeypatch, files, limit):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    assert team.default_threads(tmp_path) == (limit or 8)


NORM = """
import torch
from regard.kernels.cpu import isa
from regard.ops import cpu, tape, weights
backend = cpu.CpuBackend(tape.Tape(weights.Weights("float32", isa.chosen(), 2)))
print(backend.norm(torch.tensor([[3.0, -3.0]]), torch.ones(2), None, 0.0, False).tolist())
"""


def test_the_kernel_cache_can_be_shared_damaged_or_unwritable(tmp_path):
    def compiles(folder, processes=1):
        command, environment = [sys.executable, "-c", NORM], os.environ | {"REGARD_CACHE": str(folder)}
        running = [
            subprocess.Popen(command, env=environment, text=True, stdout=-1, stderr=-1) for _ in range(processes)
        ]
        results = [process.communicate() for process in running]
        assert all(out == "[[1.0, -1.0]]\n" for out, _ in results)
        return any("Compiling kernels" in errors for _, errors in results)

    assert compiles(tmp_path, processes=2) and not compiles(tmp_path)
    os.truncate(next(tmp_path.rglob("norm.o")), 500)
    assert compiles(tmp_path)
    (tmp_path / "file").touch()
    assert compiles(tmp_path / "file" / "cache")


leaves = st.one_of(
    st.integers(-5, 310),
    st.integers(),
    st.floats(),
    st.none(),
    st.text(st.characters(), max_size=4),
    st.binary(max_size=2),
)
odd_inputs = st.recursive(leaves, lambda inner: st.lists(inner, max_size=4), max_leaves=6)


@pytest.mark.parametrize("name", ["t5", "gpt2", "bert"])
def test_any_input_gives_a_result_or_a_clear_error(saved, name):
    model, results = regard.load(saved(name)[1], "int8"), []

    @settings(max_examples=150)
    @given(odd_inputs, odd_inputs)
    def check(first, second):
        tasks = (model.logits, model.score, lambda x, _: model.generate(x, max_tokens=2), lambda x, _: model.embed(x))
        for task in (*tasks, lambda x, _: model.chat(x, max_tokens=1)):
            with contextlib.suppress(RegardError):
                results.append(task(first, second))

    check()
    assert results


@pytest.mark.parametrize("ids", [[300], [-1], np.array([2**63], np.uint64), torch.tensor([5, 300])], ids=str)
def test_token_ids_out_of_range_are_named(saved, ids):
    with pytest.raises(RegardError, match="outside this model's range, 0 to 299"):
        regard.load(saved("gpt2")[1]).generate(ids)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"precision": "fp4"}, "'float32', 'bfloat16', 'int8' or 'int4'"),
        ({"threads": 0}, "threads"),
        ({"device": "tpu"}, "'tpu'"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(RegardError, match=message):
        regard.load("never/downloaded", **settings)
