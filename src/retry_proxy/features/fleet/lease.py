"""What one proxy holds of a shared throttle, and what it asks the store for next.

Tokens come in batches: one for each waiting request and, while the bucket has some to spare,
enough for the requests expected before the next batch. Slots under `concurrency` are held until
they are given back, or their lease runs out.
"""

from collections import deque
from math import ceil, exp, inf, sqrt
from typing import NamedTuple

from retry_proxy.protection.throttle import Throttle, ThrottleSettings
from retry_proxy.store.client import Script
from retry_proxy.store.store import Store

ASK_EVERY = 0.025  # on average at most, which bounds the load on the store
ASKS_AT_ONCE = 4
SHORTEST_HOLD, LONGEST_HOLD = 0.03, 0.1  # how long a token keeps, from its time
BATCH = 0.05  # seconds of the rate that one proxy may reserve, before it is another's turn
DEMAND_OVER = 0.05
RENEW_EVERY = 0.1  # which is also how soon a holder of slots learns that others want them
SLOTS_LAST = 3.0
POLLERS = 8  # when more proxies wait for a slot, they ask no more often between them
LONGEST_RESERVATION = 3600.0


class Ask(NamedTuple):
    """What a proxy asks the store for, in the order of the script's arguments."""

    rate: float  # of the bucket; 0 if there is none
    burst: float
    needed: int  # tokens for requests that wait
    spare: int  # further tokens, if they can be had soon
    within: float  # a token that comes later is of no use
    concurrency: int  # 0 if there is no limit
    in_flight: int
    kept: int  # slots that may be in use by the time of the reply
    wanted: int  # slots in all
    expects_record: int  # 1 if slots are known to be held, here or elsewhere


class Lease(NamedTuple):
    """What the store grants."""

    tokens: int
    wait: float  # for the first token, granted or not. Negative if there are more in the bucket.
    slots: int
    others: int  # the slots that other proxies hold
    starved: int  # proxies that want a slot and have less than their part


def hold_time(settings: ThrottleSettings) -> float:
    affordable = (settings.burst - 1) / (settings.rate or inf) / 3
    return min(LONGEST_HOLD, max(SHORTEST_HOLD, affordable))


def bucket(settings: ThrottleSettings) -> tuple[float, float]:
    """The rate and burst in the store, such that no second sees more than `rate + burst`.

    One second can use the tokens of a second and a hold time. The difference comes out of the
    burst, and only if that is too small out of the rate.
    """
    if settings.rate is None:
        return 0.0, 0.0
    hold = hold_time(settings)
    burst = max(1.0, settings.burst - settings.rate * hold)
    return min(settings.rate, (settings.rate + settings.burst - burst) / (1 + hold)), burst


