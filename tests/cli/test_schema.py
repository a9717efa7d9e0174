"""The JSON Schema accepts what the loader accepts, and refuses what is plainly wrong."""

import json
import re
from dataclasses import replace

import pytest
import yaml
from jsonschema import Draft7Validator

from retry_proxy.config.compiled import compile_policy, compile_rules
from tests.config.json_schema import json_schema
from tests.config.misspellings import MISSHAPEN
from tests.config.spellings import GOOD, file_with
from tests.support.compiled import config
from tests.support.process import ROOT, cli

SCHEMA = json_schema()
VALIDATOR = Draft7Validator(SCHEMA)
SECTIONS = {"File": SCHEMA} | {
    name: each for name, each in SCHEMA["definitions"].items() if "properties" in each
}


def test_the_command_prints_a_valid_schema():
    result = cli("schema")
    assert (result.returncode, json.loads(result.stdout)) == (0, SCHEMA)
    Draft7Validator.check_schema(SCHEMA)


@pytest.mark.parametrize(("key", "texts"), [(key, texts) for key, _, texts in GOOD])
def test_every_spelling_is_accepted_whether_yaml_reads_it_as_text_or_not(key, texts):
    for text in texts:
        VALIDATOR.validate(yaml.safe_load(file_with(key, text)))
        if text not in ("", "~", "null"):
            VALIDATOR.validate(yaml.load(file_with(key, text), yaml.BaseLoader))


@pytest.mark.parametrize("key", [key for key, _, _ in GOOD])
def test_a_variable_is_accepted_wherever_a_scalar_is(key):
    is_mapping = key in ("route.inject", "retry.rules", "route.request_headers.set")
    assert VALIDATOR.is_valid(yaml.safe_load(file_with(key, "${VALUE}"))) is not is_mapping


@pytest.mark.parametrize(("key", "text"), [each[:2] for each in MISSHAPEN])
def test_a_misshapen_value_is_refused(key, text):
    assert not VALIDATOR.is_valid(yaml.safe_load(file_with(key, text)))


@pytest.mark.parametrize("file", [None, {}, {"routes": []}, {"routes": [{"name": "app"}]}])
def test_a_file_without_a_whole_route_is_refused(file):
    assert not VALIDATOR.is_valid(file)


@pytest.mark.parametrize("path", sorted((ROOT / "config").rglob("*.yaml")), ids=lambda p: p.name)
def test_every_shipped_file_names_the_schema_and_fits_it(path):
    named = re.match(r"# yaml-language-server: \$schema=(\S+)\n", path.read_text())
    assert (path.parent / named[1]).resolve() == (ROOT / "config" / "schema.json").resolve()
    VALIDATOR.validate(yaml.safe_load(path.read_text()))


def test_every_key_has_a_description_and_a_default_that_fits_unless_it_is_required():
    for section in SECTIONS.values():
        for name, key in section["properties"].items():
            assert key["description"]
            assert ("default" in key) != (name in section.get("else", section)["required"])
            if "default" in key:
                VALIDATOR.evolve(schema=key).validate(key["default"])


def test_the_full_example_shows_every_key_and_its_default_policy_is_ours():
    text = (ROOT / "config" / "full.yaml").read_text()
    written = set(re.findall(r"(\w+):", re.sub("#.*", "", text)))
    assert {name for each in SECTIONS.values() for name in each["properties"]} <= written
    full, least = config(text).file, config(file_with("extends", "null")).file
    ours, shown = compile_policy(least.routes[0].policy), compile_policy(full.policies["default"])
    assert replace(shown, rules=ours.rules, identity=ours.identity) == ours
    assert compile_rules(full.policies["default"].retry) == compile_rules(
        least.routes[0].policy.retry
    )
    assert full.limits == least.limits


@pytest.mark.parametrize(
    "file",
    [*sorted(ROOT.glob("config/**/*.yaml")), *sorted(ROOT.glob("deploy/**/retry-proxy.yaml"))],
    ids=lambda file: str(file.relative_to(ROOT)),
)
def test_every_shipped_file_leads_an_editor_to_the_schema(file):
    path = file.read_text().splitlines()[0].removeprefix("# yaml-language-server: $schema=")
    assert (file.parent / path).samefile(ROOT / "config" / "schema.json")
