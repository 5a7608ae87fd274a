"""Listening on an address, and telling this machine's requests from those of other sites."""

import ipaddress
import os
import socket
from collections.abc import Mapping
from contextlib import suppress

from perstep.core.errors import InputError

TOKEN = "PERSTEP_TOKEN"
SHORTEST_TOKEN = 16


def token_for(host: str) -> str | None:
    """Return the token that clients must give. Only a server on loopback may go without one."""
    token = os.environ.get(TOKEN, "").strip()
    if not token and is_loopback(host):
        return None
    if len(token) < SHORTEST_TOKEN or not token.isascii():
        why = "" if token else f"other machines could reach {host!r}, so it needs a token: "
        raise InputError(
            f"{why}set {TOKEN} to a secret of {SHORTEST_TOKEN} or more ASCII characters, "
            "which clients then give as their API key"
        )
    return token


def foreign(headers: Mapping[str, str], host: str, is_link: bool = False) -> str | None:
    """Return why a request to a server at `host` seems to come from another site, or None.

    Another site can point a name of its own at this machine, but not a bare address. So the Host
    must be an address or a name that we know, and any Origin must be that same Host.
    """
    asked = headers.get("host", "").lower()
    name = asked[1:].partition("]")[0] if asked.startswith("[") else asked.partition(":")[0]
    is_ours = is_loopback(name) or name == host.lower()
    if not is_ours and (is_loopback(host) or _address(name) is None):
        return f"nothing is served as {name!r}"
    is_foreign = headers.get("sec-fetch-site", "none") not in ("same-origin", "none")
    origins = (None, f"http://{asked}", f"https://{asked}")
    if headers.get("origin") not in origins or (is_foreign and not is_link):
        return "requests from other sites are refused"
    return None


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"


def listen(host: str, port: int | None, usual: int = 0) -> socket.socket:
    """Open the port. If none is asked for, that is the usual one, or else any that is free."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if port is None:
        with suppress(OSError):
            return socket.create_server((host, usual), family=family)
    try:
        return socket.create_server((host, port or 0), family=family)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise InputError(f"cannot listen on {host}, port {port or usual}: {cause}") from error


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
