"""Writes what the fuzzers start from: a tiny model, and each one's seeds and dictionary.

usage: seeds.py FOLDER. Each fuzz_NAME.c opens with the layout of its input.
"""

import base64
import io
import itertools
import json
import pathlib
import re
import sys

import PIL.Image

import pictures
import scripted
import tiny

SOURCES = pathlib.Path(__file__).resolve().parents[2] / "src"

SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string"},
        "count": {"type": "integer", "minimum": -5, "maximum": 120},
        "unit": {"$ref": "#/$defs/unit"},
        "tags": {"anyOf": [{"type": "array", "items": {"type": "number"}, "maxItems": 3}, {"type": "null"}]},
    },
    "required": ["path"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["m", "km"]}},
}
ARGUMENTS = json.dumps({"path": 'é"\n', "count": 12, "unit": "km", "tags": [1.5e-7]})
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
CALLS = [{"id": name, "function": {"name": "f", "arguments": ARGUMENTS}} for name in "ab"]
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi é😀"}]
TOOL_TURNS = [
    {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "b", "content": "1"},
]


def parts(*values):
    return "\0".join(value if isinstance(value, str) else json.dumps(value) for value in values)


def http():
    requests = [
        "GET /health?a=1 HTTP/1.1\r\nHost: a\r\nX-Api-Key: wrong\r\n\r\n",
        "POST /stream HTTP/1.0\r\nAuthorization: Bearer k\r\nContent-Length: 2\r\n\r\n{}\r\n",
        "POST / HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n"
        "Transfer-Encoding: chunked\r\n\r\n2;a=b\r\n{}\r\n0\r\nTrailer: 1\r\n\r\n",
    ]
    return [
        sizes + text
        for sizes in ["\x7f\2\1", "\1\x20\x7f"]
        for text in [*requests, requests[2] + requests[0]]
    ]


def request():
    options = {"model": "tiny", "max_tokens": 4, "temperature": 0.5, "top_k": 3, "seed": 1, "stop": ["a"]}
    content = [{"role": "developer", "content": [{"type": "text", "text": "\ud83d\0"}]}]
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    bodies = [
        {"messages": MESSAGES, "logprobs": True, "top_logprobs": 2, "chat_template_kwargs": {"a": 1}},
        {"messages": content, "stream": True, "stream_options": {"include_usage": True}},
        {"messages": MESSAGES + TOOL_TURNS, "tools": TOOLS, "tool_choice": "required"},
        {"messages": MESSAGES, "response_format": schema},
        {"prompt": "the é", "echo": True, "logprobs": 1},
        {"prompt": [[1, 200, 282]], "echo": True, "max_tokens": 0},
    ]
    function = {"name": "f", "description": "d"}
    blocks = [
        {"type": "thinking", "thinking": "hm", "signature": ""},
        {"type": "tool_use", "id": "a", "name": "f", "input": {"x": 1}},
        {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "b"}]},
    ]
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "a"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "b"},
    ]
    output_format = {"type": "json_schema", "name": "a", "schema": SCHEMA}
    bodies += [
        {
            "system": [{"type": "text", "text": "s"}],
            "messages": [
                {"role": "assistant", "content": blocks[:2]},
                {"role": "user", "content": blocks[2:]},
            ],
            "tools": [function | {"input_schema": SCHEMA}],
            "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
            "thinking": {"type": "disabled"},
            "stop_sequences": ["user"],
        },
        {"messages": MESSAGES, "output_config": {"format": output_format, "effort": "low"}},
        {
            "input": items,
            "instructions": "i",
            "tools": [function | {"type": "function", "parameters": SCHEMA}],
        },
        {"input": "a", "text": {"format": output_format}, "metadata": {"a": "b"}, "max_output_tokens": 9},
    ]
    custom = {"type": "custom", "name": "g", "format": {"type": "grammar", "definition": "start: x"}}
    group = {"type": "namespace", "name": "n", "tools": [function | {"type": "function"}, custom]}
    used = {"type": "custom_tool_call", "call_id": "a", "namespace": "n", "name": "g", "input": "x"}
    found = [{"type": "tool_reference", "tool_name": "g"}, {"type": "image"}]
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "h"}}}
    bodies += [
        {"input": [used, {"type": "additional_tools", "tools": [custom]}], "tools": [group, {"type": "mcp"}]},
        {
            "messages": [{"role": "user", "content": [blocks[2] | {"content": found}, added]}],
            "tools": [function, {"name": "g", "defer_loading": True}],
        },
        {"prompt": "ab", "prompt_logprobs": 1, "stop_token_ids": [1], "min_tokens": 1, "cache_salt": "s"},
        {"messages": MESSAGES, "structured_outputs": {"choice": ["a", "b"]}, "reasoning_effort": "none"},
    ]
    return [json.dumps(options | body) for body in bodies]


