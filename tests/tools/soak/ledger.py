"""What the client, the upstreams and the proxy's access log saw of each request, and whether the
three agree. A job is audited and forgotten some time after its end, so the ledger stays small.
"""

import time
from collections import Counter, deque
from dataclasses import dataclass, field
from math import inf

from retry_proxy.http.outcome import GrpcStatus
from tests.tools.soak.config import ATTEMPT, MAX_ATTEMPTS, TOTAL, Route
from tests.tools.soak.messages import STATUSES, Stamp, response_body

SETTLES_WITHIN = 4 * TOTAL
_GRPC_NAMES = {b"%d" % status.number: status.value for status in GrpcStatus}


@dataclass(slots=True)
class Life:
    """Of one proxy process."""

    name: str
    balanced: float = -inf  # when its metrics last agreed with its log, at rest
    stopped: float = inf
    killed: float = inf
    secret: int = 0  # the latest edition that it is known to have
    logged: Counter = field(default_factory=Counter, repr=False)  # by metric, route and label
    seen: Counter = field(default_factory=Counter, repr=False)  # attempts at upstreams, by route


@dataclass(slots=True)
class Sighting:
    """One attempt, at the upstream that read its head."""

    attempt: int
    intact: bool = True
    resumes: bool = False  # it came after the client's head, so X-Retry-Attempts cannot count it
    refused: bool = False  # the upstream's stream said that it did nothing
    secret: int | None = None  # the edition that came with it
    is_stray: bool = False  # the replica had long been out of the name's answers
    cut: float = inf  # when the upstream broke it off, or was killed with its connection open


@dataclass(slots=True)
class Reply:
    status: int = 0  # 0 if no head came
    headers: dict = field(default_factory=dict)  # and trailers
    body: bytes = field(default=b"", repr=False)
    whole: bool = False

    def header(self, name):
        return self.headers.get(name, b"").decode("latin-1") or None


@dataclass(slots=True)
class Job:
    """What a caller wants done. With dedupe it may take several requests, all with one key."""

    route: Route
    number: int
    target: str
    repeatable: bool
    home: str | None = None  # of the proxy whose SQLite file has its key
    requests: list = field(default_factory=list, repr=False)


@dataclass(slots=True)
class Request:
    job: Job
    caller: str
    protocol: str
    life: Life
    id: str = ""
    began: float = 0.0
    ended: float = 0.0
    left: bool = False
    hung: bool = False
    least_secret: int = 0  # the edition that its proxy had when it began
    reply: Reply = field(default_factory=Reply)
    sightings: list = field(default_factory=list)
    lines: list = field(default_factory=list)  # of the access log


class Ledger:
    def __init__(self):
        self.sent = 0
        self.problems = []
        self.totals = Counter()
        self._requests = {}
        self._ended = deque()

    def enter(self, request):
        self.sent += 1
        request.id, request.began = str(self.sent), time.monotonic()
        request.least_secret = request.life.secret
        request.job.requests.append(request)
        self._requests[request.id] = request
        self.totals[request.protocol] += 1

    def find(self, request_id, where):
        if (request := self._requests.get(request_id)) is None:
            self.problems.append(f"request {request_id} is unknown or long over, yet is {where}")
        return request

    def note_line(self, life, line):
        route, reason = line["route"], line.get("reason")
        life.logged["requests_total", route, str(line["status"])] += 1
        life.logged["final_failures_total" if reason else "successes_total", route, reason] += 1
        life.logged["attempts_total", route, None] += line["attempt"]
        if "grpc_status" in line:
            life.logged["grpc_requests_total", route, line["grpc_status"]] += 1
        if request := self.find(line.get("request_id"), f"in a log: {line}"):
            request.lines.append(line | {"proxy": life.name})

    def end(self, job):
        self._ended.append((time.monotonic(), job))

    def audit(self, age=SETTLES_WITHIN):
        before = time.monotonic() - age
        while self._ended and self._ended[0][0] <= before:
            _, job = self._ended.popleft()
            self.problems += breaches(job)
            for request in job.requests:
                del self._requests[request.id]
                self.totals["audited"] += 1
                self.totals["attempts that upstreams saw"] += len(request.sightings)
                if not request.lines and _may_have_died_unlogged(request):
                    self.totals["not logged by a killed proxy"] += 1
            job.requests.clear()


def breaches(job):
    runs = sum(not seen.refused for each in job.requests for seen in each.sightings)
    if not job.repeatable and runs > 1:
        yield f"duplicated: what may run once was seen twice: {job.requests}"
    for request in job.requests:
        for check in (_attempts, _destination, _delivery, _response, _count):
            for problem in check(request):
                yield f"{problem}: {request}"


