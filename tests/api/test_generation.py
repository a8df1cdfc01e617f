"""Chat completions and completions, through the official client and over plain HTTP."""

import concurrent.futures
import json
import lzma
import math

import openai
import pytest

import harness
import tiny

HELLO = [{"role": "user", "content": "Hello"}]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


@pytest.fixture(scope="module")
def client(daemon):
    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="unused", max_retries=0) as official:
        yield official


def chat(daemon, messages=HELLO, **options):
    defaults = {"max_tokens": 24, "seed": 1, "ignore_eos": True}
    return daemon.post(CHAT, messages=messages, **defaults | options)["choices"][0]


def complete(daemon, prompt="Hello", **options):
    defaults = {"max_tokens": 24, "seed": 1, "ignore_eos": True}
    return daemon.post(COMPLETIONS, prompt=prompt, **defaults | options)["choices"][0]


def token_ids(choice):
    return [int(name.removeprefix("token_id:")) for name in choice["logprobs"]["tokens"]]


def test_the_trained_model_streams_a_sensible_answer_and_ends_its_turn(tmp_path, trained_model):
    question = [{"role": "user", "content": "What is the capital of France? Answer with one word."}]
    with (
        harness.Daemon(tmp_path, trained_model, max_context=256, kv_cache_tokens=1024) as daemon,
        openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="unused") as client,
    ):
        model = client.models.list().data[0].id
        chunks = list(
            client.chat.completions.create(model=model, messages=question, temperature=0, stream=True)
        )
    assert "Paris" in "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_a_stream_has_an_event_for_each_token_and_then_the_usage(client):
    options = {"model": "org/tiny", "messages": HELLO, "seed": 5, "max_completion_tokens": 200}
    options |= {"logprobs": True, "top_logprobs": 5, "extra_body": {"ignore_eos": True}}
    whole = client.chat.completions.create(**options)
    stream = client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    *chunks, last = stream
    choices = [chunk.choices[0] for chunk in chunks]

    last.usage.prompt_tokens_details = whole.usage.prompt_tokens_details  # the first request filled the cache
    assert last.choices == [] and last.usage == whole.usage and whole.usage.completion_tokens == 200
    assert [choice.finish_reason for choice in choices] == [None] * 199 + ["length"]
    assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * 199
    assert len({chunk.id for chunk in [*chunks, last]}) == 1 and not any(chunk.usage for chunk in chunks)
    assert "".join(choice.delta.content for choice in choices) == whole.choices[0].message.content
    assert [choice.logprobs.content[0] for choice in choices] == whole.choices[0].logprobs.content
    # Random bytes: some characters were split over tokens.
    assert any(choice.delta.content == "" for choice in choices)


def test_bytes_in_logprobs_rebuild_the_text(daemon):
    choice = chat(daemon, max_tokens=600, temperature=3, logprobs=True, top_logprobs=2)
    entries = choice["logprobs"]["content"]
    rebuilt = bytes(byte for entry in entries for byte in entry["bytes"])
    assert len(entries) == 600 and rebuilt.decode(errors="replace") == choice["message"]["content"]
    for entry in entries:
        first, second = entry["top_logprobs"]
        assert 0 >= first["logprob"] >= max(second["logprob"], entry["logprob"])


def test_a_seed_repeats_an_answer_whatever_else_runs_and_no_seed_does_not(daemon):
    seeds = [1, 2, -1, 2**63 - 1, 2**64 - 1] * 2 + [None, None]
    with concurrent.futures.ThreadPoolExecutor(len(seeds)) as pool:
        texts = list(pool.map(lambda seed: complete(daemon, seed=seed, temperature=2)["text"], seeds))
    assert texts[:5] == texts[5:10] and len(set(texts)) == 7


@pytest.mark.parametrize(
    "narrow", [{"temperature": 1e-30}, {"top_k": 1}, {"top_p": 0}, {"top_p": 1e-9}, {"min_p": 1}], ids=str
)
def test_each_way_to_narrow_sampling_ends_in_greedy(daemon, narrow):
    greedy = complete(daemon, temperature=0)["text"]
    assert complete(daemon, **narrow)["text"] == greedy != complete(daemon, top_k=-1)["text"]


