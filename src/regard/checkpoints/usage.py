"""Reads a `Usage` from the side files that transformers and sentence-transformers write."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from regard.checkpoints.folder import SENTENCE_SETTINGS, Config, read_json, read_template
from regard.errors import RegardError
from regard.spec import Decoding, Pooling, Spec, Task, Usage
from regard.spec.part import Count, Index, checked

DECODING_NAMES = {
    "num_beams": "beams",
    "no_repeat_ngram_size": "no_repeat_ngram",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    **{name: name for name in ("length_penalty", "early_stopping", "repetition_penalty", "top_k", "top_p", "min_p")},
}
_NOT_IMPLEMENTED = {
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "watermarking_config", "dola_layers")),
    "top_h": None,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "guidance_scale": 1.0,
    "penalty_alpha": 0.0,
    "token_healing": False,
    "num_beam_groups": 1,
    "encoder_repetition_penalty": 1.0,
    "encoder_no_repeat_ngram_size": 0,
}
_POOLING_MODES = {
    "mean": "mean",
    "max": "max",
    "cls": "first",
    "lasttoken": "last",
    "mean_tokens": "mean",
    "max_tokens": "max",
    "cls_token": "first",
}


def generation_settings(folder: Path, config: Config) -> Config:
    """Older checkpoints keep them in the config."""
    generation = Config.read(folder / "generation_config.json")
    return generation if generation.values else config


def tokenizer_settings(folder: Path) -> Config:
    older = Config.read(folder / "special_tokens_map.json").values
    return Config(older | Config.read(folder / "tokenizer_config.json").values, "tokenizer_config.json")


def special_tokens(tokenizer: Config) -> dict[str, str]:
    return {
        key: value if isinstance(value, str) else value["content"]
        for key, value in tokenizer.values.items()
        if key.endswith("_token") and (isinstance(value, str) or (isinstance(value, dict) and "content" in value))
    }


def read_usage(folder: Path, config: Config, spec: Spec) -> Usage:
    generation, tokenizer = generation_settings(folder, config), tokenizer_settings(folder)
    reads_source = spec.kind == "encoder-decoder"

    def token(key: str, hint: Any) -> Any:
        return generation.get(key, hint, config.get(key, hint))

    starts = ("decoder_start_token_id", "bos_token_id", "pad_token_id") if reads_source else ("bos_token_id",)
    ends, pad = token("eos_token_id", int | list[int]), config.get("pad_token_id", int, token("pad_token_id", int))
    decoding = _decoding(generation, Decoding(), reads_source)
    return Usage(
        start_token=next((token(key, int) for key in starts if token(key, int) is not None), None),
        end_tokens=(ends,) if isinstance(ends, int) else tuple(ends or ()),
        decoding=decoding,
        tasks=_tasks(config, decoding) if reads_source and spec.head else (),
        pooling=_pooling(folder, spec),
        tidy_spaces=tokenizer.get("clean_up_tokenization_spaces", bool, False),
        chat_template=_chat_template(folder, tokenizer),
        template_tokens=tuple(sorted(special_tokens(tokenizer).items())),
        pad_token=None if pad is None or pad < 0 else pad,
        origin=config.get("model_type", str),
    )


def _decoding(settings: Config, base: Decoding, reads_source: bool) -> Decoding:
    settings.expect(_NOT_IMPLEMENTED)
    fields: dict[str, Any] = {}
    if reads_source:  # these count the start token; for a decoder alone they count the prompt, and are not kept
        for theirs, ours, least in (("max_length", "max_tokens", 1), ("min_length", "min_tokens", 0)):
            if length := settings.get(theirs, int):
                fields[ours] = max(least, length - 1)
    for theirs, ours in DECODING_NAMES.items():
        if settings.values.get(theirs) is not None:
            fields[ours] = settings.values[theirs]
    if stops := settings.get("stop_strings", str | list[str]):
        fields["stop"] = (stops,) if isinstance(stops, str) else tuple(stops)
    if settings.get("do_sample", bool, False):
        fields = {"top_k": 50, **fields, "temperature": settings.get("temperature", float, 1.0), "beams": 1}
    if (first := settings.get("forced_bos_token_id", Index)) is not None and reads_source:
        fields["opening"] = ((first,),)
    if (last := settings.get("forced_eos_token_id", Index | list[Index])) not in (None, []):
        fields["last_token"] = last if isinstance(last, int) else last[0]
    fields["banned_first"] = tuple(settings.get("begin_suppress_tokens", list[Index], base.banned_first))
    banned = settings.get("bad_words_ids", list[list[int]], [])
    banned += [[token] for token in settings.get("suppress_tokens", list[int], [])]
    return replace(base, **fields, banned_tokens=tuple(map(tuple, banned)) or base.banned_tokens)


def _tasks(config: Config, decoding: Decoding) -> tuple[Task, ...]:
    tasks, settings = [], config.section("task_specific_params")
    for name in settings.values:
        if match := re.fullmatch(r"(translation)(?:_([\w-]+)_to_([\w-]+))?|summarization", name):
            section = settings.section(name)
            prefix, own = section.get("prefix", str, ""), _decoding(section, decoding, True)
            task = Task("translation" if match[1] else "summarization", prefix, match[2], match[3], own)
            tasks.append(replace(task, max_source=config.get("n_positions", Count)))  # as T5 was trained
    return tuple(tasks)


def _pooling(folder: Path, spec: Spec) -> Pooling:
    if not (folder / "modules.json").exists():
        return Pooling()
    sentence = Config.read(folder / "sentence_bert_config.json")
    limit = sentence.get("max_seq_length", int) or Config.read(folder / "tokenizer_config.json").get(
        "model_max_length", float
    )
    whole = Config.read(folder / SENTENCE_SETTINGS)
    prompts = whole.get("prompts", dict[str, str | None], {})
    pooling = Pooling(
        max_length=int(limit) if limit and limit < 2**31 else None,
        lower_case=sentence.get("do_lower_case", bool, False),
        prefix=whole.choice("default_prompt_name", {None: "", **({} if spec.classifier else prompts)}) or "",
        dimensions=whole.get("truncate_dim", Count),
    )
    for entry in checked(read_json(folder / "modules.json"), list[Any], "modules.json"):
        module = Config(entry, "modules.json")
        kind = module.get("type", str, "").rpartition(".")[2]
        if kind == "Pooling":
            path = folder / Path(module.get("path", str, "")).name / "config.json"
            pooling = replace(pooling, mode=_pooling_mode(path, bool(pooling.prefix)))
        elif kind == "Normalize":
            pooling = replace(pooling, normalise=True)
        elif kind != "Transformer":
            raise RegardError(f"modules.json has a {kind!r} module. Supported: Transformer, Pooling and Normalize.")
    return pooling


def _pooling_mode(path: Path, has_prefix: bool) -> Any:
    settings = Config(read_json(path), str(path))
    if has_prefix:
        settings.expect({"include_prompt": True})
    flags = [key.removeprefix("pooling_mode_") for key, on in settings.values.items() if "_mode_" in key and on]
    return settings.choice("pooling_mode", _POOLING_MODES, " and ".join(flags))


def _chat_template(folder: Path, tokenizer: Config) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_template(folder / "chat_template.jinja")
    template = tokenizer.get("chat_template", str | list[dict[str, str]])
    if isinstance(template, list):
        return next((entry.get("template") for entry in template if entry.get("name") == "default"), None)
    return None if template is None else str(template)
