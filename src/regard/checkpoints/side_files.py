"""Writes a `Usage` as the files that transformers and sentence-transformers keep beside the weights."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer

from regard.checkpoints.family import Family, Settings
from regard.checkpoints.folder import SENTENCE_SETTINGS
from regard.checkpoints.usage import DECODING_NAMES
from regard.checkpoints.vocabularies import original_files
from regard.spec import Decoding, Pooling, Spec, Usage
from regard.spec.usage import DEFAULT_MAX_TOKENS

_POOLING_FLAGS = {"mean": "mean_tokens", "max": "max_tokens", "first": "cls_token", "last": "lasttoken"}
_USUAL_SPELLINGS = {
    "mask_token": ("<mask>", "[MASK]"),
    "unk_token": ("<unk>", "[UNK]"),
    "cls_token": ("[CLS]",),
    "sep_token": ("[SEP]",),
}


def side_files(family: Family, config: Settings, spec: Spec, usage: Usage, tokenizer: str | None) -> dict[str, bytes]:
    if tokenizer is not None and spec.classifier and spec.kind == "decoder-only":
        usage = _with_distinct_pad(usage, tokenizer)
    tokens = _token_ids(spec, usage)
    files: dict[str, Any] = {"config.json": config | tokens | {"dtype": "float32"}}
    if spec.decoder and spec.head:
        decoding = usage.tasks[0].decoding if len(usage.tasks) == 1 else usage.decoding
        files["generation_config.json"] = tokens | _generation(decoding, spec)
    if tasks := _tasks(spec, usage):
        files["config.json"]["task_specific_params"] = tasks
        if limit := usage.tasks[0].max_source:
            files["config.json"]["n_positions"] = limit
    if usage.pooling != Pooling() and not spec.inputs:
        files |= _pooling(usage.pooling, spec.width)
    controls = {}
    if tokenizer is not None:
        definition = json.loads(tokenizer)
        controls = {token["content"]: token["id"] for token in definition["added_tokens"] if token["special"]}
        if originals := original_files(definition):
            files |= originals | {"tokenizer_config.json": json.loads(originals.get("tokenizer_config.json", "{}"))}
        else:
            settings = _tokenizer_settings(spec, usage, tokens, controls)
            files |= {"tokenizer.json": tokenizer.encode(), "tokenizer_config.json": settings}
    if usage.chat_template:
        files["chat_template.jinja"] = usage.chat_template.encode()
    family.write_usage(files, usage, controls)
    return {
        name: content if isinstance(content, bytes) else json.dumps(content, indent=2).encode()
        for name, content in files.items()
    }


def _with_distinct_pad(usage: Usage, tokenizer: str) -> Usage:
    """transformers classifies the last token that is not the pad. So a batch needs one, and no text may end in it."""
    built = Tokenizer.from_str(tokenizer)
    built.no_padding()
    controls = {at for at, token in built.get_added_tokens_decoder().items() if token.special}
    unused = controls - set(built.encode("").ids[-1:])
    pad = next((at for at in (usage.pad_token, *usage.end_tokens, *sorted(unused)) if at in unused), None)
    named = tuple(pair for pair in usage.template_tokens if pair[0] != "pad_token")
    return replace(usage, pad_token=pad, template_tokens=named)


def _token_ids(spec: Spec, usage: Usage) -> Settings:
    """Where a batch needs a pad token and the model has none, its end token serves."""
    if not spec.vocabulary:
        return {}
    ends, pad = list(usage.end_tokens), usage.pad_token
    ids = {
        "bos_token_id": usage.start_token,
        "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None),
        "pad_token_id": next(iter(ends), 0) if pad is None and spec.kind != "decoder-only" else pad,
    }
    if spec.kind == "encoder-decoder":
        ids |= {"bos_token_id": None, "decoder_start_token_id": usage.start_token or 0}
    return ids


def _generation(decoding: Decoding, spec: Spec) -> Settings:
    """Regard's limit on length is written out, since transformers' own default would cut texts at 20 tokens."""
    sampling = ("top_k", "top_p", "min_p")
    settings = {
        theirs: getattr(decoding, ours)
        for theirs, ours in DECODING_NAMES.items()
        if (decoding.temperature if ours in sampling else getattr(decoding, ours) != getattr(Decoding, ours))
    }
    limit = settings.pop("max_new_tokens", max(DEFAULT_MAX_TOKENS, decoding.min_tokens))
    if spec.encoder:
        settings["max_length"] = min(limit + 1, spec.last_stack.context)
    else:
        settings["max_new_tokens"] = limit
    if decoding.temperature:
        settings |= {"do_sample": True, "temperature": decoding.temperature}
    rest = {
        "forced_bos_token_id": next((choices[0] for choices in decoding.opening[:1] if len(choices) == 1), None),
        "forced_eos_token_id": decoding.last_token,
        "stop_strings": decoding.stop,
        "begin_suppress_tokens": decoding.banned_first,
        "suppress_tokens": [tokens[0] for tokens in decoding.banned_tokens if len(tokens) == 1],
        "bad_words_ids": [tokens for tokens in decoding.banned_tokens if len(tokens) > 1],
    }
    return settings | {key: value for key, value in rest.items() if value not in (None, (), [])}


def _tasks(spec: Spec, usage: Usage) -> Settings:
    """A task with language marks is the tokenizer's business."""
    tasks = {}
    for task in usage.tasks:
        if task.name != "transcription" and not (task.marks or task.lead):
            pair = f"_{task.source}_to_{task.target}" if task.source and task.target else ""
            tasks[task.name + pair] = {"prefix": task.prefix, **_generation(task.decoding, spec)}
    return tasks


def _pooling(pooling: Pooling, width: int) -> dict[str, Any]:
    modules = {"": "Transformer", "1_Pooling": "Pooling"} | ({"2_Normalize": "Normalize"} if pooling.normalise else {})
    flags = {f"pooling_mode_{flag}": mode == pooling.mode for mode, flag in _POOLING_FLAGS.items()}
    return {
        "modules.json": [
            {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for at, (path, kind) in enumerate(modules.items())
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": width, **flags},
        "sentence_bert_config.json": {"max_seq_length": pooling.max_length, "do_lower_case": pooling.lower_case},
        SENTENCE_SETTINGS: {
            "prompts": {"default": pooling.prefix} if pooling.prefix else {},
            "default_prompt_name": "default" if pooling.prefix else None,
            "truncate_dim": pooling.dimensions,
        },
    }


def _tokenizer_settings(spec: Spec, usage: Usage, ids: Settings, controls: Mapping[str, int]) -> Settings:
    """The generic class takes tokenizer.json as it is, where a family's own would rebuild parts of it."""
    stack, spellings = spec.decoder if spec.inputs else spec.encoder, {at: text for text, at in controls.items()}
    stack = stack or spec.last_stack
    named = {key: text for key, texts in _USUAL_SPELLINGS.items() for text in texts if text in controls}
    for key in ("bos_token", "eos_token", "pad_token"):
        if isinstance(at := ids.get(f"{key}_id"), int) and at in spellings:
            named[key] = spellings[at]
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **named,
        **dict(usage.template_tokens),
        "model_max_length": stack.context,
        "model_input_names": ["input_ids", *(["token_type_ids"] if stack.token_types > 1 else []), "attention_mask"],
        "clean_up_tokenization_spaces": usage.tidy_spaces,
    }
