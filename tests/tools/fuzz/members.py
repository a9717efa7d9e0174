"""A request's body, in which `fallback.request_json` sets fields. A JSON object comes out with
those set once, and its other members in order and as written. Anything else is left alone.
"""

import json

from retry_proxy.features.fallback import layer

SEEDS = [
    b'{"model": "large", "n": 0.10000000000000000001, "a": {"model": ["}", "\\""]}}',
    b'\xef\xbb\xbf {"mod\\u0065l" : 1 ,\n"b":NaN, "b": "\\ud800", "model": 2} ',
    b"{}",
    b'[{"model": 1}]',
    b'{"a": 1} {"b": 2}',
]
WORDS = [
    b'"model":',
    b'"stream":',
    b"\\u0065",
    b'\\"',
    b"\\\\",
    b"1e999",
    b"{}",
    b"[]",
    b",",
    b"\r",
]

FIELDS = {"model": "sm\N{LATIN SMALL LETTER A WITH GRAVE}ll", "stream": False}


class Members(list):
    """An object, with its order and its repeated names."""


def check(data):
    changed = layer._with_fields(data, FIELDS)
    try:
        before = _parse(data.decode("utf-8-sig"))
    except ValueError:
        before = None
    except RecursionError:
        return
    if isinstance(before, Members):
        kept = [each for each in before if each[0] not in FIELDS]
        assert _parse(changed.decode()) == [*kept, *FIELDS.items()]
    else:
        assert changed is None


def _parse(text):
    """Numbers stay as they were spelt."""
    spelt = dict.fromkeys(("parse_int", "parse_float", "parse_constant"), str.encode)
    return json.loads(text, object_pairs_hook=Members, **spelt)
