"""Who may ask: a client with the key, or without one, any client that is not a web page."""

from __future__ import annotations

import hashlib
import hmac
from collections.abc import Collection
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

from fastapi import Request

from constrained_gen.server.protocol import ApiError

# Nobody can register a domain under these.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".home.arpa")


class Access:
    def __init__(self, key: str | None, allowed_hosts: Collection[str]):
        if key is not None and not (key.strip() and key.isascii()):
            raise ValueError("The API key is empty or not ASCII. Give another, or leave it out.")
        self._key, self._hosts = key, _host_names(allowed_hosts)
        if self._hosts and key:
            raise ValueError("With an API key, every host is allowed. Leave the allowed hosts out.")

    def check(self, request: Request) -> None:
        if self._key is None:
            _check_origin(request, self._hosts)
        else:
            _check_key(request, self._key)


def _check_key(request: Request, key: str) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    # Digests have one length, so the time tells nothing of the key's either.
    ours, theirs = (hashlib.sha256(text.strip().encode()).digest() for text in (key, given))
    if not (hmac.compare_digest(ours, theirs) and scheme.lower() == "bearer"):
        message = "The API key is missing or wrong. Send it as Authorization: Bearer KEY."
        raise ApiError(message, None, "invalid_api_key", 401)


def _host_names(given: Collection[str]) -> frozenset[str]:
    if isinstance(given, str):
        raise TypeError(f"allowed_hosts takes a list of names, such as [{given!r:.60}].")
    for name in given:
        if not name or "*" in name or _host_of(f"//{name}") != name.lower():
            raise ValueError(
                f"An allowed host is a bare name, such as llm.example.com; got {name!r:.60}."
            )
    return frozenset(map(str.lower, given))


def _check_origin(request: Request, allowed: frozenset[str]) -> None:
    """Keeps web pages away from a server that has no key.

    A browser lets any page post to any address, and says in `Origin` which page does. A page can
    also point its own domain at this machine, and then `Host` names that domain.
    """
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    name = _host_of(f"//{host}")
    is_private = "." not in name or name.endswith(_PRIVATE_SUFFIXES) or _address(name) is not None
    if not (is_private or name in allowed):
        raise _forbidden(f"for the host {host!r:.80}")
    if origin is None or origin.lower() in (f"http://{host.lower()}", f"https://{host.lower()}"):
        return
    address = _address(name := _host_of(origin))
    if not (name == "localhost" or (address and address.is_loopback) or name in allowed):
        raise _forbidden(f"from the page {origin!r:.80}")


def _host_of(url: str) -> str:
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
