"""Constrained output, against the `jsonschema` package and Python's own parsers."""

import datetime
import decimal
import functools
import ipaddress
import itertools
import json
import re
import urllib.parse
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

import tiny
from grammar_driver import INTEGER, NULL, SELF, STRING, check_texts, driver, record, texts_of

pytestmark = pytest.mark.one_thread

# ---- Schemas


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, pydantic.Field(gt=0, le=9)]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    tricks: list[str] = []


class Owner(pydantic.BaseModel):
    name: Annotated[str, pydantic.Field(min_length=1, max_length=12)]
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    born: datetime.date | None = None
    place: tuple[float, float] | None = None
    scores: dict[str, int] = {}
    balance: decimal.Decimal | None = None
    heir: "Owner | None" = None


ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)

SCHEMAS = {
    "anything": {},
    "pydantic": Owner.model_json_schema(),
    "tool": record(["path"], path=STRING, line=INTEGER | {"minimum": 1}, force={"type": "boolean"}),
    "zod": record(
        mail=STRING | {"format": "email", "pattern": ZOD_EMAIL},
        count=INTEGER | {"minimum": -(2**53) + 1, "maximum": 2**53 - 1},
        env={"type": "object", "propertyNames": STRING, "additionalProperties": STRING},
    ),
    "all optional": record([], a=INTEGER, ab=STRING, b=False, **{'q"/é\n': NULL}),
    "open": record(["a", "z"], a=STRING, b=NULL) | {"additionalProperties": INTEGER},
    "named keys": {"propertyNames": {"enum": ["x", "y"]}, "additionalProperties": NULL, "minProperties": 1},
    "type list": {
        "type": ["string", "number", "null"],
        "maxLength": 2,
        "exclusiveMinimum": 0,
        "maximum": 0.5,
    },
    "lengths": {
        "type": "array",
        "items": STRING | {"minLength": 2, "maxLength": 40},
        "minItems": 2,
        "maxItems": 3,
    },
    "long": STRING | {"maxLength": 300},
    "tuple": {"prefixItems": [INTEGER, STRING, NULL], "items": False, "minItems": 1},
    "empty array": {"type": "array", "maxItems": 0},
    "enum": {"enum": [1, 12, 0.1, 1 / 3, 'é"\0', None, [1, {"a": True}]]},
    "filtered enum": {
        "type": ["string", "integer"],
        "enum": ["a", "abc", 1, 9, 1.5],
        "maxLength": 2,
        "maximum": 5,
    },
    "null const": {"const": None},
    "tree": record(["value"], value=INTEGER, children={"type": "array", "items": SELF}),
    "ambiguous": {"anyOf": [NULL, {"items": SELF, "maxItems": 1}, {"items": SELF, "minItems": 1}]},
    "escaped ref": {
        "definitions": {"a/b c": INTEGER},
        "allOf": [{"$ref": "#/definitions/a~1b%20c"}],
        "maximum": -3,
    },
    "siblings": record([], a=INTEGER, b=STRING) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
    "pattern": STRING | {"pattern": '^(ab|[α-ω😀]"){2,}c?$', "minLength": 5, "maxLength": 7},
    "search": STRING | {"pattern": r"\d\.", "maxLength": 6},
    "unique": {"items": STRING | {"maxLength": 3}, "uniqueItems": True, "minItems": 3},
    "multiple": INTEGER | {"multipleOf": 7, "minimum": -50, "exclusiveMaximum": 700},
}


def check_valid(schema, text):
    def declared_once(pairs):
        keys = [key for key, _ in pairs if key in schema.get("properties", ())]
        assert len(keys) == len(set(keys))
        return dict(pairs)

    value = json.loads(text, object_pairs_hook=declared_once if "required" in schema else dict)
    json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # no lone surrogate, no infinity
    jsonschema.Draft202012Validator(schema).validate(value)


@pytest.mark.parametrize("name", SCHEMAS)
def test_walks_validate_and_masks_are_exact(ask, name):
    answer = ask(["schema", SCHEMAS[name]], walks=100, seed=1, verify=True)
    assert answer["wrong"] == 0
    for text in texts_of(answer):
        check_valid(SCHEMAS[name], text)


