"""Writes config/schema.json and the tables of docs/configuration.md from the code.

python -m tests.config.reference
"""

import json
import re

import yaml

from retry_proxy.config.combine import DEFAULT
from tests.config.json_schema import json_schema
from tests.support.process import ROOT

SCHEMA = ROOT / "config" / "schema.json"
MANUAL = ROOT / "docs" / "configuration.md"

_BLOCK = re.compile(r"(<!-- (keys: \w+|presets) -->\n).*?(<!-- end -->)", re.DOTALL)
_APART = {"Upstream", "Policy", "Route", "Backoff", "Rule"}  # these have a table of their own
_AS_ABOVE = {"Match", "RequestHeaders"}  # these are listed only at the top of a table
# These only group their keys, whose rows say all that there is to say.
_ONLY_GROUP = {"match", "pool", "request_headers", "retry", "timeouts", "when"}
# These have one row at most, since a page explains their keys.
PAGES = {
    "Dedupe": "dedupe.md",
    "Fallback": "fallbacks.md",
    "Inject": "control.md",
    "LastGood": "fallbacks.md",
    "SafeWhen": "body-rules.md",
    "Store": "fleet.md",
}


def current():
    """What each generated file should hold."""
    manual = _BLOCK.sub(lambda found: found[1] + _table(found[2]) + found[3], MANUAL.read_text())
    return {SCHEMA: json.dumps(json_schema(), indent=1) + "\n", MANUAL: manual}


def _table(name):
    if name == "presets":
        file = ROOT / "src" / "retry_proxy" / "config" / "presets.yaml"
        presets = yaml.load(file.read_text(), yaml.BaseLoader)
        rows = [("Policy", "Sets"), ("---", "---")]
        rows += [
            (f"`{name}`", "<br>".join(f"`{key}: {_flow(value)}`" for key, value in keys.items()))
            for name, keys in presets.items()
            if name != DEFAULT
        ]
    else:
        rows = [("Key", "Value", "Meaning"), ("---",) * 3]
        rows += _rows(json_schema()["definitions"], name.removeprefix("keys: "), "")
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _rows(sections, section, above):
    for name, key in sections[section]["properties"].items():
        form = key["anyOf"][0]
        item = form.get("items", form)
        inner = item.get("anyOf", [item])[0].get("$ref", "").rpartition("/")[2]
        if inner in PAGES:
            yield f"[`{above}{name}`]({PAGES[inner]})", _value(key), key["description"]
            continue
        if f"{above}{name}" not in _ONLY_GROUP:
            yield f"`{above}{name}`", _value(key), key["description"]
        is_repeat = bool(above) and inner in _AS_ABOVE
        if "properties" in sections.get(inner, ()) and inner not in _APART and not is_repeat:
            yield from _rows(sections, inner, f"{above}{name}.")


def _value(key):
    """What the key takes, with its default in bold. A default such as `2s` shows its own kind.

    Ranges are left to the error that a value outside one gets.
    """
    takes = key["title"].replace(" above 0", "")
    if "default" not in key:
        return f"{takes} (required)"
    if key["default"] in (None, [], {}):
        return takes
    default, kinds = _flow(key["default"]), re.split(", or |, | or ", takes)
    if len(kinds) == 1 or takes == "true or false":
        return f"**`{default}`**"
    *first, last = f"**`{default}`**", *(each for each in kinds if each != default)
    return f"{', '.join(first)} or {last}"


def _flow(value):
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {_flow(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


if __name__ == "__main__":
    for path, text in current().items():
        path.write_text(text)
