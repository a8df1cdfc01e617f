"""The configuration: its file, flags and environment, its examples, and the page that describes it."""

import json
import os
import re
import subprocess

import pytest

import harness

TOOL = harness.BUILD / "tests" / "config" / "tool_config"
MANUAL = (harness.ROOT / "docs" / "configuration.md").read_text()
CONFIGS = sorted(set((harness.ROOT / "config").glob("*.json")) - {harness.ROOT / "config/grafana.json"})
EXAMPLES = {path.name: path.read_text() for path in CONFIGS} | {
    f"manual-{i}": text for i, text in enumerate(re.findall(r"```json\n(.*?)```", MANUAL, re.DOTALL))
}
UNSET = dict.fromkeys(["STATE_DIRECTORY", "XDG_STATE_HOME", "CREDENTIALS_DIRECTORY"], "")


def run(folder, settings, *flags, **environment):
    """`settings` is the file's text, or keys to put beside a model."""
    path = folder / "tpd.json"
    path.write_text(settings if isinstance(settings, str) else json.dumps({"model": "org/name"} | settings))
    return subprocess.run(
        [TOOL, path, *flags], capture_output=True, text=True, env=os.environ | UNSET | environment
    )


def read(folder, settings, *flags, **environment):
    result = run(folder, settings, *flags, **environment)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_the_manual_gives_every_key_and_its_default(tmp_path):
    defaults = read(tmp_path, {})
    documented = dict(re.findall(r"^\| `([a-z_.]+)` \| (.*?) \|", MANUAL, re.MULTILINE))
    assert documented.keys() == defaults.keys()
    literal = {key: json.loads(text.strip("`")) for key, text in documented.items() if text.startswith("`")}
    assert literal == {key: defaults[key] for key in literal}
    assert documented.keys() - literal.keys() == {
        "cors_origins",
        "model",
        "served_name",
        "chat_template",
        "defaults",
        "state_dir",
        "api_key_file",
        "admin_key_file",
        "cluster.leader",
        "speculation.model",
        "cluster.secret_file",
    }


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_example_is_read_as_written(name, tmp_path):
    values = read(tmp_path, EXAMPLES[name])
    for key, value in json.loads(EXAMPLES[name]).items():
        written = (
            {f"{key}.{inner}": value[inner] for inner in value} if isinstance(value, dict) else {key: value}
        )
        assert written.items() <= values.items()


def test_null_is_the_same_as_absent(tmp_path):
    nulls = {"listen": None, "devices": None, "nccl": None, "watchdog": {"stall_timeout_s": None}}
    assert read(tmp_path, nulls) == read(tmp_path, {})


def test_flags_override_the_file(tmp_path):
    flags = ["model", "123", "devices", "cuda,cuda:1, cuda:1", "require_gpu", "true"]
    flags += ["watchdog.stall_timeout_s", "0.05"]
    values = read(tmp_path, {"devices": ["cpu"], "max_context": 4096.0}, *flags)
    assert values["model"] == values["served_name"] == "123"
    assert values["devices"] == ["cuda:0", "cuda:1", "cuda:1"]
    assert values["require_gpu"] is True
    assert values["watchdog.stall_timeout_s"] == 0.05
    assert values["max_context"] == 4096
    assert read(tmp_path, {"devices": ["cpu"]}, "devices", "auto")["devices"] == "auto"


def test_flags_give_several_names_and_single_defaults(tmp_path):
    flags = [
        "served_name",
        '["a", "b*"]',
        "defaults.top_k",
        "5",
        "defaults.chat_template_kwargs.mood",
        "calm",
    ]
    values = read(tmp_path, {"defaults": {"top_p": 0.5}}, *flags)
    assert values["served_name"] == ["a", "b*"]
    assert values["defaults"] == {"top_p": 0.5, "top_k": 5, "chat_template_kwargs": {"mood": "calm"}}
    assert read(tmp_path, {}, "served_name", "[beta] a")["served_name"] == "[beta] a"


def test_a_switch_is_auto_true_or_false(tmp_path):
    for value, flag in ("auto", "auto"), (True, "true"), (False, "false"):
        assert read(tmp_path, {"peer_all_reduce": value})["peer_all_reduce"] == value
        assert read(tmp_path, {}, "peer_all_reduce", flag)["peer_all_reduce"] == value
    assert 'must be "auto", true or false, not "on"' in run(tmp_path, {"peer_all_reduce": "on"}).stderr


