"""Schemas that combine, exclude and deny each other, and unique items, against the `jsonschema` package."""

import itertools
import json
import random

import jsonschema
import pytest

from grammar_driver import INTEGER, NULL, STRING, check_texts, record, texts_of

pytestmark = pytest.mark.one_thread

SCALARS = [None, True, False, 0, 1, 2, 3, 6, -1, 0.5, 2.5, "", "a", "b", "ab", "ba", "abc"]
FEW = [None, 1, 2, "a", "ab"]
ARRAYS = [list(items) for length in range(3) for items in itertools.product(FEW, repeat=length)]
OBJECTS = [
    dict(zip(keys, values, strict=True))
    for length in range(4)
    for keys in itertools.combinations("abc", length)
    for values in itertools.product(FEW if length < 3 else [1, "a"], repeat=length)
]
VALUES = SCALARS + ARRAYS + OBJECTS


def needs(*names):
    return {"required": list(names)}


def having(**properties):
    return {"properties": properties}


ABC = {"type": "object"} | having(a={}, b={}, c={})
ARRAY = {"type": "array"}

# Each allows just those of VALUES that are valid.
EXACT = {
    "not const": STRING | {"not": {"const": ""}},
    "not enum": {"not": {"enum": [None, True, 1, 2.5, "ab"]}},
    "not type": {"not": {"type": ["integer", "array"]}},
    "not pattern": STRING | {"not": {"pattern": "^a", "maxLength": 2}},
    "not range": {"type": "number", "not": {"minimum": 0.5, "exclusiveMaximum": 3}},
    "not listed": {
        "enum": [1, 2, "a", "b", None],
        "not": {"anyOf": [{"const": 2.0}, {"type": "string", "pattern": "a"}]},
    },
    "not anything": {"anyOf": [{"not": {}}, STRING]},
    "not both": ABC | {"not": needs("a", "b")},
    "not either": ABC | {"not": {"anyOf": [needs("a"), needs("c")]}},
    "not a value": ABC | {"not": having(a={"const": 1}, b=STRING) | needs("a")},
    "not in a map": {"type": "object", "not": needs("a")},
    "not short": ARRAY | {"not": {"maxItems": 1}},
    "one key": ABC | {"oneOf": [needs("a"), needs("b"), needs("c")]},
    "one number": {"oneOf": [INTEGER, {"type": "number", "minimum": 2}]},
    "one divisor": INTEGER | {"oneOf": [{"multipleOf": 2}, {"multipleOf": 3}]},
    "one string": STRING | {"oneOf": [{"pattern": "a"}, {"pattern": "b"}, {"maxLength": 0}]},
    "one tuple": ARRAY | {"oneOf": [{"prefixItems": [INTEGER, {}]}, {"prefixItems": [{}, STRING]}]},
    "one value": ABC | {"oneOf": [having(a=INTEGER), having(a={"enum": [1, "a"]}, b=NULL), having(c=STRING)]},
    "if": ABC | {"if": having(a={"const": 1}) | needs("a"), "then": needs("b"), "else": having(c=False)},
    "if alone": INTEGER | {"if": {"minimum": 1}},
    "dependent": ABC | {"dependentRequired": {"c": ["a", "b"], "a": ["b"]}},
    "dependent schema": ABC | {"dependentSchemas": {"b": having(a=STRING) | needs("c")}},
    "extended": {
        "$defs": {"Base": {"type": "object"} | having(a=STRING, b={"minimum": 2})},
        "allOf": [{"$ref": "#/$defs/Base"}, having(b=INTEGER, c=NULL) | needs("b")],
    },
    "both lists": {"allOf": [{"enum": [1, 2, "a"]}, {"enum": ["a", 2.0, 3]}]},
    "both divisors": {"allOf": [INTEGER | {"multipleOf": 2}, {"multipleOf": 3}]},
    "both items": ARRAY
    | {"allOf": [{"prefixItems": [INTEGER], "items": STRING}, {"items": {"minLength": 2}}]},
    "patterns": {
        "type": "object",
        "patternProperties": {"[ab]": {"type": ["integer", "string"]}, "[bc]": {"type": ["integer", "null"]}},
    },
    "patterns and names": {
        "type": "object",
        "properties": {"a": {"minimum": 2}},
        "patternProperties": {"^[ab]$": INTEGER},
        "additionalProperties": STRING,
    },
    "key names": ABC | {"propertyNames": {"not": {"const": "b"}}},
    "sizes": ABC | {"minProperties": 2, "maxProperties": 2},
    "small map": {"type": "object", "minProperties": 1, "maxProperties": 2},
    "unique strings": ARRAY | {"items": STRING, "uniqueItems": True},
    "unique values": ARRAY | {"items": {"anyOf": [INTEGER, NULL, {"enum": ["a", 1]}]}, "uniqueItems": True},
}