def share(settings: ThrottleSettings, members: int) -> ThrottleSettings:
    """What one proxy keeps to without the store."""
    rate, slots = settings.rate, settings.concurrency
    return ThrottleSettings(
        rate and rate / members,
        max(1, settings.burst // members),
        slots and max(1, slots // members),
    )


class Leases:
    """The tokens and slots that this proxy holds, and its guess at how many it will need."""

    def __init__(self, settings: ThrottleSettings) -> None:
        self._asks = Throttle(ThrottleSettings(1 / ASK_EVERY, ASKS_AT_ONCE, None))
        self._asked = -inf
        self._tokens: deque[float] = deque()  # the time of each
        self._used, self._demand = 0, 0.0  # tokens since the last ask, and a fading sum before it
        self._slots = self._wanted = self._peak = self._booked = 0
        self._last = Lease(0, 0.0, 0, 0, 0)
        self._renewed = -inf
        self.configure(settings)

    def configure(self, settings: ThrottleSettings) -> None:
        self._concurrency = settings.concurrency or 0
        self._rate, self._burst = bucket(settings)
        self._hold = hold_time(settings)
        self._tokens.clear()
        self.none_before = -inf  # when the store last said that its next token would be

    def opens(self, now: float, in_flight: int) -> float:
        """When the next request may go; never, until a lease comes or a request ends."""
        if self._concurrency and (in_flight >= self._slots or now > self._renewed + SLOTS_LAST):
            return inf
        if not self._rate:
            return -inf
        tokens = self._tokens
        while tokens and tokens[0] < now - self._hold:
            tokens.popleft()
        return tokens[0] if tokens else inf

    def spend(self, in_flight: int) -> None:
        self._used += 1
        if self._tokens:
            self._tokens.popleft()
        self._peak = max(self._peak, in_flight)

    def due(self, now: float, waiting: int, in_flight: int) -> float:
        """When to ask next."""
        due, tokens = inf, self._tokens
        has_slot = not self._concurrency or in_flight < self._slots
        if self._rate and has_slot:
            runs_out = tokens[-1] - ASK_EVERY if tokens else -inf
            if waiting > len(tokens):
                due = runs_out
            elif self._expected(now) >= 2:
                due = max(runs_out, self._asked + ASK_EVERY)
        if self._concurrency and (waiting or in_flight or self._booked):
            starved = self._last.starved
            may_get_more = self._wanted <= self._slots < self._concurrency
            owes_slots = self._booked > max(self._slots, in_flight)
            if owes_slots or (waiting and not has_slot and may_get_more):
                every = 0.0
            elif self._booked:
                every = RENEW_EVERY / 2 if starved else RENEW_EVERY
            else:
                every = ASK_EVERY * max(1, starved / POLLERS)
            due = min(due, self._asked + every)
        return max(due, self._asks.opens())

    def ask(self, now: float, waiting: int, in_flight: int, within: float) -> Ask:
        needed, spare = self._tokens_wanted(now, waiting)
        wanted = in_flight + waiting
        if not self._last.starved:
            wanted = max(wanted, self._peak * 3 // 2)
        self._wanted = min(wanted, self._concurrency)
        self._slots = min(self._slots, self._wanted)
        self._booked = max(self._slots, in_flight)
        self._demand = self._recent(now)
        self._used, self._peak, self._asked = 0, in_flight, now
        self._asks.enter(now, waited=False)
        self._asks.leave()
        is_held = now < self._renewed + 1 and self._last.slots + self._last.others > 0
        return Ask(
            *(self._rate, self._burst, needed, spare, min(within, LONGEST_RESERVATION)),
            *(self._concurrency, in_flight, self._booked, self._wanted, int(is_held)),
        )

    def take(self, ask: Ask, lease: Lease, now: float) -> None:
        self._last, self._renewed = lease, self._asked
        self._slots, self._booked = lease.slots, max(lease.slots, ask.kept)
        if ask.rate == self._rate != 0:
            times = (lease.wait + index / ask.rate for index in range(lease.tokens))
            self._tokens.extend(now + max(0.0, time) for time in times)
            if ask.needed and lease.wait > ask.within:
                self.none_before = now + lease.wait

    def _tokens_wanted(self, now: float, waiting: int) -> tuple[int, int]:
        tokens = self._tokens
        if not self._rate or (tokens and tokens[-1] > now + 2 * ASK_EVERY):
            return 0, 0
        most = ceil(max(self._rate * BATCH, self._burst))
        needed = min(max(0, waiting - len(tokens)), most)
        lasting = sum(time + self._hold > now + ASK_EVERY for time in tokens)
        # Requests that had to wait show that the last guess was too low.
        expected = self._expected(now) * (2 if needed else 1)
        spare = min(expected - lasting, max(self._rate * BATCH, self._burst / 10))
        return needed, max(0, int(spare))

    def _recent(self, now: float) -> float:
        fading = exp((self._asked - now) / DEMAND_OVER)
        return self._demand * fading + self._used * sqrt(fading)

    def _expected(self, now: float) -> float:
        """Tokens that will be used before they expire."""
        return self._recent(now) * min(self._hold * 1.2 / DEMAND_OVER, 1.0)


# The store's half: one bucket of tokens, and who holds how many slots.
LEASE = Script(
    "lease",
    f"local SOON, BATCH = {ASK_EVERY * 1000}, {BATCH * 1000}\n"
    f"local LASTS, SETTLES = {SLOTS_LAST * 1000:.0f}, {RENEW_EVERY * 1200:.0f}\n"
    """
    local bucket, slots, holders, starved = unpack(KEYS)
    local me = ARGV[1]
    local numbers = {}
    for index = 2, #ARGV do numbers[index - 1] = tonumber(ARGV[index]) end
    local rate, burst, needed, spare, within, limit, in_flight, kept, wanted, expects_record =
        unpack(numbers)

    -- First, since it frees memory: a full store then lets the script write on.
    redis.call('ZREMRANGEBYSCORE', starved, '-inf', now)

    local function release(holder)
        local held = tonumber(redis.call('HGET', slots, holder)) or 0
        redis.call('HDEL', slots, holder)
        redis.call('ZREM', holders, holder)
        return held, redis.call('HINCRBY', slots, 'total', string.format('%d', -held))
    end

    local function lease_slots()
        -- If the record is lost, nobody gets more until the holders have had time to report.
        if expects_record == 1 and redis.call('EXISTS', slots) == 0 then
            redis.call('HSET', slots, 'settled', now + SETTLES)
        end
        for _, dead in ipairs(redis.call('ZRANGEBYSCORE', holders, '-inf', now)) do
            release(dead)
        end
        local had, others = release(me)
        redis.call('ZREM', starved, me)
        local waiting = redis.call('ZCARD', starved)
        local part = limit / (redis.call('ZCARD', holders) + waiting + 1)
        local granted = math.max(0, math.min(wanted, limit - others))
        if now < (tonumber(redis.call('HGET', slots, 'settled')) or 0) then
            granted = math.min(granted, kept)
        elseif waiting > 0 then
            -- With fewer slots than proxies, a holder passes its slot on.
            granted = math.min(granted, math.max(math.floor(part), had > 0 and 0 or 1))
        end
        local booked = math.max(granted, kept)
        if booked > 0 then
            redis.call('HSET', slots, me, booked, 'total', others + booked)
            redis.call('ZADD', holders, now + LASTS, me)
        end
        if granted < math.min(wanted, math.max(1, math.floor(part))) then
            redis.call('ZADD', starved, now + 4 * SOON + waiting * SOON / 4, me)
            waiting = waiting + 1
        end
        for _, key in ipairs({slots, holders, starved}) do redis.call('PEXPIRE', key, LASTS) end
        return granted, others, waiting
    end

    -- The level is below zero while tokens of the future are reserved.
    local function lease_tokens()
        local each = 1000 / rate
        local kept_level, at = unpack(redis.call('HMGET', bucket, 'level', 'at'))
        local level = burst
        if at then level = math.min(burst, kept_level + math.max(0, now - at) / each) end
        local function by(time) return math.max(0, math.floor(level + time / each + 1e-9)) end
        local batch = math.max(1, by(BATCH), math.floor(BATCH / each))
        local tokens = math.min(needed, batch, by(within * 1000))
        tokens = math.max(tokens, math.min(needed + spare, by(math.min(SOON, within * 1000))))
        redis.call('HSET', bucket, 'level', level - tokens, 'at', now)
        redis.call('PEXPIRE', bucket, string.format('%d', (burst - level + tokens) * each + 1000))
        return tokens, (1 - level) * each
    end

    local tokens, wait, granted, others, waiting = 0, 0, 0, 0, 0
    if limit > 0 then
        granted, others, waiting = lease_slots()
        needed = math.min(needed, math.max(0, granted - in_flight))
        if granted == 0 then spare = 0 end
    end
    if needed + spare > 0 then tokens, wait = lease_tokens() end
    return {tokens, math.floor(wait * 1000), granted, others, waiting}
    """,
)


async def take_lease(store: Store, upstream: str, ask: Ask) -> Lease:
    """Raises StoreError."""
    parts = "bucket", "places", "holders", "starved"  # the format fixes these names
    keys = [store.key("throttle", upstream, part=part) for part in parts]
    tokens, wait, *slots = await store.run(LEASE, keys, (store.member, *ask))
    return Lease(tokens, wait / 1e6, *slots)
