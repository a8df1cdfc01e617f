"""Images in the three dialects: where they may stand, what is refused, and what is not done twice."""

import json

import anthropic
import openai
import pytest

import harness
import pictures
import tiny_towers
from harness import Daemon
from pictures import chat_block, messages_block, responses_block, user

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
FILE = pictures.png(pictures.pattern(48, 40))
TOKENS = 6 * 5
SHOWN = "<|vision_start|>" + "<|image_pad|>" * TOKENS + "<|vision_end|>"
GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}
CALL = {"id": "call1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
LINK = {"type": "image_url", "image_url": {"url": "https://example.invalid/cat.png"}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_towers.write(tmp_path_factory.mktemp("sees"), "qwen3_5")


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, model):
    with Daemon(tmp_path_factory.mktemp("daemon"), model, served_name="m", cpu_threads=1) as running:
        yield running


def prompt_of(daemon, *messages):
    tokens = daemon.post("/tokenize", messages=messages)["tokens"]
    return daemon.post("/detokenize", tokens=tokens)["prompt"]


def refusal(daemon, path, **body):
    status, answer = daemon.request("POST", path, body | {"max_tokens": 1})
    assert status == 400, answer
    return answer["error"]["message"]


def test_the_official_clients_get_one_answer_about_a_picture(daemon):
    assert daemon.get("/status")["takes_images"]
    greedy = {"model": "m", "extra_body": {"temperature": 0, "ignore_eos": True}}
    with openai.OpenAI(base_url=daemon.url + "/v1", api_key="none") as client:
        chat = client.chat.completions.create(messages=[user("See", FILE, "it")], max_tokens=8, **greedy)
        items = [user("See", FILE, "it", block=responses_block, text="input_text")]
        response = client.responses.create(input=items, max_output_tokens=8, **greedy)
    with anthropic.Anthropic(base_url=daemon.url, api_key="none") as client:
        messages = [user("See", FILE, "it", block=messages_block)]
        message = client.messages.create(messages=messages, max_tokens=8, **greedy)
        counted = client.messages.count_tokens(model="m", messages=messages)
    assert chat.choices[0].message.content == response.output_text == message.content[0].text
    assert chat.usage.prompt_tokens == response.usage.input_tokens == counted.input_tokens > TOKENS


def test_a_tools_result_may_hold_images(daemon):
    def result(block):
        return [{"type": "text", "text": "Two:"}, block(FILE), block(FILE)]

    ask = {"role": "user", "content": "Look"}
    chat = [
        ask,
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "call1", "content": result(chat_block)},
    ]
    messages = [
        ask,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "call1", "name": "look", "input": {}}]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "call1", "content": result(messages_block)}],
        },
    ]
    items = [
        ask,
        {"type": "function_call", "call_id": "call1", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "call1", "output": result(responses_block)},
    ]
    assert f"Two:{SHOWN}{SHOWN}<|im_end|>" in prompt_of(daemon, *chat)
    count = daemon.post(CHAT, messages=chat, **GREEDY)["usage"]["prompt_tokens"]
    assert daemon.post(f"{MESSAGES}/count_tokens", messages=messages)["input_tokens"] == count
    assert daemon.post(RESPONSES, input=items, max_output_tokens=1)["usage"]["input_tokens"] == count


def test_an_image_token_that_was_typed_stays_one_token(daemon):
    typed = "<|image_pad|>"
    assert f"user\n{typed}{SHOWN}{typed}{SHOWN}{typed}<" in prompt_of(
        daemon, user(typed, FILE, typed, FILE, typed)
    )


def test_a_template_that_knows_only_text_still_shows_images(tmp_path, model):
    (tmp_path / "plain.jinja").write_text(
        "{% for m in messages %}{{ m.role + ': ' + m.content }}{% endfor %}"
    )
    with Daemon(tmp_path, model, chat_template=str(tmp_path / "plain.jinja")) as daemon:
        assert prompt_of(daemon, user("a", FILE, "b")) == f"user: a{SHOWN}b"


def test_qwens_own_template_numbers_the_pictures(tmp_path, model):
    if not (template := harness.REFERENCE_DATA / "templates" / "qwen3.6.jinja").exists():
        pytest.skip(f"{template} is absent")
    result = {"role": "tool", "tool_call_id": "call1", "content": [chat_block(FILE)]}
    chat = [user(FILE, "or", FILE), {"role": "assistant", "tool_calls": [CALL]}, result]
    defaults = {"chat_template_kwargs": {"add_vision_id": True}}
    with Daemon(tmp_path, model, chat_template=str(template), defaults=defaults) as daemon:
        prompt = prompt_of(daemon, *chat)
    assert f"user\nPicture 1: {SHOWN}orPicture 2: {SHOWN}<|im_end|>" in prompt
    assert f"<tool_response>\n{SHOWN}\n</tool_response>" in prompt


