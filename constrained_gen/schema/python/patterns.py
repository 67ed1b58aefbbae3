"""Patterns for the strings that pydantic's types accept."""

from __future__ import annotations

import datetime as dt
import re
import string
import zoneinfo
from typing import Any

from pydantic import ByteSize

from constrained_gen.errors import UnsupportedSchema
from constrained_gen.schema.regular.formats import (
    ATEXT,
    CLOCK,
    DATE,
    GROUP,
    IPV4,
    IPV6,
    OCTET,
    OFFSET,
    PERCENT,
    idna_label,
    subdomains,
)

URL_LENGTH = 2000  # no URL that `url` matches is longer
# With no port, user, IPv6 address or dot segment, which pydantic might shorten.
NORMAL_URL = r"[^:]+://[a-zA-Z0-9.-]*(/[^./%][^/]*)*/?"

_NOTHING = r"[^\s\S]"
_WHOLE = "(0|[1-9][0-9]{0,14})"
_REAL = rf"{_WHOLE}(\.[0-9]{{1,15}})?"
COMPLEX = f"-?{_REAL}(j|[+-]{_REAL}j)?"

# These many digits stay inside what pydantic reads.
_SECONDS = r"[0-9]{1,8}(\.[0-9]{1,6})?S"
_TIME = f"T(#H(#M)?({_SECONDS})?|#M({_SECONDS})?|{_SECONDS})"
TIMEDELTA = f"-?P((#Y(#M)?(#D)?|#M(#D)?|#D|#W)({_TIME})?|{_TIME})".replace("#", "[0-9]{1,6}")

# An address has at most 254 characters, 64 of them before the @.
_LOCAL = r"A(\.?A){0,31}|A{1,64}|A{1,31}\.A{1,32}|A{1,20}(\.A{1,20}){2}|A{1,12}(\.A{1,12}){3,4}"
_DOMAINS = subdomains(189 - 24, idna_label, least=1)
# email-validator refuses reserved top-level domains.
_EMAIL = (
    f"({_LOCAL.replace('A', f'[{ATEXT}-]')})@{_DOMAINS}"
    "(?!(?i:arpa|invalid|local|localhost|onion|test)(>|$))[a-zA-Z]{2,24}"
)
_V4_PREFIX = "(/(3[0-2]|[12]?[0-9]))?"
_V6_PREFIX = "(/(12[0-8]|1[01][0-9]|[1-9]?[0-9]))?"
# A network has no host bits, so its prefix covers every part that is not zero.
_V4_NETWORK = "|".join(
    r"\.".join([OCTET] * parts + ["0"] * (4 - parts))
    + f"/({'|'.join(map(str, range(8 * parts, 33)))})"
    for parts in range(5)
)
_V6_NETWORK = "|".join(
    [f"{IPV6}/128", "::/0"]
    + [f"({GROUP}:){{{n}}}:/({'|'.join(map(str, range(16 * n, 129, 4)))})" for n in range(1, 8)]
)


def _base64(extra: str, low: int = 0, high: int | None = None) -> str:
    """Of `low` to `high` ASCII characters, which suits both bytes and str."""
    digits = string.ascii_uppercase + string.ascii_lowercase + string.digits + extra

    def without(bits: int) -> str:
        return (
            "[" + re.escape("".join(d for value, d in enumerate(digits) if not value & bits)) + "]"
        )

    first, second = without(32), without(8)
    three = f"{first}{second}{without(2)}{without(0)}"
    tails = ["", f"{first}{without(15)}==", f"{first}{second}{without(3)}="]
    if not low and high is None:
        return f"({three})*({'|'.join(tails)})"
    return _blocks(three, tails, low, high)


