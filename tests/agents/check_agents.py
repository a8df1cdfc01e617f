"""The real Codex and Claude Code, set up as docs/agents.md says, against a scripted checkpoint under systemd.

Run it with `make test-agents`. A tool's result holds the cue for the model's next answer, so a turn ends in
the right words only if the tool really ran.
"""

import json
import logging
import os
import pathlib
import re
import struct
import subprocess
import sys
import zlib

import pytest

import harness
import scripted
from agents.recorder import recording
from scripted import after, call
from systemd_harness import NO_START_LIMIT, Service

RECIPES = (harness.ROOT / "docs/agents.md").read_text()
RECIPE_URL, RECIPE_CONTEXT, SMALL_CONTEXT = "http://127.0.0.1:8000", 131072, 40960
QWEN_TEMPLATE = harness.REFERENCE_DATA.parent / "cases/templates/Qwen--Qwen3.8-27B.jinja"
MCP_SERVER = [sys.executable, str(pathlib.Path(__file__).with_name("mcp_server.py")), "@ticket-text"]
LAST_WORDS = " ".join(f"Point {number} holds." for number in range(20))


def png():
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", 8, 8, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [header, b"IDAT" + zlib.compress(bytes(72)), b"IEND"]))


class Agent:
    """One conversation, with a home folder of its own. Each turn is a new process that resumes it."""

    def __init__(self, folder):
        routes = subprocess.run(["ip", "route"], capture_output=True, check=True).stdout
        assert not routes, "the agents must reach nothing but loopback; use `make test-agents`"
        self.home, self.project = folder / "home", folder / "project"
        self.home.mkdir()
        self.project.mkdir()
        (self.project / "note.txt").write_text("@note-text\n")
        (self.project / "chart.png").write_bytes(png())
        self.programs = pathlib.Path(os.environ["TPD_TEST_AGENTS"])
        self.environment = {"HOME": str(self.home), "PATH": "/usr/bin:/bin", "DO_NOT_TRACK": "1"}
        self.has_begun = False

    def recipe(self, language, marker, url, context):
        blocks = re.findall(rf"```{language}\n(.*?)```", RECIPES, re.DOTALL)
        [text] = [block for block in blocks if marker in block]
        return text.replace(RECIPE_URL, url).replace(str(RECIPE_CONTEXT), str(context))

    def begin_turn(self, *prompt):
        command, self.has_begun = self.command(*prompt), True
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.project, env=self.environment, **pipes)


class Codex(Agent):
    ATTACHING = ("Look.", "--image", "chart.png")

    def calls(self):
        return {
            "@shell": call("exec_command", cmd="cat note.txt", yield_time_ms=30000),
            "@ticket": call("ticket", number=7),
            "@picture": call("view_image", path="chart.png"),
        }

    def configure(self, url, context):
        quiet = (
            '[analytics]\nenabled = false\n[feedback]\nenabled = false\n[otel]\nmetrics_exporter = "none"\n'
        )
        mcp = f"[mcp_servers.tickets]\ncommand = {json.dumps(MCP_SERVER[0])}\n"
        mcp += f"args = {json.dumps(MCP_SERVER[1:])}\nrequired = true\n"
        (self.home / ".codex").mkdir()
        (self.home / ".codex/config.toml").write_text(
            self.recipe("toml", "base_url", url, context) + quiet + mcp
        )

    def command(self, *prompt):
        resume = ["resume", "--last"] if self.has_begun else []
        return [self.programs / "codex_cli_bin/bin/codex", "exec", "--skip-git-repo-check", *resume, *prompt]


class ClaudeCode(Agent):
    ATTACHING = ("Look at @chart.png",)

    def calls(self):
        """It offers an MCP server's tools only once the model has searched for them."""
        return {
            "@shell": call("Bash", command="cat note.txt"),
            "@ticket": call("ToolSearch", query="select:mcp__tickets__ticket", max_results=1),
            "ticket is available": call("mcp__tickets__ticket", number=7),
            "@picture": call("Read", file_path=str(self.project / "chart.png")),
        }

    def configure(self, url, context):
        self.environment |= re.findall(r"export (\w+)=(\S+)", self.recipe("sh", "ANTHROPIC", url, context))
        if context == SMALL_CONTEXT:
            self.environment |= re.findall(r"`(CLAUDE_CODE_MAX_OUTPUT_TOKENS)=(\d+)`", RECIPES)
        quiet = ["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING"]
        self.environment |= dict.fromkeys(quiet, "1")

    def command(self, *prompt):
        servers = {"mcpServers": {"tickets": {"command": MCP_SERVER[0], "args": MCP_SERVER[1:]}}}
        options = ["--mcp-config", json.dumps(servers), "--allowedTools", "Bash(cat *),mcp__tickets"]
        options += ["--continue"] if self.has_begun else []
        return [self.programs / "claude_agent_sdk/_bundled/claude", "--print", *prompt, *options]


