"""Web pages may read answers only when their origin is configured."""

import subprocess

import pytest

import harness

PAGE, PATH = "http://localhost:3000", "/v1/completions"
KEY = {"Authorization": "Bearer secret"}
BODY = {"prompt": "a", "max_tokens": 2}
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}


@pytest.fixture(scope="module")
def shared(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("cors")
    (folder / "keys").write_text("secret\n")
    settings = {"cors_origins": ["https://chat.example.org", PAGE], "api_key_file": str(folder / "keys")}
    with harness.Daemon(folder, tiny_model, **settings) as running:
        yield running


def ask(daemon, method, body, headers, origin=PAGE):
    with daemon.open(method, PATH, body, headers | {"Origin": origin}) as response:
        response.read()
        return response.status, response.headers


def test_nothing_is_shared_by_default(daemon):
    for method, expected in [("OPTIONS", 405), ("POST", 200)]:
        status, headers = ask(daemon, method, BODY, PREFLIGHT)
        assert status == expected and "access-control" not in str(headers).lower()


def test_a_preflight_needs_no_key(shared):
    status, headers = ask(shared, "OPTIONS", None, PREFLIGHT)
    assert (status, headers["Access-Control-Allow-Origin"]) == (200, PAGE)
    assert headers["Access-Control-Allow-Methods"] == "POST"
    assert headers["Access-Control-Allow-Headers"] == "*, Authorization"


def test_answers_streams_and_errors_name_the_origin(shared):
    for body, key, expected in [
        (BODY, KEY, 200),
        (BODY | {"stream": True}, KEY, 200),
        ({}, KEY, 400),
        (None, {}, 401),
    ]:
        status, headers = ask(shared, "POST", body, key)
        assert (status, headers["Access-Control-Allow-Origin"], headers["Vary"]) == (expected, PAGE, "Origin")


@pytest.mark.parametrize("origin", [PAGE + "0", PAGE[:-1], "https://localhost:3000", "null", "*", ""])
def test_other_origins_get_no_permission(shared, origin):
    for method, body in [("OPTIONS", None), ("POST", BODY)]:
        assert "Access-Control-Allow-Origin" not in ask(shared, method, body, PREFLIGHT | KEY, origin)[1]


def test_a_star_is_any_origin_that_can_be_repeated(tmp_path, tiny_model):
    with harness.Daemon(tmp_path, tiny_model, cors_origins="*") as daemon:
        for origin, expected in [(PAGE, PAGE), ("http://" + "a" * 200, None), ("http://a\tb", None)]:
            assert ask(daemon, "POST", BODY, {}, origin)[1]["Access-Control-Allow-Origin"] == expected


@pytest.mark.parametrize("origin", [PAGE + "/", "localhost:3000", "https://*.example.org"])
def test_what_could_never_match_is_refused_at_start(tmp_path, tiny_model, origin):
    config = harness.write_config(tmp_path, tiny_model, harness.free_port(), cors_origins=[origin])
    result = subprocess.run([harness.TPD, "check", "--config", config], capture_output=True, text=True)
    assert result.returncode == 78 and f'"{origin}" is no origin' in result.stdout + result.stderr
