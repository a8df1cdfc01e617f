"""The command line: usage, help, `tpd check` and the flags of `tpd serve`."""

import json
import os
import re
import shutil
import socket
import subprocess

import pytest

import harness
import tiny

COMMANDS = ["serve", "check", "reload", "pull", "status", "bench"]


def tpd(*arguments, **environment):
    command = [harness.TPD, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=120)


def test_help_lists_every_command():
    result = tpd("--help")
    assert result.returncode == 0
    assert re.findall(r"^  (\w+) ", result.stdout, re.MULTILINE) == COMMANDS


def test_version():
    assert re.fullmatch(r"tpd \d+\.\d+\.\d+\n", tpd("--version").stdout)


@pytest.mark.parametrize("command", COMMANDS)
def test_man_page_has_every_flag_of_the_help(command):
    result = tpd(command, "--help")
    assert result.returncode == 0
    flags = re.findall(r"^  (--[\w-]+)", result.stdout, re.MULTILINE)
    manual = (harness.ROOT / "docs/tpd.1").read_text().replace("\\-", "-")
    assert len(flags) > 1
    assert [flag for flag in flags if not re.search(rf"^\.BI? {flag}\b", manual, re.MULTILINE)] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "usage: tpd COMMAND"),
        (["sreve"], 'unknown command "sreve"'),
        (["serve", "--modle", "x"], 'unknown flag "--modle"'),
        (["serve", "folder", "other"], 'unexpected argument "other"'),
        (["serve", "folder", "--model", "other"], "--model names the model already"),
        (["serve", "x", "--tensor-parallel-size", "2"], "--devices cuda:0,cuda:1"),
        (["serve", "--max_model_len=8"], "--max-model-len is not a flag of tpd; use --set max_context="),
        (["check", "-ngl", "99"], "-ngl is not a flag of tpd"),
        (["serve", "--portal"], 'unknown flag "--portal"'),
        (["serve", "--model"], "--model needs a value"),
        (["serve", "--model", "--listen", ":1"], "--model needs a value"),
        (["serve", "--require-gpu=no"], "--require-gpu takes no value"),
        (["serve", "--set", "max_context"], "KEY=VALUE"),
        (["serve", "--set", "max_contxt=5"], '"max_context"'),
        (["check", "--devices", "gpu0"], '"gpu0" is not a device'),
        (["pull"], "ORG/NAME is missing"),
        (["status", "--url", "unix:x", "--config", "x"], "not both"),
    ],
)
def test_wrong_usage_exits_64(arguments, message):
    result = tpd(*arguments)
    assert (result.returncode, result.stdout) == (64, "")
    assert message in result.stderr


def test_the_advice_for_other_servers_flags_names_real_keys():
    source = (harness.ROOT / "src/cli/foreign_flags.c").read_text()
    keys = set(re.findall(r"--set ([\w.]+)=", source))
    manual = (harness.ROOT / "docs/configuration.md").read_text()
    assert keys and [key for key in keys if f"| `{key}` |" not in manual] == []


def test_a_key_given_to_another_servers_flag_is_not_repeated():
    assert "secret" not in tpd("serve", "--api-key=secret").stderr


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", [*COMMANDS, "--help", "--version"]),
        ("s", ["serve", "status"]),
        ("pull --r", ["--revision"]),
        ("serve a", []),
    ],
)
def test_the_shell_completes_commands_and_flags(line, words):
    script = """. "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _tpd "$1" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}" """
    command = ["bash", "-c", script, harness.ROOT / "scripts/completion.bash", harness.TPD, *line.split(" ")]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.split() == words


def test_check_says_what_the_template_offers(tmp_path, tiny_model):
    assert "tools: no\nreasoning: no\n" in tpd("check", tiny_model, "--devices", "cpu").stdout
    template = tmp_path / "template.jinja"
    template.write_text(tiny.CHAT_TEMPLATE + "{# <think> <tool_call> <parameter= #}")
    result = tpd("check", "--devices", "cpu", tiny_model, "--set", f"chat_template={template}")
    assert "tools: yes, in the qwen-xml format\nreasoning: yes\n" in result.stdout


def test_a_model_is_found_in_the_systems_cache_after_the_users(tmp_path, tiny_model):
    def check():
        alone = ["unshare", "--user", "--map-root-user", "--mount"]  # with a /var/cache of its own
        script = 'mount --bind "$0" /var/cache || exit 99; exec "$1" check org/name --devices cpu'
        command = [*alone, "sh", "-c", script, tmp_path / "system", harness.TPD]
        environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "user")}
        result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
        if result.returncode == 99 or result.stderr.startswith("unshare:"):
            pytest.skip(f"cannot mount here: {result.stderr}")
        return result.stdout

    snapshot = "models--org--name/snapshots/1"
    shutil.copytree(tiny_model, tmp_path / "system/tpd/hub" / snapshot)
    assert f"/var/cache/tpd/hub/{snapshot}" in check()
    shutil.copytree(tiny_model, tmp_path / "user" / snapshot)
    assert str(tmp_path / "user" / snapshot) in check()


def test_check_prints_the_plan_and_flags_override_the_file(tmp_path, tiny_model):
    config = harness.write_config(tmp_path, tmp_path / "absent", 1, max_context=32, max_sequences=3)
    result = tpd(
        "check",
        "--set",
        "max_context=48",
        f"--model={tiny_model}",
        "--devices",
        "cpu,cpu",
        "--config",
        config,
    )
    assert result.returncode == 0, result.stderr
    for fact in (str(tiny_model), "rank 1 on cpu", "context of 48 tokens", "3 sequences", "all-reduce"):
        assert fact in result.stdout


def test_check_leaves_the_port_the_state_and_systemd_alone(tmp_path, tiny_model):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as ear,
    ):
        ear.bind(str(tmp_path / "notify"))
        config = harness.write_config(tmp_path, tiny_model, taken.getsockname()[1])
        result = tpd(
            "check", "--config", config, NOTIFY_SOCKET=str(tmp_path / "notify"), WATCHDOG_USEC="1000"
        )
        assert result.returncode == 0, result.stderr
        assert not (tmp_path / "state").exists()
        with pytest.raises(BlockingIOError):
            ear.recv(100, socket.MSG_DONTWAIT)


@pytest.mark.parametrize("command", ["check", "serve"])
@pytest.mark.parametrize(
    ("settings", "code", "message"),
    [
        ({"model": None}, 78, "no model is set"),
        ({"model": "nobody/nothing"}, 78, "tpd pull"),
        ({"listen": "8000"}, 78, "HOST:PORT"),
        ({"api_key_file": "/nonexistent/keys"}, 78, "/nonexistent/keys"),
        ({"admin_key_file": "/dev/null"}, 78, "has no key"),
        ({"devices": ["cpu"] * 3}, 78, "3 ranks"),
        ({"devices": ["cuda:999"]}, 69, "CUDA|NVIDIA"),
    ],
)
def test_check_finds_what_would_stop_serve(tmp_path, tiny_model, command, settings, code, message):
    config = harness.write_config(tmp_path, tiny_model, harness.free_port())
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    result = tpd(command, "--config", config)
    assert result.returncode == code, result.stderr
    assert re.search(message, result.stderr.splitlines()[-1])


@pytest.mark.parametrize(("name", "text"), [("tokenizer.json", "{}"), ("chat_template.jinja", "{% if %}")])
def test_check_reads_the_tokenizer_and_the_template(tmp_path, tiny_model, name, text):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / name).write_text(text)
    result = tpd("check", "--model", model, "--devices", "cpu")
    assert result.returncode == 78
    assert name in result.stderr
