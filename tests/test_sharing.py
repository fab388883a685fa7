import multiprocessing

import numpy as np
import pytest
import serving
import torch.distributed

import regard
from regard.cli import app
from regard.engine import processes


def run_as(rank, store, commands):
    processes.DEALT_AT_ONCE = 3  # so that there are several rounds, and a last one that is short
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for command in commands:
        app([*map(str, command), "--threads", "1"], standalone_mode=False)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_two_processes_write_what_one_does_in_the_same_order(saved, tmp_path):
    folder, words = serving.translator(saved), "one two three four five six seven eight nine ten big old red"
    lines = [f"The {word} fox." for word in words.split()]
    (source := tmp_path / "in.txt").write_text("".join(f"{line}\n" for line in lines))
    model = regard.load(folder, threads=1)
    vectors, text = model.embed(lines), model.translate(source.read_text(), "en", "de", max_tokens=6).text
    commands = [
        ["embed", folder, source, "-o", tmp_path / "out.npy"],
        ["translate", folder, source, "-o", tmp_path / "out.txt", "--to", "de", "--max-tokens", 6],
    ]
    context = multiprocessing.get_context("fork")  # which spares each the import of torch
    workers = [
        context.Process(target=run_as, args=(rank, tmp_path / "store", commands), daemon=True) for rank in (0, 1)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(300)
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert np.array_equal(np.load(tmp_path / "out.npy"), vectors)
    assert (tmp_path / "out.txt").read_bytes().decode() == text and len(set(text.split("\n"))) > 2