def test_real_walks_validate(ask_real):
    """With -s, this prints the times in the documentation."""
    for name, schema in SCHEMAS.items():
        cold, warm = (ask_real(["schema", schema], walks=12, seed=seed) for seed in (2, 3))
        times = [f"{answer[key]:7.1f}" for answer in (cold, warm) for key in ("mean_us", "worst_us")]
        print(f"{name:14} mean and worst us, first and later walks:", *times)
        for text in texts_of(cold) + texts_of(warm):
            check_valid(schema, text)


@pytest.mark.parametrize("name", ["open", "lengths", "long", "search"])
def test_real_masks_are_exact(ask_real, name):
    answer = ask_real(["schema", SCHEMAS[name]], walks=2, seed=4, verify=True)
    assert answer["wrong"] == 0
    assert texts_of(answer)


def test_real_tokenisations(ask_real):
    owner = {"name": 'Zoë 😀\n"東京"', "pet": {"kind": "cat", "lives": 9}, "born": "2024-02-29"}
    owner |= {"place": [-1.5e-7, 2], "scores": {"": 0, "a b": -12}}
    good = owner | {"heir": {"name": "x", "pet": {"kind": "dog", "tricks": ["sit"]}}}
    styles = [{}, {"indent": 4}, {"indent": "\t", "ensure_ascii": False}, {"separators": ",:"}]
    changes = [{"name": ""}, {"name": "x" * 13}, {"pet": {"kind": "dog", "lives": 1}}, {"born": "2023-02-29"}]
    changes += [{"place": [1]}, {"scores": {"a": 0.5}}, {"name": "\ud83d"}, {"heir": {}}]
    bad = [json.dumps(owner | change) for change in changes] + [json.dumps(good)[:-1], json.dumps(good) + "}"]
    grammar = ["sequence", ["space"], ["schema", SCHEMAS["pydantic"]]]
    check_texts(ask_real, grammar, [json.dumps(good, **style) for style in styles], bad)


def test_json_object(ask):
    good = [
        "{}",
        '{"a": [1, -0.5E+3, {"b": null}], "\\ud83d\\ude00\\/": true}',
        '{"a":' * 300 + "0" + "}" * 300,
    ]
    bad = [
        "",
        "[]",
        "{,}",
        '{"a":01}',
        '{"a":1,}',
        '{"\\ude00":1}',
        '{"\\ud83dx":1}',
        '{"\t":1}',
        '{"\\x":1}',
    ]
    check_texts(ask, ["object"], good, [*bad, "{" + " " * 99 + "}", '{"<|im_start|>":1}', "{}<|im_end|>x"])


def test_an_additional_key_is_never_a_declared_one(ask):
    schema = record(a=STRING) | {"additionalProperties": True}
    bad = ['{"a":"","a":1}', '{"a":"","\\u0061":1}', '{"b":1}']
    check_texts(ask, ["schema", schema], ['{"a":"","aa":1,"":[]}'], bad)


def test_older_dialects(ask):
    schema = {
        "items": [{"minimum": 0, "exclusiveMinimum": True}, STRING | {"nullable": True}],
        "additionalItems": False,
    }
    check_texts(ask, ["schema", schema], ["[1,null]", '[0.5,""]'], ["[0]", "[null]", "[1,null,1]"])


# ---- Numbers, patterns and formats

WHOLES = ["0", "1", "2", "9", "10", "11", "99", "100", "101", "1000"]
FRACTIONS = ["", ".0", ".05", ".1", ".25", ".250", ".251", ".9"]
SPELLINGS = ["".join(parts) for parts in itertools.product(["", "-"], WHOLES, FRACTIONS)]
NUMBERS = [text for text in SPELLINGS if text not in ("-0", "-0.0")]


