"""The audit can fail: each kind of wrong that it looks for is planted here, and found."""

from collections import Counter
from dataclasses import replace

import pytest
from prometheus_client.samples import Sample

from tests.tools.soak.balance import imbalances
from tests.tools.soak.config import NAMED
from tests.tools.soak.ledger import Job, Ledger, Life, Reply, Request, Sighting
from tests.tools.soak.messages import STATUSES, Stamp, response_body
from tests.tools.soak.scrape import Scrape


class Books:
    """One job, whose requests go right until a test spoils them."""

    def __init__(self, route="read"):
        self.ledger, self.life = Ledger(), Life("proxy")
        self.job = Job(NAMED[route], 1, f"/{route}/1", NAMED[route].repeatable)

    def serve(self, caller="ann", word="ok", **stamped):
        job, request = self.job, Request(self.job, caller, "HTTP/2", self.life)
        self.ledger.enter(request)
        stamp = Stamp(caller, job.target, request.id, "1", word)._replace(**stamped)
        headers = {b"x-stamp": stamp.encode(), b"x-retry-attempts": b"1"}
        line = {"request_id": request.id, "route": job.route.name, "status": 200, "attempt": 1}
        if job.route.is_grpc:
            headers[b"grpc-status"], line["grpc_status"] = STATUSES[word][1], "ok"
        request.reply = Reply(200, headers, response_body(job.route, stamp), whole=True)
        request.sightings.append(Sighting(1, secret=1 if job.route.has_secret else None))
        request.ended = request.began
        self.ledger.note_line(self.life, line)
        return request

    def replay(self, original, caller="ann"):
        copy = self.serve(caller)
        headers = original.reply.headers | {b"x-retry-replayed": b"true"}
        copy.reply, copy.sightings = replace(original.reply, headers=headers), []
        return copy

    def problems(self):
        self.ledger.end(self.job)
        self.ledger.audit(age=0)
        return [": ".join(each.split(": ")[:2]) for each in self.ledger.problems]

    def problem(self):
        [found] = self.problems()
        return found


def retry(request, attempts=2):
    request.sightings.append(Sighting(attempts, secret=request.sightings[0].secret))
    request.reply.headers[b"x-retry-attempts"] = b"%d" % attempts
    request.lines[0]["attempt"] = attempts


def cut(request):
    request.reply.body, request.reply.whole = request.reply.body[:8], False
    request.lines[0]["reason"] = "response_started"


@pytest.mark.parametrize("route", NAMED)
def test_a_request_that_was_served_is_no_problem(route):
    books = Books(route)
    books.serve()
    assert books.problems() == []
    assert books.ledger.totals["audited"] == 1


@pytest.mark.parametrize("route", NAMED)
def test_only_a_repeatable_request_may_be_seen_twice(route):
    books = Books(route)
    retry(books.serve())
    duplicated = ["duplicated: what may run once was seen twice"]
    assert books.problems() == ([] if NAMED[route].repeatable else duplicated)


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda r: r.sightings.append(Sighting(1)), "duplicated: one attempt"),
        (lambda r: r.sightings.append(Sighting(2)), "duplicated: more attempts"),
        (lambda r: retry(r, attempts=5), "duplicated: more attempts"),
        (lambda r: setattr(r.sightings[0], "intact", False), "corrupted: an upstream got"),
        (lambda r: setattr(r.reply, "body", r.reply.body[::-1]), "corrupted: the body"),
        (lambda r: setattr(r.reply, "body", r.reply.body[:-1]), "corrupted: the body"),
        (lambda r: r.reply.headers.pop(b"x-stamp"), "corrupted: the response is neither"),
        (lambda r: setattr(r.sightings[0], "secret", 1), "misdirected: the secret went"),
        (lambda r: setattr(r.sightings[0], "is_stray", True), "misdirected: it went to an address"),
        (lambda r: setattr(r, "hung", True), "lost: it was left hanging"),
        (cut, "lost: its response was cut for no cause"),
        (lambda r: r.lines.clear(), "uncounted: no proxy logged it"),
        (lambda r: r.lines.append(r.lines[0]), "miscounted: it was logged twice"),
        (lambda r: r.lines[0].update(proxy="other"), "miscounted: it was logged by another"),
        (lambda r: r.lines[0].update(route="put"), "miscounted: it was logged by another"),
        (lambda r: r.lines[0].update(status=502), "miscounted: the log has another outcome"),
        (lambda r: r.lines[0].update(attempt=2), "miscounted: the log has another outcome"),
        (lambda r: r.lines[0].update(reason="budget"), "miscounted: the log has another outcome"),
        (lambda r: r.lines[0].update(grpc_status="internal"), "miscounted: the log has another g"),
    ],
)
@pytest.mark.parametrize("route", ["read", "grpc-read"])
def test_a_broken_promise_is_named(route, spoil, problem):
    books = Books(route)
    spoil(books.serve())
    assert books.problem().startswith(problem)


