"""Who is asking, and what is a credential. docs/callers.md sums up these lists.

Digests are the same in every process, since proxies compare them through the store.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from operator import itemgetter
from typing import Literal
from urllib.parse import quote

from retry_proxy.http.heads import Field
from retry_proxy.http.messages import Request


def _words(words: str) -> re.Pattern[str]:
    """Finds one of these at the end of any word of a name, perhaps with `id` after it."""
    return re.compile(f"({'|'.join(words.split())})(id)?(?![a-z])")


def _names(names: str) -> re.Pattern[str]:
    """For `fullmatch`. A star stands for any text."""
    return re.compile("|".join(names.split()).replace("*", ".*"))


_CREDENTIAL = _words(
    "token key secret auth authorization session sig signature password credential credentials "
    "jwt assertion cookie"
)
_NAMES_SOMEONE = _words(
    "user username tenant account org organisation organization customer email principal cert"
)
_PER_REQUEST = _words("sig signature csrf xsrf csrftoken nonce timestamp")
_LOOK_ALIKES = _names("*idempotency-key sec-websocket-key *user-agent sec-fetch-user")
_ANONYMOUS = _names(
    "accept accept-charset accept-encoding accept-language "  # negotiation
    "if-* range cache-control pragma "  # conditions
    "traceparent tracestate b3 x-b3-* *-trace-id x-cloud-trace-context x-datadog-* sentry-trace "
    "*request-id *correlation-id amz-sdk-invocation-id *idempotency-key "
    "x-retry-* *-retry-count *-attempt-count amz-sdk-request "
    "*-timeout *-timeout-ms *-deadline "
    "host connection keep-alive proxy-connection te priority content-length"  # the transport
)
_ANALYTICS = _names(
    "_ga _ga_* _gid _gat* _gcl_* __utm* _fbp _fbc _hj* _pk_* _clck _clsk _uetsid _uetvid _dd_s "
    "__hstc __hssc __hssrc hubspotutk ajs_* amplitude_* mp_*_mixpanel ph_*_posthog"
)
_CSRF_COOKIE = re.compile(rb"(?i)cookie .*[cx]srf")
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")

# `Scheme id:signature`, as in S3's first scheme and Azure's; or a list with a signature in it, as
# in AWS's version 4, OAuth 1, Digest and Hawk.
_ID_AND_SIGNATURE = re.compile(rb"(?i)((?:AWS|SharedKey|SharedKeyLite) [^:]+):")
_SIGNED = re.compile(rb"(?i)[ ,](?:oauth_)?(?:signature|response|mac)=")
_KEY_ID = re.compile(
    rb"(?i)(?:^|[ ,;])(credential=[^/,&]+|"
    rb'(?:keyid|id|username|oauth_consumer_key|oauth_token)=(?:"[^"]*"|[^ ,;]+))'
)
_PATH = re.compile(r"(?:\*$|/[^?#]*)?")  # CONNECT's target is an authority, with perhaps a password
_PLAIN_PATH = re.compile(r"(?:/[\w.*-]{0,19}+){1,20}+(?=\?|\Z)", re.ASCII)  # has nothing to mask
_PATH_PARAMETERS = re.compile(r";[^/]*")
_LONG_SEGMENT = re.compile(r"[^/]{20,}")
# Such as `annual-report-2026.pdf` or `shop.v1beta1.CartService`.
_PLAIN_WORDS = re.compile(
    r"(?:(?:v[0-9]{1,2}(?:[a-z]{4,5}[0-9]?)?|[0-9]{1,4}|[A-Z]{1,16}|[a-z]"
    r"|(?:[A-Z]{0,4}[a-z]{2,20}(?![a-z])|A[st]|By|I[dns]|O[fnr]|To|Up)*+)(?:[._:-]|\Z))*+"
)
REDACTED = "REDACTED"
LONGEST_PATH = 512
LONGEST_CACHED = 64  # a client chooses the names, so the cache is bounded in their length too

# What a header says of who is asking. A signature changes with each request, but may name its key.
_Role = Literal["caller", "cookies", "signature", "unknown", "nothing"]
_ByRole = dict[_Role, list[Field]]


def digest(parts: Iterable[bytes]) -> bytes:
    """SHA-256. Each part follows its length, so no two lists of parts have the same input."""
    return hashlib.sha256(b"".join([b"%d:%b" % (len(part), part) for part in parts])).digest()


def is_credential(name: str) -> bool:
    """Whether a header or a query parameter of this name looks like one, whatever the policy."""
    lower = name.lower()
    found = _CREDENTIAL.search(lower) or _CREDENTIAL.search(_CAMEL_HUMP.sub("-", name).lower())
    return found is not None and not _LOOK_ALIKES.fullmatch(lower.replace("_", "-"))


def masked_path(target: str) -> str:
    """The path as our output may show it: short, in ASCII, and with no token or session id."""
    if plain := _PLAIN_PATH.match(target):
        return plain[0]
    found = _PATH.match(target, endpos=2 * LONGEST_PATH)
    assert found is not None
    path = found[0]
    if len(path) > LONGEST_PATH:  # cut between segments: part of a token would not look like one
        path = path[: path.rindex("/", 0, LONGEST_PATH) + 1]
    path = _LONG_SEGMENT.sub(
        lambda segment: segment[0] if _PLAIN_WORDS.fullmatch(segment[0]) else REDACTED,
        _PATH_PARAMETERS.sub("", path),
    )
    return quote(path, safe="/%:@!$&'()*+,=~", errors="surrogateescape")


class Identity:
    """One policy's way to tell callers apart."""

    def __init__(
        self, caller_headers: Iterable[str], ignored: Iterable[str], idempotency_header: str = ""
    ) -> None:
        self.caller_headers = tuple(map(str.lower, caller_headers))
        self.ignored = frozenset(map(str.lower, ignored))
        self._idempotency_header = idempotency_header.lower()
        roles: dict[str, _Role] = {self._idempotency_header: "nothing"}
        roles |= {name: "caller" for name in self.caller_headers if name != "cookie"}
        roles |= dict.fromkeys(self.ignored, "nothing")
        self._roles = {name.encode(): role for name, role in roles.items()}

    def is_credential(self, name: str) -> bool:
        """With the policy's own names. One that it ignores is a secret all the same."""
        lower = name.lower()
        return lower in self.caller_headers or (
            lower != self._idempotency_header and is_credential(name)
        )

    def caller(self, request: Request) -> bytes:
        """A digest that is the same for all of one caller's requests."""
        return digest_of(self.caller_fields(request))

    def caller_fields(self, request: Request) -> list[Field]:
        found = self._by_role(request)
        cookies = [each for each in self._cookies(found) if not _CSRF_COOKIE.match(each[0])]
        fields = [*_naming(found), *cookies, (b":certificate", request.certificate or b"")]
        return sorted(fields, key=itemgetter(0))

    def upstream_caller(self, request: Request, passes: Callable[[bytes], bool]) -> bytes:
        """As `caller`, but only by the headers that reach the upstream, and not by cookies."""
        return digest_of([each for each in _naming(self._by_role(request)) if passes(each[0])])

    def distinguishing(self, request: Request) -> list[Field]:
        """All that is not known to say nothing of who is asking. Each cookie is a field."""
        found = self._by_role(request)
        fields = [*found["caller"], *found["signature"], *found["unknown"], *self._cookies(found)]
        return [*fields, (b":certificate", request.certificate or b"")]

    def _by_role(self, request: Request) -> _ByRole:
        found: _ByRole = defaultdict(list)
        roles, hop_by_hop = self._roles, request.hop_by_hop
        for spelt, value in request.fields:
            role_of = _cached_role if len(name := spelt.lower()) <= LONGEST_CACHED else _role
            role = roles.get(name) or role_of(name)
            if role != "nothing" and name not in hop_by_hop:
                found[role].append((name, value.rstrip(b" \t")))
        return found

    def _cookies(self, found: _ByRole) -> list[Field]:
        """HTTP/2 may send each in a field of its own (RFC 9113, 8.2.3)."""
        fields = []
        for _, line in found["cookies"]:
            for cookie in filter(None, map(bytes.strip, line.split(b";"))):
                name = cookie[: max(0, cookie.find(b"="))]  # with no `=`, it is all value
                text = name.decode("latin-1").lower()
                if text not in self.ignored and not _ANALYTICS.fullmatch(text):
                    fields.append((b"cookie " + name, cookie))
        return fields


