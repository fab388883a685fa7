"""The object that `regard.load` and `regard.build` return."""

import os
import threading
from collections.abc import Iterable
from typing import Annotated, Any, Unpack

import pydantic
import torch
import xxhash

from regard import nn
from regard.checkpoints import native
from regard.checkpoints.export import export
from regard.checkpoints.load import Checkpoint, read_checkpoint
from regard.checkpoints.memory import check_memory
from regard.data.files import checked_path
from regard.data.tokenizer import Tokenizer
from regard.engine.engine import Engine
from regard.engine.sensitivity import Sensitivity, origins_of
from regard.errors import RegardError
from regard.inspect.alignment import Alignment, align
from regard.inspect.diagnosis import Diagnosis, diagnose
from regard.inspect.examples import Reader, corpus_for
from regard.inspect.probe import Activation, Changes, Probe
from regard.inspect.ranking import Effect, rank_heads
from regard.inspect.report import Report, inspect
from regard.inspect.sites import HeadName
from regard.kernels.cpu import isa
from regard.kernels.cpu.team import MAX_THREADS, default_threads
from regard.ops.cuda.device import Gpu, choose_gpu
from regard.ops.cuda.weights import GpuWeights
from regard.ops.weights import Precision, Weights
from regard.spec import Options, Spec, preset
from regard.spec.part import checked
from regard.tasks.generate import Prompt
from regard.tasks.languages import Languages
from regard.tasks.methods import Tasks
from regard.tasks.runtime import Runtime
from regard.tasks.shapes import each_of


