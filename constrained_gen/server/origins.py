"""Keeping web pages away from a server that has no key.

A browser lets any page post to any address, and says in `Origin` which page does. A page can also
point its own domain at this machine, and then `Host` names that domain.
"""

from __future__ import annotations

from collections.abc import Collection
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

from constrained_gen.server.errors import ApiError

# Nobody can register a domain under these.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".home.arpa")


def host_names(given: Collection[str]) -> frozenset[str]:
    if isinstance(given, str):
        raise TypeError(f"allowed_hosts takes a list of names, such as [{given!r:.60}].")
    for name in given:
        if not name or "*" in name or _name(f"//{name}") != name.lower():
            raise ValueError(
                f"An allowed host is a bare name, such as llm.example.com; got {name!r:.60}."
            )
    return frozenset(map(str.lower, given))


def check_origin(host: str, origin: str | None, allowed: frozenset[str]) -> None:
    """`host` and `origin` are the request's headers."""
    name = _name(f"//{host}")
    is_private = "." not in name or name.endswith(_PRIVATE_SUFFIXES) or _address(name) is not None
    if not (is_private or name in allowed):
        raise _forbidden(f"for the host {host!r:.80}")
    if origin is None or origin.lower() in (f"http://{host.lower()}", f"https://{host.lower()}"):
        return
    address = _address(name := _name(origin))
    if not (name == "localhost" or (address and address.is_loopback) or name in allowed):
        raise _forbidden(f"from the page {origin!r:.80}")


def _name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return "invalid."


def _address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(name)
    except ValueError:
        return None


def _forbidden(what: str) -> ApiError:
    message = (
        f"This server has no API key, so it takes no request {what}. Start it with --api-key, or "
        "with that name in --allowed-hosts."
    )
    return ApiError(message, None, "forbidden_origin", 403)