def test_a_stop_string_never_leaks_into_a_stream(daemon):
    options = {"prompt": "Hello", "max_tokens": 60, "seed": 3, "ignore_eos": True}
    text = complete(daemon, **options)["text"]
    stop = text[30:34]
    options["stop"] = ["", text[5:8] + "never", stop]
    whole = daemon.post(COMPLETIONS, **options)
    streamed = [event["choices"][0] for event in daemon.stream(COMPLETIONS, **options)]
    assert whole["choices"][0]["text"] == "".join(choice["text"] for choice in streamed)
    assert whole["choices"][0]["text"] == text[: text.index(stop)]
    assert streamed[-1]["finish_reason"] == whole["choices"][0]["finish_reason"] == "stop"
    assert len(streamed) == whole["usage"]["completion_tokens"] < 60
    # What was held back for a stop string that never came is released at the end.
    assert complete(daemon, **options | {"stop": text[-3:] + "never"})["text"] == text


def test_every_end_token_stops_generation_unless_they_are_ignored(daemon):
    ends = {tiny.END_OF_TEXT, tiny.END_OF_TURN}
    options = {"max_tokens": 500, "temperature": 50, "logprobs": 0, "return_tokens_as_token_ids": True}
    stopped = [complete(daemon, seed=seed, ignore_eos=False, **options) for seed in range(10)]
    assert {token_ids(choice)[-1] for choice in stopped if choice["finish_reason"] == "stop"} == ends
    assert not any(ends & set(token_ids(choice)[:-1]) or "<|" in choice["text"] for choice in stopped)
    ignored = complete(daemon, skip_special_tokens=False, **options)
    assert len(token_ids(ignored)) == 500 and ("<|im_end|>" in ignored["text"] or "<|end" in ignored["text"])


def test_an_echoed_prompt_is_scored_as_it_was_generated(daemon):
    options = {"logprobs": 2, "return_tokens_as_token_ids": True}
    prompt = daemon.post("/tokenize", prompt="Hello")["tokens"]
    generated = complete(daemon, **options)
    scored = complete(daemon, prompt + token_ids(generated), echo=True, max_tokens=0, **options)
    assert token_ids(scored) == prompt + token_ids(generated) and scored["finish_reason"] == "length"
    both = complete(daemon, echo=True, **options)
    for key in ["token_logprobs", "top_logprobs"]:
        assert scored["logprobs"][key][0] is None
        assert scored["logprobs"][key][len(prompt) :] == generated["logprobs"][key]
        assert both["logprobs"][key] == scored["logprobs"][key]


@pytest.mark.parametrize("logprobs", [None, 1])
@pytest.mark.parametrize("max_tokens", [0, 5])
@pytest.mark.parametrize("prompt", ["x", "naïve 😀\u2028<|im_end|>\0"], ids=["one token", "awkward"])
def test_echo_puts_the_prompt_first_streamed_or_not(daemon, prompt, max_tokens, logprobs):
    options = {
        "prompt": prompt,
        "max_tokens": max_tokens,
        "logprobs": logprobs,
        "seed": 1,
        "ignore_eos": True,
    }
    text = complete(daemon, echo=True, **options)["text"]
    assert text == prompt + complete(daemon, **options)["text"]
    with harness.Wire(daemon.port) as wire:
        *events, done = wire.begin_stream(COMPLETIONS, echo=True, **options)
    assert "".join(event["choices"][0]["text"] for event in events) == text and done == "[DONE]"


def test_text_offsets_count_characters_and_partial_characters_keep_their_names(daemon):
    logprobs = complete(daemon, "é the", echo=True, max_tokens=0, logprobs=20)["logprobs"]
    assert logprobs["tokens"] == ["bytes:\\xc3", "bytes:\\xa9", " the"] and logprobs["text_offset"] == [
        0,
        0,
        1,
    ]
    for top in logprobs["top_logprobs"][1:]:
        assert len(top) in (20, 21) and sum(map(math.exp, top.values())) <= 1


def test_a_prompt_may_be_text_or_ids_alone_or_in_a_list(daemon):
    ids = daemon.post("/tokenize", prompt="Hello")["tokens"]
    assert len({complete(daemon, prompt)["text"] for prompt in ["Hello", ["Hello"], ids, [ids]]}) == 1


def test_max_tokens_defaults_to_sixteen_or_to_the_rest_of_the_context(daemon):
    assert daemon.post(COMPLETIONS, prompt="a", ignore_eos=True)["usage"]["completion_tokens"] == 16
    long = [{"role": "user", "content": "x" * 980}]
    assert daemon.post(CHAT, messages=long, ignore_eos=True)["usage"]["total_tokens"] == 1024


