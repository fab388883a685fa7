"""The routes, through OpenAI's own client, against the Python interface and transformers."""

import concurrent.futures
import json

import numpy as np
import openai
import pytest
import serving
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import regard
from regard.server import app, settings

MESSAGES = [{"role": "system", "content": "one two"}, {"role": "user", "content": "東京 three"}]
CHAT, TEXT = {"model": "org/llama", "messages": MESSAGES, "max_tokens": 12}, {"model": "org/llama", "prompt": "one"}

pytestmark = serving.OLD_COMPLETIONS


@pytest.fixture(scope="module")
def folders(saved):
    return {"org/llama": saved("llama")[1], "t5": serving.translator(saved), "bert": saved("bert")[1]}


@pytest.fixture(scope="module")
def server(folders):
    with serving.Running(folders, allowed_hosts=("regard.test",)) as running:
        yield running


@pytest.fixture(scope="module")
def python(folders):
    return {name: regard.load(folder) for name, folder in folders.items()}


def test_models_are_listed(server):
    assert [model.id for model in server.client.models.list()] == ["org/llama", "t5", "bert"]
    assert server.client.models.retrieve("org/llama").abilities[:3] == ["chat", "embed", "generate"]


@pytest.mark.parametrize("name", ["org/llama", "t5"])
@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.9, "seed": 4, "n": 3}, {"beams": 3, "n": 2}, {"stop": ["e", "o"], "frequency_penalty": 1.0}],
)
def test_completions_are_those_of_python_streamed_or_not(server, python, name, options):
    prompts = ["one two", "東京"]
    outputs = python[name].generate(prompts, max_tokens=30, **options)
    expected = [output for best in outputs for output in (best, *best.alternatives)]
    asked = {"model": name, "prompt": prompts, "max_tokens": 30, "extra_body": options}
    reply = Completion.model_validate(server.client.completions.create(**asked).to_dict(), strict=True)
    assert [(c.index, c.text, c.finish_reason) for c in reply.choices] == [
        (index, output.text, output.finish_reason) for index, output in enumerate(expected)
    ]
    assert reply.usage.prompt_tokens == sum(output.prompt_tokens for output in outputs)
    assert reply.usage.completion_tokens == sum(len(output.tokens) for output in expected)
    *chunks, last = server.client.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    for choice in reply.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
    assert (last.choices, last.usage) == ([], reply.usage)


def test_a_prompt_may_be_token_ids_and_gets_sixteen_tokens(server, python):
    reply = server.client.completions.create(model="org/llama", prompt=[5, 6], extra_body={"min_tokens": 16})
    assert reply.choices[0].text == python["org/llama"].generate([5, 6], min_tokens=16, max_tokens=16).text


def test_a_chat_is_that_of_python_and_its_reply_can_be_sent_back(server, python):
    reply = ChatCompletion.model_validate(server.client.chat.completions.create(**CHAT).to_dict(), strict=True)
    message = reply.choices[0].message
    assert message.content == python["org/llama"].chat(MESSAGES, max_tokens=12).text
    parts = {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}
    again = server.client.chat.completions.create(
        model="org/llama", messages=[message.model_dump(), parts], max_completion_tokens=5, tools=[], user="me"
    )
    plain = [{"role": "assistant", "content": message.content}, {"role": "system", "content": "a\nb"}]
    assert again.choices[0].message.content == python["org/llama"].chat(plain, max_tokens=5).text


def test_a_chat_without_a_limit_runs_to_the_end_of_the_context(server):
    reply = server.client.chat.completions.create(model="org/llama", messages=MESSAGES, extra_body={"min_tokens": 600})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (513, "length")


