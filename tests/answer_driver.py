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
    "gemma": '<|tool_call> <|"|> <|channel>thought',
    "harmony": "<|channel|>analysis<|message|>",
    "unknown": "<tool_call> <arg_key> arguments",
}
FORMATS = [name for name in SOURCES if name not in ("unknown", "harmony")]  # test_harmony.py has that one
MARKERS = ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>", "<tool_call>", "</tool_call>", "</think>"]
MARKERS += ["[THINK]", "[/THINK]", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
MARKERS += ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]
MARKERS += ["<turn|>", "<|tool_response>"]


def gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma_value, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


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
        "gemma": "".join(
            f"<|tool_call>call:{name}{gemma_value(values)}<tool_call|>" for name, values in calls
        ),
        "harmony": "<|call|><|start|>assistant".join(
            f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{json.dumps(values)}"
            for name, values in calls
        ),
    }[form]


def plain(call):
    """The call without another format's special token, which would be skipped."""
    return call[0], json.loads(json.dumps(call[1]).replace("[TOOL_CALLS]", ""))


QUESTION = {"role": "user", "content": "Go on."}


def calling(calls, **members):
    listed = [
        {"id": f"call_{index}", "function": {"arguments": json.dumps(values), "name": name}}
        for index, (name, values) in enumerate(calls)
    ]
    return {"role": "assistant", "content": None, "tool_calls": listed} | members


def result(index):
    return {"role": "tool", "tool_call_id": f"call_{index}", "content": f"result {index}"}


def render(folder, template, requests):
    """Through tool_conversation, which probes the template first."""
    (folder / "chat_template.jinja").write_text(template)
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    command = [harness.BUILD / "tests/text/tool_conversation", folder]
    output = subprocess.run(command, input=lines, capture_output=True, text=True, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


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