def check_walks(ask, schema, walks):
    answer = ask(["schema", schema], walks=walks, seed=1)
    validator = jsonschema.Draft202012Validator(schema)
    for text in answer["texts"]:
        validator.validate(json.loads(bytes.fromhex(text)))
    return len(answer["texts"])


def compare(ask, schema, values):
    """Returns the valid values, and those that the grammar allows."""
    answer = ask(["schema", schema], texts=[json.dumps(value) for value in values])
    validator = jsonschema.Draft202012Validator(schema)
    valid = [value for value in values if validator.is_valid(value)]
    return valid, list(itertools.compress(values, answer.get("accepted", [])))


@pytest.mark.parametrize("name", EXACT)
def test_exactly_the_valid_values_are_allowed(ask, name):
    valid, allowed = compare(ask, EXACT[name], VALUES)
    assert valid and allowed == valid
    assert check_walks(ask, EXACT[name], 20) > 0


def random_schema(generator, depth):
    def inner():
        return random_schema(generator, depth - 1)

    def some(items):
        return generator.sample(items, generator.randint(1, 2))

    plain = {
        "type": lambda: some(["null", "boolean", "integer", "number", "string", "array", "object"]),
        "enum": lambda: generator.sample(SCALARS + [[1], {"a": 1}], 4),
        "const": lambda: generator.choice(FEW),
        "minimum": lambda: generator.choice([0.5, 2]),
        "exclusiveMaximum": lambda: generator.choice([1, 2.5]),
        "multipleOf": lambda: generator.choice([2, 0.5]),
        "pattern": lambda: generator.choice(["^a", "b", "^(?!ab)"]),
        "required": lambda: some(["a", "b", "c"]),
        "dependentRequired": lambda: {generator.choice("abc"): some(["a", "b", "c"])},
        "uniqueItems": lambda: True,
    }
    for name in ["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"]:
        plain[name] = lambda: generator.randint(1, 2)
    nested = {name: lambda: [inner(), inner()] for name in ["allOf", "anyOf", "oneOf", "prefixItems"]}
    nested |= dict.fromkeys(["not", "items", "additionalProperties", "propertyNames"], inner)
    nested["properties"] = lambda: {name: inner() for name in "abc"}
    nested["patternProperties"] = lambda: {pattern: inner() for pattern in some(["a", "[bc]", "."])}
    if generator.random() < 0.1:
        return generator.random() < 0.7
    if depth > 0 and generator.random() < 0.1:
        return {"if": inner(), "then": inner(), "else": inner()}
    schema = {name: plain[name]() for name in some(list(plain))}
    return schema | {name: nested[name]() for name in some(list(nested)) if depth > 0}


def test_random_schemas_allow_no_invalid_value(ask):
    generator, useful = random.Random(1), 0
    for _ in range(150):
        parts = [random_schema(generator, generator.randint(0, 2)) for _ in range(2)]
        schema = generator.choice(
            [{"oneOf": parts}, {"allOf": [parts[0], {"not": parts[1]}]}, {"allOf": parts}]
        )
        valid, allowed = compare(ask, schema, SCALARS + generator.sample(ARRAYS + OBJECTS, 40))
        assert not [value for value in allowed if value not in valid], schema
        if allowed:
            useful += 1
            check_walks(ask, schema, 4)
    assert useful > 50


def test_recursive_schemas_combine(ask):
    node = having(value=INTEGER, next={"$ref": "#"}) | {"type": "object"}
    schema = {"allOf": [node, having(next={"$ref": "#"})], "oneOf": [needs("value"), needs("next")]}
    good = ['{"value":1}', '{"next":{"next":{"value":1}}}']
    check_texts(ask, ["schema", schema], good, ["{}", '{"next":{"value":1,"next":{"value":1}}}'])


