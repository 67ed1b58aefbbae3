"""Patterns for the strings that pydantic's types accept."""

from __future__ import annotations

import re
import string
import zoneinfo
from typing import Any

from pydantic import ByteSize

from constrained_gen.automata.regular.addresses import GROUP, IPV4, IPV6, OCTET
from constrained_gen.automata.regular.formats import CLOCK, DATE, OFFSET

EMAILS = ("email", "name-email")
# With no port, user, IPv6 address or dot segment, which pydantic might shorten.
NORMAL_URL = r"[^:]+://[a-zA-Z0-9.-]*(/[^./%][^/]*)*/?"

_NOTHING = r"[^\s\S]"
_WHOLE = "(0|[1-9][0-9]{0,14})"
_REAL = rf"{_WHOLE}(\.[0-9]{{1,15}})?"
COMPLEX = f"-?{_REAL}(j|[+-]{_REAL}j)?"

# These many digits stay inside what pydantic reads. Only the last unit may have a fraction.
_TIME = r"T((#H)?(#M)?[0-9]{1,8}~S|(#H)?#~M|#~H)"
_DAYS = "(#Y)?(#M)?(#W)?#~D|(#Y)?(#M)?#~W|(#Y)?#~M|#~Y"
_DURATION = f"-?P({_DAYS}|(#Y)?(#M)?(#W)?(#D)?{_TIME})"
TIMEDELTA = _DURATION.replace("#", "[0-9]{1,6}").replace("~", r"(\.[0-9]{1,6})?")

_V4_PREFIX = "(/(3[0-2]|[12]?[0-9]))?"
_V6_PREFIX = "(/(12[0-8]|1[01][0-9]|[1-9]?[0-9]))?"


def _v4_network(prefix: int) -> str:
    """A network has no host bits: past its prefix, all are zero."""
    count, bits = divmod(prefix, 8)
    partial = f"({'|'.join(map(str, range(0, 256, 256 >> bits)))})"
    return r"\.".join([*[OCTET] * count, partial, "0", "0", "0"][:4]) + f"/{prefix}"


def _v6_network(prefix: int) -> str:
    count, bits = divmod(prefix, 16)
    digits = "".join(f"{digit:x}{digit:X}" for digit in range(0, 16, 16 >> bits % 4))
    partial = f"[0-9a-fA-F]{{0,{bits // 4}}}[{digits}]{'0' * (3 - bits // 4)}"
    groups = [f"({GROUP}:){{1,{count}}}"] if count else [":"]
    groups += [f"({GROUP}:){{{count}}}{partial}:"] if bits and count < 7 else []
    return f"({'|'.join(groups)}):/{prefix}"


_V4_NETWORK = "|".join(map(_v4_network, range(33)))
_V6_NETWORK = "|".join([f"{IPV6}/128", *map(_v6_network, range(128))])


def base64(name: str, low: int, high: int | None, is_text: bool) -> str:
    """`low` to `high` bytes in "base64" or "base64url". With `is_text`, they are ASCII."""
    extra = "+/" if name == "base64" else "-_"
    digits = string.ascii_uppercase + string.ascii_lowercase + string.digits + extra

    def without(bits: int) -> str:
        kept = "".join(digit for value, digit in enumerate(digits) if not value & bits)
        return f"[{re.escape(kept)}]"

    first, second, third = (without(bit * is_text) for bit in (32, 8, 2))
    three = f"{first}{second}{third}{without(0)}"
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
    "ipvanyaddress": f"{IPV4}|{IPV6}",
    "ipv4interface": IPV4 + _V4_PREFIX,
    "ipv6interface": IPV6 + _V6_PREFIX,
    "ipvanyinterface": f"{IPV4}{_V4_PREFIX}|{IPV6}{_V6_PREFIX}",
    "ipv4network": _V4_NETWORK,
    "ipv6network": _V6_NETWORK,
    "ipvanynetwork": f"{_V4_NETWORK}|{_V6_NETWORK}",
    "fraction": f"-?({_REAL}|{_WHOLE}/[1-9][0-9]{{0,14}})",
    "color": "#[0-9a-fA-F]{6}",
}


def for_format(name: Any) -> str | None:
    if name == "zoneinfo":
        return "|".join(map(re.escape, sorted(zoneinfo.available_timezones()))) or "UTC"
    return _FORMATS.get(name) if isinstance(name, str) else None


def for_byte_size(schema: Any) -> str | None:
    """The pattern for the core schema of a `ByteSize`; None for any other validator."""
    kind = getattr(schema["function"]["function"], "__self__", None)
    if not (isinstance(kind, type) and issubclass(kind, ByteSize)):
        return None
    return f"{_REAL}( ?(?i:{'|'.join(map(re.escape, kind.byte_sizes))}))?"


def encoded(encoding: str, low: int, high: int | None) -> str:
    """`low` to `high` bytes, as `val_json_bytes` reads them: in "hex" or in "base64"."""
    if encoding == "hex":
        return f"([0-9a-fA-F]{{2}}){{{low},{'' if high is None else high}}}"
    digit = "[a-zA-Z0-9_-]"
    tails = ["", f"{digit}[AQgw]==", f"{digit}{{2}}[AEIMQUYcgkosw048]="]
    return _blocks(f"{digit}{{4}}", tails, low, high)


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
    template = "H{8}-H{4}-VH{3}-[89abAB]H{3}-H{12}"
    return template.replace("H", "[0-9a-fA-F]").replace("V", str(version))


def url_within(length: int) -> list[dict[str, Any]]:
    """Schemas for the URLs that have at most `length` characters once pydantic has escaped them."""
    kept = r"a-zA-Z0-9._~!$&()*+,;=:@/?#%\[\]-"
    return [
        {"pattern": f"^[{kept}]*([^{kept}][{kept}]*){{0,{count}}}$", "maxLength": room}
        for count in (0, 2, 8)
        if (room := length - 11 * count) >= 0
    ]


def clock(name: str, zone: str | int | None) -> str:
    """A time or a date-time: "naive", at an offset in seconds, or with None, either way."""
    pattern = CLOCK if name == "time" else f"{DATE}T{CLOCK}"
    if not isinstance(zone, int):
        return pattern if zone else f"{pattern}{OFFSET}?"
    hours, minutes = divmod(abs(zone) // 60, 60)
    return f"{pattern}[{'-' if zone < 0 else '+'}]{hours:02}:{minutes:02}"
