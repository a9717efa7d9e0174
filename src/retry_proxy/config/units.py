"""Quantities as people write them. Each parser raises ValueError with a cause and a suggestion.

The text may have come from a variable, so no message repeats more of it than a short number.
"""

import re
from collections.abc import Sequence
from contextlib import suppress

NUMBER = r"(?:[0-9]{1,15}(?:_[0-9]{3})*(?:\.[0-9]{0,15})?|\.[0-9]{1,15})(?:e[-+]?[0-9]{1,2})?"
SECONDS = {
    **dict.fromkeys(("ms", "msec", "msecs", "millis", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
}
BYTES = {"": 1, "b": 1} | {
    f"{letter}{suffix}": base**power
    for power, letter in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024))
}
_QUANTITY = re.compile(rf"({NUMBER}) ?([a-z%]*) ?")
_QUANTITIES = re.compile(rf"(?:{NUMBER} ?[a-z]+ ?){{1,5}}")
_STATUS_RANGE = re.compile(r"([1-5][0-9][0-9])(?: ?- ?([1-5][0-9][0-9]))?|([1-5])xx")

YES = frozenset({"on", "true", "yes"})
NO = frozenset({"off", "false", "no"})
LONGEST_SHOWN = 5
LONGEST = 365 * 86400.0


def _quantity(text: str) -> tuple[float, str]:
    """The number and its unit. Text that is no quantity has a unit that nobody takes."""
    found = _QUANTITY.fullmatch(text.lower())
    return (float(found[1]), found[2]) if found else (0.0, "?")


def boolean(text: str) -> bool:
    if text.lower() not in YES | NO:
        raise ValueError("expected true or false")
    return text.lower() in YES


def number(text: str, least: float, most: float) -> float:
    value, unit = _quantity(text)
    if unit or not least <= value <= most:
        raise ValueError(f"expected a number from {least:,} to {most:,}")
    return value


def integer(text: str, least: int, most: int) -> int:
    value, unit = _quantity(text)
    if unit or not value.is_integer() or not least <= value <= most:
        raise ValueError(f"expected a whole number from {least:,} to {most:,}")
    return int(value)


def duration(text: str) -> float:
    value, unit = _quantity(text)
    if not unit:
        if value:
            shown = text if len(text) <= LONGEST_SHOWN else "30"
            raise ValueError(f"a duration needs a unit; write {shown}s or {shown}ms")
        return 0.0
    parts = _QUANTITY.findall(text.lower()) if _QUANTITIES.fullmatch(text.lower()) else []
    if not parts or any(unit not in SECONDS for _, unit in parts):
        raise ValueError("expected a duration, such as 200ms, 1.5s or 1m30s")
    seconds = sum(float(amount) * SECONDS[unit] for amount, unit in parts)
    if seconds > LONGEST:
        raise ValueError("a duration is at most 365d")
    return round(seconds, 9)


def positive_duration(text: str) -> float:
    if text.lower() in NO:
        raise ValueError("this cannot be off; write a long time: 24h")
    if (seconds := duration(text)) < 0.001:
        raise ValueError("this must be 1ms or longer")
    return seconds


def spell_duration(seconds: float) -> str:
    """To the millisecond, in a form that `duration` reads."""
    milliseconds = round(seconds * 1000)
    if milliseconds < 1000:
        return f"{milliseconds}ms" if milliseconds else "0s"
    minutes, rest = divmod(milliseconds, 60_000)
    parts = zip((*divmod(minutes, 60), rest / 1000), "hms", strict=True)
    return "".join(f"{amount:g}{unit}" for amount, unit in parts if amount)


def size(text: str) -> int:
    value, unit = _quantity(text)
    if f"{unit}ib" in BYTES:
        letter = unit.upper()
        raise ValueError(f"{letter} is ambiguous; write {letter}iB or {letter}B")
    if unit not in BYTES:
        raise ValueError("expected a size, such as 64KiB, 10MB or 1GiB")
    return round(value * BYTES[unit])


def spell_size(size: int) -> str:
    power = max(each for each in range(5) if size % 1024**each == 0) if size else 0
    return f"{size // 1024**power}{('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def share(text: str, most: float = 1.0) -> float:
    value, unit = _quantity(text)
    if unit == "%" and value <= most * 100:
        return value / 100
    if not unit and value <= 1:
        return value
    if not unit and value <= most * 100 and len(text) <= LONGEST_SHOWN:
        raise ValueError(f"a share above 1 needs a percent sign; write {text}%")
    raise ValueError(f"expected a share from 0% to {most:.0%}, such as 20% or 0.2")


def rate(text: str) -> float:
    """Events a second."""
    count, slash, period = (part.strip() for part in text.lower().partition("/"))
    value, unit = _quantity(count)
    if not (unit or slash or value):
        return 0.0
    if not unit and slash:
        with suppress(ValueError):
            return value / (SECONDS.get(period) or positive_duration(period))
    raise ValueError("expected a rate, such as 100/s or 600/m")


def positive_rate(text: str) -> float:
    if not (value := rate(text)):
        raise ValueError("a rate of zero would let nothing through; for no limit, write off")
    return value


def statuses(text: str) -> range:
    found = _STATUS_RANGE.fullmatch(text.lower())
    if found is None:
        raise ValueError("expected a status, a range or a class, such as 503, 500-504 or 5xx")
    if found[3]:
        first, last = int(found[3]) * 100, int(found[3]) * 100 + 99
    else:
        first, last = int(found[1]), int(found[2] or found[1])
    if first > last:
        raise ValueError(f"this range runs backwards; write {last}-{first}")
    if first < 200:
        raise ValueError("a status below 200 is no final response; use 200 to 599")
    return range(first, last + 1)


def spell_statuses(statuses: Sequence[int]) -> str:
    return f"{statuses[0]}-{statuses[-1]}" if len(statuses) > 1 else str(statuses[0])


def percentile(text: str) -> float | None:
    """The share that `p95` stands for; None if the text is something else."""
    if not text.lower().startswith("p"):
        return None
    value, unit = _quantity(text[1:])
    if unit or not 50 <= value < 100:
        raise ValueError("expected a percentile from p50 to p99.9")
    return value / 100
