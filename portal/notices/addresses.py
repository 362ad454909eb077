"""Which URLs can be posted to, and which addresses a client's URL may reach."""

import asyncio
import socket
from collections.abc import Iterable
from ipaddress import IPv6Address, ip_address, ip_network

import httpx

LONGEST_URL = 2000
# This range leaves out NAT64 and other IPv6 forms of an IPv4 address, which may be private.
GLOBAL_IPV6 = ip_network("2000::/3")


def parse_url(text: str) -> httpx.URL:
    """Raises ValueError, with a message that does not repeat the URL."""
    if len(text) > LONGEST_URL:
        raise ValueError(f"A URL may have at most {LONGEST_URL} characters.")
    try:
        url = httpx.URL(text.strip())
        is_whole = url.scheme in ("http", "https") and url.host and "%" not in url.host
    except (httpx.InvalidURL, ValueError):
        is_whole = False
    if not is_whole or not (url.port is None or 0 < url.port < 2**16):
        raise ValueError("Give a whole URL that starts with https:// or http://.")
    if url.userinfo:
        raise ValueError("A URL may not hold a user name or password.")
    return url


def is_allowed(address: str, networks: Iterable[str]) -> bool:
    """Whether the address is on the public internet, or in one of the networks."""
    ip = ip_address(address)
    ip = getattr(ip, "ipv4_mapped", None) or ip
    if any(ip in ip_network(network) for network in networks):
        return True
    if isinstance(ip, IPv6Address) and (ip not in GLOBAL_IPV6 or ip.sixtofour or ip.teredo):
        return False
    return ip.is_global and not ip.is_multicast


async def resolve(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(address[0]) for *_, address in found))