def test_a_wrong_flag_is_wrong_usage(tmp_path):
    result = run(tmp_path, {}, "max_queue", "many")
    assert result.returncode == 64
    assert '"max_queue" must be a whole number from 0 to 65536, not "many"' in result.stderr
    assert "watchdog.KEY" in run(tmp_path, {}, "watchdog", "3").stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"modle": "x"}, 'unknown key "modle"; the nearest known one is "model"'),
        ({"Max-Sequences": None}, 'is "max_sequences"'),
        ({"watchdgo": {}}, 'is "watchdog"'),
        (
            {"watchdog": {"stall_timeout": 1}},
            '"watchdog.stall_timeout"; the nearest known one is "watchdog.stall_timeout_s"',
        ),
        ({"keep_weights": False}, 'is "restart.keep_weights"'),
        ({"watchdog": {"drain_timeout_s": 1}}, 'is "drain_timeout_s"'),
        ({"x" * 1000: 1}, "the nearest known one"),
        ({"watchdog": 3}, '"watchdog" must be an object'),
        ({"max_sequences": 0}, '"max_sequences" must be a whole number from 1 to 1024, not 0'),
        ({"max_sequences": 1.5}, "not 1.5"),
        ({"max_sequences": "8"}, 'not "8"'),
        ({"max_sequences": 10**30}, "not 1e30"),
        ({"max_step_tokens": 8}, "must be 0 (automatic) or a whole number from 16 to 8192"),
        ({"gpu_memory_fraction": 90}, "must be a number from 0.01 to 1, not 90"),
        ({"watchdog": {"abort_timeout_s": 0}}, '"watchdog.abort_timeout_s" must be a number from 0.05'),
        ({"require_gpu": "yes"}, "must be true or false"),
        ({"listen": 8000}, '"listen" must be a string'),
        ({"api_key_file": ""}, "not empty"),
        ({"served_name": "a\0b"}, "control characters"),
        ({"served_name": []}, "a list of at least one"),
        ({"served_name": ["a", 1]}, "a string that is not empty"),
        ({"defaults": 1}, "must be an object"),
        ({"devices": ["cpu", "cuda:0"]}, "cannot be mixed"),
        ({"devices": ["gpu0"]}, '"devices": "gpu0" is not a device'),
        ({"devices": ["cuda:-1"]}, "is not a device"),
        ({"devices": [0, 1]}, "entry 1 must be a string"),
        ({"devices": []}, "one device for each rank"),
        ({"devices": ["cpu"] * 17}, "at most 16"),
        ({"model": None}, "no model is set"),
        ("[]", "must hold one object"),
        ('{\n"model": "x",\n}', "tpd.json: invalid JSON on line 3"),
    ],
)
def test_a_mistake_is_named(settings, message, tmp_path):
    result = run(tmp_path, settings)
    assert result.returncode == 78
    assert message in result.stderr


def test_the_state_directory_follows_the_environment(tmp_path):
    environment = {"HOME": "/home/ada"}
    assert read(tmp_path, {}, **environment)["state_dir"] == "/home/ada/.local/state/tpd"
    environment["XDG_STATE_HOME"] = "/state"
    assert read(tmp_path, {}, **environment)["state_dir"] == "/state/tpd"
    environment["STATE_DIRECTORY"] = "/var/lib/tpd:/var/lib/other"
    assert read(tmp_path, {}, **environment)["state_dir"] == "/var/lib/tpd"
    assert read(tmp_path, {"state_dir": "/srv"}, **environment)["state_dir"] == "/srv"


def test_a_tilde_starts_a_path_at_home(tmp_path):
    values = read(tmp_path, {"state_dir": "~/state", "served_name": "~/x"}, "model", "~/m", HOME="/home/ada")
    assert values["state_dir"] == "/home/ada/state"
    assert (values["model"], values["served_name"]) == ("/home/ada/m", "~/x")


def test_key_files_default_to_credentials_that_are_not_blank(tmp_path):
    def key_files(settings):
        values = read(tmp_path, settings, CREDENTIALS_DIRECTORY=str(tmp_path))
        return values["api_key_file"], values["admin_key_file"]

    assert key_files({}) == (None, None)
    (tmp_path / "api-keys").write_text("\nsecret\n")
    (tmp_path / "admin-key").write_text(" \n")
    assert key_files({}) == (str(tmp_path / "api-keys"), None)
    (tmp_path / "admin-key").write_text("secret")
    assert key_files({"api_key_file": "/keys"}) == ("/keys", str(tmp_path / "admin-key"))


def test_an_unreadable_credential_does_not_switch_authentication_off(tmp_path):
    (tmp_path / "api-keys").mkdir()
    result = run(tmp_path, {}, CREDENTIALS_DIRECTORY=str(tmp_path))
    assert result.returncode == 78
    assert "api-keys" in result.stderr


@pytest.mark.parametrize(
    ("text", "status", "said"),
    [
        ('{"model": "m", "max_queue": NaN}', 0, "has a NaN"),
        ('{"model": "m", "served_name": ["a", "b "]}', 0, 'the spaces at the ends of "b "'),
        (" \r\n", 78, "it is empty"),
        ('```json\n{"model": "m"}\n```\n', 78, "remove the Markdown fence"),
    ],
)
def test_slips_that_are_easy_to_miss_are_named(tmp_path, text, status, said):
    result = run(tmp_path, text)
    assert result.returncode == status and said in result.stderr
