"""Chat templates render as in transformers. The reference is jinja2, set up as transformers sets it up."""

import datetime
import json
import subprocess

import jinja2
import jinja2.ext
import jinja2.sandbox
import pytest

import answer_driver
import harness

pytestmark = pytest.mark.one_thread

NOW = datetime.datetime(2025, 12, 17, 12, 34, 56)
PUBLISHED = harness.REFERENCE_DATA / "templates"
needs_published = pytest.mark.skipif(not PUBLISHED.exists(), reason=f"no published templates in {PUBLISHED}")


class Generation(jinja2.ext.Extension):
    tags = {"generation"}

    def parse(self, parser):
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(["name:endgeneration"], drop_needle=True))


def reference(source, messages, tools=None, add_generation_prompt=False, variables=None):
    def refuse(message):
        raise jinja2.TemplateError(message)

    def tojson(value, ensure_ascii=False, indent=None, separators=None, sort_keys=False):
        return json.dumps(
            value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
        )

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = tojson
    environment.globals |= {"raise_exception": refuse, "strftime_now": NOW.strftime}
    given = {
        "messages": messages,
        "tools": tools,
        "documents": None,
        "add_generation_prompt": add_generation_prompt,
    }
    return environment.from_string(source).render(given | (variables or {}))


@pytest.fixture(scope="module")
def tool():
    command = [harness.BUILD / "tests/text/tool_chat_template"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8"
    ) as process:
        yield process
    assert process.returncode == 0


@pytest.fixture
def render(tool, tmp_path):
    """Takes a template, or a folder's files by name."""

    def render(files, messages=(), **request):
        for name, content in ({"chat_template.jinja": files} if isinstance(files, str) else files).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(
                (content if isinstance(content, str) else json.dumps(content)).encode()
            )
        request |= {"folder": str(tmp_path), "messages": messages, "now": int(NOW.timestamp())}
        print(json.dumps(request), file=tool.stdin, flush=True)
        return json.loads(tool.stdout.readline())

    return render


PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": 'A "city" <é>'},
        "days": {"type": "array", "items": {"type": "number", "minimum": 0.1}},
    },
    "required": ["city"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "It's\nhot", "parameters": PARAMETERS},
    }
]
ARGUMENTS = {"city": "Zürich", "days": [1, 2.5e-7], "exact": True, "unit": None}
CALL = {"id": "abc123XYZ", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Weather? ☃ "},
    {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [CALL, CALL]},
    {"role": "tool", "tool_call_id": "abc123XYZ", "content": "22"},
    {"role": "tool", "tool_call_id": "abc123XYZ", "content": "23"},
    {"role": "assistant", "content": "<think>\nSo.\n</think>\n\nWarm."},
    {"role": "user", "content": "Thanks"},
]
VARIABLES = {
    "s": " Héllo, wörld  ☃\n",
    "n": [3, 1, 2],
    "d": {"b": 1, "A": [True, None], "items": 2.5},
    "people": [
        {"name": "bo", "age": 3},
        {"name": "Al", "age": 3},
        {"name": "cy", "age": 1, "pet": {"kind": "cat"}},
    ],
    "odd": "'\"\\\t\x00\x7f\xa0\u200b\U0001f600",
}

EXPRESSIONS = (harness.ROOT / "tests/text/expressions.txt").read_text(encoding="utf-8").splitlines()

KINDS = (
    "defined undefined none boolean true false integer float number string mapping sequence iterable callable"
)
VALUES = "[missing, none, true, false, 0, 1.5, '', [], (), {}, d.keys(), n | select, namespace(), range]"

