"""Bulk work on crews gives what the team gives, and leaves nothing behind."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import regard
from regard import RegardError
from regard.engine import crews, engine, runner
from regard.engine.passes import Passes
from regard.engine.scheduler import Budget
from regard.kernels.cpu.team import Crew, Halted

PROMPTS = tiny.token_lists(5, 150, 12)
TEXTS = [" ".join(map(str, prompt)) for prompt in PROMPTS]
OPTIONS = {"max_tokens": 6, "beams": 3, "logprobs": True}


def crew_threads():
    return [thread for thread in threading.enumerate() if thread.name == "regard-crew"]


@pytest.fixture
def crews_seen(monkeypatch):
    seen, share_of = set(), Crew.share_of
    monkeypatch.setattr(Crew, "share_of", lambda crew, threads: seen.add(crew.number) or share_of(crew, threads))
    return seen


@pytest.mark.parametrize(("name", "threads", "window"), [("t5", 2, 512), ("t5", 3, 72), ("llama", 5, 128)])
def test_generation_is_that_of_one_thread(saved, monkeypatch, crews_seen, name, threads, window):
    expected = regard.load(saved(name)[1], "int8", threads=1).generate(PROMPTS, **OPTIONS)
    assert not crews_seen
    monkeypatch.setattr(engine, "WINDOW", window)
    monkeypatch.setattr(engine, "SHIFT_SECONDS", 0)
    assert regard.load(saved(name)[1], "int8", threads=threads).generate(PROMPTS, **OPTIONS) == expected
    assert len(crews_seen) > 1 and not crew_threads()


def test_passes_are_those_of_one_thread(saved, crews_seen):
    one, three = (regard.load(saved("gpt2")[1], "int8", threads=threads) for threads in (1, 3))
    assert np.array_equal(three.embed(TEXTS), one.embed(TEXTS)) and three.score(TEXTS) == one.score(TEXTS)
    assert len(crews_seen) > 1 and not crew_threads()


def test_little_work_and_a_budget_that_was_set_keep_to_the_team(saved, crews_seen):
    model = regard.load(saved("t5")[1], threads=2)
    model.generate(PROMPTS[:40], **OPTIONS)
    model.embed(TEXTS[:5])
    model.runtime.engine.set_budget(Budget(1 << 30))
    model.generate(PROMPTS, **OPTIONS)
    assert not crews_seen


@settings(max_examples=60)
@given(st.lists(st.sampled_from([1, 3, 7, 7, 10, 10, 10, 10, 11]), max_size=120), st.integers(2, 4))
def test_every_item_is_done_once_and_in_order_and_no_crew_gets_too_much(sizes, count):
    def by_crew(number, batch):
        assert 0 <= number < count and sum(sizes[item] for item in batch) <= 10
        return batch

    results = crews.shared_out(range(len(sizes)), sizes.__getitem__, 10, count, by_crew, lambda items: [list(items)])
    assert [item for batch in results for item in batch] == list(range(len(sizes)))


@pytest.mark.parametrize("threads", range(4, 10))
def test_the_crews_that_have_work_share_all_the_threads(threads):
    for busy in (1, 2, 3, 4):
        assert sum(Crew(number, range(busy), threading.Event()).share_of(threads) for number in range(busy)) == threads


def test_an_error_reaches_the_caller_and_halts_the_other_crews():
    started, halted = threading.Event(), []

    def work(_number, item):
        if not item:
            started.wait()
            raise RegardError("bad")
        started.set()
        Crew.current().halted.wait()
        with pytest.raises(Halted):
            Crew.current().share_of(2)
        halted.append(item)

    with pytest.raises(RegardError, match="bad"):
        list(crews.side_by_side(2, work, range(50)))
    assert halted in ([1], [1, 2], [2, 1]) and not crew_threads()


@pytest.mark.parametrize("task", ["generate", "embed"])
def test_ctrl_c_stops_the_crews_and_harms_no_later_call(saved, monkeypatch, task):
    model, once = regard.load(saved("t5")[1], threads=2), threading.Lock()
    call = (lambda: model.generate(PROMPTS, **OPTIONS)) if task == "generate" else (lambda: model.embed(TEXTS).tolist())
    expected, owner, name = call(), *((runner.Runner, "decode") if task == "generate" else (Passes, "embed"))
    method = getattr(owner, name)

    def interrupted(*arguments):
        if Crew.current().number and once.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            assert Crew.current().halted.wait(30)
        return method(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, interrupted)
        call()
    assert call() == expected


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_child_forked_while_another_thread_records_has_crews_too(saved):
    model = regard.load(saved("t5")[1], threads=2)
    expected = model.generate(PROMPTS, **OPTIONS)
    holder = threading.Thread(target=model.runtime.engine.weights.lock.acquire)
    holder.start()
    holder.join()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(model.generate(PROMPTS, **OPTIONS) != expected)
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_crews_work_after_the_main_thread_has_ended_and_let_the_program_exit(saved):
    script = f"""
import threading, regard
from regard.tasks.embed import embed
model = regard.load({str(saved("gpt2")[1])!r}, threads=2)
def later():
    global unfinished
    threading.main_thread().join()
    print(len(model.embed({TEXTS!r})))
    next(unfinished := embed(model.runtime, {TEXTS!r}))
model.embed("warm")
threading.Thread(target=later).start()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout.strip()) == (0, "150"), result.stderr
