"""What other libraries take for the features of features.py. Each peer runs in a process of its own, on one thread.

A peer is spared all that it would leave to its user: it gets a document's bare sentences, and builds no result objects.
"""

import dataclasses
import json
import math
import os
import pickle
import re
import statistics
import subprocess
import sys
import tempfile
import time
import wave
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.checkpoints import locate, read_config, read_tokenizer
from benchmarks.convert import weights_for
from benchmarks.engines import Job, Run
from benchmarks.rows import BERT_CLASSIFIER, CLIP_SECONDS, MINILM, SMOLLM2, T5_SMALL, VIT, WHISPER, Row, Task
from benchmarks.rows import TRANSLATION_PREFIX as PREFIX
from benchmarks.settings import Setting, candidates

STORY, SENTENCE = "Once upon a time,", "The museum will stay closed until the roof has been repaired."
REPLY_TOKENS, WINDOW = 8, 1024

Work = Callable[[Any], object]


class Peer(NamedTuple):
    engine: str
    task: Task  # which, with the model, says what is converted and how it is best run
    model: str
    load: Callable[[Job], Work]

    def job(self, data: Path) -> Job:
        row = Row("", "", self.task, self.model, threads=1, prompt_tokens=4000 * (self.engine == "llama.cpp"))
        setting = next(iter(candidates(row, [self.engine])), Setting(self.engine, "float32", 1))
        setting = dataclasses.replace(setting, batch=32) if self.task == "translate" else setting
        return Job(row, setting, locate(self.model), weights_for(row, setting, data))


def typical(reading: Callable[[], float]) -> float:
    """The median of up to five readings, of which a slow one gets fewer."""
    readings = [reading()]
    while len(readings) < 5 and sum(readings) < 0.5:
        readings.append(reading())
    return statistics.median(readings)


def cpu_seconds(work: Work, given: Any) -> float:
    start = time.process_time()
    work(given)
    return time.process_time() - start


def _adapter(job: Job) -> Run:
    run: Run = import_module(f"benchmarks.engines.{job.setting.engine.replace('.', '_')}").load(job)
    return run


def _adapted(texts: Callable[[Any], list[str]], new_tokens: int = 0) -> Callable[[Job], Work]:
    def load(job: Job) -> Work:
        run = _adapter(job)
        return lambda given: run(texts(given), new_tokens)

    return load


def _translating(lines: Callable[[Any], list[str]]) -> list[Peer]:
    def sentences(given: Any) -> list[str]:
        return [sentence for line in lines(given) for sentence in re.split(r"(?<=[a-z][.!?]) +(?=[A-Z\"])", line)]

    return [Peer("ctranslate2", "translate", T5_SMALL, _adapted(sentences, 256))]


def _ctranslate2(kind: str, job: Job) -> Any:
    return getattr(import_module("ctranslate2"), kind)(str(job.weights), compute_type="int8", intra_threads=1)


def _beams(job: Job) -> Work:
    translator, tokenizer = _ctranslate2("Translator", job), read_tokenizer(job.checkpoint)
    return lambda beams: translator.translate_batch([tokenizer.encode(PREFIX + SENTENCE).tokens], beam_size=beams)


def _generating(job: Job) -> Work:
    run = _adapter(job)
    return lambda count: run([STORY], count)