def safetensors():
    header = {
        "__metadata__": {"format": "pt"},
        "a": {"dtype": "BF16", "shape": [2, 3], "data_offsets": [0, 12]},
        "b": {"dtype": "F32", "shape": [], "data_offsets": [12, 16]},
        "c": {"dtype": "I8", "shape": [0, 4], "data_offsets": [16, 16]},
    }
    return [parts(header, "x" * 16), "\2\0\0\0\0\0\0\0{}"]


def tokenizer():
    def typed(kind, **members):
        return {"type": kind, **members}

    words = ["a", "b", "ab", "▁", "▁a", "Ġ", "<unk>", "<0xC3>", "<0xA9>"]
    model = typed("BPE", vocab={word: i for i, word in enumerate(words)}, merges=["a b", "▁ a"])
    added = [{"id": len(words), "content": "<s>", "special": True, "lstrip": True, "normalized": False}]
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    begin = typed("TemplateProcessing", single=single, special_tokens={"<s>": {"ids": [len(words)]}})
    level = typed("ByteLevel", add_prefix_space=True, use_regex=True)
    split = typed("Split", pattern={"Regex": r"\p{L}+|\s+(?!\S)"}, behavior="Isolated", invert=False)
    space = typed("Metaspace", replacement="▁", prepend_scheme="first", split=True)
    escape = typed("Replace", pattern={"String": " "}, content="▁")
    restore = typed("Replace", pattern={"String": "▁"}, content=" ")
    decoders = [restore, typed("ByteFallback"), typed("Fuse"), typed("Strip", content=" ", start=1, stop=0)]
    variants = [
        {
            "normalizer": typed("NFC"),
            "pre_tokenizer": typed("Sequence", pretokenizers=[split, typed("Digits"), level]),
            "decoder": level,
        },
        {"pre_tokenizer": space, "decoder": space, "post_processor": begin},
        {
            "model": model | {"byte_fallback": True, "unk_token": "<unk>", "fuse_unk": True},
            "normalizer": typed("Sequence", normalizers=[typed("Prepend", prepend="▁"), escape]),
            "decoder": typed("Sequence", decoders=decoders),
        },
    ]
    text = "ab a  12 <s>é e\u0301😀\n"
    return [parts({"model": model, "added_tokens": added} | variant, text) for variant in variants]


def template():
    sources = [
        tiny.CHAT_TEMPLATE,
        "{% set n = namespace(a=1) %}{% for m in messages[::-1] if m.role != 'x' %}"
        "{% set n.a = n.a * 2 ** loop.index // 3 %}{% if loop.last %}{% break %}{% endif %}"
        "{% endfor %}{{ n.a }}",
        "{%- macro f(a, b=[1.5, none]) -%}{{ f(a[1:]) if a else b|tojson(indent=2) }}{% endmacro %}"
        "{{ f('é') }}",
        "{{ messages|selectattr('role', 'in', ['user'])|map(attribute='content')|join(', ')|upper|trim }}",
        "{{ '%5s %d' % ('a', 1) }}{{ '{} {:>4}'.format(1, 'é') }}"
        "{{ 'a b'.split(' ')[-1].replace('b', 'c') * 3 }}",
        "{# a #}{% for k, v in {'a': 1}|dictsort %}{{ k ~ v is number }}{% else %}{{ raise_exception('x') }}"
        "{% endfor %}{% set a %}{{ strftime_now('%d %b') }}{% endset %}{{ range(1, 9, 2)|list|sort|last }}",
    ]
    return [parts(source, MESSAGES) for source in sources]


