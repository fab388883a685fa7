import gc
import gzip
import io
import json
import math
import signal
import subprocess
import sys

import numpy as np
import pytest
import sacrebleu
import scipy.stats
import torch
import transformers

import regard
from regard import cli

T5 = "google-t5/t5-small"


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a command in this process. Gives its output, or its message if it fails."""

    def command(*arguments, stdin="", fails=False):
        monkeypatch.setattr(sys, "argv", ["regard", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        with pytest.raises(SystemExit) as ending:
            cli.main()
        out, errors = capsys.readouterr()
        assert bool(ending.value.code) == fails, f"{ending.value.code} {errors}"
        return f"{ending.value.code} {errors}" if fails else out

    return command


def test_help_does_not_import_torch():
    code = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); import regard.__main__"
    result = subprocess.run([sys.executable, "-c", code, "translate", "--help"], capture_output=True, text=True)
    assert "--beams" in result.stdout and result.stdout.endswith("False\n")


def test_translate_keeps_lines_and_blanks(run):
    out = run("translate", T5, "--from", "en", "--to", "de", stdin="Good morning.\n\n  \nThank you.\n")
    assert out == "Guten Morgen.\n\n  \nVielen Dank.\n"


def test_an_output_named_gz_is_gzipped(run, tmp_path):
    run("translate", T5, "--to", "de", "-o", tmp_path / "out.txt.GZ", stdin="Good morning.\n")
    assert gzip.decompress((tmp_path / "out.txt.GZ").read_bytes()) == b"Guten Morgen.\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["translate", T5, "--from", "en", "--to", "ja"], "en to de, en to fr, en to ro"),
        (["translate", T5], "Say which languages"),
        (["translate", T5, "missing.txt", "--to", "de"], "missing.txt cannot be read"),
        (["translate", T5, "--to", "de", "--beams", "0"], "beams cannot be 0"),
        (["translate", T5, "--to", "de", "-o", "no/such/folder"], "cannot be written"),
        (["translate", T5, "--precision", "int3"], "int3"),
        (["generate", "./nowhere", "hello"], "no folder"),
        (["embed", T5], "-o FILE.npy"),
        (["embed", T5, "-o", "x.npy.gz"], "Leave out the .gz"),
        (["chat", T5], "has no `chat`"),
        (["serve", f"a={T5}", "a=./other"], "Two models are named 'a'"),
    ],
)
def test_a_mistake_gives_one_message(run, arguments, message):
    assert message in run(*arguments, stdin="Hello.", fails=True)


def test_a_failure_midway_leaves_the_output_as_it_was(run, saved, tmp_path):
    (tmp_path / "in.txt").write_bytes(b"one two\n" * 3000 + b"\xff\n")
    (out := tmp_path / "out.npy").write_text("old")
    assert "not all" in run(
        "embed", saved("bert")[1], tmp_path / "in.txt", "--encoding", "utf-8", "-o", out, fails=True
    )
    assert out.read_text() == "old"


def test_embed_writes_a_row_for_each_line(run, saved, tmp_path):
    folder, lines = saved("bert")[1], ["one", "", "two three"]
    run("embed", folder, "-o", tmp_path / "out.npy", stdin="\n".join(lines))
    assert np.array_equal(np.load(tmp_path / "out.npy"), regard.load(folder).embed(lines))


def test_generate_prints_what_python_gives(run, saved):
    folder = saved("llama")[1]
    expected = regard.load(folder).generate("one", max_tokens=9, top_k=5, seed=1, logprobs=True)
    flags = ["--max-tokens", 9, "--top-k", 5, "--seed", 1]
    assert (
        run("generate", folder, "one", *flags) == run("generate", folder, *flags, stdin="one\n") == expected.text + "\n"
    )
    assert json.loads(run("generate", folder, "one", *flags, "--logprobs", "--json"))["logprobs"] == expected.logprobs


def test_chat_remembers_until_it_is_cleared(run, saved):
    out = run("chat", saved("llama")[1], "--max-tokens", 4, "--json", stdin="你好🙂\ntwo\n/clear\n你好🙂\n")
    first, second, third = map(json.loads, out.splitlines())
    assert first == third and second["prompt_tokens"] > first["prompt_tokens"]


def test_chat_reads_a_file_as_windows_saves_it(run, saved):
    arguments = "chat", saved("llama")[1], "--max-tokens", 2, "--json"
    assert run(*arguments, stdin="\ufeffone\r\ntwo\r\n") == run(*arguments, stdin="one\ntwo\n")


def test_a_served_folder_may_have_an_equals_sign_in_its_name(run, saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    (tmp_path / "rate=0.1").symlink_to(saved("bert")[1])
    assert json.loads(run("serve", "rate=0.1", "b=rate=0.1", "--check", "--json"))["models"] == ["rate=0.1", "b"]


def test_info_needs_no_weights(run, saved, tmp_path):
    reference = saved("llama")[0]
    reference.config.save_pretrained(tmp_path)
    facts = json.loads(run("info", tmp_path, "--json"))
    assert facts["parameters"] == reference.num_parameters() and facts["kernels"]["instruction set"]
    assert "174,604,259,328" in run("info", "gpt3")


@pytest.mark.parametrize("bias", [0, 5])
def test_info_gives_the_cache_that_the_engine_has(run, saved, tmp_path, bias):
    model = regard.load(saved("gpt2")[1])
    model.module.decoder.blocks[0].mixer.qkv.bias.data += bias
    model.save(tmp_path)
    size = regard.load(tmp_path, "int8").runtime.engine.scheduler._runner.cache.slot_bytes
    assert json.loads(run("info", tmp_path, "--precision", "int8", "--json"))["cache bytes"]["per token"] == size
    (tmp_path / "model.safetensors").unlink()
    cache = json.loads(run("info", tmp_path, "--precision", "int8", "--json"))["cache bytes"]
    assert (
        cache["per token"] < cache["per token at most"] and cache["per token at most" if bias else "per token"] == size
    )


def test_evaluate_translation_and_compare(run, tmp_path):
    texts = ["The children are playing in the garden.", "We have no milk left."]
    references = ["Die Kinder spielen im Garten.", "Wir haben keine Milch mehr."]
    for name, lines in (("en", texts), ("de", references)):
        (tmp_path / name).write_text("\n".join(lines))
    files = ["--source", tmp_path / "en", "--target", tmp_path / "de", "--to", "de"]
    facts = json.loads(run("evaluate", "translation", T5, *files, "--compare", "float32", "--json"))
    lines = [
        [o.text for o in regard.load(T5, precision).translate(texts, "en", "de")] for precision in ("int8", "float32")
    ]
    assert [facts["BLEU"], facts["baseline"]["BLEU"]] == [
        sacrebleu.corpus_bleu(each, [references]).score for each in lines
    ]
    assert facts["difference"]["lines changed"] == len(facts["changes"]) == sum(map(str.__ne__, *lines, strict=True))
    assert facts["difference"]["speed-up"] == facts["lines a second"] / facts["baseline"]["lines a second"]


def test_evaluate_perplexity(run, saved, tmp_path):
    (reference, folder), text = saved("gpt2"), "the quick brown fox jumps over 19 lazy dogs\n" * 9
    (tmp_path / "text").write_text(text)
    windows = torch.tensor([transformers.AutoTokenizer.from_pretrained(folder).encode(text)]).split(50, 1)
    total = sum(reference(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in windows)
    facts = json.loads(run("evaluate", "perplexity", folder, "--data", tmp_path / "text", "--window", 50, "--json"))
    assert facts["perplexity"] == pytest.approx(math.exp(total / sum(ids.shape[1] - 1 for ids in windows)), rel=1e-4)


def test_evaluate_similarity(run, saved, tmp_path):
    folder, pairs = saved("bert")[1], [("one", "two", 1), ("fox", "the fox", 4), ("ten", "dog", 0), ("six", "six!", 3)]
    (tmp_path / "pairs.csv").write_text("".join(f"{a},{b},{score}\n" for a, b, score in pairs))
    cosines = [torch.cosine_similarity(*torch.from_numpy(regard.load(folder).embed(pair[:2])), 0) for pair in pairs]
    facts = json.loads(run("evaluate", "similarity", folder, "--data", tmp_path / "pairs.csv", "--json"))
    assert facts["Spearman"] == pytest.approx(scipy.stats.spearmanr(cosines, [pair[2] for pair in pairs]).statistic)
