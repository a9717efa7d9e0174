"""boto3, against a store that works out each Signature Version 4 afresh from what it received."""

import hashlib
import hmac
import re

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError
from botocore.retries.standard import ThrottledRetryableChecker, TransientRetryableChecker

from tests.recipes.mock import lose_reply, serve
from tests.support.upstream import reply, response_bytes

SECRET = "not-a-real-secret"
KEY = "a b//ü+%2F?.txt"
CONTENT = bytes(range(256)) * 8192


def signature(request, scope, names):
    path, _, query = request.target.partition("?")
    pairs = sorted(pair.partition("=")[::2] for pair in query.split("&") if pair)
    canonical = [
        request.method,
        path,
        "&".join(f"{name}={value}" for name, value in pairs),
        "".join(f"{name}:{request.header(name)}\n" for name in names.split(";")),
        names,
        hashlib.sha256(request.body).hexdigest(),
    ]
    digest = hashlib.sha256("\n".join(canonical).encode()).hexdigest()
    key = f"AWS4{SECRET}".encode()
    text = "\n".join(["AWS4-HMAC-SHA256", request.header("x-amz-date"), scope, digest])
    for part in [*scope.split("/"), text]:
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()


def error(status, code):
    return response_bytes(status, f"<Error><Code>{code}</Code></Error>".encode())


class Store(dict):
    def __call__(self, request):
        pattern = r"Credential=\w+/(.+), SignedHeaders=(.+), Signature=(.+)"
        scope, names, given = re.search(pattern, request.header("authorization")).groups()
        if "host" not in names.split(";") or given != signature(request, scope, names):
            return error(403, "SignatureDoesNotMatch")
        path = request.target.partition("?")[0]
        if request.method == "PUT":
            self[path] = request.body
        return response_bytes(200, self[path] if request.method == "GET" else b"")


@pytest.fixture
def sdk(quick_recipe, cleanup):
    def connect(store):
        running = quick_recipe("s3", S3_URL=store.url, S3_HOST="localhost")
        config = Config(
            proxies={"http": running.url},
            s3={"addressing_style": "path"},
            retries={"total_max_attempts": 1},
        )

        def client(secret):
            session = boto3.Session("id", secret, region_name="us-east-1")
            s3 = session.client("s3", endpoint_url=f"http://localhost:{store.port}", config=config)
            cleanup.callback(s3.close)
            return s3

        return client(SECRET), client("wrong")

    return connect


def test_signatures_hold_on_every_attempt_whatever_the_key(upstream, sdk):
    objects = Store()
    slow_down = serve(lambda _: error(503, "SlowDown"))
    internal = serve(lambda _: error(500, "InternalError"))
    store = upstream(slow_down, slow_down, serve(objects), internal, serve(objects))
    s3, stranger = sdk(store)
    s3.put_object(Bucket="bucket", Key=KEY, Body=CONTENT)
    got = s3.get_object(Bucket="bucket", Key=KEY, ResponseContentType="text/plain; a=b")
    assert got["Body"].read() == CONTENT
    assert [each.method for each in store.requests] == ["PUT"] * 3 + ["GET"] * 2
    with pytest.raises(ClientError, match="SignatureDoesNotMatch"):
        stranger.get_object(Bucket="bucket", Key=KEY)


def test_a_conditional_write_whose_reply_is_lost_is_not_repeated(upstream, sdk):
    objects = Store()
    store = upstream(lose_reply(objects))
    with pytest.raises(ClientError, match="502"):
        sdk(store)[0].put_object(Bucket="bucket", Key="lock", Body=b"mine", IfNoneMatch="*")
    assert (objects, len(store.requests)) == ({"/bucket/lock": b"mine"}, 1)


def test_an_object_that_holds_an_error_and_a_partly_failed_delete_pass_as_they_are(upstream, sdk):
    failed = b"<Error><Key>a</Key><Code>InternalError</Code></Error>"
    store = upstream(reply(200, failed), reply(200, b"<DeleteResult>%b</DeleteResult>" % failed))
    s3, _ = sdk(store)
    assert s3.get_object(Bucket="bucket", Key="log.xml")["Body"].read() == failed
    assert s3.delete_objects(Bucket="bucket", Delete={"Objects": [{"Key": "a"}]})["Errors"]
    assert len(store.requests) == 2


def test_a_put_is_repeated_after_each_of_botocores_codes(upstream, sdk):
    store = upstream()
    s3, _ = sdk(store)
    codes = {"BadDigest", *ThrottledRetryableChecker._THROTTLED_ERROR_CODES}
    codes |= set(TransientRetryableChecker._TRANSIENT_ERROR_CODES)
    for code in codes - {"TransactionInProgressException"}:  # DynamoDB's, and no refusal
        store.requests.clear()
        store.script = [serve(lambda _, code=code: error(400, code)), reply(body=b"")]
        s3.put_object(Bucket="bucket", Key="a", Body=b"content")
        assert len(store.requests) == 2, code


def test_a_presigned_url_names_the_store_and_not_the_proxy(upstream, sdk):
    store = upstream()
    url = sdk(store)[0].generate_presigned_url("get_object", {"Bucket": "bucket", "Key": "a"})
    assert url.startswith(f"http://localhost:{store.port}/bucket/a?")