def test_older_drafts(ask):
    schema = ABC | {"dependencies": {"a": ["b"], "b": needs("c")}}
    check_texts(ask, ["schema", schema], ['{"c":1}', '{"a":1,"b":1,"c":1}'], ['{"a":1,"c":1}', '{"b":1}'])
    schema = {"definitions": {"Text": STRING}, "not": {"$ref": "#/definitions/Text", "maxLength": 1}}
    check_texts(ask, ["schema", schema], ['"ab"'], ['"a"'])
    check_texts(
        ask, ["schema", schema | {"$schema": "http://json-schema.org/draft-07/schema#"}], ["1"], ['"ab"']
    )


def test_conditions_on_one_property_do_not_multiply(ask):
    rules = [{"if": having(kind={"const": i}) | needs("kind"), "then": needs(f"a{i}")} for i in range(30)]
    schema = {"type": "object", "allOf": rules} | having(kind={"enum": list(range(40))})
    check_texts(ask, ["schema", schema], ['{"kind":29,"a29":1}', '{"kind":30}', "{}"], ['{"kind":29}'])


def test_a_large_choice_of_one_is_accepted(ask):
    check_texts(ask, ["schema", {"oneOf": [{"const": i} for i in range(1000)]}], ["999"], ["1000"])
    kinds = {"oneOf": [record(kind={"const": str(i)}, text=STRING) for i in range(300)]}
    check_texts(ask, ["schema", kinds], ['{"kind":"299","text":""}'], ['{"kind":"300","text":""}'])


# ---- Unique items


def unique(items, **more):
    return {"type": "array", "items": items, "uniqueItems": True} | more


def test_another_spelling_is_no_other_item(ask):
    good = ['["a", "ab", "", "é", "è", "😀"]']
    bad = ['["a","b","a"]', '["a","\\u0061"]', '["",""]', '["é","\\u00E9"]', '["😀","\\ud83d\\ude00"]']
    check_texts(ask, ["schema", unique(STRING)], good, bad)
    check_texts(
        ask, ["schema", unique({"type": "number"})], ["[1,10,0.1,-1]"], ["[1,1.0]", "[0,-0]", "[10,1e1]"]
    )
    check_texts(ask, ["schema", {"items": unique(INTEGER)}], ["[[1,2],[1,2]]"], ["[[1,2],[2,2]]"])


@pytest.mark.parametrize(
    ("items", "count"),
    [
        ({"enum": ["a", "ab", "abc", 1, 12]}, 5),
        (INTEGER | {"minimum": -1, "maximum": 12}, 14),
        (STRING | {"pattern": "^[aé😀]*$", "maxLength": 2}, 13),
        (
            {
                "anyOf": [
                    {"pattern": "^a*$", "maxLength": 1},
                    {"pattern": "^b+$", "maxLength": 2},
                    {"const": "c"},
                ]
            },
            5,
        ),
    ],
)
def test_every_walk_finds_the_last_unused_item(ask, items, count):
    """No mask leads into an item whose every ending is taken."""
    answer = ask(["schema", unique(items, minItems=count)], walks=10, seed=2, verify=True)
    assert answer["wrong"] == 0
    for text in texts_of(answer):
        jsonschema.validate(json.loads(text), unique(items, minItems=count, maxItems=count))
    assert "no value" in ask(["schema", unique(items, minItems=count + 1)])["error"]


def test_unique_items_outlive_the_cache(ask):
    """Each character is in a state of its own, and there are too many of them to keep."""
    words = [f"{i:<1000}" for i in range(30)]
    check_texts(ask, ["schema", unique(STRING)], [json.dumps(words)], [json.dumps(words + words[:1])])


def test_there_are_at_most_a_thousand_unique_items(ask):
    check_texts(ask, ["schema", unique(INTEGER)], [str(list(range(1000)))], [str(list(range(1001)))])


def test_real_tokens_cannot_repeat_an_item(ask_real):
    good, bad = [["a", "an", "and", "東京", "東"], [""]], [["an", "a", "an"], ["東京", "東京"], ["", ""]]
    check_texts(
        ask_real,
        ["sequence", ["space"], ["schema", unique(STRING)]],
        *([json.dumps(v, ensure_ascii=False) for v in s] for s in (good, bad)),
    )
