"""Drops the tokens that a user's text is least likely to need. Their words are then spelt in smaller pieces.

A translator writes far fewer tokens than it reads. Those outside its shortlist come first and get a bias that rules
them out, so that the vocabulary's product can pass over them.
"""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regard.compress.parts import Parts
from regard.errors import RegardError
from regard.ops.decoding import RULED_OUT
from regard.spec import Decoding, Usage

_SMALLEST = re.compile(r"(?:##|▁)?.(?:</w>)?|<0x[0-9A-F]{2}>", re.DOTALL)  # what every other token can be spelt in


Sequences = Sequence[Sequence[int]]


def trimmed(
    parts: Parts, size: int, read: Sequences, shortlist: int | None = None, written: Sequences = ()
) -> tuple[Parts, dict[int, int]]:
    """The model with `size` tokens, of which it writes `shortlist`, and the new id of each token that is kept."""
    if parts.tokenizer is None:
        raise RegardError("This model has no tokenizer, so there is no telling which tokens it can do without.")
    if shortlist and not parts.spec.writes:
        raise RegardError(f"This {parts.spec.kind} model writes nothing, so it has no use for a shortlist.")
    definition, embedding = json.loads(parts.tokenizer), parts.tensors["embedding.weight"]
    model, order = definition["model"], _likeliest_first(embedding, [*read, *written])
    if model.keys() & {"target_side", "original_files"}:
        raise RegardError("This model's tokenizer is made of several files, and its vocabulary cannot be trimmed.")
    listed = model["vocab"]
    ids = listed if isinstance(listed, dict) else {piece: number for number, (piece, _) in enumerate(listed)}
    merges = [_joined(model, merge) for merge in model.get("merges", ())]
    halves = {ids[whole]: (ids[left], ids[right]) for left, right, whole in reversed(merges)}
    needed = {number for piece, number in ids.items() if _SMALLEST.fullmatch(piece) or piece == model.get("unk_token")}
    needed |= {token["id"] for token in definition["added_tokens"]} | {model.get("unk_id") or 0}
    _with_ids(parts.usage, _Noting(needed))
    _reframe(definition["post_processor"], _Noting(needed))
    kept = {each for token in needed for each in _with_halves(token, halves)}
    if not len(kept) <= size <= parts.spec.vocabulary:
        raise RegardError(
            f"The vocabulary cannot have {size:,} tokens. The range is {len(kept):,} to {parts.spec.vocabulary:,}."
        )
    if shortlist and not len(needed) <= shortlist <= size:
        raise RegardError(f"The shortlist cannot have {shortlist:,} tokens. The range is {len(needed):,} to {size:,}.")
    for token in filter(set(ids.values()).__contains__, order):
        if len(kept) + len(more := _with_halves(token, halves) - kept) <= size:
            kept |= more
    unwritten = set[int]()
    if shortlist:
        optional = filter((kept - needed).__contains__, _likeliest_first(embedding, written))
        unwritten = set(list(optional)[shortlist - len(needed) :])
    new = {old: number for number, old in enumerate([*sorted(unwritten), *sorted(kept - unwritten)])}
    if isinstance(listed, dict):
        model["vocab"] = {piece: new[number] for piece, number in listed.items() if number in new}
    else:
        model["vocab"] = [listed[number] for number in new if number < len(listed)]
        model["unk_id"] = new.get(model.get("unk_id"))
    if merges:
        model["merges"] = [merge[:2] for merge in merges if all(ids[piece] in new for piece in merge)]
    for token in definition["added_tokens"]:
        token["id"] = new[token["id"]]
    _reframe(definition["post_processor"], new)
    rows = torch.tensor([old for old in new if old < parts.spec.vocabulary])
    by_token = {"embedding.weight", "head.weight", "head.bias"}
    tensors = {name: tensor[rows] if name in by_token else tensor for name, tensor in parts.tensors.items()}
    spec = replace(parts.spec, vocabulary=len(rows))
    if unwritten and spec.head:
        spec = replace(spec, head=replace(spec.head, bias=True))
        tensors.setdefault("head.bias", torch.zeros(len(rows)))[: len(unwritten)] = RULED_OUT
    tokenizer = json.dumps(definition | {"padding": None}, ensure_ascii=False)
    return Parts(spec, _with_ids(parts.usage, new), tensors, tokenizer), new


def _likeliest_first(embedding: Tensor, sequences: Sequences) -> list[int]:
    """Embeddings tell languages and topics apart, so a line fitted through them ranks the unseen tokens."""
    tokens = np.fromiter(itertools.chain.from_iterable(sequences), np.int64)
    counts = torch.from_numpy(np.bincount(tokens, minlength=len(embedding))).float()
    x = embedding - embedding.mean(0)
    products, seen = x.T @ x, (counts > 0).float()
    ridge = 1e-3 * products.diagonal().mean() * torch.eye(len(products))
    guesses = x @ torch.linalg.solve(products + ridge, x.T @ seen)
    order: list[int] = (counts + guesses.sigmoid()).argsort(descending=True, stable=True).tolist()
    return order


def _joined(model: dict[str, Any], merge: str | list[str]) -> tuple[str, str, str]:
    left, right = merge.split(" ") if isinstance(merge, str) else merge
    return left, right, left + right.removeprefix(model.get("continuing_subword_prefix") or "")


def _with_halves(token: int, halves: Mapping[int, tuple[int, int]]) -> set[int]:
    """Byte-pair encoding reaches a token only through those that it is merged from."""
    return {token}.union(*(_with_halves(half, halves) for half in halves.get(token, ())))


class _Noting(dict[int, int]):
    """A renumbering that changes nothing, and notes which ids were asked for."""

    def __init__(self, asked: set[int]) -> None:
        self._asked = asked

    def __missing__(self, token: int) -> int:
        self._asked.add(token)
        return token


def _renumbered(value: Any, new: Mapping[int, int]) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(_renumbered(each, new) for each in value)
    return new[value] if isinstance(value, int) else value


def _with_ids(usage: Usage, new: Mapping[int, int]) -> Usage:
    def fields(part: object, *names: str) -> dict[str, Any]:
        return {name: _renumbered(getattr(part, name), new) for name in names}

    def decoding(old: Decoding) -> Decoding:
        return replace(old, **fields(old, "banned_tokens", "opening", "banned_first", "last_token"))

    tasks = tuple(replace(task, decoding=decoding(task.decoding), **fields(task, "lead")) for task in usage.tasks)
    own = fields(usage, "start_token", "end_tokens", "pad_token")
    return replace(usage, decoding=decoding(usage.decoding), tasks=tasks, **own)


def _reframe(processor: dict[str, Any] | None, new: Mapping[int, int]) -> None:
    """Renumbers, in place, the control tokens that a tokenizer puts round a text."""
    if processor is None:
        return
    for inner in processor.get("processors", ()):
        _reframe(inner, new)
    for holder in (processor, *processor.get("special_tokens", {}).values()):
        for name in holder.keys() & {"cls", "sep", "ids"}:
            holder[name] = _renumbered(holder[name], new)
