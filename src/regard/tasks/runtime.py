"""What every task works with, and the checks that keep bad token ids away from the kernels."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from regard.data.batches import batches
from regard.data.tokenizer import Tokenizer
from regard.engine.engine import Engine
from regard.errors import RegardError
from regard.ops.decoding import RULED_OUT
from regard.spec import Frames, Patches, Spec, Usage

TOKENISED_AT_ONCE = 1 << 16  # characters
MASKS = "[MASK]", "<mask>"


@dataclass(frozen=True)
class Runtime:
    spec: Spec
    usage: Usage
    engine: Engine
    optional_tokenizer: Tokenizer | None

    @property
    def tokenizer(self) -> Tokenizer:
        if self.optional_tokenizer is None:
            if not self.spec.vocabulary:
                raise RegardError(f"This model reads {self.reads}, not text. It offers: {', '.join(self.abilities)}.")
            raise RegardError(
                "This model has no tokenizer.json, so it takes only token ids. For a transformers checkpoint, "
                "`AutoTokenizer.from_pretrained(folder).save_pretrained(folder)` writes one."
            )
        return self.optional_tokenizer

    @property
    def reads_text(self) -> bool:
        return not (self.spec.encoder and self.spec.encoder.inputs)

    @property
    def reads(self) -> str:
        """What the model takes, for messages."""
        signals = {Patches: "images", Frames: "sound"}.get(type(self.spec.inputs), "sequences of numeric vectors")
        return " or ".join(["text"] * self.reads_text + [signals] * bool(self.spec.inputs))

    @property
    def dimensions(self) -> int | None:
        """Of one input, where that may be an array of numbers."""
        return None if self.reads_text else 3 if isinstance(self.spec.inputs, Patches) else 2

    @property
    def mask_token(self) -> int | None:
        controls = self.optional_tokenizer.control_tokens if self.optional_tokenizer else {}
        named = dict(self.usage.template_tokens).get("mask_token", "")
        return next((controls[text] for text in (named, *MASKS) if text in controls), None)

    @functools.cached_property
    def abilities(self) -> list[str]:
        spec, tasks = self.spec, {task.name for task in self.usage.tasks}
        predicts = bool(spec.head) and self.reads_text
        writes, rewrites = spec.writes and self.reads_text, predicts and spec.kind == "encoder-decoder"
        reads = spec.classifier.reads if spec.classifier else None
        able = {
            "chat": writes and self.usage.chat_template,
            "classify": spec.partner or reads not in (None, "tokens"),
            "embed": not isinstance(spec.inputs, Frames),
            "fill_mask": predicts and not writes and self.mask_token is not None,
            "generate": writes,
            "logits": predicts,
            "score": writes,
            "summarize": rewrites and ("summarization" in tasks or not tasks),  # many a fine-tuned one names no task
            "tag": reads == "tokens" and self.reads_text,
            "transcribe": spec.head and isinstance(spec.inputs, Frames) and "transcription" in tasks,
            "translate": rewrites and "translation" in tasks,
        }
        return [name for name, can in able.items() if can]

    @functools.cached_property
    def ruled_out(self) -> frozenset[int]:
        """The tokens outside a shortlist, which the model reads and does not write."""
        bias = self.engine.module.head.bias if self.engine.module.head else None
        return frozenset(() if bias is None else np.flatnonzero(bias.detach().numpy() < RULED_OUT / 2).tolist())

    def require(self, ability: str) -> None:
        if ability not in self.abilities:
            raise self.inability(ability)

    def inability(self, ability: str) -> RegardError:
        reading = f" It reads {self.reads}." if self.spec.inputs else ""
        return RegardError(
            f"This {self.spec.kind} model has no `{ability}`. It offers: {', '.join(self.abilities)}.{reading}"
        )

    def ids(self, tokens: object) -> list[int]:
        """Token ids as a list, from a list, an array or a tensor, each checked against the vocabulary."""
        try:
            array = np.asarray(tokens)
        except ValueError, TypeError, RuntimeError:
            array = np.asarray(None)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise RegardError(f"Expected text or a flat list of token ids, but got {repr(tokens)[:60]}.")
        if array.size and not 0 <= array.min() <= array.max() < self.spec.vocabulary:
            wrong = array.min() if array.min() < 0 else array.max()
            raise RegardError(f"The token id {wrong} is outside this model's range, 0 to {self.spec.vocabulary - 1}.")
        checked: list[int] = array.tolist()
        return checked

    def plausible[Item](self, item: Item) -> Item:
        """A text that has to fit the context. One that is far too long is refused before it is tokenised."""
        context = max(stack.context for stack in (self.spec.encoder, self.spec.decoder) if stack)
        if isinstance(item, str) and self.tokenizer.is_far_over(item, context):
            raise RegardError(
                f"A text has {len(item):,} characters, and this model takes at most {context:,} tokens. "
                "Shorten or split it."
            )
        return item

    def tokenise(self, items: Iterable[object], framed: bool = True, control: bool = False) -> Iterator[list[int]]:
        """The checked ids of each text. An item that is token ids already passes as it is."""
        for batch in batches(
            items, TOKENISED_AT_ONCE, lambda item: 16 + (len(item) if isinstance(item, str) else 1024)
        ):
            texts = [item for item in batch if isinstance(item, str)]
            encoded = self.tokenizer.encode(texts, framed, control) if texts else []
            if max(map(max, filter(None, encoded)), default=0) >= self.spec.vocabulary:
                raise RegardError("The tokenizer gives ids past the model's vocabulary. They do not belong together.")
            ready = iter(encoded)
            yield from (next(ready) if isinstance(item, str) else self.ids(item) for item in batch)
