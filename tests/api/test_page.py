"""The page at GET /, in a real browser that can reach nothing but the daemon."""

import json

import pytest

import harness
import pictures
import scripted
import tiny
import tiny_towers
from browser import Browser, only_loopback, program
from systemd_harness import Service

KEY = "clé-of-the-page"
NAME = "<u>model</u>"
MARKUP = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script> &amp; <b>é</b>"
THOUGHT = "<i>Hm.</i>"
REFRAIN = "One, two, three, four, five, six, seven, eight, and again. "
STOP = "<|endoftext|>"
CONTEXT = 1 << 18  # no test waits for an answer to fill it
GATE = "/etc/tpd/gate"  # while it is there, no process starts
GATED = {"ExecStartPre": f"+/bin/sh -c 'while test -e {GATE}; do sleep 0.05; done'"}
DESKTOP, PHONE = (1280, 800), (360, 740)


def write_model(folder):
    """After a turn's usual end it starts its script again, so only one that has STOP ever ends."""
    scripts = {"markup": [THOUGHT, "</think>", MARKUP, STOP], "count": REFRAIN}
    template = scripted.TEMPLATE.replace(
        "enable_thinking | default(true)", "'count' not in messages[-1].content"
    )
    stop = scripted.Vocabulary(tiny.tokenizer()).added[STOP]
    scripted.write(folder, scripts, template=template, max_position_embeddings=CONTEXT, eos_token_id=stop)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stop}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": STOP}))
    return folder


@pytest.fixture
def browser(tmp_path):
    """The test's own thread shares its network, and so does a daemon that it starts."""
    if harness.is_sanitized():
        pytest.skip("the browser's tests run once, without a sanitizer")
    program()
    with only_loopback(), Browser(tmp_path / "browser") as opened:
        yield opened


@pytest.fixture
def service(tmp_path, browser):
    settings = {"api_keys": KEY, "served_name": NAME, "cpu_threads": 1, "kv_cache_tokens": CONTEXT}
    settings["speculation"] = {"method": "off"}  # which would only flood the browser with the refrain
    with Service(tmp_path / "unit", write_model(tmp_path / "model"), unit=GATED, **settings) as running:
        yield running


def ask(browser, text):
    browser.type("#prompt", text)
    browser.press_enter()


def give_key(browser, key):
    browser.type("#key", key)
    browser.press_enter()


def asks_for_a_key(browser):
    browser.wait_for_text("#state", "needs a key")
    ask(browser, "markup")
    browser.wait_for_text(".assistant .error", "needs a key")
    assert browser.of("#prompt", "value") == "markup"
    give_key(browser, "wrong")
    browser.wait_for_text("#key-note", "not valid")
    assert browser.text("#model") == ""
    give_key(browser, KEY)
    browser.wait_for_text("#state", "ready")
    assert not browser.shows("#attach")
    assert not browser.shows("#key-form") and browser.text("#model") == NAME
    browser.click("#clear")


def shows_markup_as_text(browser):
    ask(browser, f"markup {MARKUP}")
    harness.wait_for(lambda: browser.text(".content") and browser.shows("#send"), "the answer")
    assert browser.text(".user") == f"markup {MARKUP}"
    assert (browser.text(".reasoning"), browser.text(".content")) == (THOUGHT, MARKUP)
    assert browser.shows(".reasoning") and browser.text(".rate").startswith("4 tokens")
    assert browser.text("#turns :is(img, script, b, i), u") == "" and not browser.shows("#turns img")
    assert browser.evaluate("document.title") == "tpd"


def goes_on_after_a_drill(browser, service):
    browser.type("#admin-key", "wrong")
    browser.click("#drill")
    browser.wait_for_text("#drill-note", "not valid")
    browser.type("#admin-key", harness.ADMIN_KEY)
    browser.of("#fault", "options.item(2).setAttribute('selected', '')")
    service.manager.write(GATE, "")
    ask(browser, "count")
    browser.wait_for_text(".content", REFRAIN)
    browser.click("#drill")
    assert service.wait_for_exit().status == 70
    browser.wait_for_text(".rate", "paused for")
    before = browser.text(".content")
    service.manager.path(GATE).unlink()
    harness.wait_for(lambda: len(browser.text(".content")) > len(before), "text after the pause")
    browser.wait_for_text("#incidents", "device")
    assert browser.shows(".pause")
    browser.wait_for_text(".rate", "tokens/s")
    harness.wait_for(lambda: browser.of("#curve", "getBBox().height") > 0, "the chart")
    browser.click("#stop")
    browser.wait_for_text(".rate", "stopped")
    text = browser.text(".content")
    assert text == (REFRAIN * (len(text) // len(REFRAIN) + 1))[: len(text)]
    assert browser.text("#restarts") == "1 restart" and "cpu" in browser.text("#ranks")
    harness.wait_for(
        lambda: service.metric("vllm:request_success_total", finished_reason="abort"), "the stop"
    )


@pytest.mark.timed
def test_a_visit(service, browser, tmp_path):
    """Its screenshots are left in the test's folder."""
    browser.resize(*DESKTOP)
    browser.open(service.url)
    asks_for_a_key(browser)
    shows_markup_as_text(browser)
    browser.screenshot(tmp_path / "desktop.png")
    goes_on_after_a_drill(browser, service)
    browser.resize(*PHONE, mobile=True)
    assert browser.evaluate("document.documentElement.scrollWidth") == PHONE[0]
    browser.screenshot(tmp_path / "phone.png")

    urls = {event["request"]["url"] for event in browser.reported("Network.requestWillBeSent")}
    assert [url for url in urls if not url.startswith((f"{service.url}/", "data:"))] == []
    assert browser.reported("Runtime.exceptionThrown") == []
    assert [each for each in browser.reported("Log.entryAdded") if each["entry"]["source"] != "network"] == []


@pytest.mark.timed
def test_an_image_reaches_the_model_and_stays_in_the_conversation(browser, tmp_path):
    file = pictures.png(pictures.pattern(48, 40))
    (tmp_path / "picture.png").write_bytes(file)
    model = tiny_towers.write(tmp_path / "model", "qwen3_5")
    defaults = {"temperature": 0, "max_tokens": 6}
    with harness.Daemon(tmp_path / "daemon", model, defaults=defaults, cpu_threads=1) as daemon:
        browser.open(daemon.url)
        harness.wait_for(lambda: browser.shows("#attach"), "the button for images")
        browser.choose_file("#files", daemon.config)
        browser.wait_for_text("#ask-note", "tpd.json is not an image")
        browser.choose_file("#files", tmp_path / "picture.png")
        harness.wait_for(lambda: browser.of("#attachments img", "naturalWidth"), "the thumbnail")

        messages = []
        for question in [pictures.user(file, "What is it?"), {"role": "user", "content": "And now?"}]:
            ask(browser, "And now?" if messages else "What is it?")
            harness.wait_for(
                lambda: "first after" in browser.text(".rate") and browser.shows("#send"), "the answer"
            )
            messages.append(question)
            messages.append(daemon.post("/v1/chat/completions", messages=messages)["choices"][0]["message"])
            assert browser.text(".content") == messages[-1]["content"] != ""
        assert browser.shows(".user img") and not browser.shows("#attachments img")


def test_it_is_served_whole_and_only_at_the_root(tool_daemon):
    with tool_daemon.open("GET", "/") as answer:
        assert answer.getheader("Content-Type") == "text/html; charset=utf-8"
        assert "default-src 'none'" in answer.getheader("Content-Security-Policy")
        assert answer.read().endswith(b"</script>\n")
    assert tool_daemon.request("GET", "/index.html")[0] == 404