def test_other_spellings_of_a_conversation_give_the_same_answer(daemon):
    plain = [{"role": "system", "content": "A\nB"}, {"role": "assistant", "content": ""}, *HELLO]
    parts = [{"type": "text", "text": "A"}, {"type": "text", "text": "B"}]
    returned = {"role": "assistant", "content": None, "tool_calls": [], "refusal": None}
    nulls = dict.fromkeys(["model", "stop", "tools", "temperature", "logprobs", "stream", "stream_options"])
    neutral = {"n": 1, "presence_penalty": 0.0, "logit_bias": {}, "response_format": {"type": "text"}}
    unknown = {"user": "u", "metadata": {"a": "b"}, "store": False, "a_future_field": [1]}
    other = [{"role": "developer", "content": parts}, returned, *HELLO]
    assert chat(daemon, other, **nulls, **neutral, **unknown) == chat(daemon, plain)


def test_half_of_an_emoji_becomes_the_replacement_character(daemon):
    assert complete(daemon, "a\ud83d", echo=True, max_tokens=0)["text"] == "a\ufffd"


def test_tokenize_renders_the_template_and_never_runs_the_users_text(daemon):
    answer = daemon.post("/tokenize", messages=[{"role": "user", "content": "{{ 6 * 7 }}"}])
    assert answer["count"] == len(answer["tokens"]) and answer["max_model_len"] == 1024
    rendered = daemon.post("/detokenize", tokens=answer["tokens"])["prompt"]
    assert rendered == "<|im_start|>user\n{{ 6 * 7 }}<|im_end|>\n<|im_start|>assistant\n"


def test_a_long_run_of_one_letter_is_tokenized(daemon):
    assert daemon.post("/tokenize", prompt="x" * 131072)["count"] == 131072


def test_the_models_own_defaults_and_the_clients_template_variables_apply(tmp_path):
    model = tiny.write(tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1}))
    (model / "chat_template.jinja").write_text(
        "{% if mood == 'bad' %}{{ raise_exception('not today') }}{% endif %}{{ mood + messages[0].content }}"
    )
    with harness.Daemon(tmp_path, model) as daemon:
        assert complete(daemon) == complete(daemon, temperature=0) != complete(daemon, top_k=0)
        tokens = daemon.post("/tokenize", messages=HELLO, chat_template_kwargs={"mood": "!"})["tokens"]
        assert daemon.post("/detokenize", tokens=tokens)["prompt"] == "!Hello"
        status, answer = daemon.request(
            "POST", CHAT, {"messages": HELLO, "chat_template_kwargs": {"mood": "bad"}}
        )
        assert status == 400 and "not today" in answer["error"]["message"]


def test_models_lists_the_served_name(client):
    assert [model.id for model in client.models.list()] == ["org/tiny"]
    assert client.models.retrieve("org/tiny").max_model_len == 1024
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


def test_sentencepiece_spaces_and_its_bos_are_where_they_belong(tmp_path):
    source = harness.REFERENCE_DATA / "tokenizers/llama2"
    if not source.exists():
        pytest.skip(f"{source} is not there")
    model = tiny.write(tmp_path / "model", vocab_size=32000)
    (model / "tokenizer.json").write_bytes(lzma.decompress((source / "tokenizer.json.xz").read_bytes()))
    (model / "tokenizer_config.json").write_bytes((source / "tokenizer_config.json").read_bytes())
    (model / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE)
    with harness.Daemon(tmp_path, model) as daemon:
        scored = complete(daemon, "Hello you", echo=True, logprobs=0, max_tokens=0)
        assert (scored["text"], scored["logprobs"]["tokens"]) == ("Hello you", ["<s>", " Hello", " you"])

        # A completion continues its prompt; an answer in a chat starts a text.
        completions = [complete(daemon, seed=seed, max_tokens=1, logprobs=0) for seed in range(8)]
        assert any(
            choice["text"] == choice["logprobs"]["tokens"][0] and choice["text"][0] == " "
            for choice in completions
        )
        answers = [chat(daemon, seed=seed, max_tokens=1, logprobs=True) for seed in range(8)]
        firsts = [(choice["logprobs"]["content"][0], choice["message"]["content"]) for choice in answers]
        spaced = [(entry, text) for entry, text in firsts if entry["token"][0] == " "]
        assert spaced and all(
            entry["token"][1:] == text == bytes(entry["bytes"]).decode() for entry, text in spaced
        )
