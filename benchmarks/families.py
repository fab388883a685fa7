"""Checks a real checkpoint of each further family against transformers, and int8 against the quality gate.

Run as `python -m benchmarks.families DATA_FOLDER [--checks NAME...]`. The data, in that folder: newstest2014
(Bojar et al., 2014), SST-2 dev (Socher et al., 2013), STS-B dev (Cer et al., 2017), WikiText-2 (Merity et al., 2016),
Multi30k (Elliott et al., 2016), Wikinews articles from GUM (Zeldes, 2017) and scikit-image's sample pictures.
Speech is news read out by `espeak-ng`.
"""

import functools
import json
import math
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import sentencepiece
import torch
import transformers
from PIL import Image

import regard
from benchmarks.quality import Line, news, run_checks, wikitext
from regard.checkpoints.export import export
from regard.checkpoints.folder import Config
from regard.checkpoints.load import read_checkpoint
from regard.checkpoints.vocabularies import find_tokenizer
from regard.data.files import read_lines
from regard.data.pairs import read_pairs
from regard.data.recordings import read_sound
from regard.data.tokenizer import Tokenizer
from regard.tasks import evaluate
from regard.tasks.windows import signal_of

SST2, NER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "dslim/bert-base-NER"
BART_CNN, BART_MNLI = "facebook/bart-large-cnn", "facebook/bart-large-mnli"
VIT, WHISPER, PYTHIA = "google/vit-base-patch16-224", "openai/whisper-tiny", "EleutherAI/pythia-70m"
MASKED = "google-bert/bert-base-uncased", "distilbert/distilbert-base-uncased"
MASKED += "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"
EMBEDDERS = "sentence-transformers/all-mpnet-base-v2", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MODELS = *MASKED, SST2, NER, *EMBEDDERS, PYTHIA, VIT, WHISPER, BART_MNLI, BART_CNN
COMPARED = 6  # inputs that transformers runs too
MASKED_EVERY = 7  # tokens


class Probe(NamedTuple):
    """One input, as transformers' own tokenizer or processor makes it."""

    inputs: dict[str, torch.Tensor]
    rows: slice = slice(None)  # of the output that count
    targets: list[int] | None = None  # for those rows


def _reference(name: str | Path, architecture: str | None = None) -> Any:
    architecture = architecture or transformers.AutoConfig.from_pretrained(name).architectures[0]
    kind = transformers.AutoModel if name in EMBEDDERS else getattr(transformers, architecture)
    return kind.from_pretrained(name, dtype=torch.float32)


def _articles(data: Path) -> list[dict[str, Any]]:
    lines = (data / "wikinews/articles.jsonl").read_text("utf-8").splitlines()
    return sorted(map(json.loads, lines), key=lambda article: len(article["text"]))


def _spoken(text: str) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            ["espeak-ng", "-v", "en-us", "-s", "150", "-w", f"{folder}/a.wav"], input=text.encode(), check=True
        )
        return np.concatenate(list(read_sound(Path(folder, "a.wav"), 16_000)))