@pytest.mark.parametrize(
    ("block", "cause"),
    [
        (LINK, "never fetches a URL"),
        ({"type": "image", "source": {"type": "url", "url": "file:///cat.png"}}, "never fetches a URL"),
        ({"type": "input_image", "file_id": "file-1"}, "stores no files"),
        ({"type": "image_url", "image_url": "data:image/png,abc"}, "must begin like"),
        ({"type": "image_url", "image_url": "data:image/png;base64,!!!!"}, "not base64"),
        (chat_block(FILE[:-40]), "PNG is damaged"),
        (chat_block(pictures.raw_png(20000, 20000, b"")), "20000 by 20000 pixels"),
    ],
)
def test_a_bad_image_is_refused_when_new_and_becomes_a_note_later(daemon, block, cause):
    bad = {"role": "user", "content": [{"type": "text", "text": "See"}, block]}
    for path, key in [(CHAT, "messages"), (MESSAGES, "messages"), (RESPONSES, "input")]:
        message = refusal(daemon, path, **{key: [bad]})
        assert cause in message and f"({key}.0.content.1.image)" in message
    prompt = prompt_of(daemon, bad, {"role": "assistant", "content": "No"}, user(FILE))
    assert "See\n[An image was left out: " in prompt and cause in prompt and prompt.count(SHOWN) == 1


def test_a_request_is_refused_from_its_headers_before_anything_is_decoded(daemon):
    def hollow(side):
        return pictures.raw_png(side, side, b"")

    assert "513 images, but the limit is 512" in refusal(daemon, CHAT, messages=[user(*[hollow(1)] * 513)])
    assert "pixels, but the limit is" in refusal(daemon, CHAT, messages=[user(*[hollow(8192)] * 17)])
    assert "maximum context length" in refusal(daemon, CHAT, messages=[user(*[hollow(64)] * 100)])
    sound = {"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}
    assert "only text and images" in refusal(daemon, CHAT, messages=[sound])


def test_the_cache_serves_an_image_only_to_the_same_pixels(daemon):
    def cached(pixels, **fields):
        chat = [
            user(pictures.png(pixels), "Tell me all about it, at length and in order, from left to right.")
        ]
        usage = daemon.post(CHAT, messages=chat, **GREEDY, **fields)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    pixels = pictures.pattern(48, 40, seed=7)
    assert cached(pixels) == 0 and cached(pixels) > TOKENS + 8
    assert cached(pixels, cache_salt="other") == 0
    pixels[-1, -1, -1] ^= 1
    assert cached(pixels) == 0


# ---- Without the tower


def assert_serves_only_text(daemon, cause):
    assert not daemon.get("/status")["takes_images"]
    assert cause in refusal(daemon, CHAT, messages=[user(FILE)])
    history = [user(FILE), {"role": "assistant", "content": "No"}, user("Go on")]
    assert "[An image was left out: this model reads only text.]" in prompt_of(daemon, *history)


def test_text_is_the_same_with_the_setting_off(tmp_path, model, daemon):
    with Daemon(tmp_path, model, images=False) as blind:
        assert_serves_only_text(blind, '"images" is false')
        assert tiny_towers.answer(blind, [user("Hello")], 4) == tiny_towers.answer(daemon, [user("Hello")], 4)


def spoil_weights(folder):
    tensors = tiny_towers.weights("qwen3_5")
    del tensors["model.visual.merger.norm.bias"]
    return tiny_towers.write(folder, "qwen3_5", tensors), {}, "no tensor model.visual.merger.norm.bias"


def spoil_settings(folder):
    tiny_towers.write(folder, "qwen3_5")
    (folder / "preprocessor_config.json").write_text(json.dumps({"resample": "best"}))
    return folder, {}, "resample"


def narrow_steps(folder):
    return tiny_towers.write(folder, "gemma4"), {"max_step_tokens": 64}, "raise max_step_tokens"


@pytest.mark.parametrize("obstacle", [spoil_weights, spoil_settings, narrow_steps])
def test_a_tower_that_cannot_run_stops_a_start_only_if_it_was_asked_for(tmp_path, obstacle):
    model, settings, cause = obstacle(tmp_path / "model")
    with Daemon(tmp_path / "auto", model, **settings) as daemon:
        assert_serves_only_text(daemon, cause)
        assert "images are off" in daemon.log()
    with Daemon(tmp_path / "on", model, images=True, wait=False, **settings) as daemon:
        assert daemon.process.wait(120) == 78 and cause in daemon.log()