@pytest.mark.parametrize(
    ("route", "served", "problem"),
    [
        ("read", {"request": "2"}, "misdirected: the response is another request's"),
        ("read", {"target": "/read/2"}, "misdirected: the response is another request's"),
        ("read", {"word": "busy"}, "corrupted: the status is not what the upstream sent"),
        (
            "graphql",
            {"word": "throttled"},
            "miscounted: a failure in the body passed for a success",
        ),
    ],
)
def test_a_sound_response_in_the_wrong_place_is_named(route, served, problem):
    books = Books(route)
    books.serve(**served)
    assert books.problem() == problem


def test_a_stream_that_was_refused_may_be_sent_again():
    books = Books("stream")
    retry(request := books.serve())
    request.sightings[0].refused = True
    assert books.problems() == []


def test_a_stream_may_not_begin_with_the_preamble_of_another_attempt():
    books = Books("stream")
    reply = books.serve().reply
    reply.body = reply.body.replace(b" 1 ok", b" 2 ok")
    assert books.problem() == "corrupted: the body is not what the upstream sent"


@pytest.mark.parametrize(("sent", "problem"), [(None, "misdirected"), (1, "corrupted")])
def test_a_request_must_carry_the_latest_secret_that_its_proxy_has_used(sent, problem):
    books = Books("partner")
    books.life.secret = 2
    books.serve().sightings[0].secret = sent
    assert books.problem().startswith(problem)


@pytest.mark.parametrize("route", ["once", "grpc-once", "sqlite"])
def test_a_copy_may_be_given_the_first_response_but_may_not_run(route):
    replayed, ran = Books(route), Books(route)
    replayed.replay(replayed.serve())
    ran.serve()
    ran.serve()
    assert replayed.problems() == []
    assert ran.problem() == "duplicated: what may run once was seen twice"


def test_a_stored_response_may_not_go_to_another_caller_with_the_same_key():
    books = Books("once")
    books.replay(books.serve(), caller="bob")
    assert books.problem() == "misdirected: the response is another caller's"


@pytest.mark.parametrize(("asker", "problems"), [("ann", 0), ("bob", 1)])
def test_a_last_good_response_may_be_old_but_not_another_callers(asker, problems):
    books = Books("last-good")
    request = books.serve(request="0")
    request.caller, request.reply.headers[b"x-retry-fallback"] = asker, b"last_good"
    assert books.problems() == ["misdirected: the response is another caller's"] * problems


@pytest.mark.parametrize(("start", "problems"), [(0, 0), (1, 1)])
def test_a_response_that_the_upstream_cut_must_still_be_a_start_of_its_body(start, problems):
    books = Books()
    cut(request := books.serve())
    request.sightings[0].cut, request.reply.body = request.began, request.reply.body[start:]
    assert books.problems() == ["corrupted: the body is not what the upstream sent"] * problems


@pytest.mark.parametrize(("resumes", "problems"), [(True, 0), (False, 1)])
def test_only_a_resume_may_come_after_the_attempts_that_the_client_was_told_of(resumes, problems):
    books = Books("download")
    request = books.serve()
    request.sightings = [Sighting(1, cut=request.began), Sighting(2, resumes=resumes)]
    request.lines[0]["attempt"] = 2
    assert len(books.problems()) == problems


