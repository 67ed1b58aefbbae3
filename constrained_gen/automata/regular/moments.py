"""Patterns for the dates and times within some bounds, compared as pydantic compares them.

Two times that both have an offset are compared as instants. Otherwise, their clocks are.
"""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Mapping

# In minutes: the offsets that some time zone has. Beside any other, a few days are kept clear.
_OFFSETS = (
    *range(-12 * 60, 15 * 60, 60),
    *(-570, -210, -150, 210, 270, 330, 345, 390, 525, 570, 630, 765, 825),
)
_SECOND, _DAY = dt.timedelta(seconds=1), dt.timedelta(days=1)
_LEEWAY = dt.timedelta(minutes=10)  # what lies in the future must still do so when it is validated
_NOTHING = r"[^\s\S]"
_ORIGIN = dt.datetime.min
_LAST = dt.datetime.max.replace(microsecond=0) - _ORIGIN

Clocks = dict[str, dt.timedelta]  # bounds by their name, as the time since the year 1 began


def within(rule: Mapping[str, str], now: str) -> str:
    """`rule` has a "kind", "date" or "datetime", and any of "ge", "gt", "le", "lt" and "now".

    Bounds are in ISO 8601, and "now" is "past" or "future". The pattern does not check the form.
    """
    is_date = rule["kind"] == "date"
    names = ("ge", "gt", "le", "lt")
    bounds = {name: dt.datetime.fromisoformat(rule[name]) for name in names if name in rule}
    if "now" in rule:
        moment = dt.datetime.fromisoformat(now)
        if is_date:
            moment = dt.datetime.combine(moment.date(), dt.time())
        is_past = rule["now"] == "past"
        bounds["lt now" if is_past else "gt now"] = moment + _LEEWAY * (not is_past)
    clocks = {name: bound.replace(tzinfo=None) - _ORIGIN for name, bound in bounds.items()}
    if is_date:
        return _whole([_days(*_ends(clocks, _DAY))])
    offsets = {name: offset for name in bounds if (offset := bounds[name].utcoffset()) is not None}
    # These days are within the bounds at any offset, so only those around them depend on it.
    inward = {name: at + _DAY * (2 if name[0] == "g" else -3) for name, at in clocks.items()}
    sure = _ends(inward, _DAY)
    ways = [
        _days(*sure) + "[0-9TtZz:.+-]*",
        _times(clocks, sure) + ("" if offsets else "([Zz+-][0-9:]*)?"),
    ]
    for minutes in _OFFSETS if offsets else ():
        shift = dt.timedelta(minutes=minutes)
        local = clocks | {name: clocks[name] - offset + shift for name, offset in offsets.items()}
        zone = f"[{'-' if minutes < 0 else '+'}]{abs(minutes) // 60:02}:{abs(minutes) % 60:02}"
        ways.append(_times(local, sure) + (zone if minutes else "([Zz]|[+-]00:00)"))
    return _whole(ways)


def _whole(ways: list[str]) -> str:
    # A class of all characters would bring all their escapes along.
    return f"^({'|'.join(ways)})$".replace(".{", "[0-9:-]{")


def _times(clocks: Clocks, sure: tuple[dt.timedelta, dt.timedelta]) -> str:
    """The seconds in range, but for the `sure` days. One that a bound cuts has no fraction."""
    first, last = _ends(clocks, _SECOND)
    almost = _SECOND - dt.timedelta.resolution  # pydantic cuts a fraction at six places
    whole = _ends({name: clock - almost for name, clock in clocks.items()}, _SECOND)[1]
    spans = [(first, whole)]
    if sure[0] <= sure[1]:
        spans = [(first, sure[0] - _SECOND), (sure[1] + _DAY, whole)]
    ways = [f"({'|'.join(_seconds(*span) for span in spans)})" + r"(\.[0-9]+)?"]
    if last > whole:
        ways.append(_seconds(max(first, last), last) + r"(\.0+)?")
    return f"({'|'.join(ways)})"


def _seconds(first: dt.timedelta, last: dt.timedelta) -> str:
    """A pattern for the seconds from `first` to `last`, with an alternative for each day."""
    ways = []
    for day in range(first.days, last.days + 1) if first <= last else ():
        low = _spelt(first)[11:] if day == first.days else "00:00:00"
        high = _spelt(last)[11:] if day == last.days else "23:59:59"
        times = between(low, high.replace("23:59:59", "99:99:99"))
        ways.append(f"{_spelt(day * _DAY)[:10]}[Tt]{times}")
    return f"({'|'.join(ways)})" if ways else _NOTHING


def _days(first: dt.timedelta, last: dt.timedelta) -> str:
    return between(_spelt(first)[:10], _spelt(last)[:10]) if first <= last else _NOTHING


def _spelt(clock: dt.timedelta) -> str:
    return (_ORIGIN + clock).isoformat()


def _ends(clocks: Clocks, unit: dt.timedelta) -> tuple[dt.timedelta, dt.timedelta]:
    """The first and the last whole number of units in the range."""
    first, last = 0, _LAST // unit
    for name, clock in clocks.items():
        below, above = clock // unit, -(-clock // unit)
        if name[0] == "g":
            first = max(first, above if name[1] == "e" else below + 1)
        else:
            last = min(last, below if name[1] == "e" else above - 1)
    return first * unit, last * unit


def between(low: str, high: str) -> str:
    """Strings of this length from `low` to `high`, where both have digits in the same places."""
    bottom, top = re.sub(r"\d", "0", low[1:]), re.sub(r"\d", "9", low[1:])
    if low == high:
        return low
    if low[0] == high[0]:
        return low[0] + between(low[1:], high[1:])
    if (low[1:], high[1:]) == (bottom, top):
        return f"[{low[0]}-{high[0]}].{{{len(top)}}}"
    ways = [low[0] + between(low[1:], top), high[0] + between(bottom, high[1:])]
    if int(high[0]) - int(low[0]) > 1:
        ways.append(between(f"{int(low[0]) + 1}{bottom}", f"{int(high[0]) - 1}{top}"))
    return f"({'|'.join(ways)})"
