"""Whether a GraphQL request runs nothing but queries. If that is unclear, the answer is no.

Only a document's outline is read: what is outside all brackets. If something inside them is
malformed, the server runs nothing.
"""

import hashlib
import re
from functools import lru_cache
from itertools import accumulate, compress, repeat
from operator import not_
from typing import Any

from retry_proxy.http.content import Content, media_type
from retry_proxy.http.lazy_json import JsonObject
from retry_proxy.http.matching import parameters
from retry_proxy.http.messages import Request

LONGEST_CACHED = 16384  # characters of a document

# Any other member, such as `id`, may name a stored document that runs in place of `query`.
_MEMBERS = frozenset({"query", "operationName", "variables", "extensions"})
# Some servers prefer the URL's parameters to the body's members.
_OVERRIDES = re.compile(r"query|operation|extensions|doc|hash|\Aid\Z", re.IGNORECASE)
# Servers differ on whether these end a comment.
_ODD_LINE_END = re.compile("[\r\x00\x0b\x0c\x85\u2028\u2029](?<!\r(?=\n))")

# Section 2.1 of the specification. Of a string that never ends, the quote is captured.
_COMMENT_OR_STRING = re.compile(
    r'#.*|"(?:""(?:\\"""|(?!""")[\s\S])*+"""|(?!"")(?:[^"\\\n]|\\.)*+"|(?<=("))[\s\S]*)'
)
_CODE = re.compile(r"[\w\s,\ufeff!$&().:=@\[\]{|}+-]*+", re.ASCII)
_TOKEN = re.compile(r"\w+|[^\s,\ufeff]")
_BRACKET = re.compile(r"([{}()])")
_NESTING = {"{": 1, "(": 1, "}": -1, ")": -1}
# What may stand before a selection set (2.3 and 2.8), with a space after each token.
_HEADER = re.compile(
    r"(?:(query|mutation|subscription|fragment) (?:(\w+) )?(?:on \w+ |\( )?(?:@ \w+ (?:\( )?)*+)?"
)


def mismatch(request: Request, content: Content) -> str | None:
    """Why the request might do more than query, in words; None if it cannot."""
    if any(map(_OVERRIDES.search, parameters(request.target.replace(";", "&")))):
        return "a parameter in its URL may choose another operation"
    if media_type(request) == "application/graphql":
        return _judge_document(content.data.decode(errors="replace"), None)
    body = content.json
    try:
        return next(
            filter(None, map(_judge, body if type(body) is list and body else [body])), None
        )
    except (ValueError, RecursionError):
        return "its JSON is nested too deeply, or repeats a name"


def _judge(item: Any) -> str | None:
    if not (isinstance(item, dict | JsonObject) and _MEMBERS.issuperset(item)):
        return "it is not an object of just query, operationName, variables and extensions"
    text, name = item.get("query"), item.get("operationName")
    if not (isinstance(text, str) and isinstance(name, str | None)):
        return "its query or operationName is not text"
    if _names_another_document(item.get("extensions"), text):
        return "its extensions may name another document"
    is_short = len(text) + len(name or "") <= LONGEST_CACHED
    return _judge_again(text, name) if is_short else _judge_document(text, name)


def _names_another_document(extensions: Any, text: str) -> bool:
    """An automatic persisted query has its document's hash, and may have the document too."""
    if not isinstance(extensions, dict):
        return extensions is not None
    if any(map(_OVERRIDES.search, extensions.keys() - {"persistedQuery"})):
        return True
    sha256 = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
    stored = extensions.get("persistedQuery", {"sha256Hash": sha256})
    return not isinstance(stored, dict) or stored.get("sha256Hash") != sha256


def _judge_document(text: str, name: str | None) -> str | None:
    """The operation is selected as in section 6.1."""
    if "#" in text and _ODD_LINE_END.search(text):
        return "it has a line ending that servers read differently"
    code = " ".join(filter(None, _COMMENT_OR_STRING.split(text)))
    pieces = _BRACKET.split(code)
    depths = [0, *accumulate(map(_NESTING.get, pieces, repeat(0)))]  # before each piece
    outline = " ".join(compress(pieces, map(not_, depths)))
    *headers, rest = " ".join([*_TOKEN.findall(outline), ""]).split("{ ")
    if rest or depths[-1] or not _CODE.fullmatch(code):
        return "it is malformed"
    selected = []
    for header in map(_HEADER.fullmatch, headers):
        if header is None:
            return "it defines more than operations and fragments"
        if header[1] != "fragment" and (not name or header[2] == name):
            selected.append(header[1] or "query")
    return None if selected == ["query"] else "it does not select one operation that is a query"


_judge_again = lru_cache(maxsize=128)(_judge_document)  # clients repeat their documents
