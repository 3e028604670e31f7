"""Reads the proxy variables as curl does. urllib's reader knows no networks and no ALL_PROXY."""

import functools
import ipaddress
import os
import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from ray_wds.data.storage.stores.base import PermanentError

_SOCKS = ("socks4", "socks4a", "socks5", "socks5h")
_DEFAULT_PORT = 1080  # curl's, for every kind of proxy but https


class Proxy(NamedTuple):
    """A proxy's address and login. `user` is empty where it needs none."""

    scheme: str
    host: str
    port: int
    user: str
    password: str

    @property
    def is_socks(self) -> bool:
        return self.scheme in _SOCKS

    @property
    def url(self) -> str:
        """The address, without the login."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"


def proxy_for(scheme: str, host: str, port: int | None) -> Proxy | None:
    """Return the proxy for requests to this server, or None to reach it directly."""
    setting = _variable(f"{scheme}_proxy")
    if setting is None:
        setting = _variable("all_proxy")
    if not setting or _is_exempt(host.lower().rstrip("."), port, _variable("no_proxy") or ""):
        return None
    return _parse(setting)


def _variable(name: str) -> str | None:
    """The name in lower case comes first, even if it is empty."""
    return os.environ.get(name, os.environ.get(name.upper()))


@functools.lru_cache(maxsize=8)
def _parse(setting: str) -> Proxy:
    setting = setting.strip()
    try:
        parts = urlsplit(setting if "://" in setting else f"http://{setting}")
        port = parts.port or (443 if parts.scheme == "https" else _DEFAULT_PORT)
        if parts.hostname and parts.scheme in ("http", "https", *_SOCKS):
            user, password = unquote(parts.username or ""), unquote(parts.password or "")
            return Proxy(parts.scheme, parts.hostname, port, user, password)
    except ValueError:
        pass
    raise PermanentError(
        "the proxy in http_proxy, https_proxy or all_proxy is not of the form "
        "[http://][USER:PASSWORD@]HOST[:PORT]. Write special characters in a login as %XX"
    )


@functools.lru_cache(maxsize=256)
def _is_exempt(host: str, port: int | None, no_proxy: str) -> bool:
    for entry in re.findall(r"[^,\s]+", no_proxy.lower()):
        name = entry.removesuffix(f":{port}").removeprefix("*.").strip(".[]")
        if entry == "*" or host == name or host.endswith(f".{name}") or _is_in_network(host, name):
            return True
    return False


def _is_in_network(host: str, network: str) -> bool:
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(network, strict=False)
    except ValueError:
        return False
