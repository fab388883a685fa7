"""Summaries and transcripts around the two graphs of `convert.rewriter`, for peers that have no search of their own."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.checkpoints import read_config, read_tokenizer
from benchmarks.engines import Job, Outputs, Run
from benchmarks.engines.batching import map_sorted
from benchmarks.engines.embedding import Floats, pad
from benchmarks.rows import CLIP_SECONDS
from regard.spec import Sound

Graph = Callable[[list[Any]], list[Any]]

WHISPER_PROMPT = "<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"


def generation_settings(checkpoint: Path) -> dict[str, Any]:
    settings: dict[str, Any] = json.loads((checkpoint / "generation_config.json").read_text())
    return settings


def spectrograms(paths: Iterable[str]) -> Floats:
    """Every engine's sound is read by the same code."""
    from regard.data.recordings import read_sound
    from regard.data.sound import spectrogram

    clips = (np.concatenate(list(read_sound(Path(path), Sound().rate))) for path in paths)
    return np.ascontiguousarray([spectrogram(samples, 100 * CLIP_SECONDS, 80, Sound()).T for samples in clips])


def sources_of(task: str, batch: list[Any]) -> list[Any]:
    """The reading graph's inputs, from token ids or from the names of sound files."""
    return [spectrograms(batch)] if task == "transcribe" else list(pad(batch))


def rewriter(job: Job, read: Graph, step: Graph) -> Run:
    tokenizer, settings = read_tokenizer(job.checkpoint), generation_settings(job.checkpoint)
    config, hears = read_config(job.checkpoint), job.row.task == "transcribe"
    heads = config["decoder_attention_heads"]
    opening = [settings["decoder_start_token_id"], settings.get("forced_bos_token_id")]
    opening = list(map(tokenizer.token_to_id, WHISPER_PROMPT)) if hears else opening

    def rewrite(new_tokens: int, batch: list[Any]) -> list[str]:
        sources = read(sources_of(job.row.task, batch))
        searches = [_Search(opening, job.row.beams, new_tokens, settings) for _ in batch]
        empty = np.zeros((len(batch) * job.row.beams, heads, 0, config["d_model"] // heads), np.float32)
        running, past = searches, [empty] * (2 * config["decoder_layers"])
        while running:
            tokens = np.array([[beam[-1] for beam in search.beams] for search in running])
            parents = np.concatenate([search.parents + search.first_row for search in running])
            position = np.array([len(running[0].beams[0]) - 1])
            logprobs, *past = step([tokens, position, parents * (position > 0), *past, *sources])
            for index, (search, rows) in enumerate(zip(running, logprobs, strict=True)):
                search.advance(rows, index * job.row.beams)
            kept = [index for index, search in enumerate(running) if not search.is_done]
            if len(kept) < len(running):
                running, sources = [running[index] for index in kept], [array[kept] for array in sources]
        return [tokenizer.decode(max(search.finished)[1]) for search in searches]

    def run(inputs: list[str], new_tokens: int) -> Outputs:
        items = inputs if hears else [encoding.ids for encoding in tokenizer.encode_batch_fast(inputs)]
        return map_sorted(partial(rewrite, new_tokens), items, job.setting)

    return run


class _Search:
    """Beam search that stops once it has as many results as beams. With one beam, that is greedy."""

    def __init__(self, opening: list[int], width: int, new_tokens: int, settings: dict[str, Any]) -> None:
        self._opening, self._longest, self._settings = opening, new_tokens + 1, settings
        self.beams, self.parents, self.first_row = [opening[:1]] * width, np.arange(width), 0
        self._scores = np.array([0] + [-np.inf] * (width - 1), np.float32)
        self.finished: list[tuple[float, list[int]]] = []

    @property
    def is_done(self) -> bool:
        return len(self.finished) >= len(self.beams)

    def advance(self, logprobs: Floats, first_row: int) -> None:
        settings, width, length = self._settings, len(self.beams), len(self.beams[0])
        self.first_row, end = first_row, settings["eos_token_id"]
        if length < len(self._opening):
            self.beams = [self._opening[: length + 1]] * width
            return
        self._ban(logprobs, length)
        totals = (logprobs + self._scores[:, None]).ravel()
        best = np.argpartition(totals, -2 * width)[-2 * width :] if width > 1 else totals.argmax()[None]
        going = []
        for rank, place in enumerate(sorted(best.tolist(), key=lambda place: -totals[place])):
            parent, token = divmod(place, logprobs.shape[1])
            if token != end and length + 1 < self._longest:
                going.append((totals[place], parent, [*self.beams[parent], token]))
            elif rank < width:
                self.finished.append((totals[place] / length ** settings.get("length_penalty", 1), self.beams[parent]))
        if not self.is_done:
            scores, parents, beams = zip(*going[:width], strict=True)
            self._scores, self.parents, self.beams = np.array(scores), np.array(parents), list(beams)

    def _ban(self, logprobs: Floats, length: int) -> None:
        settings = self._settings
        banned = settings.get("suppress_tokens", []) + [settings["eos_token_id"]] * (
            length < settings.get("min_length", 0)
        )
        logprobs[:, banned + settings.get("begin_suppress_tokens", []) * (length == len(self._opening))] = -np.inf
        if size := settings.get("no_repeat_ngram_size"):
            for row, beam in zip(logprobs, self.beams, strict=True):
                ends = range(size - 1, length)
                row[[beam[at] for at in ends if beam[at - size + 1 : at] == beam[length - size + 1 :]]] = -np.inf
