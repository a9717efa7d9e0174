"""Authorization. Any value names a caller. A signed one names the same caller whatever its
signature, and another under another key id; a bearer token is the caller, whatever it spells.
"""

import re

from retry_proxy.http.identity import Identity
from retry_proxy.http.messages import Request
from tests.tools.fuzz.links import field_value

SEEDS = [b"AKIA1", b"signature=a", b'Hawk id="a", mac="b"', b"AWS a:b", b"Digest response=,id="]
WORDS = [b" signature=", b",mac=", b"credential=", b'keyid="', b"SharedKey ", b":", b"/"]

SCHEMES = (
    b"AWS4-HMAC-SHA256 Credential=%b/20230101/s3, SignedHeaders=host, Signature=%b",
    b"AWS %b:%b",
    b'OAuth oauth_consumer_key="%b", oauth_signature="%b"',
    b'Digest username="%b", response="%b"',
)
_IDENTITY = Identity([], [])


def check(data):
    _caller(field_value(data))
    token = b"a" + re.sub(rb"[^\w.~+=-]", b"", data)
    assert _caller(b"Bearer " + token) != _caller(b"Bearer %b0" % token)
    for scheme in SCHEMES:
        signed = _caller(scheme % (token, b"0"))
        assert signed == _caller(scheme % (token, token))
        assert signed != _caller(scheme % (token + b"0", b"0"))


def _caller(value):
    return _IDENTITY.caller(Request("GET", "/", [(b"Authorization", value)]))