@pytest.mark.parametrize("kind", ["integer", "number"])
@pytest.mark.parametrize("keyword", ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"])
def test_bounds_agree_with_the_validator(ask, kind, keyword):
    texts = [text for text in NUMBERS if kind == "number" or "." not in text]
    for bound in (0, 0.1, -0.25, 1, -1, 10.25, -99.9, 100):
        validator = jsonschema.Draft202012Validator({"type": kind, keyword: bound})
        expected = [validator.is_valid(json.loads(text)) for text in texts]
        assert ask(["schema", validator.schema], texts=texts)["accepted"] == expected, bound


def test_numbers_at_the_edge(ask):
    check_texts(ask, ["schema", {"exclusiveMaximum": 1}], ["0.999999999999999"], ["0." + "9" * 20])
    check_texts(ask, ["schema", INTEGER | {"maximum": 2**63 - 1}], [str(2**63 - 1)], [str(2**63)])
    check_texts(ask, ["schema", {"multipleOf": 0.05}], ["3", "0.1", "-1.150"], ["0.01", "1.151"])


@pytest.mark.parametrize(
    "pattern",
    [
        "",
        "a",
        "^a|b$",
        "^(a|ab)*$",
        "^[^a-]{2}$",
        r"^\w+?-\d$",
        r"^(?:a{2,}|b{0,2})\.?$",
        r"^[\D]\s",
        "(^|-)1(?:$|a)",
        r"^(?=.*1)(?!a)..+$",
        r"^[\x61\u0062-]*$",
        "^(a*)*b",
        r"^(?P<name>.)\W$",
        "a(?=b)",
        "^((?!ab).)*$",
        "^(?=a)ab|1(?!-)",
        "(?!^a)(?=.(?!b|$))[a1]",
        "^(?:(?=a|$)a?|b)+1?$",
        r"^(?!^[-.]*$)-?1*(?:a{0,1}$|(?=[a.]{1,2}1*$)a{0,2}\.a{0,2}1*$)",
    ],
)
def test_patterns_agree_with_python(ask, pattern):
    words = ["".join(word) for length in range(5) for word in itertools.product("ab1-. ", repeat=length)]
    answer = ask(["schema", {"pattern": pattern}], texts=[json.dumps(word) for word in words])
    assert answer["accepted"] == [bool(re.search(pattern, word)) for word in words]


def fullmatch(pattern):
    return functools.partial(re.fullmatch, pattern)


FORMATS = {
    "date-time": (datetime.datetime.fromisoformat, ["2000-02-29T23:59:59.5+05:30"], ["2000-01-01T00:00:00"]),
    "date": (datetime.date.fromisoformat, ["1996-02-29", "2025-12-31"], ["1900-02-29", "2025-04-31"]),
    "time": (datetime.time.fromisoformat, ["09:30:00Z"], ["24:00:00Z"]),
    "duration": (
        fullmatch(r"P(\d+[YMWD])*(T(\d+[HMS])+)?"),
        ["P1Y2M3DT4H5M6S", "P2W"],
        ["P", "P1DT", "P1W1D"],
    ),
    "email": (fullmatch(r"[^@\s]+@[\w.-]+"), ["a.b+c@example.org"], ["a..b@example.org", "a@"]),
    "hostname": (lambda text: text.encode("idna"), ["a-1.example"], ["-a", "a" * 64, "a." * 127 + "a"]),
    "ipv4": (ipaddress.IPv4Address, ["192.0.2.255"], ["1.2.3.256", "01.2.3.4"]),
    "ipv6": (
        ipaddress.IPv6Address,
        ["::", "2001:db8::1", "1:2:3:4:5:6:7:8"],
        ["1::2::3", "1:2:3:4::5:6:7:8"],
    ),
    "uuid": (uuid.UUID, ["123e4567-e89b-12d3-a456-426614174000"], ["123e4567"]),
    "uri": (
        lambda text: urllib.parse.urlsplit(text).scheme,
        ["https://example.org:8/a%20?q=1#x"],
        ["/a", "a:b c"],
    ),
    "regex": (
        lambda text: re.compile(text) or True,
        [r"^(?:a|[^b0-9]+)\.x{2,10}?$", ""],
        ["(", "[z-a]", "a**", "a{3,2}", "\\"],
    ),
    "uri-template": (lambda text: text.count("{") == text.count("}"), ["/a/{b}{?c,d*}"], ["{", "{a b}"]),
    "relative-json-pointer": (fullmatch(r"(?s)\d+(#|/.*)?"), ["0", "1#", "2/a~0"], ["", "/a", "01"]),
}


@pytest.mark.filterwarnings("ignore:Possible:FutureWarning")
@pytest.mark.parametrize("name", FORMATS)
def test_formats(ask, name):
    parse, good, bad = FORMATS[name]
    grammar = ["schema", {"format": name}]
    check_texts(ask, grammar, [json.dumps(text) for text in good], [json.dumps(text) for text in bad])
    for text in texts_of(ask(grammar, walks=100, seed=5)):
        assert parse(json.loads(text))


def test_an_unknown_format_says_nothing(ask):
    check_texts(ask, ["schema", {"format": "int64"}], ["1", '"a"', "[]"], [])
    check_texts(ask, ["schema", STRING | {"format": {"of": "another dialect"}}], ['"a"'], ["1"])


def test_decimals_of_pydantic(ask):
    price = Annotated[decimal.Decimal, pydantic.Field(max_digits=8, decimal_places=2, gt=0)]
    schema = pydantic.TypeAdapter(price).json_schema()
    check_texts(ask, ["schema", schema], ['"123456.78"', '"0.5"', "12.5"], ["0"])
    pattern = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,6}$|(?=[\d.]{1,9}0*$)\d{0,6}\.\d{0,2}0*$)"
    bad = ['""', '"-."', '"1234567"', '"1.234"']
    check_texts(ask, ["schema", {"pattern": pattern}], ['"-00123456.7800"', '".5"'], bad)


