"""JSON schemas from a seed, which between them use every keyword that is enforced."""

import random

KEYS = [
    "id",
    "name",
    "names",
    "größe",
    'say "hi"',
    "a b",
    "type",
    "items",
    "名前",
    "back\\slash",
    "x",
    "$ref",
]
VALUES = ["red", "reddish", "", "🫠", "line\nbreak", 0, -12, 2.5, True, None, [1, "a"], {"k": []}]
PATTERNS = ["^[A-Z]{2}-[0-9]{3}$", "^(cat|dog)s?$", "^#[0-9a-f]{6}$", "^[a-z]{1,5}@[a-z]{2,4}\\.org$"]
FORMATS = ["date", "time", "date-time", "uuid", "ipv4"]


def schema_from(seed):
    draw = random.Random(seed)
    tree = {
        "type": "object",
        "properties": {"value": leaf(draw), "next": {"anyOf": [{"$ref": "#/$defs/tree"}, {"type": "null"}]}},
        "required": ["value", "next"],
        "additionalProperties": False,
    }
    return (record if seed % 4 else any_of_kind)(draw, 2) | {"$defs": {"tree": tree}}


def leaf(draw):
    low = draw.randint(-200, 200)
    return draw.choice(
        [
            {"type": "string"},
            {"type": "string", "minLength": low % 5, "maxLength": low % 5 + draw.randint(0, 12)},
            {"type": "string", "pattern": draw.choice(PATTERNS)},
            {"type": "string", "format": draw.choice(FORMATS)},
            {"type": "integer"},
            {"type": "integer", "minimum": low, "maximum": low + draw.randint(0, 500)},
            {"type": "integer", "exclusiveMinimum": low, "maximum": 999, "multipleOf": draw.randint(2, 9)},
            {"type": "number"},
            {"type": "number", "minimum": low / 4, "exclusiveMaximum": low / 4 + draw.randint(1, 9)},
            {"type": "boolean"},
            {"type": ["string", "null"], "maxLength": 6},
            {"enum": draw.sample(VALUES, 4)},
            {"const": draw.choice(VALUES)},
        ]
    )


def record(draw, depth):
    keys = draw.sample(KEYS, draw.randint(1, 4))
    return {
        "type": "object",
        "properties": {key: any_of_kind(draw, depth - 1) for key in keys},
        "required": [key for key in keys if draw.random() < 0.7],
        "additionalProperties": leaf(draw) if draw.random() < 0.15 else False,
    }


def any_of_kind(draw, depth):
    def inner():
        return any_of_kind(draw, depth - 1)

    def tagged(tag):
        properties = {"kind": {"const": tag}, "body": inner()}
        return {
            "type": "object",
            "properties": properties,
            "required": [*properties],
            "additionalProperties": False,
        }

    fewest = draw.randint(0, 2)
    kinds = [
        lambda: leaf(draw),
        lambda: leaf(draw),
        lambda: record(draw, depth),
        lambda: {"type": "array", "items": inner(), "minItems": fewest, "maxItems": fewest + 2},
        lambda: {"type": "array", "prefixItems": [inner(), inner()], "items": False},
        lambda: {"anyOf": [inner(), inner()]},
        lambda: {"oneOf": [tagged("a"), tagged("b")]},
        lambda: {"allOf": [{"type": "integer", "minimum": fewest}, {"maximum": 40}]},
        lambda: {"$ref": "#/$defs/tree"},
        lambda: {
            "type": "object",
            "patternProperties": {"^k[0-9]$": inner()},
            "additionalProperties": False,
            "minProperties": 1,
            "maxProperties": 3,
        },
    ]
    return draw.choice(kinds)() if depth > 0 else leaf(draw)
