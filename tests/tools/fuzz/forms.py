"""A keyed request's Content-Type, a line break, and its body; the first byte picks the pieces.

Dedupe's digest is the same however the body is split. A form is the same request under another
boundary, and another request if a byte is added.
"""

from retry_proxy.features.dedupe.fingerprint import BodyHash
from retry_proxy.http.messages import Request

_FORM = b'--ab\r\nContent-Disposition: form-data; name="a"\r\n\r\n--a-\r\n--ab--\r\n'
SEEDS = [
    b"\x00multipart/form-data; boundary=ab\n" + _FORM,
    b'\x05Multipart/mixed;a=b;\tBOUNDARY="-a -"\n---a ---a -\r\n',
    b"\x02application/json\n{}",
]
WORDS = [b"multipart/", b"; boundary=", b'"', b"--", b"--ab", b"\r\n"]


def check(data):
    step, (kind, _, body) = 1 + (data[0] if data else 0), data[1:].partition(b"\n")
    whole = _digest(kind, body, len(body) + 1)
    assert whole == _digest(kind, body, step)
    assert not whole.matches(_digest(kind, body + b"\n", step))
    parts = [each.replace(b"~", b"") for each in body.split(b"--ab")]
    one, other = (
        _digest(b"multipart/form-data; boundary=" + boundary, (b"--" + boundary).join(parts), step)
        for boundary in (b"~1", b"~another")
    )
    assert one.matches(other)


def _digest(kind, body, step):
    kind = kind.replace(b"\r", b"").strip()
    hashed = BodyHash(b"key", Request("POST", "/", [(b"Content-Type", kind)]))
    for start in range(0, len(body), step):
        hashed.update(body[start : start + step])
    return hashed.digest(())