TEMPLATES = [
    *("{{ " + expression + " }}" for expression in EXPRESSIONS),
    *("{% for v in " + VALUES + " %}{{ v is " + kind + " }}{% endfor %}" for kind in KINDS.split()),
    "a\n  {% if 1 %}\n  b\n\t{% endif %}  \n {{ 1 }} \n  {# c #}\nd {% if 1 %} e{% endif %}\n\n",
    "a \n {%- if 1 -%} \n b \n {{- 1 -}} \n {#- c -#} \n {%+ endif +%}\n c {{+ 2 }}\n",
    "  {% if 1 %}\n  {% if 1 %}  {% endif %}x{% endif %}\r\ny\rz{{ 'a\r\nb' }}\r\n",
    " {% raw %}\n{{ a }} {% if %}\n  {% endraw %}\nb {%- raw -%} c {%- endraw -%} d { } }} %} {",
    "{{ {'a': {'b': '}}'}}['a'] }}{% set x = {'a': 5 % 3} %}{{ x }}{{ '{% if %}' }}",
    "{% for x in n %}{% if x == 1 %}a{% elif x == 2 %}b{% else %}c{% endif %}{% endfor %}",
    "{% for x in n %}"
    "{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last, loop.length,"
    " loop.previtem, loop.nextitem, loop.depth, loop.cycle('a', 'b'), loop.changed(x > 2) }}{% endfor %}",
    "{% for x in n if x > 1 %}{{ x }}{{ loop.last }}{% endfor %}"
    "{% for x in missing %}a{% else %}b{% endfor %}",
    "{% for x in n %}{% if x == 3 %}{% continue %}{% elif x == 2 %}{% break %}{% endif %}{{ x }}{% endfor %}",
    "{% for x in n %}{% break %}{% else %}else{% endfor %}",
    "{% for k, v in d.items() %}{{ k }}{% for c in k %}{{ loop.index }}"
    "{% endfor %}{{ loop.index }}{% endfor %}",
    "{% for a, (b, c) in [(1, (2, 3))] %}{{ a, b, c }}{% endfor %}{% set a, b = 'xy' %}{{ b }}",
    "{% for x in [1, [2, [3]]] recursive %}{{ loop(x) if x is iterable else loop.depth }}{% endfor %}",
    "{% set a = 0 %}{% for x in n %}{{ a }}{% set a = x %}{{ a }}{% endfor %}{{ a }}{{ x }}",
    "{% if 1 %}{% set messages = messages[1:] %}{% endif %}{{ messages | length }}",
    "{% set ns = namespace(t='', l=[]) %}{% for x in n %}{% for y in n %}{% set ns.t = ns.t ~ y %}"
    "{% set ns.l = ns.l + [x ~ y] %}{% set ns.last = y %}{% endfor %}{% endfor %}{{ ns }}",
    "{% set a = 'x' + 'y' %}{% set b = a + '1' %}{% set c = a + '2' %}{{ a, b, c, b[:1] + '3', b }}",
    "{% set a = [1, 2] %}{% set b = a + [3] %}{% set c = a + [4] %}{{ a, b, c, b[:1] + [5], b }}",
    "{% macro m(a, b=a + 1, c=none) %}{{ a, b, c, late }}{% endmacro %}"
    "{% set late = 1 %}{{ m(1) }}{{ m(c=3, a=2) }}",
    "{% macro m(a) %}{{ a is defined }}{{ x }}{% set n = 0 %}{% endmacro %}"
    "{% for x in n %}{{ m() }}{% endfor %}{{ n }}",
    "{% macro f(k) %}{{ k }}{{ f(k - 1) if k }}{% endmacro %}{{ f(40) | length }}",
    "{% macro m(a) %}{{ varargs, kwargs }}{% endmacro %}{{ m(1, 2, b=3) }}",
    "{% macro m(a) %}<{{ caller(a) }}>{% endmacro %}{% call(x) m(2) %}{{ x }}{{ n }}{% endcall %}",
    "{% set a | trim | upper %} x{{ 1 }} {% endset %}[{{ a }}"
    "]{% filter replace('a', 'b') %}aa{% endfilter %}",
    "{% with a = 1, n = n[0] %}{{ a, n }}{% endwith %}{{ a, n }}{% print 1 %}",
    "a\n{% generation %}\n{{ n }}{% set z = 1 %}\n{% endgeneration %}\nb{{ z }}",
    "",
]


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("source", TEMPLATES)
def test_output_equals_jinja2s(render, source):
    request = {"messages": CONVERSATION, "tools": TOOLS, "variables": VARIABLES}
    assert render(source, **request) == {"prompt": reference(source, **request)}


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("missing.a", "line 2: 'missing' is undefined"),
        ("'a' + d.nothing", "'nothing' is undefined"),
        ("'a' + none", "cannot apply '+' to a string and none"),
        ("'a' < 1", "cannot compare a string with an integer"),
        ("1 in s", "expected a string"),
        ("'a' in none", "none is not iterable"),
        ("1 // 0", "division by zero"),
        ("n.append(1)", "sandbox"),
        ("d.update({})", "sandbox"),
        ("s.__class__.x", "'__class__' is undefined"),
        ("n | select | length", "a generator has no length"),
        ("s | items | list", "expected a mapping"),
        ("missing | tojson", "'missing' is undefined"),
        ("s | trim(size=1)", "'size'"),
        ("s.split('')", "empty separator"),
        ("'%s %s' % 1", "needs more values"),
        ("range(100001)", "100000"),
        ("raise_exception('Roles must alternate')", "chat template: Roles must alternate"),
    ],
)
def test_what_jinja2_refuses_is_an_error(render, expression, message):
    source = "\n{{ " + expression + " }}"
    with pytest.raises((jinja2.TemplateError, TypeError, ValueError, ArithmeticError)):
        reference(source, [], variables=VARIABLES)
    assert message in render(source, variables=VARIABLES)["render_error"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% if taken %}{{ 1 | shout(2) | trim }}{% endif %}", "the filter 'shout'"),
        ("{% if not taken %}a{% elif 1 is prime %}b{% endif %}", "the test 'prime'"),
        ("{% if taken and 1 is not prime 3 %}a{% endif %}", "the test 'prime'"),
        ("{% if taken %}{{ [1] | map('shout') | list }}{% endif %}", "the filter 'shout'"),
        ("{{ 1 | shout if taken }}", "the filter 'shout'"),
        ("{{ 'a' if not taken else 1 | shout }}", "the filter 'shout'"),
    ],
)
def test_an_unknown_filter_or_test_under_a_condition_is_an_error_only_when_reached(render, source, message):
    untaken = {"taken": False}
    assert render(source, variables=untaken)["prompt"] == reference(source, [], variables=untaken)
    assert f"{message} is not supported" in render(source, variables={"taken": True})["render_error"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% if false %}{% endif %}{{ 1 | shout }}\n{{ 1 if 2 }}", "the filter 'shout' is not supported"),
        ("{{ [] | map('shout') }}", "the filter 'shout' is not supported"),
        ("{{ 1 is prime }}", "the test 'prime' is not supported"),
        ("{{ [] | selectattr('a', 'prime') }}", "the test 'prime' is not supported"),
        ("{% include 'other' %}", "the tag 'include' is not supported"),
        ("{% if 1 %}\n\n", "this block has no 'endif'"),
        ("{% for a in b %}{% endif %}", "expected 'endfor', not 'endif'"),
        ("{% endfor %}", "'endfor' belongs to no block"),
        ("{% break %}", "'break' is outside a loop"),
        ("{{ 1 + }}", "expected an expression, not '}}'"),
        ("{{ 'a\n }}", "a string is never closed"),
        ("{{ a\n", "'{{' is never closed"),
        ("{# a", "a comment is never closed"),
        ("{% raw %}", "'raw' is never closed"),
        ("{{ a ? b }}", "unexpected character '?'"),
        pytest.param("{{ " + "(" * 5000 + " }}", "nesting", id="deep expression"),
        pytest.param("{% if 1 %}" * 5000, "nesting", id="deep blocks"),
    ],
)
def test_a_template_is_refused_at_load_by_name_and_line(render, source, message):
    assert f"chat_template.jinja: line 3: {message}" in render("a\n\n" + source)["load_error"]