def test_a_tunnel_may_not_lose_bytes():
    books = Books("tunnel")
    request = books.serve(word="switched")
    request.reply.status = request.lines[0]["status"] = 101
    cut(request)
    assert books.problem() == "lost: its response was cut for no cause"


def test_a_grpc_response_that_is_cut_may_not_end_as_ok():
    books = Books("grpc-read")
    request = books.serve()
    request.sightings[0].cut, request.reply.body = request.began, request.reply.body[:8]
    assert books.problem().startswith("corrupted: the body")


@pytest.mark.parametrize(
    ("end", "was_seen", "is_lost"),
    [
        (None, False, True),
        ("stopped", False, False),
        ("stopped", True, True),
        ("killed", True, False),
    ],
)
def test_only_a_kill_may_lose_a_request_that_a_proxy_has_taken(end, was_seen, is_lost):
    books = Books()
    request = books.serve()
    request.reply, request.lines, request.sightings = Reply(), [], [Sighting(1)] * was_seen
    if end:
        setattr(books.life, end, request.began)
    assert (
        books.problems() == ["lost: it got no response", "uncounted: no proxy logged it"] * is_lost
    )


@pytest.mark.parametrize(("rest", "is_excused"), [(-1, True), (1, False)])
def test_a_kill_excuses_only_lines_from_after_the_proxys_last_rest(rest, is_excused):
    books = Books()
    request = books.serve()
    request.lines.clear()
    books.life.balanced, books.life.killed = request.began + rest, request.began + 2
    assert books.problems() == ([] if is_excused else ["uncounted: no proxy logged it"])
    assert books.ledger.totals["not logged by a killed proxy"] == is_excused


def test_an_attempt_that_comes_after_its_request_was_audited_is_found():
    books = Books()
    request = books.serve()
    assert books.problems() == []
    assert books.ledger.find(request.id, "at an upstream") is None
    assert "unknown or long over" in books.ledger.problems[0]


def sample(name, **labels):
    return Sample(f"retry_proxy_{name}", {"route": "grpc-read", **labels}, 1)


COUNTED = [
    sample("requests_total", code="200"),
    sample("grpc_requests_total", grpc_status="ok"),
    sample("successes_total", via="first"),
    sample("attempts_total", kind="first"),
]


def audit(samples, seen=1):
    books = Books("grpc-read")
    books.serve()
    books.life.seen = Counter({"grpc-read": seen})
    return "\n".join(imbalances(books.life, Scrape(samples)))


def test_metrics_that_agree_with_the_log_balance():
    assert audit(COUNTED) == ""


@pytest.mark.parametrize("index", range(len(COUNTED)))
def test_any_count_that_is_one_off_is_found(index):
    assert "the metrics say 0, the log 1" in audit(COUNTED[:index] + COUNTED[index + 1 :])
    assert "the metrics say 2, the log 1" in audit([*COUNTED, COUNTED[index]])


def test_an_attempt_that_only_an_upstream_knows_of_is_found():
    assert "uncounted: upstreams saw 2" in audit(COUNTED, seen=2)


@pytest.mark.parametrize(
    ("extra", "problem"),
    [
        (sample("requests_in_flight"), "is 1 at rest"),
        (sample("final_failures_total", reason="budget"), "'budget'): the metrics say 1"),
        (sample("requests_total", route="other", code="200"), "'other', '200'): the metrics say 1"),
    ],
)
def test_a_count_of_what_never_happened_is_found(extra, problem):
    assert problem in audit([*COUNTED, extra])


def test_a_counter_that_falls_is_found():
    def scrape(count):
        return Scrape([Sample("retry_proxy_requests_total", {"route": "read"}, count)])

    assert scrape(2).fallen_since(scrape(2)) == scrape(2).fallen_since(Scrape([])) == []
    [problem] = scrape(1).fallen_since(scrape(2))
    assert "fell from 2 to 1" in problem
