"""Drives tests/text/tool_answer, and spells calls as each kind of model writes them."""

import json
import subprocess

import jsonschema

import harness


def function(name, required=(), /, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": name, "parameters": parameters}}


STRING = {"type": "string"}
TOOLS = [
    function("write", ["path", "text"], path=STRING, text=STRING),
    function(
        "tune",
        ["count", "unit"],
        count={"type": "integer"},
        ratio={"type": "number"},
        fast={"type": "boolean"},
        unit={"$ref": "#/$defs/Unit"},
        note={"anyOf": [STRING, {"type": "null"}]},
        code={"type": "string", "maxLength": 3},
        tags={"type": "array", "items": STRING},
        extra={"type": "object", "properties": {"a": {"type": "integer"}}, "additionalProperties": False},
    ),
    {"type": "function", "function": {"name": "now", "description": "", "parameters": {}}},
]
TOOLS[1]["function"]["parameters"]["$defs"] = {"Unit": {"type": "string", "enum": ["1", "km"]}}

WRITE = ("write", {"path": "12", "text": '\n  é😀 "q" \\ } </tool_call> </parameter> [TOOL_CALLS]\n'})
TUNE = (
    "tune",
    {"count": -3, "ratio": 1.5e-7, "fast": True, "unit": "1", "note": None, "tags": ["a"], "extra": {"a": 1}},
)
NOW = ("now", {})

# Only what tells the formats apart; test_real_templates has whole ones.
SOURCES = {
    "hermes": "<think> <tool_call> arguments",
    "qwen-xml": "<think> <tool_call> <parameter= arguments",
    "mistral-list": "[TOOL_CALLS] tool_calls",
    "mistral-named": "[TOOL_CALLS] tool_calls [ARGS]",
    "llama3": 'ipython "parameters"',
    "unknown": "<tool_call> <arg_key> arguments",
}
FORMATS = [name for name in SOURCES if name != "unknown"]
MARKERS = ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>", "<tool_call>", "</tool_call>", "</think>"]


def spell(form, calls):
    """Calls as a model of that format writes them."""

    def objects(key):
        return [json.dumps({"name": name, key: values}, ensure_ascii=False) for name, values in calls]

    def xml(name, values):
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in values.items()}
        parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
        return f"<function={name}>\n{parameters}</function>"

    def tagged(bodies):
        return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)

    return {
        "hermes": tagged(objects("arguments")),
        "qwen-xml": tagged(xml(*call) for call in calls),
        "mistral-list": f"[TOOL_CALLS][{', '.join(objects('arguments'))}]",
        "mistral-named": "".join(f"[TOOL_CALLS]{name}[ARGS]{json.dumps(values)}" for name, values in calls),
        "llama3": "; ".join(objects("parameters")),
    }[form]


class Tool:
    def __init__(self, tokenizer, scratch):
        self.scratch = scratch
        command = [harness.BUILD / "tests/text/tool_answer", tokenizer]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate()
        assert self.process.returncode == 0

    def ask(self, template, tools=TOOLS, **request):
        """`template` is a format's name or a template's source."""
        config = {
            "chat_template": SOURCES.get(template, template),
            "bos_token": "",
            "eos_token": "<|im_end|>",
        }
        (self.scratch / "tokenizer_config.json").write_text(json.dumps(config))
        request |= {"template": str(self.scratch), "tools": tools}
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def parse(self, template, text, **request):
        """Returns the reasoning, the content and the complete calls."""
        answer = self.ask(template, text=text, **request)
        return answer["reasoning"], answer["content"], calls_of(answer)


def calls_of(answer):
    return [(call["name"], json.loads(call["arguments"])) for call in answer["calls"] if call["complete"]]


def validate(calls, tools=TOOLS):
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
    for name, arguments in calls:
        jsonschema.validate(arguments, schemas[name])