def _turn(text: str) -> list[str]:
    system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"  # as its template has it
    return [f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"]


def _summarising(job: Job) -> Work:
    translator, tokenizer = _ctranslate2("Translator", job), read_tokenizer(job.checkpoint)
    task = read_config(job.checkpoint)["task_specific_params"]["summarization"]

    def work(text: str) -> object:
        (*prefix, end), tokens = tokenizer.encode(task["prefix"].strip()).tokens, tokenizer.encode(text).tokens[:-1]
        size = math.ceil(len(tokens) / math.ceil(len(tokens) / 500))
        return translator.translate_batch(
            [[*prefix, *tokens[first : first + size], end] for first in range(0, len(tokens), size)],
            beam_size=task["num_beams"],
            length_penalty=task["length_penalty"],
            no_repeat_ngram_size=task["no_repeat_ngram_size"],
            min_decoding_length=min(task["min_length"], size // 2),
            max_decoding_length=task["max_length"],
        )

    return work


def _scoring(job: Job) -> Work:
    generator, tokenizer = _ctranslate2("Generator", job), read_tokenizer(job.checkpoint)

    def work(text: str) -> object:
        tokens = tokenizer.encode(text).tokens
        return generator.score_batch(
            [tokens[at : at + WINDOW] for at in range(0, len(tokens), WINDOW)], max_batch_size=1
        )

    return work


def _bleu(job: Job) -> Work:
    import sacrebleu

    run = _adapter(job)

    def work(lines: list[str]) -> object:
        written = run(lines, 256)
        return sacrebleu.corpus_bleu(written, [lines]), sacrebleu.corpus_chrf(written, [lines])

    return work


def _windows(path: Path) -> Iterator[str]:
    with wave.open(str(path)) as whole:
        while frames := whole.readframes(CLIP_SECONDS * whole.getframerate()):
            with wave.open(name := f"{path}.{whole.tell()}.wav", "wb") as part:
                part.setparams(whole.getparams())
                part.writeframes(frames)
            yield name


def _passages(text: str) -> list[str]:
    words = text.split()
    return [" ".join(words[first : first + 300]) for first in range(0, len(words), 300)]


def _attention(job: Job) -> Work:
    import transformers

    model = transformers.AutoModel.from_pretrained(job.checkpoint, attn_implementation="eager", dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.checkpoint)
    return lambda text: model(**tokenizer(text, return_tensors="pt"), output_attentions=True, use_cache=False)


def _ranking(job: Job) -> Work:
    """A pass for each layer, over a copy of the text for each of its heads. A decoder's passes skip the encoder."""
    import torch
    import transformers

    model = transformers.T5ForConditionalGeneration.from_pretrained(job.checkpoint)
    tokenizer, heads = read_tokenizer(job.checkpoint), model.config.num_heads
    others = (1 - torch.eye(heads)).repeat_interleave(model.config.d_kv, 1)[:, None]

    def work(text: str) -> object:
        source = torch.tensor([tokenizer.encode(PREFIX + text).ids])
        written = model.generate(source, num_beams=4, early_stopping=True, max_length=300)[:, 1:].repeat(heads, 1)
        encoded, losses = (model.encoder(source)[0].expand(heads, -1, -1),), []
        for name, part in model.named_modules():
            if name.endswith("Attention.o"):
                with part.register_forward_pre_hook(lambda _, inputs: inputs[0] * others):
                    known = encoded if name.startswith("decoder") else None
                    losses.append(model(source.expand(heads, -1), encoder_outputs=known, labels=written).loss)
        return losses

    return work


def _saving(job: Job) -> Work:
    import transformers

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(job.checkpoint)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.checkpoint)
    return lambda _: [
        each.save_pretrained(folder) for folder in [tempfile.mkdtemp(dir=".")] for each in (model, tokenizer)
    ]


def _each(engines: str, task: Task, model: str, load: Callable[[Job], Work]) -> list[Peer]:
    return [Peer(engine, task, model, load) for engine in engines.split()]


_EMBEDDING = _each("openvino ctranslate2", "embed", MINILM, _adapted(list))
PEERS = {
    "translate": _translating(str.splitlines),
    "translate-line": _translating(str.splitlines),
    "translate-markdown": _translating(lambda text: re.findall(r"\*\* (.*) \[", text)),
    "translate-subtitles": _translating(lambda text: text.splitlines()[2::4]),
    "beams": [Peer("ctranslate2", "translate", T5_SMALL, _beams)],
    "generate": [Peer("llama.cpp", "generate", SMOLLM2, _generating)],
    "chat": _each("llama.cpp ctranslate2", "generate", SMOLLM2, _adapted(_turn, REPLY_TOKENS)),
    "summarize": [Peer("ctranslate2", "translate", T5_SMALL, _summarising)],
    "embed": _EMBEDDING,
    "embed-json": _EMBEDDING,
    "classify": _each("openvino ctranslate2", "classify", BERT_CLASSIFIER, _adapted(list)),
    "classify-images": [Peer("openvino", "images", VIT, _adapted(lambda paths: list(map(str, paths))))],
    # OpenVINO has neither task, so it runs only an encoder of the same shape: the least that it could take.
    "tag": [Peer("openvino", "classify", BERT_CLASSIFIER, _adapted(_passages))],
    "fill-mask": [Peer("openvino", "classify", BERT_CLASSIFIER, _adapted(list))],
    "transcribe": [Peer("ctranslate2", "transcribe", WHISPER, _adapted(lambda path: list(_windows(path)), 200))],
    "perplexity": [Peer("ctranslate2", "generate", SMOLLM2, _scoring)],
    "bleu": [Peer("ctranslate2", "translate", T5_SMALL, _bleu)],
    "attention": [Peer("transformers", "generate", SMOLLM2, _attention)],
    "rank-heads": [Peer("transformers", "translate", T5_SMALL, _ranking)],
    "export": [Peer("transformers", "translate", T5_SMALL, _saving)],
}


class Reading(NamedTuple):
    start: float  # of a script that answers the first input, from its beginning to its end
    warm: list[float]  # for each input


def measure(feature: str, data: Path, inputs: list[Any]) -> dict[str, Reading]:
    readings = {}
    for number, peer in enumerate(PEERS.get(feature, ())):
        job = peer.job(data)
        alone = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
        path = os.pathsep.join([str(Path(__file__).parents[1]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
        finished = subprocess.run(
            [sys.executable, "-m", __name__],
            input=pickle.dumps((feature, number, job, inputs)),
            stdout=subprocess.PIPE,
            env=os.environ | job.setting.environment | alone | {"PYTHONPATH": path},
            check=True,
        )
        readings[peer.engine] = Reading(*json.loads(finished.stdout))
    return readings


def _serve(feature: str, number: int, job: Job, inputs: list[Any]) -> Reading:
    if job.setting.engine == "transformers":
        import_module("torch").set_grad_enabled(False)
        import_module("transformers").logging.disable_progress_bar()
    else:  # some peers import these for their converters if they can
        sys.modules.update(torch=None, transformers=None)
    work = PEERS[feature][number].load(job)
    work(inputs[0])
    return Reading(time.process_time(), [typical(lambda given=given: cpu_seconds(work, given)) for given in inputs])


if __name__ == "__main__":
    print(json.dumps(_serve(*pickle.load(sys.stdin.buffer))))