def test_a_stream_is_framed_as_published(server):
    status, text = server.ask(
        "/v1/chat/completions", CHAT | {"stream": True, "stream_options": {"include_usage": True}}
    )
    *events, done, nothing = text.split("\n\n")
    assert (status, done, nothing) == (200, "data: [DONE]", "") and all(event[:6] == "data: " for event in events)
    chunks = [json.loads(event[6:]) for event in events]
    assert len({ChatCompletionChunk.model_validate(chunk, strict=True).id for chunk in chunks}) == 1
    assert chunks[0]["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert chunks[-2]["choices"] == [{"index": 0, "delta": {}, "logprobs": None, "finish_reason": "stop"}]
    assert [chunk["usage"] is None for chunk in chunks] == [True] * (len(chunks) - 1) + [False]


@pytest.mark.parametrize("options", [{}, {"temperature": 1.5, "seed": 1, "presence_penalty": 1.0}])
def test_log_probabilities_are_those_of_transformers(server, python, saved, options, monkeypatch):
    monkeypatch.setattr("regard.server.driver.CHUNK_SECONDS", 0)
    asked, model = CHAT | options | {"logprobs": True, "top_logprobs": 4}, python["org/llama"]
    (choice,) = ChatCompletion.model_validate(server.client.chat.completions.create(**asked).to_dict()).choices
    prompt, tokens = model.chat_prompt(MESSAGES), model.chat(MESSAGES, max_tokens=12, **options).tokens
    tokens = [token for token in tokens if token != tiny.END]
    with torch.no_grad():
        rows = tiny.reference_logits(saved("llama")[0], prompt + tokens)[len(prompt) - 1 : -1].log_softmax(-1)
    for entry, token, row in zip(choice.logprobs.content, tokens, rows, strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-4)
        assert [rival.logprob for rival in entry.top_logprobs] == pytest.approx(row.topk(4).values.tolist(), abs=1e-4)
    spelt = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert spelt.decode(errors="replace") == choice.message.content
    with server.client.chat.completions.stream(**asked) as stream:
        (joined,) = [e.content for e in stream if e.type == "logprobs.content.done"]
    assert joined == choice.logprobs.content


def test_a_completion_lists_its_tokens_with_their_offsets(server, python):
    (choice,) = server.client.completions.create(**TEXT, logprobs=2).choices
    listed, output = choice.logprobs, python["org/llama"].generate("one", max_tokens=16, logprobs=True)
    assert listed.token_logprobs == pytest.approx(output.logprobs[:-1], abs=1e-5) and output.tokens[-1] == tiny.END
    for token, logprob, top in zip(listed.tokens, listed.token_logprobs, listed.top_logprobs, strict=True):
        assert len(top) == 2 and top[token] == logprob == max(top.values())
    assert listed.text_offset[0] == 0 and listed.text_offset == sorted(listed.text_offset)


def test_embeddings_in_both_encodings(server, python):
    texts = ["one two", "東京", "three " * 600]
    for options in ({}, {"encoding_format": "float", "dimensions": 48}):  # the client asks for base64 by itself
        reply = server.client.embeddings.create(model="bert", input=texts, **options)
        CreateEmbeddingResponse.model_validate(reply.to_dict(), strict=True)
        assert np.array_equal([item.embedding for item in reply.data], python["bert"].embed(texts))
        assert reply.usage.prompt_tokens == sum(map(len, python["bert"].tokenizer.encode(texts)))


def test_translation_with_a_glossary_and_flags(server, python):
    texts, glossary = ["The fox jumps.\n\nSee {{name}} 12.", ""], {"fox": "dog"}
    status, reply = server.ask("/v1/translate", {"input": texts, "target": "fr", "glossary": glossary})
    expected = python["t5"].translate(texts, target="fr", glossary=glossary)
    assert status == 200 and "dog" in reply["data"][0]["text"] and reply["data"][0]["flags"]
    for item, result in zip(reply["data"], expected, strict=True):
        assert (item["text"], item["confidence"], item["flags"]) == (result.text, result.confidence, [*result.flags])
        assert [doubt["line"] for doubt in item["doubts"]] == [doubt.line for doubt in result.doubts]


def test_classification_is_that_of_transformers(saved, tmp_path):
    torch.manual_seed(0)
    config = transformers.BertConfig.from_pretrained(saved("bert")[1], id2label={0: "a", 1: "b", 2: "c"})
    config.initializer_range = 0.3
    original, texts = transformers.BertForSequenceClassification(config).eval(), ["one two", "three"]
    original.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    with serving.Running({"labels": tmp_path}) as server:
        status, reply = server.ask("/v1/classify", {"input": texts})
    assert status == 200
    for text, item in zip(texts, reply["data"], strict=True):
        scores, order = (
            original(torch.tensor([tiny.tokenizer().encode(text)])).logits[0].softmax(0).sort(descending=True)
        )
        assert [label["name"] for label in item["labels"]] == ["abc"[index] for index in order]
        assert [label["score"] for label in item["labels"]] == pytest.approx(scores.tolist(), abs=1e-4)


def test_under_sixteen_clients_each_answer_is_the_one_given_alone(folders):
    """In a cache so small that sequences have to give way."""
    long = {"max_tokens": 120, "min_tokens": 100}
    kinds = [
        ("/v1/chat/completions", CHAT | long | {"temperature": 1.0, "logprobs": True, "top_logprobs": 2, "n": 2}),
        ("/v1/completions", TEXT | long | {"prompt": "one two three " * 60, "temperature": 0.7, "top_k": 9}),
        ("/v1/completions", TEXT | {"beams": 3, "max_tokens": 50, "logprobs": 0}),
        ("/v1/completions", TEXT | long | {"model": "t5", "temperature": 1.0}),
    ]
    work = [(path, body | {"seed": seed}) for seed in range(6) for path, body in kinds]
    for count in range(1, 5):
        work.append(("/v1/translate", {"input": "A fox. " * count, "target": "de", "glossary": {"fox": "dog"}}))
        work.append(("/v1/embeddings", {"model": "t5", "input": "one " * count}))

    def answer(request):
        status, reply = server.ask(*request)
        assert status == 200
        return reply.get("choices") or reply["data"]

    with serving.Running(folders, cache_mib=0.25) as server, concurrent.futures.ThreadPoolExecutor(16) as clients:
        together, steps = list(clients.map(answer, work)), server.metric("regard_steps_total")
        assert server.metric("regard_preemptions_total") > 0 < server.metric("regard_reused_tokens_total")
        assert together == list(map(answer, work))
        assert server.metric("regard_steps_total") - steps > steps  # so they had shared steps
        assert (
            "MiB of cache"
            in server.ask("/v1/completions", TEXT | {"beams": 16, "max_tokens": 400})[1]["error"]["message"]
        )


def test_published_options_that_ask_for_nothing_change_nothing(server):
    idle = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": {"a": "b"}}
    idle |= {"prompt_cache_key": "a", "safety_identifier": "b", "top_p": 0, "temperature": 1.5}
    greedy, asked = (server.client.chat.completions.create(**CHAT | more) for more in ({"temperature": 0}, idle))
    assert asked.choices == greedy.choices


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("chat/completions", CHAT | {"tools": [{"type": "function"}]}, "tools"),
        ("chat/completions", CHAT | {"response_format": {"type": "json_object"}}, "response_format"),
        ("chat/completions", CHAT | {"messages": [{"role": "user", "content": "a", "name": "b"}]}, "name"),
        ("chat/completions", CHAT | {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        ("chat/completions", CHAT | {"messages": [{"role": "user", "content": "é" * 300}]}, "messages"),
        ("chat/completions", CHAT | {"top_logprobs": 2}, "top_logprobs"),
        ("chat/completions", CHAT | {"max_completion_tokens": 3}, "max_tokens"),
        ("completions", TEXT | {"echo": True}, "echo"),
        ("completions", TEXT | {"logit_bias": {"5": 1}}, "logit_bias"),
        ("completions", TEXT | {"temprature": 1}, "temprature"),
        ("completions", TEXT | {"stream_options": {"include_usage": True}}, "stream_options"),
        ("completions", TEXT | {"max_tokens": "5"}, "max_tokens"),
        ("completions", TEXT | {"beams": settings.MAX_BEAMS + 1}, "beams"),
        ("completions", TEXT | {"prompt": ["a"] * 20, "n": settings.MAX_N}, "n"),
        ("completions", TEXT | {"prompt": [5] * 513, "stream": True}, "prompt"),
        ("completions", TEXT | {"prompt": "a" * 100_000}, "prompt"),
        ("completions", TEXT | {"model": None}, "model"),
        ("embeddings", {"model": "bert", "input": ["a"] * (settings.MAX_INPUTS + 1)}, "input"),
        ("embeddings", {"model": "bert", "input": "é" * settings.MAX_PASS_TOKENS}, "input"),
        ("embeddings", {"model": "bert", "input": [5, 6]}, "input"),
        ("embeddings", {"model": "bert", "input": "a", "dimensions": 8}, "dimensions"),
        ("translate", {"input": "a", "target": "de", "glossary": "terms.csv"}, "glossary"),
        ("inspect", {"model": "t5", "input": "é" * settings.MAX_INSPECTED_TOKENS}, "input"),
    ],
)
def test_what_is_not_supported_or_over_a_limit_is_refused_by_name(server, path, body, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.client.post(f"/{path}", body=body, cast_to=object)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")
    assert param in refusal.value.body["message"].lower()


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v1/completions", b"{", 400, "not valid JSON"),
        ("/v1/completions", b'{"prompt": "\\ud800"}', 400, "not valid JSON"),
        ("/v1/completions", b'{"prompt": "a", "top_p": NaN}', 400, "not valid JSON"),
        ("/v1/completions", b"[" * 202 + b"]" * 202, 400, "recursion limit"),
        ("/v1/completions", b"[]", 400, "JSON object"),
        ("/v1/completions", b" " * (settings.MAX_BODY + 1), 413, "4 MiB"),
        ("/v1/completions", [b" " * settings.MAX_BODY, b"{}"], 413, "4 MiB"),  # in chunks, with no length given
        ("/v1/completions", TEXT | {"prompt": [300]}, 400, "outside this model's range"),
        ("/v1/completions", TEXT | {"top_p": 2}, 400, "top_p"),
        ("/v1/completions", TEXT | {"model": "bert"}, 400, "no `generate`"),
        ("/v1/translate", {"input": "a", "target": "ja"}, 400, "en to de, en to fr"),
        ("/v1/completions", None, 405, "no route"),
        ("/docs", None, 404, "no route"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_mistake_gets_its_status_and_its_cause(server, path, body, status, words):
    got, reply = server.ask(path, body)
    assert got == status and words in reply["error"]["message"]


def test_a_request_cannot_load_a_model(server, saved):
    with pytest.raises(openai.NotFoundError) as refusal:
        server.client.completions.create(model=str(saved("llama")[1]), prompt="one")
    assert refusal.value.code == "model_not_found"


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 4) | st.sampled_from([1e308, 10**30, 1e-300]) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["role", "content", "type"]), inner),
    max_leaves=4,
)


@pytest.mark.parametrize("route", app._ROUTES[:4], ids=lambda route: route.path)
@given(data=st.data())
def test_no_value_of_any_field_is_a_server_error(server, route, data):
    valid = CHAT | TEXT | {"input": "a", "target": "de"} | ({"model": "t5"} if route.ability == "translate" else {})
    body = {name: value for name, value in valid.items() if name in route.body.model_fields}
    body |= data.draw(st.dictionaries(st.sampled_from(list(route.body.model_fields)), VALUES, min_size=1, max_size=2))
    assert server.ask(route.path, body)[0] in (200, 400, 404)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]"}, 200),
        ({"Host": "Regard.test", "Origin": "https://regard.test"}, 200),
        ({"Host": "other.test"}, 403),
        ({"Host": "localhost.other.test"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin_are_checked(server, headers, status):
    assert server.ask("/v1/completions", TEXT, headers)[0] == server.ask("/", None, headers)[0] == status