# ---- Grammars around JSON


def test_reasoning_and_calls(ask):
    call = ["sequence", ["literal", "<|im_start|>f"], ["schema", record(a=STRING)]]
    reasoning = ["optional", ["sequence", ["literal", "<t>"], ["until", "</t>"]]]
    grammar = ["sequence", reasoning, call, ["repeat", ["choice", call, ["literal", ";"]]]]
    one = '<|im_start|>f{"a":"x"}'
    good = [one, f"{one};{one}", f'<t>é\n"<</</t</t>{one}']
    bad = [
        "",
        f"<t>{one}",
        f"<t></t></t>{one}",
        f"<t><|im_start|></t>{one}",
        one.replace("x", "<|im_start|>"),
    ]
    check_texts(ask, grammar, good, bad)
    assert ask(grammar, walks=50, seed=6, verify=True)["wrong"] == 0


def test_a_special_token_may_end_a_terminator(ask):
    grammar = ["sequence", ["until", "<|im_start|>"], ["text"]]
    check_texts(ask, grammar, ["a<<|im_start|>", "<|im_start|>b\n"], ["a", "<|im_start|><|endoftext|>"])


@pytest.mark.several_threads
def test_threads_share_a_cache_that_overflows(ask):
    """Each character is in a state of its own, and there are too many of them to keep."""
    schema = {"items": STRING | {"minLength": 20, "maxLength": 3000}, "minItems": 2, "maxItems": 1000}
    schema = {"anyOf": [record(a=SELF), record(b=SELF), schema]}
    answer = ask(["schema", schema], walks=300, seed=7, shared=True)
    assert answer["twins"] == answer["texts"]
    for text in texts_of(answer):
        check_valid(schema, text)


def test_more_readings_than_threads(ask):
    """Each bracket doubles the readings of the text."""
    schema = {"anyOf": [NULL, {"items": SELF, "maxItems": 2}, {"items": SELF, "maxItems": 3}]}
    check_texts(ask, ["schema", schema], ["[" * 200 + "]" * 200], ["[" * 200 + "]" * 199])


# A thousand strings at once are too much work to follow for every token.
COSTLY = {"anyOf": [{"pattern": f"^[^x]{{{i % 5}}}$", "maxLength": 5 + i} for i in range(1000)]}


def test_a_costly_mask_still_allows_every_text(ask):
    check_texts(ask, ["schema", COSTLY], ['"z~é"', '""'], ['"x"', '"zzzzz"'])
    for text in texts_of(ask(["schema", COSTLY], walks=3, seed=8)):
        check_valid(COSTLY, text)