def test_users_text_is_never_run(render):
    text = "{{ 1 + 1 }}{% if %}%s{}"
    assert render("{{ messages[0].content }}", [{"content": text}]) == {"prompt": text}


def test_variables_replace_special_tokens_but_not_the_conversation(render):
    config = {"chat_template": "{{ bos_token, messages, tools }}", "bos_token": "a"}
    variables = {"bos_token": "b", "messages": 1, "tools": 2}
    assert render({"tokenizer_config.json": config}, variables=variables) == {"prompt": "('b', [], None)"}


NAMED = [{"name": name, "template": name} for name in ("tool_use", "default")] + [
    {"name": "rag", "template": "{%"}
]
IN_CONFIG = {"tokenizer_config.json": {"chat_template": "config"}}
IN_JSON = {"chat_template.json": {"chat_template": "json"}}


@pytest.mark.parametrize(
    ("files", "plain", "with_tools"),
    [
        (IN_JSON, "json", "json"),
        (IN_JSON | IN_CONFIG, "config", "config"),
        (IN_CONFIG | {"chat_template.jinja": "file"}, "file", "file"),
        ({"tokenizer_config.json": {"chat_template": NAMED}}, "default", "tool_use"),
        ({"chat_template.jinja": "file", "additional_chat_templates/tool_use.jinja": "more"}, "file", "more"),
    ],
)
def test_the_template_is_found_in_each_layout(render, files, plain, with_tools):
    assert render(files) == {"prompt": plain}
    assert render(files, tools=TOOLS) == {"prompt": with_tools}


