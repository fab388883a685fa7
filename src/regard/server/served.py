"""The models on offer. A request can only pick among them."""

import asyncio
import time
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from regard.engine.scheduler import Budget
from regard.errors import RegardError
from regard.model import Model
from regard.server.driver import Driver
from regard.server.refusals import Refusal
from regard.spec import Options, Patches
from regard.tasks import classify, embed, generate
from regard.tasks.languages import offered_pairs
from regard.tasks.translate import Translator

STEP_TOKENS = 256  # bounds how long a step takes, and so how long a new prompt delays everyone's next token
PREFIX_SHARE = 0.25  # of the cache, which may be spent on keeping old prompts

_ROUTED = ("chat", "classify", "embed", "generate", "translate")
# One of each way to choose tokens, since each has its own kernels and its own record.
_TRIALS: tuple[Options, ...] = (
    {"temperature": 0.0, "beams": 1},
    {"temperature": 0.0, "beams": 1, "logprobs": True},
    {"temperature": 1.0},
    {"temperature": 1.0, "logprobs": True},
    {"temperature": 1.0, "repetition_penalty": 1.1},
    {"beams": 4},
)


class Served:
    def __init__(self, name: str, model: Model, cache_bytes: int) -> None:
        self.name, self.model, self.created = name, model, int(time.time())
        self.runtime = model.runtime  # taken once: a model whose module has been lent makes a new one at each use
        self.abilities, self._sees = self.runtime.abilities, isinstance(model.spec.inputs, Patches)
        if self.runtime.reads_text:
            self.tokenizer = self.runtime.tokenizer
        elif not self._sees:
            raise RegardError(f"{name} reads {self.runtime.reads}, and the server takes only text and images.")
        self.translations = offered_pairs(self.runtime)
        self.runtime.engine.set_budget(Budget(cache_bytes, int(cache_bytes * PREFIX_SHARE), STEP_TOKENS, preempts=True))
        self.driver: Driver | None = None

    def warm_up(self, loop: asyncio.AbstractEventLoop) -> None:
        """Compiles kernels and packs weights, so that no client waits for that."""
        runtime, text = self.runtime, "Hello."
        if "generate" in self.abilities:
            for options in _TRIALS:
                list(generate.generate(runtime, [text], runtime.usage.decoding.override({**options, "max_tokens": 2})))
            self.driver = Driver(runtime.engine, loop)
        if "translate" in self.abilities:
            list(Translator(runtime, *self.translations[0], {"max_tokens": 4}, {"Hello": "x"}).texts([text]))
        inputs: list[Any] = [text] * runtime.reads_text
        if self._sees:
            from regard.data.images import blank

            inputs.append(blank())
        if "classify" in self.abilities and runtime.spec.classifier:
            list(classify.classify(runtime, inputs))
        list(embed.embed(runtime, inputs))

    def describe(self) -> dict[str, Any]:
        return {
            "id": self.name,
            "object": "model",
            "created": self.created,
            "owned_by": "regard",
            "abilities": [name for name in self.abilities if name in _ROUTED],
            "reads": ["text"] * self.runtime.reads_text + ["images"] * self._sees,
            "labels": self.runtime.spec.classifier.labels if self.runtime.spec.classifier else (),
            "translations": [{"source": source, "target": target} for source, target in self.translations],
        }


def pick(models: Mapping[str, Served], name: str | None, ability: str | None = None) -> Served:
    if name is None:
        able = [served for served in models.values() if ability is None or ability in served.abilities]
        if len(able) != 1:
            raise Refusal(f"Name a model. This server has: {', '.join(models)}.", code="invalid_value", param="model")
        return able[0]
    if name not in models:
        message = f"The model {name[:200]!r} is not served here. This server has: {', '.join(models)}."
        raise Refusal(message, HTTPStatus.NOT_FOUND, "model_not_found", "model")
    if ability:
        models[name].runtime.require(ability)
    return models[name]