def write_model(folder, calls, context):
    answers = {"@note-text": "I read it.", "@ticket-text": "It is open.", "image was left out": "I am blind."}
    order = ["@shell", "@note-text", "@ticket", "ticket is available", "@ticket-text", "@picture"]
    steps = calls | answers | {"@summary": LAST_WORDS}
    cues = [cue for cue in [*order, "image was left out", "@summary"] if cue in steps]
    scripts = {cue: after(f"This is step {number}.", steps[cue]) for number, cue in enumerate(cues)}
    if QWEN_TEMPLATE.exists() and scripted.QWEN3_TOKENIZER.exists():
        real = {"template": QWEN_TEMPLATE.read_text(), "tokenizer": scripted.qwen3_tokenizer()}
        return scripted.write(folder, scripts, max_position_embeddings=context, **real)
    if context == SMALL_CONTEXT:
        pytest.skip(f"without {scripted.QWEN3_TOKENIZER}, the agent's prompt has too many tokens")
    logging.warning("Qwen's template and tokenizer are not at hand; using those of tests/scripted.py")
    return scripted.write(folder, scripts, max_position_embeddings=context)


def last_words(process):
    try:
        output = process.communicate(timeout=600)[0]
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output.strip()


@pytest.mark.parametrize("context", [RECIPE_CONTEXT, SMALL_CONTEXT])
@pytest.mark.parametrize("kind", [Codex, ClaudeCode])
def test_an_agent_works_through_tools_pictures_and_a_kill(tmp_path, kind, context):
    agent = kind(tmp_path)
    model = write_model(tmp_path / "model", agent.calls(), context)
    settings = {"served_name": "qwen", "unit": NO_START_LIMIT, "watchdog": {"stall_timeout_s": 600}}
    with Service(tmp_path, model, **settings) as service, recording(service.port) as (url, exchanges):
        agent.configure(url, context)
        assert last_words(agent.begin_turn("Read the note. @shell")) == "I read it."
        assert last_words(agent.begin_turn("Look up ticket 7. @ticket")) == "It is open."
        assert last_words(agent.begin_turn("Open the chart. @picture")) == "I am blind."

        # The wedge holds the stream after its first token, so the kill falls inside it.
        before = len(exchanges)
        service.drill("wedge", phase="decode")
        turn = agent.begin_turn("Sum it up. @summary")
        harness.wait_for(
            lambda: exchanges[before:] and b"This is step" in exchanges[-1].answer, "a token", 600
        )
        service.kill()
        assert last_words(turn) == LAST_WORDS
        assert len(exchanges) == before + 1 and service.metric("tpd_requests_resumed_total") == 1
        assert last_words(agent.begin_turn("Once more.")) == LAST_WORDS

    assert [(each.path, each.answer) for each in exchanges if each.status != 200] == []
    use = [each.cache_use() for each in exchanges]
    logging.warning("%s: cached of prompt: %s", kind.__name__, ", ".join(f"{c} of {p}" for p, c in use))
    assert all(cached >= 0.9 * prompt for prompt, cached in use[1:])


@pytest.mark.parametrize("kind", [Codex, ClaudeCode])
def test_a_refused_attachment_does_not_end_the_conversation(tmp_path, kind):
    agent = kind(tmp_path)
    model = write_model(tmp_path / "model", agent.calls(), RECIPE_CONTEXT)
    with (
        harness.Daemon(tmp_path, model, served_name="qwen") as daemon,
        recording(daemon.port) as (url, exchanges),
    ):
        agent.configure(url, RECIPE_CONTEXT)
        assert last_words(agent.begin_turn("Read the note. @shell")) == "I read it."
        agent.begin_turn(*agent.ATTACHING).communicate(timeout=600)
        assert last_words(agent.begin_turn("Then sum it up. @summary")) == LAST_WORDS
    assert [each.status for each in exchanges if each.status != 200] == [400]