def _attempts(request):
    numbers = [each.attempt for each in request.sightings]
    admitted = int(request.reply.header(b"x-retry-attempts") or MAX_ATTEMPTS)
    if len(set(numbers)) < len(numbers):
        yield "duplicated: one attempt was seen twice"
    before_head = max((each.attempt for each in request.sightings if not each.resumes), default=0)
    if before_head > admitted or max([admitted, *numbers]) > MAX_ATTEMPTS:
        yield "duplicated: more attempts than X-Retry-Attempts or the policy says"
    if not all(each.intact for each in request.sightings):
        yield "corrupted: an upstream got another request than was sent"


def _destination(request):
    for each in request.sightings:
        if (each.secret is not None) != request.job.route.has_secret:
            yield "misdirected: the secret went with another route's request, or not with its own"
        elif each.secret is not None and each.secret < request.least_secret:
            yield "corrupted: the proxy went back to an older secret"
        if each.is_stray:
            yield "misdirected: it went to an address that the name had long lost"


def _delivery(request):
    if request.hung:
        yield "lost: it was left hanging"
    elif request.left or request.life.killed <= request.ended:
        return
    elif not request.reply.status:
        if not _was_turned_away(request):
            yield "lost: it got no response"
    elif not _is_whole(request) and not any(s.cut <= request.ended for s in request.sightings):
        yield "lost: its response was cut for no cause"


def _response(request):
    job, reply, stamp = request.job, request.reply, _stamp(request)
    stopped = reply.header(b"x-retry-stopped")
    if stamp is None:
        if reply.status and not stopped:
            yield "corrupted: the response is neither an upstream's nor the proxy's"
        return
    if stamp.caller != request.caller:
        yield "misdirected: the response is another caller's"
    may_be_old = reply.header(b"x-retry-fallback") == "last_good"
    senders = job.requests if reply.header(b"x-retry-replayed") else [request]
    if stamp.target != job.target or not (may_be_old or stamp.request in [s.id for s in senders]):
        yield "misdirected: the response is another request's"
    body = response_body(job.route, stamp)
    if not (reply.body == body if _is_whole(request) else body.startswith(reply.body)):
        yield "corrupted: the body is not what the upstream sent"
    if reply.status != (200 if job.route.is_grpc else STATUSES[stamp.word][0]):
        yield "corrupted: the status is not what the upstream sent"
    was_held = reply.whole and request.ended - request.began < ATTEMPT
    if stamp.word == "throttled" and was_held and not stopped:
        yield "miscounted: a failure in the body passed for a success"


def _count(request):
    reply, lines = request.reply, request.lines
    if not lines:
        is_unread = request.left and not (reply.status or request.sightings)
        if not (is_unread or _was_turned_away(request) or _may_have_died_unlogged(request)):
            yield "uncounted: no proxy logged it"
        return
    line = lines[0]
    if len(lines) > 1:
        yield "miscounted: it was logged twice"
    if (line["proxy"], line["route"]) != (request.life.name, request.job.route.name):
        yield "miscounted: it was logged by another proxy or route"
    if request.left or (request.life.killed <= request.ended and not reply.whole):
        return  # the client cannot know how far the proxy had got
    stamp, reason = _stamp(request), reply.header(b"x-retry-stopped")
    failed_late = request.job.route.is_grpc and stamp is not None and stamp.word == "failed"
    reasons = {reason or "response_started"} if failed_late else {reason}
    attempts = {reply.header(b"x-retry-attempts")}
    if request.job.route.name == "download" and any(s.cut < inf for s in request.sightings):
        attempts |= {str(each) for each in range(len(request.sightings), MAX_ATTEMPTS + 1)}
    if reply.status == 101 and any(each.cut < inf for each in request.sightings):
        reasons = {None, "response_started"}  # the proxy cannot tell where a tunnel should end
    elif not _is_whole(request):
        reasons = {"response_started"}
    elif line.get("grpc_status") != _GRPC_NAMES.get(reply.headers.get(b"grpc-status")):
        yield "miscounted: the log has another gRPC status than the client got"
    agrees = line["status"] == reply.status and str(line["attempt"]) in attempts
    if not agrees or line.get("reason") not in reasons:
        yield "miscounted: the log has another outcome than the client got"


def _stamp(request):
    return Stamp.decode(request.reply.headers.get(b"x-stamp", b""))


def _is_whole(request):
    """A gRPC response that is cut still ends, but with a status of the proxy's."""
    reply = request.reply
    if reply.status == 101 and (stamp := _stamp(request)):
        return reply.body == response_body(request.job.route, stamp)
    if request.job.route.is_grpc and (stamp := _stamp(request)):
        return reply.whole and reply.headers.get(b"grpc-status") == STATUSES[stamp.word][1]
    return reply.whole


def _was_turned_away(request):
    """By a proxy that had stopped listening, and did nothing with it."""
    is_untouched = not (request.reply.status or request.sightings or request.lines)
    return request.life.stopped <= request.ended and is_untouched


def _may_have_died_unlogged(request):
    """A killed proxy loses the lines that it had yet to write. It had none when last at rest."""
    return request.life.killed < inf and request.began > request.life.balanced