class Model(Tasks):
    """A Transformer, ready to run. It is safe to share among threads, and to use after a fork."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        precision: Precision | None = None,
        device: str | None = None,
        threads: int | None = None,
        prefix_cache: bool = True,
    ) -> None:
        self.precision, self._gpu, self.threads = _check_settings(precision or checkpoint.rounding, device, threads)
        self.spec, self.usage = checkpoint.module.spec, checkpoint.usage
        self.device = str(self._gpu.device) if self._gpu else "cpu"
        self.tokenizer: Tokenizer | None = None
        if checkpoint.tokenizer:
            self.tokenizer = Tokenizer(checkpoint.tokenizer, self.usage.tidy_spaces, parallel=self.threads > 1)
        self._checkpoint, self._prefix_cache = checkpoint, prefix_cache
        self._lent = False  # whether the user has had the module, and so may change it at any time
        self._digest: bytes | None = None
        self._process, self._lock = os.getpid(), threading.Lock()
        self._weights = self._new_weights()
        self._runtime = self._new_runtime()

    def _new_weights(self) -> tuple[Weights, GpuWeights | None]:
        module = self._checkpoint.module
        tied = [module.head.weight] if module.head and module.head.weight is module.embedding.weight else []
        read, rounded = self._checkpoint.read, self._checkpoint.rounded
        vocabulary = [part.weight for part in (module.embedding, module.head) if part]
        care = Sensitivity.of(module, read, self.precision)
        on_gpu = GpuWeights(self._gpu, self.precision, read, *care) if self._gpu else None
        is_peaked = module.spec.kind == "encoder-decoder"  # a source leaves little choice
        return Weights(
            self.precision,
            isa.chosen(),
            self.threads,
            read,
            tied,
            vocabulary,
            rounded,
            *care,
            is_peaked,
            origins_of(module),
        ), on_gpu

    def _new_runtime(self) -> Runtime:
        weights, on_gpu = self._weights
        engine = Engine(self._checkpoint.module, weights, self._prefix_cache, on_gpu)
        return Runtime(self.spec, self.usage, engine, self.tokenizer)

    @property
    def runtime(self) -> Runtime:
        """What the tasks run on, made anew wherever the old one could be stale."""
        if self._process != os.getpid():  # another thread may have been mid-step at the fork
            self._weights[0].lock = threading.RLock()
            self._process, self._lock, self._runtime = os.getpid(), threading.Lock(), self._new_runtime()
        if not self._lent:
            return self._runtime
        with self._lock:
            digest = _digest(self._checkpoint.module)
            if digest != self._digest:
                self._weights, self._digest = self._new_weights(), digest
            self._runtime = self._new_runtime()  # hooks and layers can change where no digest sees it
            return self._runtime

    @property
    def module(self) -> nn.Transformer:
        """The model in float32 PyTorch, to train or to hook. The tasks always use its present weights."""
        with self._lock:
            self._checkpoint.materialise(self._checkpoint.module.parameters())
            self._lent = True
        return self._checkpoint.module

    def inspect(
        self,
        text: Any,
        target: Prompt | None = None,
        *,
        languages: Languages | None = None,
        off: Iterable[HeadName] = (),
        patch: Iterable[Activation] = (),
        keep: Iterable[str] = (),
        diagnose: bool = True,
        **options: Unpack[Options],
    ) -> Report:
        """Attention, probabilities and findings for a text or image, perhaps with heads `off` or activations patched.

        With no `target`, an encoder-decoder writes one. A decoder continues the text if given decoding options.
        """
        probe = Probe(self.runtime, text)
        changes = probe.changes(off, patch)
        subject = Reader(probe.without(changes.off), languages, options).subject(text, target)
        return inspect(probe, subject, changes, keep, diagnose)

    def diagnose(self, texts: Any, targets: Any = None, *, languages: Languages | None = None) -> Diagnosis:
        """Findings over any number of texts, in constant memory."""
        given = None if targets is None else each_of(targets)
        return diagnose(*corpus_for(self.runtime, each_of(texts), given, languages), Changes())

    def rank_heads(self, texts: Any, targets: Any = None, *, languages: Languages | None = None) -> list[Effect]:
        """Every head, with what switching it off costs on these texts. The one that is missed most comes first."""
        given = None if targets is None else each_of(targets)
        return rank_heads(*corpus_for(self.runtime, each_of(texts), given, languages))

    def align(
        self, text: str, translation: str | None = None, source: str | None = None, target: str | None = None
    ) -> Alignment:
        """For each word of a sentence's translation, the word that it comes from, with character offsets."""
        return align(Probe(self.runtime), text, translation, (source, target))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes a folder that `regard.load` opens, with the weights unrounded whatever the precision in use."""
        tokenizer = self.tokenizer.definition if self.tokenizer else None
        native.write(checked_path(folder, "folder"), self.spec, self.usage, self._checkpoint.tensors(), tokenizer)

    def export(self, folder: str | os.PathLike[str]) -> str:
        """Writes a new folder that transformers loads, and returns the name of the class that does."""
        return export(self._checkpoint, checked_path(folder, "folder"))


def load(
    name: str | os.PathLike[str],
    precision: Precision | None = None,
    device: str | None = None,
    threads: int | None = None,
    prefix_cache: bool = True,
) -> Model:
    """Opens a folder or a hub model. `precision` is "float32", "bfloat16", "int8" or "int4".

    The default is bfloat16 on a GPU if there is one, and else float32 on the CPU. A model which was saved rounded runs
    as it was saved, on the CPU. `device` is "cpu", "cuda" or "cuda:N".
    """
    _check_settings(precision, device, threads)  # before anything is downloaded
    if not isinstance(name, str | os.PathLike) or name == "":
        raise RegardError(f"A model is named by a hub name or a folder, not by {name!r}.")
    checked_path(name, "The model")
    return Model(read_checkpoint(name), precision, device, threads, prefix_cache)


def build(
    spec: Spec | str, precision: Precision | None = None, device: str | None = None, threads: int | None = None
) -> Model:
    """An untrained model, from a spec or the name of a preset. It has no tokenizer, so it takes token ids."""
    spec = preset(spec) if isinstance(spec, str) else checked(spec, Spec, "spec")
    check_memory(spec)
    return Model(Checkpoint(nn.Transformer(spec).eval()), precision, device, threads)


def _check_settings(
    precision: Precision | None, device: object, threads: int | None
) -> tuple[Precision, Gpu | None, int]:
    gpu = choose_gpu(device, precision and checked(precision, Precision, "precision"))
    count = default_threads() if threads is None else threads
    return (
        precision or ("bfloat16" if gpu else "float32"),
        gpu,
        checked(count, Annotated[int, pydantic.Field(ge=1, le=MAX_THREADS)], "threads"),
    )


def _digest(module: nn.Transformer) -> bytes:
    """A hash of every weight. PyTorch's version counters would miss a write through `.data`."""
    digest = xxhash.xxh3_128()
    for parameter in module.parameters():
        if not parameter.is_cpu or parameter.dtype != torch.float32:
            raise RegardError("The module has left the CPU or float32. Call `model.module.cpu().float()` first.")
        digest.update(id(parameter).to_bytes(8))
        digest.update(parameter.detach().contiguous().numpy().data)
    return digest.digest()
