"""Whatever a client sends renders, whatever the template refuses."""

import itertools

import pytest

import harness
import scripted
from answer_driver import render

pytestmark = pytest.mark.one_thread

TOOLS = [{"type": "function", "function": {"name": "act"}}]
ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool", "e": "assistant"}

SHOW = "[{{ m.role }}:{{ m.content }}{{ '+call' if m.tool_calls }}]"
PLAIN = "{% for m in messages %}" + SHOW + "{% endfor %}"
# Turns alternate, not counting calls and results. A result follows a call, and no message is empty.
ALTERNATING = (
    "{% for m in messages if m.role == 'user' or m.role == 'assistant' and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('alternate') }}{% endif %}"
    "{% endfor %}"
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}"
    "{% if not m.content and not m.tool_calls %}{{ raise_exception('empty') }}{% endif %}"
    "{% set before = loop.previtem or {} %}"
    "{% if m.role == 'tool' and before.role != 'tool' and not before.tool_calls %}"
    "{{ raise_exception('stray') }}{% endif %}" + SHOW + "{% endfor %}"
)
TWO_ROLES = (
    "{% for m in messages %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('alternate') }}{% endif %}"
    + SHOW
    + "{% endfor %}"
)
HOISTING = (
    "{% for m in messages if m.role == 'system' %}" + SHOW + "{% endfor %}"
    "{% for m in messages if m.role != 'system' %}" + SHOW + "{% endfor %}"
)
DESCRIBING = "{% for tool in tools or [] %}{{ 'Tool: ' + tool.function.description }}{% endfor %}" + PLAIN
OWN = {"plain": PLAIN, "alternating": ALTERNATING, "two roles": TWO_ROLES, "hoisting": HOISTING}
OWN |= {"describing": DESCRIBING, "scripted": scripted.TEMPLATE}


def conversation(shape):
    """A letter for each message, as in ROLES: `e` is an empty one, and `c` an assistant's call."""
    messages, call = [], None
    for at, letter in enumerate(shape):
        if letter == "c":
            call = {"id": f"call_{at}", "function": {"name": "act", "arguments": "{}"}}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        else:
            messages.append({"role": ROLES[letter], "content": "" if letter == "e" else f"{letter}{at}."})
        if letter == "t":
            messages[-1]["tool_call_id"] = call["id"] if call else "call_forgotten"
    return messages


def check_every_shape(folder, template, longest):
    """Each renders, with the user's words in their order."""
    shapes = ["".join(each) for n in range(1, longest + 1) for each in itertools.product("suacte", repeat=n)]
    for tools in [None, TOOLS]:
        requests = [{"messages": conversation(shape), "tools": tools} for shape in shapes]
        for shape, result in zip(shapes, render(folder, template, requests), strict=True):
            assert "error" not in result, (shape, tools)
            places = [result["prompt"].find(f"u{at}.") for at, letter in enumerate(shape) if letter == "u"]
            assert -1 not in places and places == sorted(places), (shape, tools, result)


@pytest.mark.parametrize("name", OWN)
def test_every_shape_renders(tmp_path, name):
    check_every_shape(tmp_path, OWN[name], 4)


def test_every_shape_renders_with_published_templates(tmp_path):
    folders = [harness.REFERENCE_DATA / "templates", harness.REFERENCE_DATA.parent / "cases/templates"]
    if not all(folder.exists() for folder in folders):
        pytest.skip(f"{folders} are not there")
    for path in sorted(path for folder in folders for path in folder.glob("*.jinja")):
        print(path)
        check_every_shape(tmp_path, path.read_text(), 3)


@pytest.mark.parametrize(
    ("template", "shape", "prompt"),
    [
        (
            PLAIN,
            "ssatuus",
            "[system:s0.][system:s1.][assistant:a2.][tool:t3.][user:u4.][user:u5.][system:s6.]",
        ),
        (HOISTING, "ssuasu", "[system:s0.\ns1.][user:u2.][assistant:a3.][user:s4.][user:u5.]"),
        (ALTERNATING, "usaau", "[user:u0.\ns1.][assistant:a2.\na3.][user:u4.]"),
        (ALTERNATING, "sa", "[system:s0.][user:Continue.][assistant:a1.]"),
        (ALTERNATING, "uctu", "[user:u0.][assistant:+call][tool:t2.][assistant:(nothing)][user:u3.]"),
        (ALTERNATING, "ucu", "[user:u0.][assistant:+call][tool:(no result)][assistant:(nothing)][user:u2.]"),
        (ALTERNATING, "tu", "[user:A tool returned:\nt0.\nu1.]"),
        (
            TWO_ROLES,
            "suct",
            '[user:s0.\nu1.][assistant:Calling a tool: {"name":"act","arguments":{}}]'
            "[user:A tool returned:\nt3.]",
        ),
    ],
)
def test_only_what_is_refused_is_rewritten_and_in_place(tmp_path, template, shape, prompt):
    assert render(tmp_path, template, [{"messages": conversation(shape)}]) == [{"prompt": prompt}]


def picking(*efforts):
    return (
        f"{{% if reasoning_effort is defined and reasoning_effort not in {list(efforts)} %}}"
        "{{ raise_exception('no such effort') }}{% endif %}{{ reasoning_effort }} {{ enable_thinking }}|"
        + PLAIN
    )


@pytest.mark.parametrize(
    ("taken", "expected"),
    [
        (["low", "medium", "xhigh"], ["low", "low", "low", "medium", "xhigh", "xhigh", "xhigh"]),
        (["low", "medium", "high"], ["low", "low", "low", "medium", "high", "high", "high"]),
        (["none", "high"], ["none", "none", "high", "high", "high", "high", "high"]),
        (["its own"], [""] * 7),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(tmp_path, taken, expected):
    efforts = ["none", "minimal", "low", "medium", "high", "xhigh", "max"]
    requests = [
        {"messages": conversation("u"), "variables": {"reasoning_effort": e}} for e in [*efforts, "odd"]
    ]
    *known, unknown = render(tmp_path, picking(*taken), requests)
    shown = [result["prompt"].partition("|")[0].split(" ") for result in known]
    assert shown == [[effort, "" if at else "False"] for at, effort in enumerate(expected)]
    assert "no such effort" in unknown["error"]


def test_thinking_is_switched_by_whichever_variable_the_template_has(tmp_path):
    for template, variables, shown in [
        (picking("none", "high"), {"reasoning_effort": "high", "enable_thinking": False}, "none False"),
        (picking("low", "high"), {"reasoning_effort": "none", "enable_thinking": True}, "low True"),
    ]:
        [result] = render(tmp_path, template, [{"messages": conversation("u"), "variables": variables}])
        assert result["prompt"].startswith(shown)
