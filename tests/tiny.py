"""Tiny random transformers models: the oracle for every family. Add one here, and it inherits the family tests."""

import tokenizers
import torch
import transformers as hf

from regard.kernels.cpu import isa

INT8_SLACK = 1.5 if isa.chosen().saturates else 1  # on errors, where rounding gives up half a bit
VOCABULARY, END = 300, 1
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "eos_token_id": END}
_T5 = _TOKENS | {"d_model": 40, "d_kv": 12, "d_ff": 72, "num_heads": 4, "num_layers": 2, "decoder_start_token_id": 0}
_STACK = _TOKENS | {"hidden_size": 48, "intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA = _STACK | {"num_key_value_heads": 2, "bos_token_id": 2, "max_position_embeddings": 512}
_ROPE = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
_LABELS = {"id2label": {0: "no", 1: "maybe", 2: "yes"}}
_OFFSET = {"pad_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 200}  # positions count from the pad's id
_DISTIL = _TOKENS | {"dim": 48, "hidden_dim": 100, "n_layers": 2, "n_heads": 4}
_BART = _TOKENS | {"d_model": 48, "bos_token_id": 3, "decoder_start_token_id": 2}
_BART |= {"encoder_layers": 1, "encoder_attention_heads": 4, "encoder_ffn_dim": 64}
_BART |= {"decoder_layers": 2, "decoder_attention_heads": 3, "decoder_ffn_dim": 72}
_SEQ2SEQ = _BART | {"max_position_embeddings": 200, "forced_eos_token_id": END}
_VISION = {"hidden_size": 40, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_VISION |= {"image_size": 24, "patch_size": 8}


def _make(kind, **settings):
    """By the class's name, so that transformers imports only the families in use."""
    return lambda: getattr(hf, kind)(getattr(hf, kind).config_class(**settings))


def _llama(**changes):
    return _make("LlamaForCausalLM", **_LLAMA | changes)


def _untied(kind):
    model = _make(kind, **_T5, feed_forward_proj="gated-gelu", tie_word_embeddings=False)()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    return model


MODELS = {
    "t5": lambda: hf.T5ForConditionalGeneration(hf.T5Config(**_T5, relative_attention_max_distance=40)),
    "t5-deep": lambda: hf.T5ForConditionalGeneration(hf.T5Config(**_T5, num_decoder_layers=3)),
    "flan-t5": lambda: _untied("T5ForConditionalGeneration"),
    "t5-classifier": _make("T5ForSequenceClassification", **_T5 | _LABELS),
    "mt5": lambda: _untied("MT5ForConditionalGeneration"),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**_TOKENS, bos_token_id=2, n_embd=48, n_head=4, n_layer=2)),
    "llama": _llama(),
    "llama-tied": _llama(tie_word_embeddings=True, attention_bias=True, mlp_bias=True, hidden_size=40, head_dim=12),
    "llama-linear": _llama(rope_parameters={"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}),
    "llama-3": _llama(
        rope_parameters={"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_ROPE}
    ),
    "llama-yarn": _llama(rope_parameters={"rope_type": "yarn", **_ROPE}),
    "llama-classifier": _make("LlamaForSequenceClassification", **_LLAMA | _LABELS),
    "mistral": _make("MistralForCausalLM", **_LLAMA, sliding_window=20),
    "qwen2": _make("Qwen2ForCausalLM", **_LLAMA, use_sliding_window=True, sliding_window=9, max_window_layers=1),
    "qwen3": _make("Qwen3ForCausalLM", **_LLAMA, head_dim=16, tie_word_embeddings=True),
    "gpt-neox": _make("GPTNeoXForCausalLM", **_STACK, rotary_pct=0.34, rotary_emb_base=500),
    "bert": _make("BertForMaskedLM", **_STACK),
    "bert-classifier": _make("BertForSequenceClassification", **_STACK | _LABELS),
    "bert-tokens": _make("BertForTokenClassification", **_STACK | _LABELS),
    "distilbert": _make("DistilBertForMaskedLM", **_DISTIL),
    "distilbert-classifier": _make("DistilBertForSequenceClassification", **_DISTIL | _LABELS),
    "roberta": _make("RobertaForMaskedLM", **_STACK | _OFFSET),
    "xlm-roberta-classifier": _make("XLMRobertaForSequenceClassification", **_STACK | _OFFSET | _LABELS),
    "mpnet": _make("MPNetForMaskedLM", **_STACK | _OFFSET),
    "eurobert": _make("EuroBertForMaskedLM", **_LLAMA, mask_token_id=3),
    "eurobert-classifier": _make(
        "EuroBertForSequenceClassification", **_LLAMA, mask_token_id=3, classifier_pooling="mean"
    ),
    "bart": _make("BartForConditionalGeneration", **_SEQ2SEQ),
    "bart-classifier": _make("BartForSequenceClassification", **_SEQ2SEQ | _LABELS),
    "marian": _make("MarianMTModel", **_SEQ2SEQ, scale_embedding=True, activation_function="swish"),
    "m2m100": _make("M2M100ForConditionalGeneration", **_BART | _OFFSET),
    "vit": _make("ViTForImageClassification", **_VISION | _LABELS),
    "clip": _make("CLIPModel", text_config=_STACK | {"bos_token_id": 2}, vision_config=_VISION, projection_dim=20),
    "whisper": _make(
        "WhisperForConditionalGeneration", **_BART, num_mel_bins=10, max_source_positions=50, begin_suppress_tokens=[7]
    ),
}
DECODERS = ["t5", "flan-t5", "gpt2", "llama"]


def tokenizer():
    """Byte-level, so that most characters take several tokens."""
    result = tokenizers.Tokenizer(tokenizers.models.BPE())
    result.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    result.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<pad>", "</s>", "<s>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = "one two three four five six seven eight nine ten, and the quick brown fox jumps over the lazy dog"
    result.train_from_iterator([text], trainer)
    result.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=result, bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=CHAT_TEMPLATE
    )


def trained_tensors(model):
    """By name. BART keeps one as a buffer, and Marian keeps its sinusoids as a parameter."""
    tensors = dict(model.named_parameters()) | {k: v for k, v in model.named_buffers() if k == "final_logits_bias"}
    return {k: v for k, v in tensors.items() if model.config.model_type != "marian" or "embed_positions" not in k}


@torch.no_grad()
def randomised(model):
    for key, parameter in trained_tensors(model).items():
        if parameter.dim() <= 1:  # ones and zeros would hide swapped names
            parameter.normal_(1.0 if key.endswith("weight") else 0.0, 0.2)
        else:
            parameter.normal_(0, 0.12 if "Attention" in key or ("_attn." in key and _is_bart(model)) else 0.25)
    return model.eval()


def _is_bart(model):
    return hasattr(model.config, "encoder_ffn_dim")


def save(name, folder):
    torch.manual_seed(0)
    model = randomised(MODELS[name]())
    if output := model.get_output_embeddings():
        output.weight.data[END] *= 2.5  # so that sequences end, and at different lengths
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model


def token_lists(seed, count, longest=30):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, longest + 1, (count,), generator=generator).tolist()
    return [torch.randint(3, VOCABULARY, (length,), generator=generator).tolist() for length in lengths]


def reference_logits(model, tokens, source=None):
    if model.config.is_encoder_decoder:
        return model(torch.tensor([source]), decoder_input_ids=torch.tensor([tokens])).logits[0]
    return model(torch.tensor([tokens])).logits[0]


def reference_outputs(model, prompt, **settings):
    """What transformers generates after the prompt, up to and including the end token, and its beams' scores."""
    ids = torch.tensor([prompt])
    result = model.generate(
        ids, attention_mask=torch.ones_like(ids), return_dict_in_generate=True, output_scores=True, **settings
    )
    end = model.generation_config.eos_token_id
    rows = result.sequences[:, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()
    return [row[: row.index(end) + 1] if end in row else row for row in rows], getattr(result, "sequences_scores", None)