def test_a_model_without_a_template_loads_and_tells_the_client(render):
    assert "no chat template" in render({})["render_error"]


@pytest.mark.parametrize(
    ("layout", "expected"), [({}, "<b>|<map>|<i>|False"), ({"added_tokens_decoder": {}}, "<b>|<e>|<i>|False")]
)
def test_special_tokens_are_variables(render, layout, expected):
    config = {"bos_token": {"content": "<b>"}, "eos_token": "<e>", "pad_token": None}
    files = {
        "chat_template.jinja": "{{ bos_token }}|{{ eos_token }}|{{ image_token }}|{{ pad_token is defined }}",
        "tokenizer_config.json": config | {"extra_special_tokens": {"image_token": "<i>"}} | layout,
        "special_tokens_map.json": {"eos_token": {"content": "<map>"}},
    }
    assert render(files) == {"prompt": expected}


@needs_published
def test_published_templates_give_their_recorded_output(render):
    count = 0
    for name, model in json.loads((PUBLISHED / "cases.json").read_text()).items():
        files = {"tokenizer_config.json": model["special_tokens"] | {"chat_template": model["template"]}}
        for case in model["cases"]:
            assert render(files, **case) == {"prompt": case["expected"]}, (name, case["description"])
            count += 1
    assert count == 303


@needs_published
@pytest.mark.parametrize("name", ["qwen3.6.jinja", "mistral-nemo.jinja"])
@pytest.mark.parametrize("tools", [None, TOOLS], ids=["plain", "tools"])
@pytest.mark.parametrize("length", [2, 5, 7])
def test_published_templates_render_tool_calls(render, name, tools, length):
    source = (PUBLISHED / name).read_text()
    variables = {"bos_token": "<s>", "eos_token": "</s>", "enable_thinking": length == 2}
    request = {
        "messages": CONVERSATION[:length],
        "tools": tools,
        "add_generation_prompt": True,
        "variables": variables,
    }
    assert render(source, **request) == {"prompt": reference(source, **request)}


@needs_published
@pytest.mark.parametrize(
    "name", ["google--gemma-4-31B-it", "mistralai--Mistral-Medium-3.5-128B", "openai--gpt-oss-120b"]
)
def test_templates_that_spell_out_schemas_render_an_agents_conversation(render, name):
    source = (PUBLISHED.parents[1] / "cases" / "templates" / f"{name}.jinja").read_text()
    odd = answer_driver.function(
        "odd",
        nested={
            "type": "array",
            "items": {
                "type": ["object", "null"],
                "properties": {"Z": {}, "a": {"type": "number", "default": 1e-7}},
            },
        },
        either={"type": ["string", "null"], "nullable": True, "oneOf": [{"type": "string", "default": "é"}]},
        free={"type": "object", "description": "a\nb", "additionalProperties": {"type": "boolean"}},
    )
    call = {"id": "abcdefghi", "function": dict(zip(["name", "arguments"], answer_driver.TUNE, strict=True))}
    turn = [
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "abcdefghi", "content": '"é"\n'},
    ]
    request = {
        "messages": [
            {"role": "system", "content": "Act."},
            {"role": "user", "content": "Go."},
            *turn * 3,
        ],
        "tools": [*answer_driver.TOOLS, odd],
        "add_generation_prompt": True,
        "variables": {"bos_token": "<s>", "eos_token": "</s>", "enable_thinking": True},
    }
    assert render(source, **request) == {"prompt": reference(source, **request)}


def test_ranges_take_no_memory_of_their_own(render):
    source = (
        "{% set kept = namespace() %}{% for i in range(400) %}"
        "{% set kept.last = range(i, 90000 + i) %}{% endfor %}"
        "{{ kept.last[0] }} {{ kept.last[-1] }}"
    )
    assert render(source) == {"prompt": "399 90398"}


@needs_published
def test_a_ten_megabyte_conversation_renders(render):
    source = (PUBLISHED / "qwen3.6.jinja").read_text()
    messages = [
        {"role": ["user", "assistant"][i % 2], "content": f"{i} " + "word " * 400} for i in range(5001)
    ]
    assert render(source, messages) == {"prompt": reference(source, messages)}