def test_a_costly_mask_is_the_same_whatever_ran_before(tiny_model):
    """Each history has a process of its own, so the empty one is a restart."""

    def mask_after(history, schema=COSTLY):
        with driver(tiny_model) as ask:
            for text in history:
                ask(["schema", schema], after=text)
            return ask(["schema", schema], after='"')["allowed"]

    restarted = mask_after([])
    assert set(restarted) < set(mask_after([], {"pattern": "^[^x]{0,4}$"})), "the limit was not reached"
    assert mask_after([""]) == restarted
    assert mask_after([f'"{left}{right}' for left, right in tiny.MERGES if left.isascii()]) == restarted


# ---- Refusals


def nested(depth):
    return functools.reduce(lambda inner, _: {"items": inner}, range(depth), NULL)


REFUSALS = [
    (record(**{"a/b": {"contains": NULL}}), '"contains" at #/properties/a~1b/contains'),
    (
        {"$ref": "#/$defs/A", "$defs": {"A": {"items": record(), "uniqueItems": True, "nullable": True}}},
        '"uniqueItems" at #/$defs/A/uniqueItems',
    ),
    ({"anyOf": [NULL, {"patternProperties": {"(": {}}}]}, "#/anyOf/1/patternProperties"),
    (record([], a={"oneOf": [INTEGER, INTEGER]}), '"oneOf" at #/properties/a/oneOf: no value was found'),
    (STRING | {"not": {"format": "date"}}, '"not" at #/not: no value was found'),
    ({"not": {"anyOf": [{"type": "object", "required": [str(i)]} for i in range(65)]}}, "more than 64"),
    ({"patternProperties": {f"^{i}$": {} for i in range(65)}}, "at most 64"),
    (
        {"allOf": [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(40)]},
        "too large",
    ),
    ({"$ref": "other.json"}, '"$ref" at #/$ref'),
    ({"type": "text"}, '"type" at #/type'),
    ({"minLength": -1}, '"minLength" at'),
    ({"required": [1]}, '"required" at'),
    ({"minProperties": 2}, '"minProperties" at'),
    ({"multipleOf": 0}, '"multipleOf" at'),
    ({"multipleOf": 1e300}, '"multipleOf" at'),
    ({"items": 3}, '"items" at'),
    (record(a=3), "#/properties/a must be an object"),
    *(
        ({"pattern": text}, '"pattern" at #/pattern')
        for text in [r"(a)\1", r"\bx", "(?<=a)b", "(?i)a", "[", "(", ")", "*"]
    ),
    ({"pattern": "a.{40}$"}, '"pattern" at #/pattern: the schema is too large'),
    ({"pattern": "((a{999}){999}){999}"}, '"pattern" at #/pattern: the schema is too large'),
    ({"minLength": 10**9}, '"minLength" at #/minLength: the schema is too large'),
    ({"anyOf": [NULL] * 1001}, "more than 1000 alternatives"),
    (record(**{f"p{i}": {"maximum": i} for i in range(20000)}), "too large"),
    (nested(200), "nested too deeply"),
    *(
        (schema, "no value satisfies")
        for schema in [
            False,
            SELF,
            record(a=SELF),
            {"enum": []},
            INTEGER | {"minimum": 0.2, "maximum": 0.8},
            {"pattern": "^aaa", "maxLength": 2},
            {"minItems": 1, "items": False},
            record(["a"]),
            {"allOf": [record(a=NULL), record(b=NULL)]},
            {"items": {"type": "boolean"}, "uniqueItems": True, "minItems": 3},
            {"exclusiveMinimum": 1.7976931348623157e308},
        ]
    ),
]


@pytest.mark.parametrize(("schema", "message"), REFUSALS, ids=range(len(REFUSALS)))
def test_refusals(ask, schema, message):
    assert message in ask(["schema", schema]).get("error", "")


def test_large_schemas_are_accepted(ask):
    properties = {f"field_{i}": STRING for i in range(5000)}
    check_texts(ask, ["schema", record(**properties)], [json.dumps(dict.fromkeys(properties, ""))], ["{}"])
    optional = record([], **dict(itertools.islice(properties.items(), 1000)))
    check_texts(ask, ["schema", optional], ['{"field_999":""}'], ['{"field_1000":""}'])
    check_texts(
        ask, ["schema", {"enum": [f"value {i}" for i in range(10000)]}], ['"value 9999"'], ['"value"']
    )
    check_texts(ask, ["schema", nested(100)], ["[" * 100 + "null" + "]" * 100], ["[null]"])
