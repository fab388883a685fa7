"""OpenVINO's format and, for int8, NNCF's static quantisation."""

from pathlib import Path
from typing import Any

import nncf
import openvino
import torch

from benchmarks import data
from benchmarks.checkpoints import read_tokenizer
from benchmarks.convert import Conversion
from benchmarks.convert.encoder import Encoder, classifier_for
from benchmarks.convert.rewriter import graphs_of
from benchmarks.engines.classifying import pixels_of
from benchmarks.engines.embedding import pad
from benchmarks.engines.rewriting import sources_of


def convert(conversion: Conversion, folder: Path) -> None:
    task, checkpoint, rounds = conversion.task, conversion.checkpoint, conversion.precision == "int8"
    if task in ("summarize", "transcribe"):
        reader, stepper = graphs_of(checkpoint)
        name, model, step = "read", _converted(reader, reader.axes()), _converted(stepper, stepper.axes())
        # As is usual for a decoder, only its weights are stored in int8. The runtime rounds its activations.
        step = nncf.compress_weights(step) if rounds else step
        openvino.save_model(step, folder / "step.xml", compress_to_fp16=False)
    else:
        encoder = Encoder(checkpoint, "sdpa") if task == "embed" else classifier_for(task, checkpoint, "sdpa")
        name, model = "model", _converted(encoder, [{}] if task == "images" else [{0: "batch", 1: "length"}] * 2)
    if rounds:
        samples = _samples(conversion)
        model = nncf.quantize(
            model, nncf.Dataset(samples), model_type=nncf.ModelType.TRANSFORMER, subset_size=len(samples)
        )
    openvino.save_model(model, folder / f"{name}.xml", compress_to_fp16=False)


def _converted(graph: Any, axes: list[dict[int, str]]) -> openvino.Model:
    example, varying, shapes = graph.example(), torch.export.ShapesCollection(), []
    for tensor, free in zip(example, axes, strict=True):
        varying[tensor] = dict.fromkeys(free, torch.export.Dim.DYNAMIC)
        shapes.append([-1 if axis in free else size for axis, size in enumerate(tensor.shape)])
    with torch.no_grad():
        program = torch.export.export(graph, example, dynamic_shapes=varying)
    return openvino.convert_model(program, input=shapes)  # or it would leave every size open, which is slower


def _samples(conversion: Conversion) -> list[Any]:
    """Inputs that are not timed. There are too few images to set any aside, so those are mirrored."""
    task, folder = conversion.task, conversion.data_folder
    if task == "images":
        return [pixels_of([path])[..., ::-1].copy() for path in data.image_files(folder)]
    if task == "transcribe":
        return [sources_of(task, [str(path)]) for path in data.clips(folder)[-3:]]
    tokenizer = read_tokenizer(conversion.checkpoint)
    if task == "summarize":
        texts = [text[:800] for text, _ in data.articles(folder, tokenizer)[-4:]]
    else:
        texts = data.calibration_sentences(folder)[:: 1 if task == "embed" else 4]
    return [pad([encoding.ids]) for encoding in tokenizer.encode_batch(texts)]
