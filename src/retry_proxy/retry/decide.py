"""Whether a failed attempt is repeated, and when."""

from dataclasses import dataclass

from retry_proxy.http.outcome import Reason
from retry_proxy.net.timer import CLOCK_SLACK
from retry_proxy.retry.policy import Rule

RETRY_AFTER_JITTER = 0.2


@dataclass(frozen=True, slots=True)
class Retry:
    """The decision to make another attempt."""

    delay: float
    backoffs: int = 0  # how many of the request's retries have backed off, this one included
    used_retry_now: bool = False  # whether this retry or an earlier one did


FIRST_TRY = Retry(0.0)


@dataclass(slots=True)
class Situation:
    """All that the decision may know about a request whose attempt has just failed."""

    rule: Rule
    repeatable: bool  # a second attempt cannot do the work twice
    vetoed: bool  # every URL left has said not to retry
    nested: bool  # the request is already somebody's retry
    replayable: bool  # we still have the body
    attempts: int
    forbidden: Reason | None  # by an operator, or by a file that was loaded since it began
    previous: Retry  # the decision that led to the failed attempt
    elsewhere: bool  # it can replace a dead connection, or a URL that is unreachable or paused
    breaker_open: bool
    retry_after: float | None
    remaining: float
    affordable: bool  # the budget has a token, or this retry needs none


def decide(case: Situation, draw: float) -> Retry | Reason:
    """Retry, or give the first reason not to. `draw` is a random number from [0, 1)."""
    if case.rule.action == "cancel":
        return Reason.NOT_TRANSIENT
    if not case.repeatable:
        return Reason.NOT_IDEMPOTENT
    if case.vetoed:
        return Reason.TOLD_NOT_TO
    if case.nested:
        return Reason.NESTED
    if not case.replayable:
        return Reason.NOT_REPLAYABLE
    if case.attempts >= case.rule.max_attempts:
        return Reason.ATTEMPTS_EXHAUSTED
    if case.forbidden is not None:
        return case.forbidden
    if case.breaker_open:
        return Reason.BREAKER_OPEN
    usable = case.remaining - CLOCK_SLACK
    if case.retry_after is not None and case.retry_after + CLOCK_SLACK >= usable:
        return Reason.RETRY_AFTER
    retry = _schedule(case, usable, draw)
    if retry.delay >= usable:
        return Reason.DEADLINE
    return retry if case.affordable else Reason.BUDGET


def _schedule(case: Situation, usable: float, draw: float) -> Retry:
    least = 0.0
    if case.retry_after is not None:
        # Jitter never pushes a Retry-After that fits past the deadline.
        spread = min(
            case.retry_after * RETRY_AFTER_JITTER, (usable - case.retry_after - CLOCK_SLACK) / 2
        )
        least = case.retry_after + CLOCK_SLACK + spread * (1 - draw)
    backoffs, used_retry_now = case.previous.backoffs, case.previous.used_retry_now
    if case.elsewhere:
        return Retry(least, backoffs, used_retry_now)
    if case.rule.action == "retry_now" and not used_retry_now:
        return Retry(least, backoffs, used_retry_now=True)
    delay = max(least, case.rule.backoff.delay(backoffs + 1, draw))
    return Retry(delay, backoffs + 1, used_retry_now)