def _blocks(three: str, tails: list[str], low: int, high: int | None) -> str:
    """`low` to `high` bytes: blocks of three, and then the tail for none, one or two more."""
    ways = []
    for size, tail in enumerate(tails):
        least, most = max(0, -((size - low) // 3)), "" if high is None else (high - size) // 3
        if isinstance(most, str) or least <= most:
            ways.append(f"({three}){{{least},{most}}}{tail}")
    return "|".join(ways) or _NOTHING


_FORMATS = {
    "email": _EMAIL,
    "name-email": f"{_EMAIL}|[a-zA-Z]{{1,30}}( [a-zA-Z]{{1,30}}){{0,3}} <{_EMAIL}>",
    "ipvanyaddress": f"{IPV4}|{IPV6}",
    "ipv4interface": IPV4 + _V4_PREFIX,
    "ipv6interface": IPV6 + _V6_PREFIX,
    "ipvanyinterface": f"{IPV4}{_V4_PREFIX}|{IPV6}{_V6_PREFIX}",
    "ipv4network": _V4_NETWORK,
    "ipv6network": _V6_NETWORK,
    "ipvanynetwork": f"{_V4_NETWORK}|{_V6_NETWORK}",
    "fraction": f"-?({_REAL}|{_WHOLE}/[1-9][0-9]{{0,14}})",
    "color": "#[0-9a-fA-F]{6}",
    "base64": _base64("+/"),
    "base64url": _base64("-_"),
}


def for_format(name: Any) -> str | None:
    if name == "zoneinfo":
        return "|".join(map(re.escape, sorted(zoneinfo.available_timezones()))) or "UTC"
    return _FORMATS.get(name) if isinstance(name, str) else None


def for_byte_size(schema: Any) -> str | None:
    """For the core schema of a `ByteSize`; None for that of another validator."""
    kind = getattr(schema["function"]["function"], "__self__", None)
    if not (isinstance(kind, type) and issubclass(kind, ByteSize)):
        return None
    return f"{_REAL}( ?(?i:{'|'.join(map(re.escape, kind.byte_sizes))}))?"


def encoded(encoding: str, low: int, high: int | None) -> str:
    """`low` to `high` bytes: "hex", any "bytes" in base64, or ASCII in "base64" or "base64url"."""
    if encoding == "hex":
        return f"([0-9a-fA-F]{{2}}){{{low},{'' if high is None else high}}}"
    if encoding == "bytes":
        digit = "[a-zA-Z0-9_-]"
        tails = ["", f"{digit}[AQgw]==", f"{digit}{{2}}[AEIMQUYcgkosw048]="]
        return _blocks(f"{digit}{{4}}", tails, low, high)
    return _base64("+/" if encoding == "base64" else "-_", low, high)


def decimal(digits: int, places: int | None, fixed: bool) -> str:
    """At most `digits` digits in all. With `fixed`, the places are set aside even if unused."""
    most = digits - (places or 0) if fixed else digits
    ways = []
    for whole in range(max(0, most) + 1):
        room = min(digits - whole, digits if places is None else places)
        head = f"[1-9][0-9]{{{whole - 1}}}" if whole else "0"
        if whole == 0 and most <= 0:  # pydantic counts a bare zero as one whole digit
            ways.append(rf"0\.[0-9]{{0,{room - 1}}}[1-9]")
        else:
            ways.append(head + (rf"(\.[0-9]{{1,{room}}})?" if room else ""))
    return f"-?({'|'.join(ways)})"


def uuid(version: int) -> str:
    return "H{8}-H{4}-VH{3}-[89abAB]H{3}-H{12}".replace("H", "[0-9a-fA-F]").replace(
        "V", str(version)
    )


def url(schemes: list[str] | None, host_required: bool = False) -> str:
    # A last label that starts with a digit would be read as part of an IP address.
    last = "[a-zA-Z](-?[a-zA-Z0-9]){0,30}"
    host = rf"({subdomains(253 - 24, idna_label)}{last}|{IPV4}|\[{IPV6}\])"
    user = "([a-zA-Z0-9._-]{1,32}(:[a-zA-Z0-9._-]{1,32})?@)?"
    port = "(:([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}))?"
    rest = f"([a-zA-Z0-9._~!$&()*+,;=:@/?#-]|{PERCENT}){{0,480}}"
    path = f"[/?#]{rest}"
    listed = schemes or ["http", "https", "ftp", "ws", "wss", "file"]
    ways = [f"file:///{rest}"] if "file" in listed and not host_required else []
    if networked := "|".join(re.escape(scheme) for scheme in listed if scheme != "file"):
        ways.append(f"({networked})://{user}{host}{port}({path})?")
    if not schemes:
        ways.append(f"[a-z][a-z0-9+.-]{{0,30}}://{host}({path})?")
    return "|".join(ways) or _NOTHING


def clock(name: str, zone: str | int | None) -> str:
    """A time or a date-time: "naive", at an offset in seconds, or with None, either way."""
    pattern = CLOCK if name == "time" else f"{DATE}T{CLOCK}"
    if not isinstance(zone, int):
        return pattern if zone else f"{pattern}{OFFSET}?"
    hours, minutes = divmod(abs(zone) // 60, 60)
    return f"{pattern}[{'-' if zone < 0 else '+'}]{hours:02}:{minutes:02}"


def days(schema: Any, margin: int) -> str | None:
    """Dates within a core schema's bounds by `margin` days; None if it has none."""
    bounds = {key: schema[key] for key in ("ge", "gt", "le", "lt") if schema.get(key) is not None}
    today = dt.date.today().toordinal()
    first = [_day(bounds[key]) + max(margin, key == "gt") for key in ("ge", "gt") if key in bounds]
    last = [_day(bounds[key]) - max(margin, key == "lt") for key in ("le", "lt") if key in bounds]
    # A day's leeway, since validation may run after midnight.
    first += [today + 2] if schema.get("now_op") == "future" else []
    last += [today - max(margin, 1)] if schema.get("now_op") == "past" else []
    if not first and not last:
        return None
    low, high = max([1, *first]), min([dt.date.max.toordinal(), *last])
    if low > high:
        raise UnsupportedSchema(
            f"Cannot enforce the bounds {bounds}: a date needs a day between them, and a datetime "
            "five. Check them in a validator instead."
        )
    return _between(*(dt.date.fromordinal(day).isoformat() for day in (low, high)))


def _day(value: dt.date | str) -> int:
    return (dt.date.fromisoformat(value[:10]) if isinstance(value, str) else value).toordinal()


def _between(low: str, high: str) -> str:
    """Strings of this length from `low` to `high`, where both have digits in the same places."""
    bottom, top = re.sub(r"\d", "0", low[1:]), re.sub(r"\d", "9", low[1:])
    if low == high:
        return low
    if low[0] == high[0]:
        return low[0] + _between(low[1:], high[1:])
    if (low[1:], high[1:]) == (bottom, top):
        return f"[{low[0]}-{high[0]}].{{{len(top)}}}"
    ways = [low[0] + _between(low[1:], top), high[0] + _between(bottom, high[1:])]
    if int(high[0]) - int(low[0]) > 1:
        ways.append(_between(f"{int(low[0]) + 1}{bottom}", f"{int(high[0]) - 1}{top}"))
    return f"({'|'.join(ways)})"
