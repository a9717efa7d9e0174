"""Derives the file's JSON Schema from its sections. `tests.config.reference` writes it out.

It checks keys, choices and types, but not spellings. The loader sees every scalar as text, but an
editor sees YAML's numbers and booleans, so those are allowed where a type's parser takes them.
"""

import re

from pydantic.json_schema import GenerateJsonSchema

from retry_proxy.config import units
from retry_proxy.config.schema import FileSection
from retry_proxy.config.section import Shorthand, ValueType

TEXT = {"type": "string"}
SAMPLES = {"number": ("1", "200"), "boolean": ("true", "false")}


def spelt(words):
    """In any letter case, for which JSON Schema's patterns have no flag."""
    listed = sorted(map(str, words))
    synonyms = {"on": units.YES, "off": units.NO}
    either = {each for word in listed for each in synonyms.get(word, [word])}
    cases = re.sub("[a-z]", lambda each: f"[{each[0]}{each[0].upper()}]", "|".join(sorted(either)))
    pattern = rf"^\s*(?:{cases.replace('_', '[-_]')})\s*$"
    variable = {"title": "variable", "type": "string", "pattern": r"\$\{"}
    return [{"type": "string", "pattern": pattern}, {"enum": listed}, variable]


# By the name of a `ValueType`: what it takes besides a scalar.
BEYOND_SCALARS = {
    "any value": [{"type": ["object", "array", "null"]}],
    "name, URL or list of URLs": [{"type": "array", "minItems": 1, "items": TEXT}],
    "text or regex": [
        {"type": "object", "properties": {"regex": {}}, "additionalProperties": False}
    ],
}
# By the name of a `Shorthand`: its title, where {} stands for that of the long form or of a list's
# item, and its short forms besides such an item alone.
SHORTHANDS = {
    "list": ("list of {}", []),
    "words": ("list of {}", [TEXT, {"const": False}]),
    "on or off": ("{}, on or off", [*spelt(["on", "off"]), {"type": "boolean"}]),
    "off": ("{}, or off", [*spelt(["off"]), {"const": False}]),
    "base": ("duration or mapping", [TEXT, {"const": 0}]),
    "extends": ("name or mapping", [TEXT, {"type": ["number", "boolean"]}]),
    "upstream": ("upstream or mapping", [TEXT, {"type": "array"}]),
    "url": ("URL or mapping", [TEXT]),
}


def json_schema():
    schema = FileSection.model_json_schema(
        ref_template="#/definitions/{model}", schema_generator=Generator
    )
    schema["definitions"] = schema.pop("$defs")
    schema["patternProperties"] = {"^x-": {}}
    route = schema["definitions"]["Route"]
    route["if"], route["else"] = {"required": ["use"]}, {"required": route["required"]}
    route["required"] = []
    return {"$schema": "http://json-schema.org/draft-07/schema#", **schema, "title": "retry-proxy"}


class Generator(GenerateJsonSchema):
    """Where our file differs from what pydantic assumes."""

    def generate_inner(self, schema):
        match schema.get("metadata", {}).get("declared_by"):
            case ValueType() as kind:
                return of_value(kind)
            case Shorthand(name=name):
                long, (template, short) = super().generate_inner(schema), SHORTHANDS[name]
                item = long.get("items")
                ways = [*forms(long), *(forms(item) if item else ()), *short]
                return {"title": template.format(title(item or long)), "anyOf": ways}
        return super().generate_inner(schema)

    def sort(self, value, parent_key=None):
        return value

    def normalize_name(self, name):
        return super().normalize_name(name).removesuffix("Section")

    def model_fields_schema(self, schema):
        return {"required": []} | super().model_fields_schema(schema)

    def model_field_schema(self, schema):
        """An optional key may be null, and a required list may not be empty."""
        value = super().model_field_schema(schema)
        if "default" in value:
            default, ways = as_yaml_reads(value.pop("default")), [*forms(value), {"type": "null"}]
            return {"title": title(value), "default": default, "anyOf": ways}
        ways = [each | {"minItems": 1} if "items" in each else each for each in forms(value)]
        return {"title": title(value), "anyOf": ways}

    def nullable_schema(self, schema):
        return self.generate_inner(schema["schema"])

    def dict_schema(self, schema):
        value = self.generate_inner(schema["values_schema"])
        return {"title": f"{title(value)} by name", "type": "object", "additionalProperties": value}


def of_value(kind):
    def takes(sample):
        try:
            kind.parse(sample)
        except ValueError:
            return False
        return True

    types = [name for name, samples in SAMPLES.items() if any(map(takes, samples))]
    ways = spelt(kind.words) if kind.only_words else [TEXT]
    ways += [{"enum": list(kind.words)}] * bool(kind.words and not kind.only_words)
    ways += [{"type": name} for name in types]
    ways += [{"const": 0}] * ("number" not in types and takes("0"))
    return {"title": kind.name, "anyOf": [*ways, *BEYOND_SCALARS.get(kind.name, ())]}


def title(schema):
    """What the manual calls a value."""
    return schema.get("title", "mapping")


def forms(schema):
    """The ways to write a value."""
    return schema.get("anyOf", [schema])


def as_yaml_reads(default):
    """The sections hold their defaults as text."""
    if isinstance(default, dict):
        return {key: as_yaml_reads(value) for key, value in default.items()}
    if isinstance(default, list):
        return [as_yaml_reads(item) for item in default]
    if default in ("true", "false"):
        return default == "true"
    return int(default) if isinstance(default, str) and default.isdigit() else default