def _probes(name: str, data: Path, origin: str | Path | None = None) -> Iterator[Probe]:
    """`origin` is where the tokenizer or processor comes from, if not from the model."""
    sentences, origin = news(data)[0][::30], origin or name
    if name == VIT:
        processor = transformers.ViTImageProcessorPil.from_pretrained(origin)
        for path in sorted((data / "images").glob("*.[jp][pn]g")):
            image = Image.open(path).convert("RGB")
            for view in (image, image.crop((0, 0, image.width * 2 // 3, image.height * 2 // 3))):
                yield Probe(dict(processor(view, return_tensors="pt")))
        return
    tokenizer = transformers.AutoTokenizer.from_pretrained(origin)
    encode = functools.partial(tokenizer, return_tensors="pt")
    if name == WHISPER:
        extractor = transformers.WhisperFeatureExtractor.from_pretrained(origin)
        tokenizer.set_prefix_tokens("en", "transcribe")
        for text in sentences:
            heard, ids = (
                extractor(_spoken(text), sampling_rate=16_000, return_tensors="pt"),
                encode(" " + text).input_ids,
            )
            yield Probe({**heard, "decoder_input_ids": ids[:, :-1]}, slice(3, None), ids[0, 4:].tolist())
    elif name == BART_CNN:
        for article in _articles(data)[:8]:
            ids = encode("</s><s>" + article["summaries"][0] + "</s>", add_special_tokens=False).input_ids
            inputs = {"input_ids": encode(article["text"]).input_ids, "decoder_input_ids": ids[:, :-1]}
            yield Probe(inputs, slice(1, None), ids[0, 2:].tolist())
    elif name == BART_MNLI:
        for pair in read_pairs(data / "stsb/stsb-en-dev.csv")[::25]:
            yield Probe(dict(encode(pair[0], pair[1])))
    elif name == PYTHIA:
        for ids in encode(wikitext(data)[:200_000]).input_ids.split(1024, 1)[:40:10]:
            yield Probe({"input_ids": ids}, slice(-1), ids[0, 1:].tolist())
    elif name in MASKED:
        for text in sentences:
            ids, rows = encode(text).input_ids, slice(2, -1, MASKED_EVERY)
            targets, ids[0, rows] = ids[0, rows].tolist(), tokenizer.mask_token_id
            yield Probe({"input_ids": ids}, rows, targets)
    else:
        yield from (Probe({"input_ids": encode(text).input_ids}) for text in sentences)


def _theirs(reference: Any, probe: Probe) -> torch.Tensor:
    result = reference(**probe.inputs)
    if "logits" not in result:
        return result.last_hidden_state.mean(1)
    return result.logits.reshape(-1, result.logits.shape[-1])[probe.rows].log_softmax(-1)


def _ours(model: regard.Model, probe: Probe) -> torch.Tensor:
    """Log-probabilities, or the mean hidden state of a model that has no head."""
    inputs, spec = {key: value[0] for key, value in probe.inputs.items()}, model.spec
    if "input_ids" in inputs:
        read = inputs["input_ids"].tolist()
    else:
        values = inputs["pixel_values"] if "pixel_values" in inputs else inputs["input_features"].T.contiguous()
        read = signal_of(model.runtime, values.numpy())
    with model.runtime.engine.passes() as passes:
        if spec.head:
            rows = (
                passes.logits(inputs["decoder_input_ids"].tolist(), read)
                if spec.encoder and spec.decoder
                else passes.logits(read, None)
            )
        elif not spec.classifier:
            return torch.from_numpy(passes.embed([read], "mean"))
        elif spec.decoder:
            rows = passes.classify([[model.usage.start_token, *read[:-1]]], sources=[read])
        else:
            rows = passes.classify([read])
    return torch.from_numpy(rows)[probe.rows].log_softmax(-1)


def parity(data: Path) -> Iterator[Line]:
    """The largest gap in a log-probability or an embedding, in float32; and in transformers, after an export."""
    for name in MODELS:
        reference, model = _reference(name), regard.load(name)
        probes = [
            probe for probe, _ in zip(_probes(name, data), range(2 if "bart" in name else COMPARED), strict=False)
        ]
        expected = [_theirs(reference, probe) for probe in probes]
        gap = max((_ours(model, probe) - rows).abs().max() for probe, rows in zip(probes, expected, strict=True))
        del reference, model
        with tempfile.TemporaryDirectory() as folder:
            exported = _reference(folder, export(read_checkpoint(name), folder))
            moved = (_theirs(exported, next(_probes(name, data, folder))) - expected[0]).abs().max()
        yield name, f"largest gap {gap:.1e}, and {moved:.1e} after export"


def tokens(data: Path) -> Iterator[Line]:
    """How many lines of English and German news are cut as transformers cuts them."""
    lines = [line for side in news(data) for line in side]
    for name in MODELS:
        if tokenizer := regard.load(name).tokenizer:
            expected = transformers.AutoTokenizer.from_pretrained(name)(lines).input_ids
            yield name, f"{sum(map(list.__eq__, tokenizer.encode(lines), expected, strict=True)):,} of {len(lines):,}"


def marian(data: Path) -> Iterator[Line]:
    """With SentencePiece models of 8,000 pieces that are trained here on Multi30k, and laid out as OPUS-MT's are."""
    with tempfile.TemporaryDirectory() as folder:
        pieces = ["</s>", "<unk>"]
        for side, language in (("source", "en"), ("target", "de")):
            with Path(folder, f"{side}.spm").open("wb") as file:
                lines = read_lines(data / f"multi30k/train.{language}.gz")
                sentencepiece.SentencePieceTrainer.train(
                    sentence_iterator=lines, model_writer=file, vocab_size=8000, hard_vocab_limit=False, minloglevel=2
                )
            model = sentencepiece.SentencePieceProcessor(file.name)
            pieces += model.id_to_piece(list(range(3, len(model))))
        numbered = {piece: at for at, piece in enumerate(dict.fromkeys([*pieces, "<pad>"]))}
        Path(folder, "vocab.json").write_text(json.dumps(numbered))
        english, german = news(data)
        expected = transformers.MarianTokenizer.from_pretrained(folder)(english, text_target=german)
        ours = Tokenizer(find_tokenizer(Path(folder), Config({}, ""), "MarianTokenizer"))
    for side, tokenizer, lines in (("input_ids", ours, english), ("labels", ours.target_side, german)):
        differing = [
            theirs for own, theirs in zip(tokenizer.encode(lines), expected[side], strict=True) if own != theirs
        ]
        unknown = sum(numbered["<unk>"] in theirs for theirs in differing)
        yield side, f"{len(differing)} of {len(lines):,} lines differ, and transformers has <unk> in {unknown} of those"


def summaries(data: Path) -> Iterator[Line]:
    """Of the shortest article, with the checkpoint's own settings."""
    reference, tokenizer = _reference(BART_CNN), transformers.AutoTokenizer.from_pretrained(BART_CNN)
    texts = [article["text"] for article in _articles(data)[:1]]
    expected = [reference.generate(**tokenizer(text, return_tensors="pt"))[0, 1:].tolist() for text in texts]
    ours = [output.tokens for output in regard.load(BART_CNN).generate(texts)]
    yield f"{BART_CNN}: same summaries", f"{sum(map(list.__eq__, ours, expected, strict=True))} of {len(texts)}"


def transcripts(data: Path) -> Iterator[Line]:
    """Beside transformers, on the original checkpoint and on our export of it."""
    sounds, model = [_spoken(text) for text in news(data)[0][::800]], regard.load(WHISPER)
    ours = [transcript.text for transcript in model.transcribe(sounds)]
    with tempfile.TemporaryDirectory() as folder:
        for origin, architecture in ((WHISPER, None), (folder, export(read_checkpoint(WHISPER), folder))):
            reference, processor = _reference(origin, architecture), transformers.AutoProcessor.from_pretrained(origin)
            written = reference.generate(**processor(sounds, sampling_rate=16_000, return_tensors="pt"))
            same = sum(
                text.strip() == own for text, own in zip(processor.batch_decode(written, True), ours, strict=True)
            )
            yield f"{WHISPER}{', exported' * bool(architecture)}: same transcripts", f"{same} of {len(sounds)}"


def gate(data: Path) -> Iterator[Line]:
    """int8 against float32: mean KL divergence, and the change in perplexity or the share of equal best labels."""
    for name in MODELS:
        if name in EMBEDDERS:
            continue
        probes = list(_probes(name, data))
        exact, rounded = (
            torch.cat([_ours(model, probe) for probe in probes])
            for model in (regard.load(name, precision) for precision in ("float32", "int8"))
        )
        result = f"KL {(exact.exp() * (exact - rounded)).sum(-1).mean():.5f} over {len(exact):,} rows, "
        if targets := [target for probe in probes for target in probe.targets or ()]:
            result += f"perplexity {math.expm1((exact - rounded)[range(len(exact)), targets].mean()):+.2%}"
        else:
            result += f"same best label {(exact.argmax(1) == rounded.argmax(1)).float().mean():.1%}"
        yield name, result


def scores(data: Path) -> Iterator[Line]:
    """SST-2 dev, and every second pair of STS-B dev."""
    rows = [line.split("\t") for line in (data / "sst2/dev.tsv").read_text("utf-8").splitlines()[1:]]
    pairs = read_pairs(data / "stsb/stsb-en-dev.csv")[::2]
    for precision in ("float32", "int8"):
        model = regard.load(SST2, precision)
        guesses = [
            model.spec.classifier.labels.index(best.name) for best, _ in model.classify([row[0] for row in rows])
        ]
        yield f"{SST2} in {precision}", f"accuracy {np.equal(guesses, [int(row[1]) for row in rows]).mean():.2%}"
        for name in EMBEDDERS:
            result = evaluate.evaluate_similarity(regard.load(name, precision).runtime, pairs)
            yield f"{name} in {precision}", f"Spearman {result.metrics['Spearman']:.4f}"


if __name__ == "__main__":
    run_checks([tokens, marian, parity, gate, scores, summaries, transcripts], __doc__)