def schema():
    return [
        parts(SCHEMA, ARGUMENTS),
        parts({"type": "array", "items": {"$ref": "#"}, "minItems": 0}, "[[], [[]]]"),
        parts({"type": "string", "minLength": 2, "maxLength": 5}, '"a\\u00e9"'),
        parts({"type": "string", "pattern": "^[a-c]{2,3}(x|\\d+)?$"}, '"abc12"'),
        parts({"type": "string", "format": "date-time"}, '"2024-02-29T10:00:00Z"'),
        parts({"type": ["number", "boolean"], "exclusiveMinimum": 0.5, "maximum": 100}, "12.25"),
        parts({"allOf": [{"type": "object"}], "additionalProperties": {"const": [1]}}, '{"a": [1]}'),
    ]


def answer():
    call = f'{{"name": "f", "arguments": {ARGUMENTS}}}'
    values = [("path", "a\nb"), ("count", "12"), ("unit", "km"), ("tags", "null")]
    xml = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values)
    # In the order of CallFormat.
    texts = [
        f"<tool_call>\n<function=f>\n{xml}</function>\n</tool_call>",
        f"<tool_call>\n{call}\n</tool_call>",
        f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}",
        f"[TOOL_CALLS][{call}, {call}]",
        call.replace("arguments", "parameters"),
        '<|tool_call>call:f{count:12,path:<|"|>a\nb<|"|>,tags:[km<|"|>,null]}<tool_call|>',
        f"<|channel|>analysis<|message|>A<|end|><|start|>assistant to=functions.f<|message|>{ARGUMENTS}",
    ]
    strict = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
    settings = {0: {"tools": strict}, 1: {"tools": TOOLS, "messages": TOOL_TURNS}}
    return [
        f"{form:c}{flags:c}" + parts(settings.get(flags, {"tools": TOOLS}), reasoning + text)
        for form, text in enumerate(texts, 1)
        for flags, reasoning in [(0, ""), (1, "<think>a</think>\n"), (4, ""), (9, "a\n"), (13, "a</think>")]
    ]


# Each target's seeds, and the sources whose short string literals make its dictionary.
def image():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    modes = {"PNG": ["RGBA", "P", "LA", "1"], "JPEG": ["RGB", "L", "CMYK"], "WEBP": ["RGB", "RGBA"]}
    variants = [{}, {"exif": exif, "progressive": True, "lossless": True}]
    for kind, options in itertools.product(modes, variants):
        for rules, mode in enumerate(modes[kind]):
            file = io.BytesIO()
            PIL.Image.fromarray(pictures.pattern(21, 13, channels=4)).convert(mode).save(
                file, kind, **options
            )
            yield bytes([rules]) + file.getvalue()
        yield b"\x80" + base64.b64encode(file.getvalue())


TARGETS = {
    http: ["http"],
    request: ["api"],
    safetensors: ["checkpoint"],
    tokenizer: ["text/tokenizer"],
    template: ["text/jinja"],
    schema: ["text/grammar"],
    answer: ["text/answer"],
    image: ["image"],
}
NUMBERS = ["-1", "2147483648", "9223372036854775807", "1e308", "NaN", "null", "\\u0000", "\\ud800"]


def dictionary(folders):
    words = set(NUMBERS)
    for path in (path for folder in folders for path in (SOURCES / folder).glob("*.[ch]")):
        words.update(re.findall(r'"([^"\\% ]{2,24})"', path.read_text()))
    return "".join(
        '"' + "".join(f"\\x{byte:02x}" for byte in word.encode()) + '"\n' for word in sorted(words)
    )


def main():
    folder = pathlib.Path(sys.argv[1])
    (tiny.write(folder / "model") / "chat_template.jinja").write_text(scripted.TEMPLATE)
    for seeds, sources in TARGETS.items():
        corpus = folder / "corpus" / seeds.__name__
        corpus.mkdir(parents=True, exist_ok=True)
        for index, seed in enumerate(seeds()):
            (corpus / f"seed-{index}").write_bytes(seed if isinstance(seed, bytes) else seed.encode())
        (folder / f"{seeds.__name__}.dict").write_text(dictionary(sources))


if __name__ == "__main__":
    main()
