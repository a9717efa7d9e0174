"""The retry loop: admit, send, classify, decide, wait, and round again."""

from retry_proxy.http.outcome import Abort, Cause, Fault, Kind, Reason
from retry_proxy.protection.admission import Admission
from retry_proxy.retry.attempt import Attempt
from retry_proxy.retry.classifier import CONDITIONAL_WRITES
from retry_proxy.retry.decide import Situation, decide
from retry_proxy.retry.hedge import Hedge, may_hedge
from retry_proxy.retry.route import Result
from retry_proxy.retry.state import RequestState


class RetryLoop:
    """Serves requests from one upstream. Its `serve` is the innermost `Serve`."""

    def __init__(
        self, admission: Admission, hedge: Hedge | None = None, kind: Kind = Kind.FIRST
    ) -> None:
        self._admission, self._hedge = admission, hedge
        self._kind = kind  # of a request's first attempt here

    async def serve(self, state: RequestState, attempt: Attempt | None = None) -> Result:
        attempt, hedge = attempt or Attempt(state, self._admission, self._kind), self._hedge
        try:
            while True:
                must_wait = attempt.retry.delay or not attempt.admission.admit_now(attempt)
                if must_wait and (refusal := await _wait(attempt)):
                    attempt.end()
                    return Result.failure(state, refusal)

                if hedge is not None and may_hedge(state):
                    attempt = await hedge.run(attempt)
                elif arriving := attempt.receive(await attempt.send()):
                    await arriving

                if attempt.number > 1 and _met_its_own_write(attempt):
                    attempt.discard()
                    state.note_conflict()
                    return Result.failure(state, Abort(Reason.NOT_IDEMPOTENT))
                if attempt.verdict is None:  # so its outcome is a response
                    state.set_response(attempt.outcome, attempt.endpoint)  # type: ignore[arg-type]
                    return Result(state, None, attempt, resume)

                following = plan_retry(attempt)
                if isinstance(following, Abort):
                    return Result.failure(state, following)
                attempt = following
        except BaseException as error:
            if attempt.number and isinstance(error, Abort) and error.reason is Reason.OVERLOADED:
                state.without_effect += 1  # there was no socket for it
            attempt.end()
            raise


async def resume(broken: Attempt) -> Attempt | None:
    """Fetch the rest of a download. Returns the attempt that succeeded, if one does."""
    attempt = plan_retry(broken, Kind.RESUME)
    if isinstance(attempt, Abort):
        return None
    return (await RetryLoop(attempt.admission).serve(broken.state, attempt)).attempt


async def _wait(attempt: Attempt) -> Abort | None:
    """For the backoff, and then for admission. Returns why the attempt cannot be made."""
    if attempt.retry.delay:
        refusal = await attempt.live.sleep(attempt.retry.delay, attempt.state, Cause.BACKOFF)
        if refusal or attempt.admission.admit_now(attempt):
            return refusal
    return await attempt.admission.admit(attempt)


def _met_its_own_write(attempt: Attempt) -> bool:
    """Whether this is how a server would answer the repeat of a write that had worked."""
    state, outcome, verdict = attempt.state, attempt.outcome, attempt.verdict
    return (
        (outcome is not None and outcome.status in (409, 412))
        and state.request.method in CONDITIONAL_WRITES
        and not (verdict and verdict.transient)  # a conflict that a rule retries is left to it
        and state.attempts - state.without_effect > 1
    )


def plan_retry(failed: Attempt, kind: Kind | None = None) -> Attempt | Abort:
    """Decide whether to retry, and if so pay for it from the budget."""
    state, admission = failed.state, failed.admission
    outcome, verdict = failed.outcome, failed.verdict
    assert outcome is not None
    assert verdict is not None
    state.note_failure(failed.endpoint, outcome)
    if state.may_have_run and not state.idempotent:  # other credentials do not know its key
        admission = admission.within(failed.endpoint.own_headers)
    now, healthy = state.clock.now(), admission.balancer.healthy_for(state)
    # Where each URL has its own pause, admission sees to the wait, and another URL may need none.
    rests = bool(verdict.retry_after and admission.pauses and admission.pauses.by_url)
    unconnected = outcome.fault is Fault.CONNECT
    # These retries cannot pile on: one that never reached the upstream, or one that a queue paces.
    free = unconnected or not healthy or bool(verdict.retry_after and admission.pauses)
    free |= outcome.already_counted or failed.lost_in_crash  # one loss, however many shared it
    situation = Situation(
        rule=verdict.rule,
        repeatable=state.repeatable or not outcome.written or verdict.rule.safe_to_repeat,
        vetoed=verdict.vetoed_everywhere or (bool(state.vetoed_by) and not healthy),
        nested=state.classifier.is_nested(state.request),
        replayable=state.is_replayable(),
        attempts=state.attempts_here,
        forbidden=admission.live.forbids_retry(state),
        previous=failed.retry,
        elsewhere=outcome.stale or rests or (unconnected and bool({*healthy} - {*state.tried})),
        breaker_open=admission.balancer.all_open(),
        retry_after=None if rests else verdict.retry_after,
        remaining=state.effective_deadline() - now,
        affordable=free or admission.has_token(state, now),
    )
    retry = decide(situation, state.clock.draw())
    if isinstance(retry, Reason):
        return admission.balancer.refusal(now) if retry is Reason.BREAKER_OPEN else Abort(retry)
    kind = kind or (Kind.RETRY if failed.kind in (Kind.FIRST, Kind.HEDGE) else failed.kind)
    attempt = Attempt(state, admission, kind, retry)
    attempt.avoid, attempt.fresh = failed.avoid, outcome.stale
    if not free:
        attempt.take_token(now)
    url = failed.endpoint.health.label
    state.events.retrying(state.request, state.attempts, url, outcome, retry.delay)
    return attempt