def _naming(found: _ByRole) -> list[Field]:
    """The headers that name the caller, without their signatures."""
    fields = [(n, _unsigned(v) if n == b"authorization" else v) for n, v in found["caller"]]
    return fields + [(name, id_) for name, v in found["signature"] for id_ in _KEY_ID.findall(v)]


def digest_of(fields: list[Field]) -> bytes:
    """Only among fields of one name does their order matter."""
    return digest([part for field in sorted(fields, key=itemgetter(0)) for part in field])


def _role(header: bytes) -> _Role:
    name = header.decode("latin-1")
    if name == "cookie":
        return "cookies"
    if _NAMES_SOMEONE.search(name) and not _LOOK_ALIKES.fullmatch(name):
        return "caller"
    if is_credential(name):
        is_signature = _PER_REQUEST.search(name) and "key" not in name  # not X-Signature-Key-Id
        return "signature" if is_signature else "caller"
    return "nothing" if _ANONYMOUS.fullmatch(name) else "unknown"


_cached_role = lru_cache(maxsize=1024)(_role)


def _unsigned(authorization: bytes) -> bytes:
    """The key id, if the value is signed and has one. Otherwise all of it."""
    if short := _ID_AND_SIGNATURE.match(authorization):
        return short[1]
    is_signed = b"=" in authorization and _SIGNED.search(authorization)
    return (is_signed and b",".join(sorted(_KEY_ID.findall(authorization)))) or authorization
